"""The guess at whether a label counts claims, and at which other columns describe those claims.

The time on risk and what the claims cost are known only once a policy has run, so neither may be an input. The same
goes for any other count or cost of those claims. Past claims, such as `claims_5y`, are known at the quote, and may.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Floats
from cate_spark.cli.drafting.naming import words
from cate_spark.data.cells import guess_kind, to_numbers
from cate_spark.errors import DataError

_CLAIMS = {
    "claim", "claims", "clm", "clms", "accident", "accidents", "losses", "sinistres", "schaden", "skad",
}  # fmt: skip
_OF_FLAGS = {"has", "had", "any", "is", "made", "flag", "ind", "indicator", "occurred"}
_TALLIES = {"n", "nb", "no", "nr", "num", "number", "count", "cnt"}
_COUNT_NAMES = {"nclaims", "numclaims", "claimnb", "claimcount", "nbclaims", "antskad"}
_SURE_TIMES = {"exposure", "exposures", "expo", "exposition", "earned", "ee", "duration"}
_UNITS = {"year", "years", "yrs", "month", "months", "day", "days", "time", "term", "period"}
_OF_COVER = {
    "on", "at", "in", "of", "risk", "force", "policy", "cover", "covered", "car", "vehicle", "fraction", "frac",
}  # fmt: skip
_NOT_TIMES = {"premium", "amount", "limit", "value", "licence", "license", "lic", "default"}
_AMOUNTS = {"amount", "amt", "cost", "costs", "cst", "incurred", "paid", "loss", "losses", "severity", "size"}
_STRAY_SHARE = 0.02  # of the records without claims, that may have an amount all the same
_FILLED_SHARE = 0.5  # of the records with claims, that must have an amount; some claims close at nothing
_IMPOSSIBLE_SHARE = 0.05  # of the counts or the times, that may be impossible in a column of them
_FEWEST_CLAIMS = 10  # with fewer, a column could follow the claims by chance


@dataclass(frozen=True)
class ClaimColumns:
    """The columns that are known only after a policy has run, besides the label."""

    time_on_risk: str | None = None
    amount: str | None = None
    others: tuple[str, ...] = ()  # further measures of the same claims or the same time
    is_time_in_years: bool = True

    @property
    def names(self) -> list[str]:
        return [*filter(None, [self.time_on_risk, self.amount]), *self.others]


def read_counts(cells: pa.Array) -> Floats | None:
    """Returns the cells as numbers if nearly all are whole numbers from 0, and otherwise None."""
    if (numbers := _numbers(cells)) is None:
        return None
    filled = numbers[~np.isnan(numbers)]
    is_count = (filled >= 0) & (filled % 1 == 0)
    return (
        numbers if len(np.unique(filled[is_count])) > 1 and is_count.mean() >= 1 - _IMPOSSIBLE_SHARE else None
    )


def is_named_as_claims(name: str) -> bool:
    """Returns whether the name is that of a number of claims, as `claims` and `ClaimNb` are and `has_claim` is not."""
    found = set(words(name))
    is_plural = bool(found & {"claims", "clms", "accidents", "sinistres"}) and found.isdisjoint(
        {"has", "any", "had"}
    )
    is_count = bool(found & _COUNT_NAMES or is_plural or (found & _CLAIMS and found & _TALLIES))
    return is_count and found.isdisjoint(_AMOUNTS)


def times_beside_claim_flag(table: pa.Table, label: str, priced: Collection[str]) -> list[str]:
    """Returns the times on risk, if the label is a flag of a claim, as `has_claim` is and `claim_fraud` is not."""
    if not (found := set(words(label))) & _CLAIMS or not found <= _CLAIMS | _OF_FLAGS:
        return []
    others = (name for name in table.column_names if name != label and name not in priced)
    numbers = {name: _numbers(table[name].combine_chunks()) for name in others}
    return [name for name, own in numbers.items() if own is not None and _time_sureness(name, own)]


def find_claim_columns(table: pa.Table, label: str, counts: Floats, priced: Collection[str]) -> ClaimColumns:
    """Returns the columns that go with a label of these counts. A `priced` one is known beforehand, and is skipped."""
    times, amounts, others = {}, {}, []
    for name, cells in zip(table.column_names, table.columns, strict=True):
        if name == label or name in priced or (numbers := _numbers(cells.combine_chunks())) is None:
            continue
        if sureness := _time_sureness(name, numbers):
            times[name] = sureness, -abs(np.log(np.nanmedian(numbers)))  # years come before days
        elif _follows_claims(np.nan_to_num(numbers) != 0, counts):
            others.append(name)
            is_money = np.nanmax(numbers) > 10 * np.nanmax(counts) and not is_named_as_claims(name)
            if is_money:  # the whole cost is larger than that of one cover, or than the mean claim
                amounts[name] = bool(_AMOUNTS.intersection(words(name))), np.nansum(numbers)
    time = max(times, key=times.__getitem__, default=None)
    amount = max(amounts, key=amounts.__getitem__, default=None)
    others += [name for name, (sureness, _) in times.items() if sureness > 1]
    in_years = (
        not time
        or times[time][1] > -np.log(3)
        or np.nanmedian(to_numbers(table[time].combine_chunks())[0]) < 1
    )
    return ClaimColumns(
        time, amount, tuple(name for name in others if name not in (time, amount)), bool(in_years)
    )


def _numbers(cells: pa.Array) -> Floats | None:
    try:
        numbers = to_numbers(cells)[0] if guess_kind(cells) == "number" else None
    except DataError:
        return None
    return None if numbers is None or np.isnan(numbers).all() else numbers


def _time_sureness(name: str, numbers: Floats) -> int:
    """Returns 2 if the column is surely a time on risk, 1 if it is only named for a unit of time, and otherwise 0."""
    found = set(words(name))
    if (numbers > 0).mean() < 1 - _IMPOSSIBLE_SHARE or found & _NOT_TIMES:
        return 0
    is_span = bool(found & _UNITS) and found <= _UNITS | _OF_COVER
    if found & _SURE_TIMES or (is_span and found & {"risk", "force", "cover", "covered"}):
        return 2
    # `years` may be a time on risk, but a calendar year is not, and nor are whole years such as a car's age.
    is_fraction = bool((numbers % 1 > 0).any()) and np.nanmedian(numbers) <= 1.5
    if found & {"day", "days", "month", "months"} and is_span:
        return int(bool(found & {"days", "months"}))
    return int(is_fraction and bool(found & _UNITS))


def _follows_claims(is_filled: Flags, counts: Floats) -> bool:
    """Returns whether a column is zero or empty on the records without claims, and has a value on many of the rest."""
    without, with_claims = is_filled[counts == 0], is_filled[counts > 0]
    if min(len(without), with_claims.sum()) < _FEWEST_CLAIMS:
        return False
    return bool(not without.any() or (without.mean() <= _STRAY_SHARE and with_claims.mean() >= _FILLED_SHARE))
