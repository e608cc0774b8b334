"""An evaluation's business case, as a table and as sentences, for the terminal and the page alike.

It compares the spend, approval rate and bad rate of the learnt policy (which paid data to buy for whom) with those of
buying everything, nothing or the same products for everyone. "The history" is what was really bought in the past.
"""

from __future__ import annotations

from collections.abc import Iterator

from cate_spark.evaluation.results import BusinessCase, Headline
from cate_spark.report.formats import ABSENT, money, percent, score

_NAMES = {
    "policy": "The policy",
    "everything": "Buy everything",
    "fixed": "Best fixed basket",
    "nothing": "Buy nothing",
}


def table(case: BusinessCase, headline: Headline | None = None) -> list[list[str]]:
    """Returns a row of headings, and a row for each way of buying. `headline` supplies the cost of wrong decisions."""
    ways, yearly = case.ways.values(), case.records_per_year
    names, spends = [_NAMES[name] for name in case.ways], [way.spend for way in ways]
    if case.history_spend is not None:
        names, spends = [*names, "The history itself"], [*spends, case.history_spend]
    columns = {"": names, "Spend a record": list(map(money, spends))}
    if case.ways["policy"].approval_rate is not None:
        columns["Approval rate"] = [percent(way.approval_rate) for way in ways]
    if case.ways["policy"].bad_rate is not None:
        columns["Bad rate of approved"] = [percent(way.bad_rate) for way in ways]
    if yearly:
        columns["Data a year"] = [_whole(spend * yearly) for spend in spends]
    if yearly and headline and headline.loss.in_money:
        outcomes = (headline.policy if n == "policy" else getattr(headline, n).rival for n in case.ways)
        losses = [outcome.loss.value for outcome in outcomes]
        columns[f"{headline.loss.title} a year"] = [_whole(loss * yearly) for loss in losses]
        columns["Together"] = [
            _whole((way.spend + loss) * yearly) for way, loss in zip(ways, losses, strict=True)
        ]
    # The row "The history itself" has only spend figures, so its other cells get a dash.
    padded = ([heading, *cells, ABSENT][: len(names) + 1] for heading, cells in columns.items())
    return list(map(list, zip(*padded, strict=True)))


def sentences(case: BusinessCase, headline: Headline | None = None) -> Iterator[str]:
    """Yields text such as "At 9,000 records a year, the policy's data costs ...", if `records_per_year` is set."""
    if not (yearly := case.records_per_year):
        return
    spend, everything = (case.ways[name].spend * yearly for name in ("policy", "everything"))
    history = (case.history_spend or 0) * yearly
    past = f", and {_whole(history)} at the history's own rate" * (0 < history < 0.995 * everything)
    yield (
        f"At {yearly:,} records a year, the policy's data costs {_whole(spend)}, against {_whole(everything)} to "
        f"buy everything{past}."
    )
    if headline and headline.loss.in_money:
        saving = headline.everything.saving
        sign = -1 if saving.value < 0 else 1
        low, high = (_whole(end * yearly) for end in sorted([sign * saving.low, sign * saving.high]))
        does = "saves {} a year against" if sign > 0 else "costs {} a year more than"
        yield (
            f"Counting {headline.loss.mistakes} too, it {does.format(_whole(abs(saving.value) * yearly))} buying "
            f"everything (95% interval {low} to {high})."
        )


def _whole(amount: float) -> str:
    return score(amount, 0)
