"""The `Term`, which is one expression written both as Spark SQL and as NumPy, and SQL's operators on terms.

No term fails on any cell, so its SQL means the same with ANSI mode on or off. In NumPy, text is an array of objects
with None for null. Any other kind is an array of doubles with NaN for null, in which true is 1 and false is 0.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import numpy as np

from cate_spark.conditions.views import Records

Kind = Literal["number", "truth", "date", "text"]
Operation = Callable[..., "Term"]  # from the terms of its arguments to the term of its result
ArrayFunction = Callable[..., np.ndarray]

SQL_TYPES = {"number": "DOUBLE", "truth": "BOOLEAN", "date": "TIMESTAMP_NTZ", "text": "STRING"}
_COMPARISONS = {"=": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class NeedsSparkError(Exception):
    """Raised for a part of a condition that has no NumPy form. The message names it, as in "the function soundex"."""


@dataclass(frozen=True)
class Term:
    """An expression as Spark SQL, and as a NumPy function that gives the same value for each record."""

    kind: Kind
    sql: str
    compute: Callable[[Records], np.ndarray]
    is_inexact: bool = False  # whether it may hold a rounding error of binary arithmetic


def operation(kind: Kind, template: str, function: ArrayFunction, is_inexact: bool = False) -> Operation:
    """Returns a function from terms to a term. In the SQL `template`, {0} is the first term and {all} lists them."""

    def apply(*terms: Term) -> Term:
        arguments = [term.sql for term in terms]
        return Term(
            kind,
            f"({template.format(*arguments, all=', '.join(arguments))})",
            lambda records: function(*[term.compute(records) for term in terms]),
            kind == "number" and (is_inexact or any(term.is_inexact for term in terms)),
        )

    return apply


def elementwise(function: Callable[..., Any], kind: Kind) -> ArrayFunction:
    """Returns a version of `function` for arrays, whose result is null wherever an argument is null."""

    def apply(*arrays: np.ndarray) -> np.ndarray:
        present = ~reduce(operator.or_, map(_null_mask, arrays))
        results = _constant_array(len(present), kind, None)
        results[present] = list(map(function, *(array[present].tolist() for array in arrays)))
        return results

    return apply


def quoted(text: str) -> str:
    """Returns the text as a string literal of Spark SQL."""
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def constant(kind: Kind, value: float | str | None) -> Term:
    """Returns a term with one value for every record. None is null, and a date is in microseconds since 1970."""
    if value is None:
        sql = f"CAST(NULL AS {SQL_TYPES[kind]})"
    elif isinstance(value, str):
        sql = quoted(value)
    elif kind == "date":
        sql = f"TIMESTAMP_NTZ '{np.datetime64(int(value), 'us')}'"
    else:
        sql = str(bool(value)) if kind == "truth" else f"({value}D)"
    return Term(kind, sql, lambda records: _constant_array(records.size, kind, value))


def compare(symbol: str, left: Term, right: Term) -> Term:
    """Returns the term of `left <symbol> right`, which is null if either side is."""
    if left.is_inexact or right.is_inexact:
        # The difference is rounded to eight decimals, so that 0.1 + 0.2 = 0.3, as it is for decimal columns.
        left, right = _rounded_difference(left, right), constant("number", 0.0)

    def compared(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        present = ~(_null_mask(first) | _null_mask(second))
        results = np.full(len(present), np.nan)
        results[present] = _COMPARISONS[symbol](first[present], second[present])
        return results

    return operation("truth", f"{{0}} {symbol} {{1}}", compared)(left, right)


def is_in(term: Term, options: Sequence[Term]) -> Term:
    """Returns the term of `IN`, for options that are constants."""
    if term.is_inexact:
        return any_of(*(compare("=", term, option) for option in options))
    values = np.concatenate([option.compute(Records({}, 1)) for option in options])
    members = set(values[~_null_mask(values)].tolist())
    otherwise = np.nan if _null_mask(values).any() else 0.0
    test = elementwise(lambda value: 1.0 if value in members else otherwise, "truth")
    # Adding 0 turns -0.0 into 0.0, which Spark's lookup in a long list tells apart.
    subject = f"{term.sql} + 0D" if term.kind == "number" else term.sql
    sql = f"({subject} IN ({', '.join(option.sql for option in options)}))"
    return Term("truth", sql, lambda records: test(term.compute(records)))


def all_of(*terms: Term) -> Term:
    """Returns the term of SQL's AND over all the terms."""
    return _connect("AND", 0, terms)


def any_of(*terms: Term) -> Term:
    """Returns the term of SQL's OR over all the terms."""
    return _connect("OR", 1, terms)


def coalesce(*terms: Term) -> Term:
    """Returns a term whose value is that of the first term that is not null."""

    def first(*arrays: np.ndarray) -> np.ndarray:
        return reduce(lambda found, other: np.where(_null_mask(found), other, found), arrays)

    return operation(terms[0].kind, "coalesce({all})", first)(*terms) if len(terms) > 1 else terms[0]


def case_when(tests: Sequence[Term], results: Sequence[Term]) -> Term:
    """Returns the term of `CASE`. The last of the results is for records that pass no test."""
    count = len(tests)
    branches = " ".join(f"WHEN {{{at}}} THEN {{{count + at}}}" for at in range(count))

    def chosen(*arrays: np.ndarray) -> np.ndarray:
        found = arrays[-1]
        for at in reversed(range(count)):
            found = np.where(arrays[at] == 1, arrays[count + at], found)
        return found

    return operation(results[0].kind, f"CASE {branches} ELSE {{{2 * count}}} END", chosen)(*tests, *results)


def only_where(test: Term, term: Term) -> Term:
    """Returns the term where the test is true, and null elsewhere."""
    return case_when([test], [term, constant(term.kind, None)])


def extreme(name: str, *terms: Term) -> Term:
    """Returns the term of the function `name`, which is `least` or `greatest`. Both ignore nulls."""
    pick_text, pick_numbers = (min, np.fmin) if name == "least" else (max, np.fmax)

    def pick(*arrays: np.ndarray) -> np.ndarray:
        if terms[0].kind != "text":
            return reduce(pick_numbers, arrays)
        rows = ([text for text in row if text is not None] for row in zip(*arrays, strict=True))
        return np.array([pick_text(row, default=None) for row in rows], object)

    return operation(terms[0].kind, f"{name}({{all}})", pick)(*terms)


negation = operation("truth", "NOT {0}", lambda values: 1 - values)
is_null = operation("truth", "{0} IS NULL", lambda values: _null_mask(values).astype(float))
_rounded_difference = operation(
    "number", "nanvl(rint(({0} - {1}) * 1e8), NULL)", lambda a, b: np.rint((a - b) * 1e8)
)


def _connect(word: str, decisive: int, terms: Sequence[Term]) -> Term:
    """Returns the term of AND or OR. One `decisive` value settles the result, and otherwise a null makes it null."""

    def connected(*arrays: np.ndarray) -> np.ndarray:
        stacked = np.array(arrays)
        return np.where((stacked == decisive).any(axis=0), decisive, stacked.min(axis=0))

    return operation("truth", f" {word} ".join(f"{{{at}}}" for at in range(len(terms))), connected)(*terms)


def _constant_array(size: int, kind: Kind, value: float | str | None) -> np.ndarray:
    values = np.empty(size, object if kind == "text" else float)
    values[:] = value
    return values


def _null_mask(values: np.ndarray) -> np.ndarray:
    return values == None if values.dtype == object else np.isnan(values)  # noqa: E711
