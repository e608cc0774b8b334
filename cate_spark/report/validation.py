"""The phrases that a model validator reads: on the inputs, on fair-lending groups, and on gaps in the training data.

A group's adverse-impact ratio is its approval rate over that of the benchmark group. Under four fifths is a warning.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from cate_spark.model.card import Audit, AuditGroup, Estimate
from cate_spark.report.description import InputDescription, ModelDescription
from cate_spark.report.formats import ABSENT, count, listed, money, percent, score
from cate_spark.report.wording import outcome

FOUR_FIFTHS = 0.8
_NOTABLE_CHANGE = 0.01  # of an adverse-impact ratio


def approval_rate(model: ModelDescription) -> str:
    """Returns a phrase that defines the approval rate."""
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
    """Returns the interval of a ratio as text, such as "0.78 to 0.91", or "" if there is no estimate."""
    if not estimate:
        return ""
    return " to ".join(ratio(end, signed) for end in (estimate.low, estimate.high))


def ratio(value: float, signed: bool = False) -> str:
    """Returns a ratio with two decimals. If it is `signed`, a rise gets a plus."""
    return "+" * (signed and round(value, 2) > 0) + score(value, 2)


def loses_by_saving(group: AuditGroup) -> bool:
    """Returns whether the group's ratio is clearly lower under the policy than with everything bought."""
    change = group.ratio_change
    return bool(change and change.high < 0 and change.value <= -_NOTABLE_CHANGE)


def impact(audits: Sequence[Audit]) -> Iterator[str]:
    """Yields sentences on which groups lose by buying less, and on which are clearly below four fifths."""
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
    """Yields sentences on the history's unusable rows, its purchases, and its no-hits (purchases that gave no data)."""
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
