"""Terms, which are expressions written both as Spark SQL and as NumPy, and the operators that combine them.

No term fails on any cell, so its SQL means the same with ANSI mode on or off. `views.Records` says how the
arrays hold each kind of value.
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

SQL_TYPES: dict[Kind, str] = {
    "number": "DOUBLE",
    "truth": "BOOLEAN",
    "date": "TIMESTAMP_NTZ",
    "text": "STRING",
}
_COMPARISONS = {"=": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class NeedsSparkError(Exception):
    """A part of a condition has no term. The message names that part, as in "the function soundex"."""


@dataclass(frozen=True)
class Term:
    kind: Kind
    sql: str
    compute: Callable[[Records], np.ndarray]
    is_inexact: bool = False  # whether it may hold a rounding error of binary arithmetic


def operation(
    kind: Kind, template: str, function: Callable[..., np.ndarray], is_inexact: bool = False
) -> Callable[..., Term]:
    """Returns a function from terms to a term. `template` has {0}, {1} and so on for them, or {all} for a list."""

    def apply(*terms: Term) -> Term:
        arguments = [term.sql for term in terms]
        return Term(
            kind,
            f"({template.format(*arguments, all=', '.join(arguments))})",
            lambda records: function(*[term.compute(records) for term in terms]),
            kind == "number" and (is_inexact or any(term.is_inexact for term in terms)),
        )

    return apply


def for_each(function: Callable[..., Any], kind: Kind) -> Callable[..., np.ndarray]:
    """Returns the function over arrays, with null wherever an argument is null."""

    def apply(*arrays: np.ndarray) -> np.ndarray:
        given = ~reduce(operator.or_, map(is_null, arrays))
        results = _filled(len(given), kind, None)
        results[given] = list(map(function, *(array[given].tolist() for array in arrays)))
        return results

    return apply


def quoted(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def constant(kind: Kind, value: float | str | None) -> Term:
    if value is None:
        sql = f"CAST(NULL AS {SQL_TYPES[kind]})"
    elif isinstance(value, str):
        sql = quoted(value)
    elif kind == "date":
        sql = f"TIMESTAMP_NTZ '{np.datetime64(int(value), 'us')}'"
    else:
        sql = str(bool(value)) if kind == "truth" else f"({value}D)"
    return Term(kind, sql, lambda records: _filled(records.size, kind, value))


def is_null(values: np.ndarray) -> np.ndarray:
    return values == None if values.dtype == object else np.isnan(values)  # noqa: E711


def compare(symbol: str, left: Term, right: Term) -> Term:
    if left.is_inexact or right.is_inexact:
        # So that 0.1 + 0.2 = 0.3, as it is for decimal columns, eight decimals of the difference count.
        left, right = _rounded_difference(left, right), constant("number", 0.0)

    def compared(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        given = ~(is_null(first) | is_null(second))
        results = np.full(len(given), np.nan)
        results[given] = _COMPARISONS[symbol](first[given], second[given])
        return results

    return operation("truth", f"{{0}} {symbol} {{1}}", compared)(left, right)


def is_among(term: Term, options: Sequence[Term]) -> Term:
    """The term of `IN`, for options that are constants."""
    if term.is_inexact:
        return any_of(*(compare("=", term, option) for option in options))
    values = np.concatenate([option.compute(Records({}, 1)) for option in options])
    members = set(values[~is_null(values)].tolist())
    otherwise = np.nan if is_null(values).any() else 0.0
    test = for_each(lambda value: 1.0 if value in members else otherwise, "truth")
    # Adding 0 turns -0.0 into 0.0, which Spark's lookup in a long list tells apart.
    subject = f"{term.sql} + 0D" if term.kind == "number" else term.sql
    sql = f"({subject} IN ({', '.join(option.sql for option in options)}))"
    return Term("truth", sql, lambda records: test(term.compute(records)))


def all_of(*terms: Term) -> Term:
    return _connect("AND", 0, terms)


def any_of(*terms: Term) -> Term:
    return _connect("OR", 1, terms)


def first_given(*terms: Term) -> Term:
    def first(*arrays: np.ndarray) -> np.ndarray:
        return reduce(lambda found, other: np.where(is_null(found), other, found), arrays)

    return operation(terms[0].kind, "coalesce({all})", first)(*terms) if len(terms) > 1 else terms[0]


def choose(tests: Sequence[Term], results: Sequence[Term]) -> Term:
    """The term of `CASE`. The last of the results is for records that pass no test."""
    count = len(tests)
    branches = " ".join(f"WHEN {{{at}}} THEN {{{count + at}}}" for at in range(count))

    def chosen(*arrays: np.ndarray) -> np.ndarray:
        found = arrays[-1]
        for at in reversed(range(count)):
            found = np.where(arrays[at] == 1, arrays[count + at], found)
        return found

    return operation(results[0].kind, f"CASE {branches} ELSE {{{2 * count}}} END", chosen)(*tests, *results)


def only_where(test: Term, term: Term) -> Term:
    return choose([test], [term, constant(term.kind, None)])


def extreme(name: str, *terms: Term) -> Term:
    """The term of `least` or `greatest`, which pass over nulls."""
    pick = min if name == "least" else max

    def of_text(*arrays: np.ndarray) -> np.ndarray:
        rows = zip(*arrays, strict=True)
        return np.array(
            [pick((text for text in row if text is not None), default=None) for row in rows], object
        )

    def of_numbers(*arrays: np.ndarray) -> np.ndarray:
        return reduce(np.fmin if name == "least" else np.fmax, arrays)

    kind = terms[0].kind
    return operation(kind, f"{name}({{all}})", of_text if kind == "text" else of_numbers)(*terms)


negation = operation("truth", "NOT {0}", lambda values: 1 - values)
is_absent = operation("truth", "{0} IS NULL", lambda values: is_null(values).astype(float))
_rounded_difference = operation(
    "number", "nanvl(rint(({0} - {1}) * 1e8), NULL)", lambda a, b: np.rint((a - b) * 1e8)
)


def _connect(word: str, decisive: int, terms: Sequence[Term]) -> Term:
    """Three-valued logic: one decisive value settles the result, and otherwise a null makes it null."""

    def connected(*arrays: np.ndarray) -> np.ndarray:
        stacked = np.array(arrays)
        return np.where((stacked == decisive).any(axis=0), decisive, stacked.min(axis=0))

    return operation("truth", f" {word} ".join(f"{{{at}}}" for at in range(len(terms))), connected)(*terms)


def _filled(size: int, kind: Kind, value: float | str | None) -> np.ndarray:
    values = np.empty(size, object if kind == "text" else float)
    values[:] = value
    return values
