"""The operands of a SQL condition, and the logic that decides whether two are compared as numbers, dates or text.

A view is one way to read an operand (a column, a literal or an expression), and the result is a `Term`: an expression
in both SQL and NumPy. The view depends on the condition alone, not on the columns' types or on other records. The view
`level` is lower-case text, `id` is a long whole number as text, `flag` is a number or yes/no, and `period` is a date,
year or month. The view `filled` is true where there is a value, and else null. `KINDS` gives each view's data type.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cate_spark.conditions import functions, terms
from cate_spark.conditions.terms import Kind, NeedsSparkError, Operation, Term, constant
from cate_spark.conditions.views import NO_WORDS, YES_WORDS, View, text_to_dates, to_level
from cate_spark.data.cells import PLAIN_NUMBER, dates_in_doubt, is_missing_word, to_days

KINDS: dict[View, Kind] = {
    **{"number": "number", "flag": "number", "truth": "truth", "filled": "truth"},
    **{"date": "date", "period": "date", "text": "text", "level": "text", "id": "text"},
}
_MOST_DIGITS = 15  # that a double is sure to hold
_CONVERSIONS: dict[tuple[Kind, Kind], Operation] = {
    ("text", "number"): functions.text_to_number,
    ("text", "date"): functions.text_to_date,
    ("truth", "number"): functions.truth_to_number,
}
# The meanings that + and - can have: the view of each side, and the operation.
_SUMS: list[tuple[View, View, Operation]] = [
    ("number", "number", functions.add),
    ("date", "number", functions.days_later),
    ("number", "date", lambda days, date: functions.days_later(date, days)),
]
_DIFFERENCES: list[tuple[View, View, Operation]] = [
    ("number", "number", functions.subtract),
    ("date", "date", functions.days_between),
    ("date", "number", functions.days_earlier),
]


class UnreadableDateError(Exception):
    """Raised for a literal that looks like a date, but is invalid or ambiguous. The message is the literal."""


class Literal(NamedTuple):
    text: str
    is_quoted: bool


@dataclass(frozen=True)
class Operand:
    """A part of a condition. `read` gives its term in a view, or raises NeedsSparkError if NumPy cannot.

    `kind` is its data type. A column, a literal or a `choice` of those has None, as the other operand decides its view.
    """

    read: Callable[[View], Term]
    kind: Kind | None = None
    literals: tuple[Literal, ...] = ()  # the literals that its value may come from
    has_cells: bool = False  # whether its value may come from a column
    is_exact: bool = False  # whether its value may come from a column that is compared as exact text


def of_term(term: Term) -> Operand:
    """Returns the term as an operand. Text can also be read as a number or a date, and a Boolean as a number."""

    def read(view: View) -> Term:
        if view == "filled":
            return _true_if_filled(term)
        if KINDS[view] == term.kind:
            return functions.text_to_level(term) if view == "level" else term
        if convert := _CONVERSIONS.get((term.kind, KINDS[view])):
            return convert(term)
        raise _wrong_kind_error(term.kind, view)

    return Operand(read, term.kind)


def of_column(view_of: Callable[[View], Term], is_exact: bool) -> Operand:
    """Returns the operand for a column. `view_of` gives the column's term in a view."""

    def read(view: View) -> Term:
        if view == "id":
            return terms.only_where(view_of("filled"), view_of("text"))
        return _true_if_filled(view_of("text")) if is_exact and view == "filled" else view_of(view)

    return Operand(read, has_cells=True, is_exact=is_exact)


def of_literal(literal: Literal) -> Operand:
    """Returns the operand for a literal, which can be read in each view that its text fits."""
    text = literal.text

    def read(view: View) -> Term:
        kind, word = KINDS[view], text.strip().lower()
        if kind == "text":
            return constant(kind, to_level(text) if view == "level" else text)
        if view == "filled":
            return constant(kind, 1.0)
        if is_missing_word(word):
            return constant(kind, None)
        if kind == "number" and re.fullmatch(PLAIN_NUMBER, word) and np.isfinite(float(word)):
            return constant(kind, float(word))
        if kind == "truth" and word in ("true", *YES_WORDS, "false", *NO_WORDS):
            return constant(kind, float(word in ("true", *YES_WORDS)))
        if kind == "date" and literal.is_quoted:
            cells = pa.array([text.strip()])
            if not dates_in_doubt(cells)[0] and not np.isnan(moment := text_to_dates(cells, "period")[0]):
                return constant(kind, moment)
            if _is_meant_as_date(text):
                raise UnreadableDateError(text)
        raise _wrong_kind_error("text" if literal.is_quoted else "number", view)

    return Operand(cache(read), literals=(literal,))


NULL = Operand(lambda view: constant(KINDS[view], None))


def choice(options: Sequence[Operand], combine: Operation) -> Operand:
    """Returns the operand for `combine(*options)`, such as a `coalesce`. All the options are read in the same view."""
    if kind := _common_kind(options):
        return of_term(combine(*(option.read(kind) for option in options)))
    return Operand(
        cache(lambda view: combine(*(option.read(view) for option in options))),
        literals=tuple(literal for option in options for literal in option.literals),
        has_cells=any(option.has_cells for option in options),
        is_exact=any(option.is_exact for option in options),
    )


