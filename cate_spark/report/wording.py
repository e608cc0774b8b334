"""The sentences about a model that the terminal and the pages share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from cate_spark.report.description import (
    ModelDescription,
    PickDescription,
    PlanDescription,
)
from cate_spark.report.formats import count, listed, money, number, percent, price, score, stated_percent
from cate_spark.report.steps import Step, StepRule

BASE_SELECTORS = {
    "information_gain": "Information gain",
    "pearson": "Pearson",
    "mrmr": "mRMR",
    "one_r": "OneR",
    "cfs": "CFS",
}
PURCHASES = {"nothing": "Buy nothing", "policy": "This policy", "everything": "Buy everything"}
TRAITS = "A range is the middle half of the records; a level comes with its share."
GAINS = "A gain is the information about the label that a product adds to all that was known before it."


DECIDED_BY = {
    "incumbent": "the full score",
    "bounds": "the bounds on the points still to buy",
    "estimate": "an estimate",
}


def purchases(model: ModelDescription) -> str:
    """Returns the products that are bought most often, each with its share of the records."""
    return listed((f"{each.name} ({percent(each.share)})" for each in model.bought), most=6) or "nothing"


def decision(name: str, model: ModelDescription) -> str:
    return name if model.bands else f"prediction {name}"


def exploring(model: ModelDescription) -> dict[str, str]:
    if not (extra := model.exploring):
        return {}
    share = stated_percent(extra.share)
    return {"Exploring": f"adds {money(extra.spend)} a record, to buy everything for a random {share}"}


def outcome(model: ModelDescription) -> str:
    return f"{model.label} = {' or '.join(model.positive)}" if model.positive else str(model.label)


def limits(model: ModelDescription) -> str:
    wordings = {
        "per_record": lambda limit: f"at most {price(limit)} for any record",
        "max_products": lambda n: f"at most {count(n, 'product')}" if n != "auto" else "the fewest products",
        "average": lambda limit: f"at most {price(limit)} a record on average",
    }
    nightly = [] if model.nightly_cap is None else [f"at most {price(model.nightly_cap)} a night"]
    return "; ".join([*(wordings[key](limit) for key, limit in model.budget.items()), *nightly]) or "none"


def rules(model: ModelDescription) -> dict[str, str]:
    """The stored rules under one heading, or nothing if there are none."""
    wordings = {
        "eligible": "{} may be bought only where {}",
        "required": "{} must be bought where {}",
        "max_age_days": "{} goes stale after {} days",
    }
    sentences = [
        wordings[key].format(name, value) for name, rule in model.rules.items() for key, value in rule.items()
    ]
    return {"Rules": "; ".join(sentences)} if sentences else {}


def vendor_terms(model: ModelDescription) -> Iterator[str]:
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
    """The columns that gave a product its gain."""
    if len(pick.columns) == 1:
        return next(iter(pick.columns))
    return listed((f"{name} ({score(gain, 4)})" for name, gain in pick.columns.items()), 4)


def search_result(findings: dict[str, Any]) -> str:
    symbols = {"psi": "ψ", "tau": "τ", "theta": "θ"}
    parameters = ", ".join(f"{symbol} = {findings[name]:.3g}" for name, symbol in symbols.items())
    return f"fitness {score(findings['fitness'])} at {parameters}"


def basket_sentence(plan: PlanDescription) -> str:
    """What a plan that has no rounds does."""
    if not plan.is_one_basket:
        return f"What is bought goes by the record's own prices, for {money(plan.spend)} on average."
    rule = plan.steps[0].rules[0]
    does = f"Buy {count(len(rule.buy), 'product')} for {price(rule.cost)}."
    if not rule.buy:
        does = "Buy nothing: no product that the budget allows adds enough to what is already known."
    thin = " The picks come from all records, as the cluster alone is too thin to show better ones."
    return does + thin * plan.pooled


def fallbacks(rule: StepRule, most: int = 3) -> str:
    """The first few, each in full or as a change to the first choice, whichever is shorter."""

    def spare(basket: tuple[str, ...]) -> str:
        dropped = [name for name in rule.buy if name not in basket]
        added = [name for name in basket if name not in rule.buy]
        if len(dropped) + len(added) >= len(basket):
            return listed(basket, 3, " + ")
        return f"the same without {listed(dropped, 2)}" + (f", with {listed(added, 2)}" if added else "")

    others = len(rule.fallbacks) - most
    return "; ".join(map(spare, rule.fallbacks[:most])) + f" (or {count(others, 'other')})" * (others > 0)


def situation(step: Step, plan: PlanDescription, model: ModelDescription) -> str:
    """Which records come to this step."""

    def leads_here(rule: StepRule) -> bool:
        then = rule.then
        return then == step.step or (then is not None and any(map(leads_here, plan.steps[then - 1].rules)))

    segmenting = (each for each in plan.steps if each.by not in (None, "probability", "margin"))
    facts = [
        f"{measure(each, model)} {band(r, each)}" for each in segmenting for r in each.rules if leads_here(r)
    ]
    facts.append(f"{listed(step.holding, joint=' + ')} in hand" if step.holding else "nothing bought yet")
    return "; ".join(facts + ["no record of the history came this way"] * (not step.share))


def measure(step: Step, model: ModelDescription) -> str:
    """What the step's bands are bands of."""
    if step.by == "exposure" and model.decision:
        return model.decision["exposure"]
    words = step.by or "records"
    return words[0].upper() + words[1:]


def band(rule: StepRule, step: Step) -> str:
    write = {"probability": percent, "margin": "{:+.2f}".format, "exposure": number}.get(step.by or "", price)
    if rule.above is None:
        return "all" if rule.up_to is None else f"up to {write(rule.up_to)}"
    return (
        f"above {write(rule.above)}" if rule.up_to is None else f"{write(rule.above)} to {write(rule.up_to)}"
    )
