"""Translates a parsed SQL condition, such as `age >= 18`, into a term: one expression in both Spark SQL and NumPy.

Each node becomes an operand: a value that gives a term once a view (the type to read it as, such as a date) is chosen.
A part that has no NumPy form, such as a call of `soundex`, goes to Spark as the user wrote it, with only its columns
and the conditions inside it translated. Without Spark, such a part raises NeedsSparkError.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

from sqlglot import exp

from cate_spark.conditions import functions, operands, terms
from cate_spark.conditions.functions import FUNCTIONS, SPARK_VIEWS
from cate_spark.conditions.operands import KINDS, Literal, Operand, UnreadableDateError, of_term
from cate_spark.conditions.syntax import Edit, Node, Syntax, function_name, mention_of, parse
from cate_spark.conditions.terms import SQL_TYPES, Kind, NeedsSparkError, Term, constant
from cate_spark.conditions.views import Field, Mention, Records, View
from cate_spark.errors import ConfigError

Fields = Mapping[Mention, Field]  # the column that each name in a condition stands for

_SYMBOLS: dict[type, str] = {exp.EQ: "=", exp.LT: "<", exp.LTE: "<=", exp.GT: ">", exp.GTE: ">="}
_PREDICATES = (exp.Predicate, exp.Connector, exp.Not, exp.Escape, exp.RegexpLike)
_ARITHMETIC = (exp.Mul, exp.Div, exp.IntDiv, exp.Mod, exp.Neg)
_WHOLE_TYPES = {"tinyint": 8, "smallint": 16, "int": 32, "bigint": 64}  # with their bits
_CAST_VIEWS: dict[str, View] = {
    "double": "number",
    "float": "number",
    "boolean": "truth",
    "timestamp": "period",
    "string": "text",
}
_CAST_FUNCTIONS = {*_WHOLE_TYPES, *_CAST_VIEWS, "date"}
_EXTRACT_UNITS = ("year", "quarter", "month", "day", "hour", "minute")
_MONTHS_IN = {"year": 12, "month": 1}
_DAYS_IN = {"week": 7, "day": 1, "hour": 1 / 24, "minute": 1 / 1440, "second": 1 / 86_400}


class SparkTable(Protocol):
    """The DataFrame on which a translation's SQL will run, as far as the translation needs to know it."""

    def view(self, field: Field, view: View) -> str:
        """Returns the SQL for this view of the field."""

    def is_nested(self, field: Field) -> bool:
        """Returns whether the field holds arrays, maps or structs."""

    def kind_of(self, sql: str) -> Kind | None:
        """Returns the expression's kind (number, truth, date or text), or None if it is invalid or of another type."""

    def is_condition(self, sql: str) -> bool:
        """Returns whether this expression is a boolean. Raises Spark's own error if it is invalid."""


def translate(sql: str, fields: Fields, exact: Collection[str], table: SparkTable | None) -> Term:
    """Returns the condition as a boolean term: for NumPy if `table` is None, and else with SQL for that table.

    The columns in `exact` are compared as exact text. Raises a ConfigError for an ambiguous date or a non-boolean.
    """
    syntax = parse(sql)
    translator = _Translator(syntax, fields, exact, table)
    try:
        operand = translator.operand(syntax.tree)
        with suppress(NeedsSparkError):
            return operand.read("truth")
    except UnreadableDateError as date:
        raise ConfigError(
            f"The condition {sql!r} has '{date}', which is not a date with one meaning. Write it as in "
            "'2024-01-31'. If it is a code, list its column under `exact_text`."
        ) from None
    except NeedsSparkError:
        if not table:
            raise
    raise ConfigError(f"The condition {sql!r} is not true or false. Compare it with a value.")


