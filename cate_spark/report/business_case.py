"""A business case as tables and as sentences, for the terminal and the page alike.

It compares the learnt policy (which paid data to buy for whom) with buying everything, nothing or the same products for
everyone. "The history" is what was really bought in the past. An explored record is chosen at random to buy everything.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from cate_spark.evaluation.results import BusinessCase, BusinessFigures, Change, Contrast, LossMeasure
from cate_spark.model.card import Estimate
from cate_spark.report.formats import ABSENT, TextTable, count, money, percent, price, score, stated_percent
from cate_spark.report.verdict import interval_phrase

_NAMES = {
    "policy": "The policy",
    "everything": "Buy everything",
    "fixed": "Best fixed basket",
    "nothing": "Buy nothing",
}
_NIGHTS_A_YEAR = 365


def table(case: BusinessCase) -> TextTable:
    """Returns a row for each way of buying, and one for what the history itself spent."""
    ways, yearly = [case.ways[name] for name in _NAMES if name in case.ways], case.records_per_year
    names, spends = (
        [title for name, title in _NAMES.items() if name in case.ways],
        [way.spend for way in ways],
    )
    if case.history_spend is not None:
        names, spends = [*names, "The history itself"], [*spends, case.history_spend]
    columns = {"": names, "Spend a record": list(map(money, spends)), **rate_columns(ways)}
    if yearly:
        columns["Data a year"] = [_whole(spend * yearly) for spend in spends]
    if case.loss.in_money:
        write, period = _writer(case)
        losses = [way.means[case.measure].value for way in ways]
        columns[f"{case.loss.title} {period}"] = list(map(write, losses))
        columns["Together"] = [write(way.spend + loss) for way, loss in zip(ways, losses, strict=True)]
    return TextTable.of_columns(columns)


def rate_columns(ways: Sequence[BusinessFigures]) -> dict[str, list[str]]:
    """Returns the columns of approval rates, bad rates and shares without a result, leaving out any that is empty."""
    rates: dict[str, list[float | None]] = {
        "Approval rate": [way.approval_rate for way in ways],
        "Bad rate of approved": [way.bad_rate for way in ways],
        "Incomplete": [way.incomplete for way in ways],
    }
    return {heading: list(map(percent, own)) for heading, own in rates.items() if any(own)}


def change_tables(
    found: Contrast, loss: LossMeasure, price_name: str | None, yearly: int | None = None
) -> Iterator[TextTable]:
    """Yields a table of the changed decisions and one of the changed prices, if any record has such a change."""
    kinds: Mapping[str, Sequence[Change]] = {
        "Decision": found.decision_changes,
        str(price_name).capitalize(): found.price_changes,
    }
    for kind, changes in kinds.items():
        columns = {
            kind: [each.name for each in changes],
            "Records": [f"{each.records:,}" for each in changes],
            "Share": [percent(each.share) for each in changes],
        }
        if any(each.with_outcome for each in changes):
            columns["With an outcome"] = [f"{each.with_outcome:,}" for each in changes]
            columns["Bad rate"] = [percent(each.bad_rate) for each in changes]
        if costs := [each.cost for each in changes if each.cost]:
            write = (lambda cost: _whole(cost * yearly)) if yearly else _fine
            columns[f"Adds to the {loss.noun}, {'a year' if yearly else 'a record'}"] = [
                write(cost.value) for cost in costs
            ]
            columns["95% interval"] = [span(cost, write) for cost in costs]
        if changes:
            yield TextTable.of_columns(columns)


def changes_of(case: BusinessCase) -> list[TextTable]:
    """Returns the tables of what the policy changes, against buying everything."""
    return list(change_tables(case.against_everything, case.loss, case.price_name, case.records_per_year))


def sentences(case: BusinessCase) -> Iterator[str]:
    """Yields sentences on the bill, on what exploring adds to it, on the net saving, and on the nightly cap."""
    policy, everything, yearly = case.ways["policy"], case.ways["everything"], case.records_per_year
    yield (
        f"The policy's data costs {money(policy.spend)} a record{interval_phrase(policy.means['spend'], money)}, "
        f"against {money(everything.spend)} to buy everything."
    )
    if case.explore_share:
        yield (
            f"That includes {money(policy.exploring_spend)} for exploring, in which a random "
            f"{stated_percent(case.explore_share)} buy everything."
        )
    if yearly:
        history = case.history_spend or 0
        past = f", and {_whole(history * yearly)} at the history's own rate"
        yield (
            f"At {yearly:,} records a year, the policy's data costs {_whole(policy.spend * yearly)}, against "
            f"{_whole(everything.spend * yearly)} to buy everything{past * (0 < history < 0.995 * everything.spend)}."
        )
    if case.loss.in_money:
        write, period = _writer(case)
        yield from net_saving(case.against_everything, case.loss, "buying everything", write, period)
    if case.nightly_cap is not None and policy.spend and not any(cap_warnings(case)):
        served = count(int(case.nightly_cap / policy.spend), "record")
        yield f"The nightly cap of {price(case.nightly_cap)} pays for about {served} a night."


def net_saving(
    found: Contrast,
    loss: LossMeasure,
    rival: str,
    write: Callable[[float], str],
    period: str,
) -> Iterator[str]:
    """Yields a sentence on the saving in data and mistakes together, and one on its worst case if that differs."""
    saving, sign = found.saving, -1 if found.saving.value < 0 else 1
    does = "saves {} {} against" if sign > 0 else "costs {} {} more than"
    doubt = " That is no clear difference." * (saving.low < 0 < saving.high)
    yield (
        f"Counting {loss.mistakes} too, it {does.format(write(abs(saving.value)), period)} {rival}"
        f"{interval_phrase(saving, write, sign)}.{doubt}"
    )
    if (worst := found.worst_saving) is not None:
        yield (
            "If every changed decision that has no outcome turned out badly, it would "
            f"{'save' if worst >= 0 else 'lose'} {write(abs(worst))} {period}."
        )


def cap_warnings(case: BusinessCase) -> Iterator[str]:
    """Yields a warning if the nightly cap cannot pay for the yearly volume."""
    spend, cap, yearly = case.ways["policy"].spend, case.nightly_cap, case.records_per_year
    if yearly and cap is not None and (needed := spend * yearly / _NIGHTS_A_YEAR) > cap:
        yield (
            f"The nightly cap cannot serve this volume. {yearly:,} records a year need {money(needed)} a night, on "
            f"all {_NIGHTS_A_YEAR} nights, and budget.nightly is {price(cap)}. That pays for about "
            f"{_whole(cap * _NIGHTS_A_YEAR / spend)} records a year, and the others would wait ever longer. "
            "The yearly figures assume that the cap is raised."
        )


def summary(case: BusinessCase) -> Iterator[str | TextTable]:
    """Yields the tables and the paragraph that `evaluate` prints."""
    yield table(case)
    yield from (each._replace(caption="From buying everything to the policy.") for each in changes_of(case))
    yield " ".join(sentences(case))
    yield from (f"Warning: {warning}" for warning in cap_warnings(case))


def span(estimate: Estimate, write: Callable[[float], str]) -> str:
    """Returns an interval as in "1.20 to 1.45", or a dash if its two ends read the same."""
    low, high = write(estimate.low), write(estimate.high)
    return ABSENT if low == high else f"{low} to {high}"


def _writer(case: BusinessCase) -> tuple[Callable[[float], str], str]:
    """Returns a function that writes an amount per record for the period that the case is stated in, and its name."""
    if yearly := case.records_per_year:
        return lambda amount: _whole(amount * yearly), "a year"
    return partial(money, beside=case.ways["everything"].spend), "a record"


def _fine(amount: float) -> str:
    """Returns an amount that a few records cause and all records share, and so is often small."""
    return score(amount, 3 if abs(amount) < 10 else 2)


def _whole(amount: float) -> str:
    return score(amount, 0)
