"""The phrases that terminal output and HTML reports share, on a model's purchases, inputs, fairness and history.

A product is paid data, a basket is a set of products, and a no-hit is a purchase that returned no data. A plan is a
list of steps, each with rules that say what the records in some range of scores buy. A group's adverse-impact ratio is
its approval rate divided by that of the benchmark group. The history is the training data.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import NormalDist
from typing import Any

from cate_spark.model.card import Audit, AuditGroup, Estimate
from cate_spark.report.description import ModelDescription
from cate_spark.report.formats import (
    ABSENT,
    TextTable,
    count,
    frequency,
    listed,
    money,
    number,
    percent,
    price,
    score,
    stated_percent,
)
from cate_spark.report.plan_descriptions import PickDescription, PlanDescription
from cate_spark.report.product_descriptions import InputDescription
from cate_spark.report.steps import Step, StepRule

BASE_SELECTORS = {
    "information_gain": "Information gain",
    "pearson": "Pearson",
    "mrmr": "mRMR",
    "one_r": "OneR",
    "cfs": "CFS",
}
PURCHASES = {"nothing": "Buy nothing", "policy": "This policy", "everything": "Buy everything"}
TRAITS = "A range covers the middle half of the records. A category is shown with its share of them."
GAINS = "A gain is the information about the label that a product adds to all that was known before it."
DECIDED_BY = {
    "incumbent": "the full score",
    "defaults": "the rating plan's defaults",
    "bounds": "the bounds on the points still to buy",
    "estimate": "an estimate",
    "override": "an override",
}
FOUR_FIFTHS = 0.8  # an adverse-impact ratio below this gets a warning
_NOTABLE_CHANGE = 0.01  # of an adverse-impact ratio


def purchases(model: ModelDescription) -> str:
    """Returns the most-bought products with their shares of the records, as in "bureau (62.0%), income (8.5%)"."""
    return listed((f"{each.name} ({percent(each.share)})" for each in model.bought), most=6) or "nothing"


def decision(name: str, model: ModelDescription) -> str:
    """Returns `name`, such as "approve", if the model cuts scores into named decisions, or else "prediction <name>"."""
    return name if model.bands else f"prediction {name}"


def exploring(model: ModelDescription) -> dict[str, str]:
    """Returns {"Exploring": the part of the spend that buys everything for a random share}, or {} if none is set."""
    if not (extra := model.exploring):
        return {}
    share = stated_percent(extra.share)
    return {
        "Exploring": f"makes up {money(extra.spend)} of the spend on a record, to buy everything for a random {share}"
    }


def outcome(model: ModelDescription) -> str:
    """Returns what is predicted, such as "default = 1"."""
    return f"{model.label} = {' or '.join(model.positive)}" if model.positive else str(model.label)


def limits(model: ModelDescription) -> str:
    """Returns the budget in words, such as "at most 2 products; at most 500.00 a night", or "none"."""
    wordings = {
        "per_record": lambda limit: f"at most {price(limit)} for any record",
        "max_products": lambda n: f"at most {count(n, 'product')}" if n != "auto" else "the fewest products",
        "average": lambda limit: f"at most {price(limit)} a record on average",
    }
    nightly = [] if model.nightly_cap is None else [f"at most {price(model.nightly_cap)} a night"]
    return "; ".join([*(wordings[key](limit) for key, limit in model.budget.items()), *nightly]) or "none"


def rules(model: ModelDescription) -> dict[str, str]:
    """Returns a text under "Rules" and one under "Overrides", each only if the config sets any."""
    wordings = {
        "eligible": "{} may be bought only where {}",
        "required": "{} must be bought where {}",
        "max_age_days": "{} goes stale after {} days",
    }
    sentences = [
        wordings[key].format(name, value) for name, rule in model.rules.items() for key, value in rule.items()
    ]
    overrides = [f"{each.decision} where {each.when}" for each in model.overrides]
    return {
        heading: "; ".join(own) for heading, own in (("Rules", sentences), ("Overrides", overrides)) if own
    }


def overrides_table(model: ModelDescription) -> TextTable:
    """Returns a row for each override, with the share of the history that it decides."""
    return TextTable.of_columns(
        {
            "Where": [each.when for each in model.overrides],
            "Decision": [each.decision for each in model.overrides],
            "Reason": [each.reason or ABSENT for each in model.overrides],
            "Records": [
                "not in the history" if each.share is None else percent(each.share)
                for each in model.overrides
            ],
        }
    )


def rules_table(model: ModelDescription) -> TextTable | None:
    """Returns a row for each product that has a rule or is required for a decision, or None if there is none."""
    required_for = {
        each.name: " and ".join(each.required_for) for each in model.products if each.required_for
    }
    rules = {name: model.rules.get(name, {}) for name in (*model.rules, *required_for)}
    columns: dict[str, list[Any]] = {
        "Product": list(rules),
        "May be bought only where": [rule.get("eligible") for rule in rules.values()],
        "Must be bought where": [rule.get("required") for rule in rules.values()],
        "Required for": [required_for.get(name) for name in rules],
        "Goes stale after": [(days := r.get("max_age_days")) and count(days, "day") for r in rules.values()],
    }
    filled = {heading: [cell or ABSENT for cell in cells] for heading, cells in columns.items() if any(cells)}
    return TextTable.of_columns(filled) if rules else None


def order_terms(model: ModelDescription) -> str:
    """Returns sentences on the nightly cap, and on how long orders wait and count."""
    orders, cap = model.orders, model.nightly_cap
    return (
        f"{'There is no nightly cap' if cap is None else f'A night spends at most {price(cap)}'}. An order waits "
        f"{count(orders['pending_days'], 'day')} for its answer, and is repeated up to "
        f"{count(orders['retries'], 'time')}. A record's limits add up over {count(orders['review_days'], 'day')}."
    )


def rounds(plan: PlanDescription) -> Iterator[str]:
    """Yields a sentence for each round of orders, on how many records buy data in it, and which."""
    shares: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for step in plan.steps:
        for rule in step.rules:
            if rule.buy and rule.share:
                shares[step.round][listed(sorted(rule.buy), 3, " + ")] += rule.share
    for round_, baskets in sorted(shares.items()):
        when = "On the free columns alone" if round_ == 1 else f"Once the data of round {round_ - 1} has come"
        commonest = sorted(baskets, key=baskets.__getitem__, reverse=True)
        bought = listed((f"{name} ({percent(baskets[name])})" for name in commonest), 4)
        what = f"data: {bought}" if commonest[1:] else commonest[0]
        yield f"{when}, {percent(sum(baskets.values()))} of all records order {what}."


def vendor_terms(model: ModelDescription) -> Iterator[str]:
    """Yields a sentence for each backup (substitute) product, each price that varies, and each price of a no-hit."""
    for backup in model.backups:
        yield (
            f"{backup.name} backs up {backup.backs_up}, for {price(backup.price)}: it is ordered after a no-hit or a "
            "failure, and in an outage. Spend includes it for the history's no-hits."
        )
    for product in model.products + model.backups:
        if by := product.price_by:
            prices = listed((f"{value} {price(each)}" for value, each in by["prices"].items()), 8)
            yield f"The price of {product.name} goes by {by['column']}: {prices}; otherwise {price(product.price)}."
        if product.no_hit_price is not None:
            yield f"A no-hit of {product.name} costs {price(product.no_hit_price)}."


def sources(pick: PickDescription) -> str:
    """Returns a product's only column, or its columns and information gains, as in "age (0.0312), debt (0.0040)"."""
    if len(pick.columns) == 1:
        return next(iter(pick.columns))
    return listed((f"{name} ({score(gain, 4)})" for name, gain in pick.columns.items()), 4)