class _Translator:
    """The translator of one condition. A method named after a piece of SQL returns that piece's operand or term."""

    def __init__(
        self, syntax: Syntax, fields: Fields, exact: Collection[str], table: SparkTable | None
    ) -> None:
        self._syntax, self._fields, self._exact, self._table = syntax, fields, exact, table
        self._operands: dict[int, Operand | NeedsSparkError] = {}  # by the node's id

    def operand(self, node: Node) -> Operand:
        """Returns the node as an operand. Raises NeedsSparkError if it cannot be translated or left to Spark."""
        if id(node) not in self._operands:
            try:
                self._operands[id(node)] = self._node_to_operand(node)
            except NeedsSparkError as error:
                self._operands[id(node)] = self._left_to_spark(node) or error
        if isinstance(found := self._operands[id(node)], NeedsSparkError):
            raise found
        return found

    def _read(self, node: Node, view: View) -> Term:
        """Returns the node's term in this view. Raises NeedsSparkError if it has none."""
        return self.operand(node).read(view)

    def _node_to_operand(self, node: Node) -> Operand:
        if parts := mention_of(node):
            field = self._fields[parts]
            return operands.of_column(partial(self._column_term, field), field.column in self._exact)
        if literal := _as_literal(node):
            return operands.of_literal(literal)
        if call := _call(node):
            return self._function_call_operand(*call)
        match node:
            case exp.Paren():
                return self.operand(node.this)
            case exp.Null():
                return operands.NULL
            case exp.Case():
                return self._case_operand(node)
            case exp.Cast():
                return self._cast_operand(node.this, _cast_type_name(node.to), node.to.expressions)
            case exp.Add() | exp.Sub():
                return self._plus_or_minus_operand(node)
        is_predicate = isinstance(node, (*_PREDICATES, exp.Boolean))
        return of_term(self._predicate_term(node) if is_predicate else self._arithmetic_term(node))

    def _column_term(self, field: Field, view: View) -> Term:
        kind = KINDS[view]
        if self._table and view != "filled" and self._table.is_nested(field):
            raise NeedsSparkError(f"the nested column {field.column!r}")
        sql = f"CAST({self._table.view(field, view)} AS {SQL_TYPES[kind]})" if self._table else ""
        return Term(kind, sql, lambda records: records.view(field, view))

    def _predicate_term(self, node: Node) -> Term:
        term = self._plain_predicate(node)
        return terms.negation(term) if node.args.get("negate") else term

    def _plain_predicate(self, node: Node) -> Term:
        """Returns the term of a predicate, leaving out the NOT of a form such as `a NOT LIKE b`."""
        match node:
            case exp.Boolean():
                return constant("truth", float(node.this))
            case exp.And() | exp.Or():
                parts: Iterable[Any] = node.flatten(unnest=False)
                connect = terms.all_of if isinstance(node, exp.And) else terms.any_of
                return connect(*(self._read(each, "truth") for each in parts))
            case exp.Not():
                return terms.negation(self._read(node.this, "truth"))
            case exp.Is(expression=exp.Null()):
                return terms.is_null(self._read(node.this, "filled"))
            case exp.Is(expression=exp.Boolean()):
                sides = self._read(node.this, "truth"), self._plain_predicate(node.expression)
                return terms.coalesce(terms.compare("=", *sides), constant("truth", 0.0))
            case exp.EQ() | exp.LT() | exp.LTE() | exp.GT() | exp.GTE():
                return self._compare(_SYMBOLS[type(node)], node.this, node.expression)
            case exp.NEQ():
                return terms.negation(self._compare("=", node.this, node.expression))
            case exp.NullSafeEQ() | exp.NullSafeNEQ():
                test = operands.equal_or_both_null(self.operand(node.this), self.operand(node.expression))
                return test if isinstance(node, exp.NullSafeEQ) else terms.negation(test)
            case exp.Between() if not node.args.get("symmetric"):
                low, high = node.args["low"], node.args["high"]
                return terms.all_of(self._compare(">=", node.this, low), self._compare("<=", node.this, high))
            case exp.In() if node.expressions:
                return self._in_list_term(node.this, node.expressions)
            case exp.Like() | exp.ILike():
                return self._like_term(node, "\\")
            case exp.Escape(this=exp.Like() | exp.ILike()) if re.fullmatch("[^{}]", node.expression.name):
                test = self._like_term(node.this, node.expression.name)
                return terms.negation(test) if node.this.args.get("negate") else test
            case exp.RegexpLike():
                return functions.rlike(self._read(node.this, "text"), _pattern(node.expression, "RLIKE"))
        raise _needs_spark_error(node)

    def _arithmetic_term(self, node: Node) -> Term:
        number = partial(self._read, view="number")
        match node:
            case exp.Neg():
                return functions.negative(number(node.this))
            case exp.Mul():
                return functions.multiply(number(node.this), number(node.expression))
            case exp.Div():
                return functions.divide(number(node.this), number(node.expression))
            case exp.IntDiv():
                return functions.truncated(functions.divide(number(node.this), number(node.expression)))
            case exp.Mod():
                return self._remainder_term(node.this, node.expression)
            case exp.Interval() if (interval := _interval(node)) and not interval.months:
                return constant("number", interval.days)  # to compare with the days between two dates
        raise _needs_spark_error(node)

    def _compare(self, symbol: str, left: Node, right: Node) -> Term:
        return operands.compare(symbol, self.operand(left), self.operand(right))

    def _in_list_term(self, node: Node, options: Sequence[Node]) -> Term:
        subject, listed = self.operand(node), [self.operand(option) for option in options]
        view = operands.common_view([subject, *listed], is_equality=True)
        if view and all(_as_literal(option) or isinstance(option, exp.Null) for option in options):
            return terms.is_in(subject.read(view), [option.read(view) for option in listed])
        return terms.any_of(*(operands.compare("=", subject, option) for option in listed))

    def _like_term(self, node: Node, escape: str) -> Term:
        text, patterns = self._read(node.this, "text"), [node.expression]
        if isinstance(node.expression, (exp.Any, exp.All)):
            listed = node.expression.this
            patterns = listed.expressions if isinstance(listed, exp.Tuple) else [listed.unnest()]
        ignores_case = isinstance(node, exp.ILike)
        tests = [functions.like(text, _pattern(each, "LIKE"), escape, ignores_case) for each in patterns]
        # The caller negates the result, and `a NOT LIKE ANY (...)` means `NOT a LIKE ALL (...)`.
        is_all = isinstance(node.expression, exp.All) != bool(node.args.get("negate"))
        return terms.all_of(*tests) if is_all else terms.any_of(*tests)

    def _remainder_term(self, dividend: Node, divisor: Node) -> Term:
        term = functions.remainder(self._read(dividend, "number"), self._read(divisor, "number"))
        if mention_of(dividend) and 0 < (whole := _as_integer(divisor) or 0) < 10**15:
            return terms.coalesce(functions.long_remainder(self._read(dividend, "text"), whole), term)
        return term

    def _plus_or_minus_operand(self, node: Node) -> Operand:
        start, step, is_minus = node.this, node.expression, isinstance(node, exp.Sub)
        if not is_minus and _interval(start):  # as in INTERVAL 1 DAY + opened
            start, step = step, start
        interval = None if _interval(start) else _interval(step)
        if interval and (interval.months or self.operand(start).kind != "number"):
            months, days = (constant("number", -count if is_minus else count) for count in interval)
            moved_by_months = functions.months_later(self._read(start, "date"), months)
            return of_term(functions.days_later(moved_by_months, days))
        return operands.plus_or_minus(self.operand(node.this), self.operand(node.expression), is_minus)

    def _case_operand(self, node: exp.Case) -> Operand:
        branches = node.args["ifs"]
        tests = [
            self._compare("=", node.this, branch.this) if node.this else self._read(branch.this, "truth")
            for branch in branches
        ]
        results = [self.operand(branch.args["true"]) for branch in branches]
        default = self.operand(node.args["default"]) if node.args.get("default") else operands.NULL
        return _choice_by(tests, [*results, default])

    def _cast_operand(self, node: Node, name: str, parameters: Sequence[Node] = ()) -> Operand:
        operand = self.operand(node)
        if name in ("bigint", "double") and (mention_of(node) or operand.kind == "date"):
            # As such a number, a timestamp is its seconds since 1970.
            number = [] if operand.kind else [operand.read("number")]
            operand = of_term(terms.coalesce(*number, functions.unix_seconds(operand.read("date"))))
        if name in _WHOLE_TYPES:
            return of_term(functions.truncated(operand.read("number"), name, _WHOLE_TYPES[name]))
        if name == "decimal":
            digits = int(parameters[0].name) if parameters else 10
            decimals = int(parameters[1].name) if len(parameters) > 1 else 0
            rounded = functions.rounded(operand.read("number"), decimals)
            return of_term(functions.below(10.0 ** (digits - decimals), rounded))
        if name == "boolean" and (operand.kind == "number" or _as_integer(node) is not None):
            return of_term(functions.number_to_truth(operand.read("number")))
        if name == "date":
            return of_term(functions.start_of_day(operand.read("period")))
        if name not in _CAST_VIEWS:
            raise NeedsSparkError(f"a cast to {name.upper()}")
        return of_term(operand.read(_CAST_VIEWS[name]))

    def _function_call_operand(self, name: str, arguments: Sequence[Node]) -> Operand:
        if function := FUNCTIONS.get((name, len(arguments))):
            return of_term(function.apply(*map(self._read, arguments, function.views)))
        match name, arguments:
            case _, [value] if name in _CAST_FUNCTIONS:
                return self._cast_operand(value, name)
            case ("coalesce", [_, *_]) | ("nvl" | "ifnull", [_, _]):
                return operands.choice(list(map(self.operand, arguments)), terms.coalesce)
            case "least" | "greatest", [_, _, *_]:
                return operands.choice(list(map(self.operand, arguments)), partial(terms.extreme, name))
            case "if", [test, then, otherwise]:
                return _choice_by([self._read(test, "truth")], [self.operand(then), self.operand(otherwise)])
            case "nullif", [value, other]:
                return _choice_by([self._compare("=", value, other)], [operands.NULL, self.operand(value)])
            case "isnull" | "isnotnull", [value]:
                term = terms.is_null(self._read(value, "filled"))
                return of_term(term if name == "isnull" else terms.negation(term))
            case "isnan", [value]:  # a NaN is read as null
                return of_term(terms.is_null(self._read(value, "number")))
            case "concat", [_, *_]:
                return of_term(functions.concatenate(*(self._read(each, "text") for each in arguments)))
            case "mod", [dividend, divisor]:
                return of_term(self._remainder_term(dividend, divisor))
            case "regexp_like", [text, pattern]:
                return of_term(functions.rlike(self._read(text, "text"), _pattern(pattern, name)))
            case "round", [value]:
                return of_term(functions.rounded(self._read(value, "number"), 0))
            case "round", [value, places] if (count := _as_integer(places)) is not None and abs(count) < 40:
                return of_term(functions.rounded(self._read(value, "number"), count))
            case "to_date" | "try_to_date" | "to_timestamp" | "try_to_timestamp", [text, date_format]:
                term = self._parsed_date_term(self._read(text, "text"), _pattern(date_format, name))
                return of_term(functions.start_of_day(term) if name.endswith("date") else term)
        raise NeedsSparkError(f"the function {name}")

    def _parsed_date_term(self, text: Term, date_format: str) -> Term:
        try:
            return functions.date_in_format(text, date_format)
        except NeedsSparkError:
            if not self._table:
                raise
        own = _spark_term("date", f"try_to_timestamp({text.sql}, {terms.quoted(date_format)})")
        return terms.coalesce(own, functions.date_in_format(text, "yyyy-MM-dd"))

    # The parts that only Spark can run

    def _left_to_spark(self, node: Node) -> Operand | None:
        """Returns an operand that runs the node's SQL as written, or None without Spark or for an unsupported type."""
        if not self._table or not (span := self._syntax.span(node)):
            return None
        sql = f"({self._syntax.edited(span, list(self._edits_inside(node)))})"
        if node is self._syntax.tree:
            kind: Kind | None = "truth" if self._table.is_condition(sql) else None
        else:
            kind = self._table.kind_of(sql)
        return of_term(_spark_term(kind, sql)) if kind else None

    def _edits_inside(self, node: Node) -> Iterator[Edit]:
        """Yields the edits that put translated SQL in the place of the columns and conditions inside the node."""
        assert self._table
        for child in node.iter_expressions():
            if parts := mention_of(child):
                names = child.parts  # type: ignore[attr-defined]
                sql = self._table.view(self._fields[parts], self._view_for_spark(child))
                yield Edit(names[0].meta["start"], names[-1].meta["end"] + 1, sql)
            elif edit := self._edit_if_predicate(child):
                yield edit
            elif not isinstance(child, exp.Select):
                yield from self._edits_inside(child)

    def _edit_if_predicate(self, node: Node) -> Edit | None:
        if isinstance(node, _PREDICATES) and (span := self._syntax.span(node)):
            with suppress(NeedsSparkError):
                return Edit(*span, self._read(node, "truth").sql)
        return None

    def _view_for_spark(self, node: Node) -> View:
        """Returns the view in which to read a column inside a part that is left to Spark, judging by its context."""
        parent = node.parent
        assert isinstance(parent, Node)
        name, arguments = _call(parent) or ("", [])
        if isinstance(parent, exp.Paren) or name in ("coalesce", "nvl", "ifnull", "least", "greatest"):
            return self._view_for_spark(parent) if parent.parent else "truth"
        if name:
            position = next(at for at, argument in enumerate(arguments) if argument is node)
            function = FUNCTIONS.get((name, len(arguments)))
            views = function.views if function else SPARK_VIEWS.get(name, ())
            return views[position] if position < len(views) else "own"
        beside = list(parent.iter_expressions())
        match parent:
            case exp.Connector() | exp.Not():
                return "truth"
            case exp.If(parent=exp.Case(this=None)) if parent.this is node:
                return "truth"
            case _ if isinstance(parent, _ARITHMETIC):
                return "number"
            case exp.Add() | exp.Sub() if any(isinstance(each, exp.Interval) for each in beside):
                return "date"
            case exp.Predicate() if any(each.is_number or isinstance(each, _ARITHMETIC) for each in beside):
                return "number"
            case exp.Like() | exp.ILike() | exp.RegexpLike():
                return "text"
            case exp.Extract():
                return "period"
        return "own"


