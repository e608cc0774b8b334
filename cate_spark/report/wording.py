"""The sentences about a model that the terminal and the pages share."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from cate_spark.report.description import (
    AgreementDescription,
    IncumbentDescription,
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


def saving(agreement: AgreementDescription) -> str:
    bills = f"{money(agreement.spend)} a record, against {money(agreement.full_bill)}"
    return (
        f"Cuts the data bill by {agreement.saving:.0%}: {bills}"
        if agreement.saving >= 0.005
        else f"Saves nothing: {bills}"
    )


def promise(incumbent: IncumbentDescription) -> str:
    if incumbent.certificate_failed:
        return (
            "Explored records have shown that the certificate no longer holds, so this version now decides only by "
            "bounds and full scores. Train again on recent applicants."
        )
    if incumbent.never_disagrees:
        return "No decision can differ from the incumbent's."
    bounds = [
        f"{stated_percent(limit)} wrongly get {label}" for label, limit in incumbent.bounds.items()
    ] or [f"{stated_percent(incumbent.max_disagreement)} get a decision other than the incumbent's"]
    confidence = stated_percent(incumbent.confidence)
    sentence = f"Of all records, at most {' and at most '.join(bounds)}, at {confidence} confidence."
    if never := " or ".join(incumbent.never_estimated):
        sentence += f" Nobody wrongly gets {never}: a record with that estimate buys the rest of its data."
    return sentence


def certificate(incumbent: IncumbentDescription) -> str:
    found, others = incumbent.agreement, incumbent.certificate_uses - 1
    records = found.records + found.incomplete
    by_weight = " by weight" * (not math.isclose(found.disagreement * records, found.disagreements))
    evidence = (
        f"Of {count(records, 'record')} that were kept out of the fitting, "
        f"{found.disagreements:,} differed ({percent(found.disagreement)}{by_weight})."
    )
    if incumbent.never_disagrees:
        return evidence
    if not others:
        return f"{evidence} These records have certified no other version."
    return (
        f"{evidence} These records have been used {others + 1} times to certify a version. Choosing among versions by "
        "their results weakens the certificate, and new history restores it."
    )


def wrong_decisions(agreement: AgreementDescription, bounds: float | dict[str, float]) -> list[str]:
    """A sentence for each decision that has a bound of its own."""
    return [
        f"{percent(agreement.wrongly_given[label])} wrongly got {label}, against a bound of {stated_percent(limit)}."
        for label, limit in (bounds.items() if isinstance(bounds, dict) else ())
    ]


def incomplete(agreement: AgreementDescription) -> list[str]:
    if not agreement.incomplete:
        return []
    share = agreement.incomplete / (agreement.incomplete + agreement.records)
    return [
        f"{percent(share)} of the records ended incomplete, with no decision: a rule, a limit or a no-hit stopped them."
    ]


def bands(model: ModelDescription) -> str:
    assert model.bands
    write = number if model.incumbent else percent
    (first, *labels), cutoffs = model.bands["labels"], list(map(write, model.bands["cutoffs"]))
    return "; ".join([f"{first} below {cutoffs[0]}", *map("{} from {}".format, labels, cutoffs)])


def headline(model: ModelDescription) -> str:
    if model.incumbent:
        return saving(model.incumbent.agreement)
    spend, everything = (model.quality[name].spend for name in ("policy", "everything"))
    if not model.bought:
        return "Buys nothing, and decides on the observed columns alone"
    return f"Spends {money(spend)} a record, against {price(everything)} to buy everything"


def summary(model: ModelDescription) -> dict[str, str]:
    """A few lines, each under its heading."""
    policy, everything = model.quality["policy"], model.quality["everything"]
    bought = listed((f"{each.name} ({percent(each.share)})" for each in model.bought), most=6)
    if incumbent := model.incumbent:
        return {
            "Result": saving(incumbent.agreement),
            "Bound": promise(incumbent),
            "Certificate": " ".join([certificate(incumbent), *incomplete(incumbent.agreement)]),
            "Buys": bought or "nothing",
        } | exploring(model)

    def beside_extremes(values: dict[str, str]) -> str:
        return "{policy} out of fold; {nothing} with nothing bought, {everything} with everything".format(
            **values
        )

    lines = {
        "Rows": _rows(model),
        "Clusters": str(len(model.clusters)),
        "Buys": bought or "nothing",
        "Spend": f"{money(policy.spend)} a record, against {price(everything.spend)} for everything",
        "AUC": beside_extremes({name: score(each.auc) for name, each in model.quality.items()}),
    }
    if policy.ks is not None:
        lines["Gini and KS"] = f"{score(policy.gini)} and {score(policy.ks)}"
    if model.decision:
        losses = {name: money(each.decision_loss) for name, each in model.quality.items()}
        if policy.loss_error is not None:
            losses["policy"] += f" ± {money(policy.loss_error, policy.decision_loss)}"
        lines["Decision loss"] = beside_extremes(losses)
    return lines | exploring(model)


def exploring(model: ModelDescription) -> dict[str, str]:
    if not (extra := model.exploring):
        return {}
    share = stated_percent(extra.share)
    return {"Exploring": f"adds {money(extra.spend)} a record, to buy everything for a random {share}"}


def _rows(model: ModelDescription) -> str:
    return ", ".join(f"{counted:,} {kind}" for kind, counted in vars(model.rows).items() if counted)


def outcome(model: ModelDescription) -> str:
    return f"{model.label} = {' or '.join(model.positive)}" if model.positive else str(model.label)


def class_mix(classes: dict[str, int], model: ModelDescription) -> str:
    total = max(sum(classes.values()), 1)
    if model.incumbent:
        return ", ".join(f"{name} {percent(records / total)}" for name, records in classes.items())
    if model.positive:
        return f"{percent(classes['1'] / total)} with {outcome(model)}"
    commonest = sorted(classes, key=lambda name: -classes[name])
    return f"{model.label}: " + listed((f"{name} {percent(classes[name] / total)}" for name in commonest), 4)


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


def decision_costs(model: ModelDescription) -> str:
    if not (decision := model.decision):
        return "the cut-off is 50%" if model.positive else "the likeliest class is predicted"
    unit = f" per unit of {decision['exposure']}" if decision["exposure"] else ""
    return (
        f"a false negative costs {number(decision['false_negative'])} and a false positive "
        f"{number(decision['false_positive'])}{unit}, so the cut-off is {percent(decision['cutoff'])}"
    )


def sampling(model: ModelDescription) -> str:
    rows = model.rows
    if model.incumbent:
        return (
            f"Training read a uniform sample of up to sample_rows rows, and could use {rows.sampled:,}. Some were "
            "set aside for the certificate, and the estimates and rules were fitted on the others."
        )
    limit = "The model knows only records like those that have an outcome in this history."
    if rows.sampled >= rows.counted:
        return f"No sampling was needed: everything was fitted on all {count(rows.counted, 'row')}. {limit}"
    return (
        f"Of {count(rows.counted, 'row')}, a stratified sample of {rows.sampled:,} (sample_rows) gave the bins, "
        "cluster centres, the classifier, any comparison of baskets and the out-of-fold figures. The clusters' sizes "
        f"and the information gains count every row, unless rows have weights or lack products. {limit}"
    )


def settings(model: ModelDescription) -> dict[str, str]:
    origin = {"Trained": model.created.replace("T", " ").replace("+00:00", " UTC"), "History": model.history}
    if incumbent := model.incumbent:
        sources = {"the points table": incumbent.scorecard, "the column": incumbent.score_column}
        return origin | {
            "Incumbent": " and ".join(f"{kind} {name}" for kind, name in sources.items() if name),
            "Bands": bands(model),
            "Its decisions": class_mix(model.classes, model),
            "Budget": limits(model),
            **rules(model),
        }
    return (
        origin
        | {
            "Label": class_mix(model.classes, model),
            "Rows": _rows(model),
            "Method": f"{model.selector} selector, {model.classifier} classifier, fill: {model.fill}",
            "Budget": limits(model),
            "Decision": decision_costs(model),
        }
        | ({"Bands": bands(model)} if model.bands else {})
        | rules(model)
    )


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


def reading_rules(model: ModelDescription) -> str:
    if model.incumbent:
        stop = " A record also stops as soon as no points still to buy could change its decision."
        never = " or ".join(model.incumbent.never_estimated)
        rest = f" Where a step says to decide and the estimate is {never}, the record first buys the rest of its data."
        return (
            "Start at step 1. The margin is how far the estimated score lies above the nearest cut-off, in standard "
            f"deviations of the estimate's error.{stop * bool(model.incumbent.scorecard)} The gain is how much a "
            "purchase is expected to lower the chance of a decision that is not the incumbent's."
        ) + rest * bool(never)
    saved = "decision loss" if model.gain_unit == "money" else "log loss, in bits,"
    exposure = model.decision and model.decision["exposure"]
    unit = f"per {_exposure_unit(model):,} of {exposure}" if exposure else "for each record that makes it"
    return (
        f"Start at step 1. The probability is that of {outcome(model)}, given what is in hand. "
        f"To decide is to stop buying and predict: {bands(model) if model.bands else decision_costs(model)}. "
        f"The gain is the {saved} that a purchase is expected to save, {unit}."
    )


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


def gain(rule: StepRule, model: ModelDescription) -> str:
    if model.gain_unit == "money":
        return money(rule.gain * _exposure_unit(model), beside=rule.cost)
    return percent(rule.gain) if model.incumbent else score(rule.gain, 4)


def _exposure_unit(model: ModelDescription) -> int:
    """A round amount of exposure, large enough that what it stands to gain reads as money."""
    if not (model.decision and model.decision["exposure"]):
        return 1
    both_costs = model.decision["false_negative"] + model.decision["false_positive"]
    return 10 ** max(0, math.ceil(math.log10(100 / both_costs)))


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