def search_result(findings: dict[str, Any]) -> str:
    """Returns the best result of the ensemble selector's search, as in "fitness 0.812 at ψ = 0.5, τ = 0.2, θ = 0.1"."""
    symbols = {"psi": "ψ", "tau": "τ", "theta": "θ"}
    parameters = ", ".join(f"{symbol} = {findings[name]:.3g}" for name, symbol in symbols.items())
    return f"fitness {score(findings['fitness'])} at {parameters}"


def basket_sentence(plan: PlanDescription) -> str:
    """Returns what a plan with one round of orders buys, such as "Buy 2 products for 4.50"."""
    if not plan.is_one_basket:
        return f"What is bought depends on the record's own prices, and costs {money(plan.spend)} on average."
    rule = plan.steps[0].rules[0]
    does = f"Buy {count(len(rule.buy), 'product')} for {money(rule.cost)}."
    if not rule.buy:
        does = "Buy nothing: no product that the budget allows adds enough to what is already known."
    thin = " The picks come from all records, as the cluster alone has too little evidence for better ones."
    return does + thin * plan.pooled


def fallbacks(rule: StepRule, most: int = 3) -> str:
    """Returns what to buy if the rule's own basket cannot be had, such as "the same without income; bank + fraud"."""

    def spare(basket: tuple[str, ...]) -> str:
        dropped = [name for name in rule.buy if name not in basket]
        added = [name for name in basket if name not in rule.buy]
        if len(dropped) + len(added) >= len(basket):
            return listed(basket, 3, " + ")
        return f"the same without {listed(dropped, 2)}" + (f", with {listed(added, 2)}" if added else "")

    others = len(rule.fallbacks) - most
    return "; ".join(map(spare, rule.fallbacks[:most])) + f" (or {count(others, 'other')})" * (others > 0)


def situation(step: Step, plan: PlanDescription, model: ModelDescription) -> str:
    """Describes the records that reach this step, as in "loan_amount above 5,000; bureau + income in hand"."""

    def leads_here(rule: StepRule) -> bool:
        then = rule.then
        return then == step.step or (then is not None and any(map(leads_here, plan.steps[then - 1].rules)))

    segmenting = (
        each for each in plan.steps if each.by not in (None, "probability", "frequency", "margin", "segment")
    )
    facts = [
        f"{measure(each, model)} {band(r, each)}" for each in segmenting for r in each.rules if leads_here(r)
    ]
    facts.append(f"{listed(step.holding, joint=' + ')} in hand" if step.holding else "nothing bought yet")
    return "; ".join(facts + ["no record of the history came this way"] * (not step.share))