def _choice_by(tests: Sequence[Term], options: Sequence[Operand]) -> Operand:
    """Returns the operand of a CASE: the option of the first test that is true, or else the last option."""
    return operands.choice(options, lambda *results: terms.case_when(tests, results))


def _call(node: Node) -> tuple[str, list[Node]] | None:
    """Returns the name and the arguments if the node is a function call, in whichever syntax, and otherwise None."""
    if name := function_name(node):
        return name, node.expressions
    match node:
        case exp.CurrentDate() | exp.CurrentTimestamp() if not node.this:
            return "current_date" if isinstance(node, exp.CurrentDate) else "now", []
        case exp.DPipe():
            return "concat", [node.this, node.expression]
        case exp.Substring():
            return "substr", [node.args[key] for key in ("this", "start", "length") if node.args.get(key)]
        case exp.Trim() if not node.expression:
            side = node.args.get("position") or ""
            return {"LEADING": "ltrim", "TRAILING": "rtrim"}.get(side, "trim"), [node.this]
        case exp.Extract() if (unit := node.name.lower()) in _EXTRACT_UNITS:
            return unit, [node.expression]
    return None


def _as_literal(node: Node) -> Literal | None:
    if isinstance(node, exp.Literal):
        return Literal(node.name, node.is_string)
    if isinstance(node, exp.Neg) and isinstance(node.this, exp.Literal) and node.this.is_number:
        return Literal(f"-{node.this.name}", False)
    return None