def plus_or_minus(left: Operand, right: Operand, is_minus: bool) -> Operand:
    """Returns a sum or difference of numbers, a date moved by a number of days, or the days between two dates."""
    found: dict[Kind, list[Term]] = {}
    for left_view, right_view, apply in _DIFFERENCES if is_minus else _SUMS:
        with suppress(NeedsSparkError):
            term = apply(left.read(left_view), right.read(right_view))
            found.setdefault(term.kind, []).append(term)
    results = {kind: terms.coalesce(*each) for kind, each in found.items()}
    if not results:
        raise NeedsSparkError("+ or - on values that are neither numbers nor dates")
    if len(results) == 1:
        return of_term(*results.values())

    def read(view: View) -> Term:
        if view == "filled":
            return terms.coalesce(*map(_true_if_filled, results.values()))
        if KINDS[view] not in results:
            raise _wrong_kind_error("number", view)
        return results[KINDS[view]]

    return Operand(read, has_cells=True)


def compare(symbol: str, left: Operand, right: Operand) -> Term:
    """Returns the term of `left <symbol> right`, with both sides read in one view."""
    if view := common_view([left, right], is_equality=symbol == "="):
        return terms.compare(symbol, left.read(view), right.read(view))
    # The types are unknown, so each record's two values are compared as numbers if possible, else dates, else text.
    ways = []
    for way in (_compare_as_numbers, _compare_as_dates, _compare_as_text):
        with suppress(NeedsSparkError):
            ways.append(way(symbol, left, right))
    if not ways:
        raise NeedsSparkError("a comparison of values of different types")
    return terms.coalesce(*ways)


def equal_or_both_null(left: Operand, right: Operand) -> Term:
    """Returns the term of `left <=> right`, which is never null."""
    view = common_view([left, right], is_equality=True) or "filled"
    both_null = terms.all_of(terms.is_null(left.read(view)), terms.is_null(right.read(view)))
    return terms.coalesce(compare("=", left, right), both_null)


def common_view(operands: Sequence[Operand], is_equality: bool) -> View | None:
    """Returns the view in which these operands are compared, or None if that depends on each record's values."""
    if kind := _common_kind(operands):
        return kind
    literals = [literal for operand in operands for literal in operand.literals]
    has_numbers = any(not literal.is_quoted for literal in literals)
    if any(operand.is_exact for operand in operands) and (is_equality or not literals):
        return "text"
    if not any(operand.has_cells for operand in operands):
        return "number" if has_numbers else "text"
    if not literals:
        return None
    texts = [literal.text for literal in literals]
    if all(map(_is_meant_as_date, texts)):
        return "date"
    are_numbers = all(re.fullmatch(PLAIN_NUMBER, text) for text in texts)
    if not is_equality:
        return "number" if has_numbers or are_numbers else "text"
    if set(texts) <= {"0", "1"}:
        return "flag"
    if not are_numbers:
        return "level"
    return "id" if any(re.fullmatch(f"-?[0-9]{{{_MOST_DIGITS + 1},}}", text) for text in texts) else "number"


def _compare_as_numbers(symbol: str, left: Operand, right: Operand) -> Term:
    first, second = left.read("number"), right.read("number")
    if symbol == "=":
        with suppress(NeedsSparkError):  # long ids are left to the comparison as text, if there is one
            left.read("level"), right.read("level")
            first = functions.below(10.0**_MOST_DIGITS, first)
    return terms.compare(symbol, first, second)


def _compare_as_dates(symbol: str, left: Operand, right: Operand) -> Term:
    return terms.compare(symbol, left.read("date"), right.read("date"))


def _compare_as_text(symbol: str, left: Operand, right: Operand) -> Term:
    """Returns the comparison as text. For < and >, it is null where either side looks like a number or a date."""
    view: View = "level" if symbol == "=" else "text"
    tests = [left.read("filled"), right.read("filled")]
    for side in () if symbol == "=" else (left, right):
        tests += [terms.is_null(side.read("number")), terms.is_null(side.read("date"))]
        tests.append(terms.negation(functions.rlike(side.read("text"), "^[0-9]+[-/][0-9]+[-/][0-9]+")))
    return terms.only_where(terms.all_of(*tests), terms.compare(symbol, left.read(view), right.read(view)))


def _common_kind(operands: Sequence[Operand]) -> Kind | None:
    """Returns the data type in which the operands are compared, or None if none of them has a type of its own."""
    kinds = {operand.kind for operand in operands}
    by_precedence: tuple[Kind, ...] = ("date", "number", "truth", "text")
    kind = next((kind for kind in by_precedence if kind in kinds), None)
    has_numbers = any(not literal.is_quoted for operand in operands for literal in operand.literals)
    return "number" if kind in ("truth", "text") and has_numbers else kind


def _is_meant_as_date(text: str) -> bool:
    if re.fullmatch(PLAIN_NUMBER, text):
        return False
    cells, is_iso = pa.array([text]), re.fullmatch(r"\d{4}-\d\d-\d\d([ T].*)?", text)
    return bool(is_iso or dates_in_doubt(cells)[0] or not np.isnan(to_days(cells)[0][0]))


def _true_if_filled(term: Term) -> Term:
    """Returns a term that is true where this term has a value, and null elsewhere."""
    return terms.only_where(terms.negation(terms.is_null(term)), constant("truth", 1.0))


def _wrong_kind_error(kind: Kind, view: View) -> NeedsSparkError:
    nouns = {"number": "a number", "truth": "a truth value", "date": "a date", "text": "text"}
    return NeedsSparkError(f"{nouns[kind]} in the place of {nouns[KINDS[view]]}")
