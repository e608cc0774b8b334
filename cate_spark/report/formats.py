"""Formatting of numbers and lists for reports and the terminal. Money is in currency units (dollars), not micros."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import zip_longest
from typing import Any, NamedTuple

from cate_spark.config.money import format_money, to_micros

ABSENT = "–"


class TextTable(NamedTuple):
    """A table for the terminal or a page. Its first row has the headings, and its first column the rows' names."""

    rows: Sequence[Sequence[str]]
    caption: str | None = None

    @classmethod
    def of_columns(cls, columns: Mapping[str, Sequence[str]]) -> TextTable:
        """Returns the table of these columns, by heading. A column that is too short is filled with dashes."""
        return cls([list(columns), *map(list, zip_longest(*columns.values(), fillvalue=ABSENT))])


def price(amount: Decimal | float | str) -> str:
    """Returns an exact amount of money with two to six decimals, such as "1,234.50" or "0.0125"."""
    return format_money(to_micros(amount))


def money(amount: float | None, beside: float | None = None) -> str:
    """Returns a rounded amount, such as "1,235", "12.35" or "0.0123". If given, `beside`'s size sets the decimals."""
    if amount is None or math.isnan(amount):
        return ABSENT
    size = abs(beside or amount)
    return score(amount, 0 if size >= 1000 else 4 if 0 < size < 0.1 else 2)


def percent(share: float | None) -> str:
    """Returns a fraction as a percentage, such as "12.3%", "0.45%" or "<0.01%". It is never rounded to 0% or 100%."""
    if share is None or math.isnan(share):
        return ABSENT
    margin = round(min(abs(share), abs(1 - share)), 9)
    if 0 < margin < 0.00005:
        return "<0.01%" if share < 0.5 else ">99.99%"
    return f"{share:,.{0 if not margin else 2 if margin < 0.01 else 1}%}"


def stated_percent(share: float) -> str:
    """Returns a fraction from the config as a percentage without trailing zeros, such as "5%" or "2.5%"."""
    return f"{100 * share:g}%"


def score(value: float | None, decimals: int = 3) -> str:
    """Returns any number with a fixed number of decimals, such as "0.812", or a dash for None or NaN."""
    if value is None or math.isnan(value):
        return ABSENT
    return f"{round(value, decimals) + 0.0:,.{decimals}f}"  # adding zero takes the sign off -0.0


def frequency(value: float | None, beside: float | None = None) -> str:
    """Returns a claim frequency, with the decimals that show three digits of it, or of `beside` if that is given."""
    size = beside or value
    return score(value, max(2 - math.floor(math.log10(size)), 1) if size else 3)


def number(value: float) -> str:
    """Returns a number with four significant digits, or as a whole number from 1,000 up."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def exact(value: float) -> str:
    """Returns a number that the user gave, such as a cut-off, with all its digits."""
    return f"{value + 0.0:,.12g}"


def count(amount: int, noun: str) -> str:
    """Returns an amount with its noun, such as "1 record" or "2,000 records"."""
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def listed(names: Iterable[str], most: int = 8, joint: str = ", ") -> str:
    """Returns the names joined together. A long list is cut short, as in "a, b and 5 more"."""
    names = list(names)
    if len(names) <= most + 1:
        return joint.join(names)
    return f"{joint.join(names[:most])} and {len(names) - most:,} more"


def bands(config: Mapping[str, Any], write: Callable[[float], str]) -> str:
    """Returns the config's `bands` as in "decline below 580; refer from 580; approve from 620"."""
    (first, *labels), cutoffs = config["labels"], list(map(write, config["cutoffs"]))
    return "; ".join([f"{first} below {cutoffs[0]}", *map("{} from {}".format, labels, cutoffs)])