def _as_integer(node: Node) -> int | None:
    literal = _as_literal(node)
    return int(literal.text) if literal and re.fullmatch("-?[0-9]+", literal.text) else None


def _pattern(node: Node, operator: str) -> str:
    """Returns the text of a string literal. Raises NeedsSparkError for any other node."""
    if not (isinstance(node, exp.Literal) and node.is_string):
        raise NeedsSparkError(f"{operator} with a pattern that is not written in the condition")
    return node.name


class _Interval(NamedTuple):
    months: float
    days: float


def _interval(node: Node) -> _Interval | None:
    """Returns the length of an interval literal, or None if the node is not one."""
    if isinstance(node, exp.Add):  # as in INTERVAL 1 YEAR 6 MONTHS
        first, second = _interval(node.this), _interval(node.expression)
        return _Interval(first.months + second.months, first.days + second.days) if first and second else None
    if not isinstance(node, exp.Interval) or (count := _as_integer(node.this)) is None:
        return None
    unit = node.text("unit").lower().removesuffix("s")
    if unit not in _MONTHS_IN and unit not in _DAYS_IN:
        return None
    return _Interval(float(count * _MONTHS_IN.get(unit, 0)), float(count * _DAYS_IN.get(unit, 0)))


def _cast_type_name(data_type: exp.DataType) -> str:
    name = data_type.this.name.lower()
    return "timestamp" if name.startswith("timestamp") else "string" if name in ("text", "varchar") else name


def _needs_spark_error(node: Node) -> NeedsSparkError:
    if isinstance(node, exp.Func):
        return NeedsSparkError(f"the function {node.sql_name().lower()}")
    written = node.sql("spark", normalize_functions=False).replace("spark function ", "")
    return NeedsSparkError(f"`{written}`")


def _spark_term(kind: Kind, sql: str) -> Term:
    """Returns a term for SQL that only Spark can run. An error on a cell gives null, as with ANSI mode off."""

    def compute(records: Records) -> NoReturn:
        raise AssertionError("A condition that was translated for Spark is never computed here.")

    # Spark has no try(), but try_to_binary turns any error below it into null.
    tried = f"string(try_to_binary(string({sql}), 'utf-8'))"
    value = f"try_cast({tried} AS {SQL_TYPES[kind]})"
    return Term(kind, f"nanvl({value}, NULL)" if kind == "number" else value, compute, kind == "number")