def measure(step: Step, model: ModelDescription) -> str:
    """Returns the name of the value that a step's rules test, such as "Probability", or the exposure column's name."""
    if step.by == "exposure" and model.decision:
        return model.decision["exposure"]
    if step.by == "exposure" and model.pricing:
        return model.pricing["conversion"]
    if step.by == "margin" and model.bands:
        _, upper, *others = model.bands["labels"]
        return "Chance of reaching the nearest cut-off" if others else f"Chance of {upper}"
    words = step.by or "records"
    return words[0].upper() + words[1:]


def band(rule: StepRule, step: Step) -> str:
    """Returns the range of values that a rule covers, such as "2.0% to 5.0%", or its segments, one to a line."""
    if rule.segments:
        return ";\nor ".join(rule.segments)
    writers: dict[str, Callable[[float], str]] = {
        "probability": percent,
        "frequency": frequency,
        "margin": _chance_of_margin,
        "exposure": number,
    }
    write = writers.get(step.by or "", price)
    if rule.above is None:
        return "all" if rule.up_to is None else f"up to {write(rule.up_to)}"
    if rule.up_to is None:
        return f"above {write(rule.above)}"
    return f"{write(rule.above)} to {write(rule.up_to)}"


def _chance_of_margin(margin: float) -> str:
    """Returns the chance that a score reaches a cut-off, if its estimate is this many standard deviations above it."""
    chance = NormalDist().cdf(margin)
    tail = max(min(chance, 1 - chance), 1e-9)
    return f"{chance:.{max(0, -1 - math.floor(math.log10(tail)))}%}"  # two digits of the smaller side


def approval_rate(model: ModelDescription) -> str:
    """Returns the definition of the approval rate, such as "the share of records that get approve"."""
    if model.bands:
        return f"the share of records that get {' or '.join(model.approvals)}"
    return f"the share of records not predicted to have {outcome(model)}"


def direction(each: InputDescription) -> str:
    """Returns what the score does as an input rises, such as "mostly falls"."""
    if each.highest_level:
        return f"highest for {each.highest_level}"
    words = (each.direction or ABSENT).replace("up", "rises").replace("down", "falls")
    return words + " (monotone)" * each.monotone


def interval(estimate: Estimate | None, signed: bool = False) -> str:
    """Returns the confidence interval of a ratio, such as "0.78 to 0.91", or "" if there is no estimate."""
    if not estimate:
        return ""
    return " to ".join(ratio(end, signed) for end in (estimate.low, estimate.high))


def ratio(value: float, signed: bool = False) -> str:
    """Returns a ratio with two decimals. If it is `signed`, a rise gets a plus."""
    return "+" * (signed and round(value, 2) > 0) + score(value, 2)


def loses_by_saving(group: AuditGroup) -> bool:
    """Returns whether the group's adverse-impact ratio is clearly lower under the plan than with everything bought."""
    change = group.ratio_change
    return bool(change and change.high < 0 and change.value <= -_NOTABLE_CHANGE)


def impact(audits: Sequence[Audit]) -> Iterator[str]:
    """Yields sentences that name the groups whose ratio falls when less data is bought, or is clearly below 0.8."""
    groups = {f"{a.column}={group.name}": group for a in audits for group in a.groups if group.ratio_change}
    if not groups:
        return
    if losers := [name for name, group in groups.items() if loses_by_saving(group)]:
        yield (
            f"Buying less falls on {listed(losers, 4)}: the adverse-impact ratio is clearly lower than with "
            "everything bought."
        )
    else:
        yield "No audited group's adverse-impact ratio is clearly lower than with everything bought."
    if low := [name for name, g in groups.items() if g.policy.ratio and g.policy.ratio.high < FOUR_FIFTHS]:
        yield f"The ratio is clearly below four fifths for {listed(low, 4)}."


def history_limits(model: ModelDescription) -> Iterator[str]:
    """Yields sentences on the history's unusable rows, its purchases, and its no-hit rates."""
    rows = model.rows
    if rows.unlabelled:
        share = rows.unlabelled / (rows.unlabelled + rows.counted)
        yield f"{count(rows.unlabelled, 'row')} ({percent(share)}) had no outcome, and taught the model nothing."
    if rows.rejected:
        yield f"{count(rows.rejected, 'row')} could not be used."
    if model.history_spend is not None:
        partial = [
            f"{p.name} for {percent(p.history_share)}" for p in model.products if (p.history_share or 0) < 1
        ]
        bought = f"It bought {listed(partial, 6)} of its records" if partial else "It bought every product"
        yield f"{bought}, which at today's prices is {money(model.history_spend)} a record."
    if no_hits := [f"{p.name} {percent(p.no_hit_rate)}" for p in model.products if p.no_hit_rate]:
        yield f"Its no-hit rates were: {listed(no_hits, 6)}."
