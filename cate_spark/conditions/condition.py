"""The `Condition` class: a Spark SQL predicate from the config, such as `age >= 18`, bound to a table's columns.

The modules that import sqlglot are loaded on first use, so that a worker with no condition never pays for it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from cate_spark.conditions.views import Field, Mention, Records
from cate_spark.config.names import match_names
from cate_spark.errors import ConfigError, DataError, did_you_mean

if TYPE_CHECKING:
    from cate_spark.conditions.terms import Term
    from cate_spark.conditions.translation import SparkTable


class Condition:
    """A Spark SQL condition over a table whose column names are `columns`.

    `names` are the columns that it reads, as the table spells them. `missing` are the names that it reads and
    the table lacks. A condition with invalid syntax raises a ConfigError.
    """

    def __init__(self, sql: str, columns: Sequence[str]) -> None:
        from cate_spark.conditions.syntax import parse

        self.sql = sql
        self._columns = tuple(columns)
        fields = {parts: _find_field(parts, self._columns) for parts in parse(sql).mentions}
        self._fields = tuple((parts, field) for parts, field in fields.items() if field)
        self.names = list(dict.fromkeys(field.column for _, field in self._fields))
        self.missing = [".".join(parts) for parts, field in fields.items() if not field]

    def evaluate(self, cells: Mapping[str, pa.Array], size: int, exact: Collection[str]) -> np.ndarray:
        """Returns whether the condition is true for each of `size` records, without Spark. Null is false.

        `cells` has a column for each of `names`, and `exact` names the columns to compare as text (`042` is not `42`).
        A condition that needs Spark raises a ConfigError, even for no records.
        """
        self._raise_if_any_absent([*self.missing, *(name for name in self.names if name not in cells)])
        term = _numpy_term(self.sql, self._fields, self._exact_text_columns(exact))
        with np.errstate(all="ignore"):
            return term.compute(Records(cells, size)) == 1

    def for_one_record(self, exact: Collection[str], where: str) -> Callable[[Records], bool]:
        """Returns a function that says whether the condition is true for a single record, which `where` names."""
        self._raise_if_any_absent(self.missing, where)
        compute = _numpy_term(self.sql, self._fields, self._exact_text_columns(exact)).compute

        def is_true(record: Records) -> bool:
            with np.errstate(all="ignore"):
                return bool(compute(record)[0] == 1)

        return is_true

    def require_columns(self) -> None:
        """Raises a DataError if the table lacks a column that the condition reads."""
        self._raise_if_any_absent(self.missing)

    def needs_spark(self, exact: Collection[str]) -> bool:
        """Returns whether only Spark can evaluate the condition. Raises a DataError if a column is missing."""
        self.require_columns()
        try:
            _numpy_term(self.sql, self._fields, self._exact_text_columns(exact))
        except ConfigError:
            return True
        return False

    def to_spark_sql(self, table: SparkTable, exact: Collection[str]) -> str:
        """Returns the SQL that Spark runs for this condition. `table` supplies the SQL that reads each column."""
        from cate_spark.conditions.translation import translate

        self.require_columns()
        return translate(self.sql, dict(self._fields), self._exact_text_columns(exact), table).sql

    def _exact_text_columns(self, exact: Collection[str]) -> frozenset[str]:
        return frozenset(match_names(exact, self.names).values()) if exact else frozenset()

    def _raise_if_any_absent(self, absent: Sequence[str], where: str = "the table") -> None:
        if absent:
            others = [name for name in self._columns if name not in absent]
            hint = did_you_mean(absent[0], others) or " Text goes in 'quotes', odd names in `backticks`."
            raise DataError(
                f"The condition {self.sql!r} needs a column {absent[0]!r}, which {where} lacks.{hint}"
            )


def _find_field(parts: Mention, columns: Sequence[str]) -> Field | None:
    """Returns what `bureau.score` names: a column of that name, else a field of the struct `bureau`, else None."""
    for count in range(len(parts), 0, -1):
        name = ".".join(parts[:count])
        if found := match_names([name], columns):
            return Field(found[name], parts[count:])
    return None


@lru_cache(maxsize=1024)
def _numpy_term(sql: str, fields: tuple[tuple[Mention, Field], ...], exact: frozenset[str]) -> Term:
    """Returns the condition's translation for NumPy. Raises a ConfigError if a part of it needs Spark."""
    from cate_spark.conditions.terms import NeedsSparkError
    from cate_spark.conditions.translation import translate

    try:
        return translate(sql, dict(fields), exact, None)
    except NeedsSparkError as part:
        raise ConfigError(
            f"The condition {sql!r} cannot run without Spark, because it uses {part}. If it is valid Spark SQL, "
            "it still works in `score`. To use it here too, rewrite it with the functions in "
            "docs/reference/conditions.md."
        ) from None
