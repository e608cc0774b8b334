"""The user's table of outcomes, such as which loans defaulted: its checks, and its join to the scored records."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from cate_spark.config.names import match_names, require_names
from cate_spark.config.spec import Spec
from cate_spark.errors import ConfigError, DataError
from cate_spark.readers.layout import FOOTNOTE, TOTALS
from cate_spark.readers.parts import text_roles
from cate_spark.spark.tables import Source, id_key

_PREFIX = "outcome_"


@dataclass(frozen=True)
class Outcomes:
    """A table of outcomes, reduced to one row for each id."""

    location: str
    frame: DataFrame  # the id's `key`, and the column `outcome_<alias>` for each of `aliases`
    aliases: tuple[str, ...]
    ids: int  # how many

    @classmethod
    def read(cls, source: Source, spec: Spec, optional: Mapping[str, str]) -> Outcomes:
        """Returns the outcomes. Raises DataError if a row cannot be read, or an id has two different labels.

        The label takes the alias `label`. `optional` gives the names of more columns to read if present, by alias.
        """
        if not spec.id:
            raise ConfigError(
                "The runs have no `id`, so no outcome can be matched to a record. Set `id`, and retrain."
            )
        has_score = bool(spec.score_column and match_names([spec.score_column], source.columns))
        if not (spec.label or has_score):
            raise ConfigError(f"Name the outcome's column in {source.location}, as in --set label=defaulted.")
        needed = [spec.id, spec.label] if spec.label and not has_score else [spec.id]
        require_names(needed, source.columns, source.location)
        wanted = {**optional, **({"label": spec.label} if spec.label else {})}
        names = list(dict.fromkeys([spec.id, *wanted.values()]))
        table = source.read(names, [spec.id], roles=text_roles(spec.categories, spec.exact_text))
        columns = {alias: table.column(name) for alias, name in wanted.items() if name in table.names}
        filled = {alias: F.when(F.trim(c.cast("string")) != "", c) for alias, c in columns.items()}
        label = _comparable(filled.get("label", F.lit(None)), spec.label in spec.exact_text)
        rows = table.frame.where(F.col("problem").isNull() | ~F.col("problem").isin(TOTALS, FOOTNOTE))
        by_id = rows.groupBy(id_key(table, spec.id).alias("key")).agg(
            *(F.max(column).alias(_PREFIX + alias) for alias, column in filled.items()),
            (F.min(label) != F.max(label)).alias("conflicts"),
            F.min("problem").alias("problem"),
        )
        conflict = F.when(F.col("conflicts"), F.col("key"))
        ids, problem, conflicts, example = by_id.agg(
            F.count("key"), F.min("problem"), F.count(conflict), F.min(conflict)
        ).collect()[0]
        if problem:
            raise DataError(f"{source.location}: {problem}. Correct that row of the outcomes.")
        if conflicts:
            raise DataError(
                f"{source.location} gives more than one {spec.label!r} for {conflicts:,} of its ids, such as "
                f"{example!r}. Keep one row for each id: the outcome at the end of its performance window."
            )
        return cls(source.location, by_id.drop("conflicts", "problem"), tuple(columns), ids)

    @property
    def label(self) -> Column:
        return F.col(_PREFIX + "label")

    def joined_to(self, records: DataFrame) -> DataFrame:
        """Returns the records with these columns and `has_outcome_row`. Where both have a value, the record's wins."""
        joined = records.join(self.frame.withColumn("has_outcome_row", F.lit(True)), "key", "left")
        types, merged = dict(joined.dtypes), {}
        for alias in self.aliases:
            sides = [name for name in (alias, _PREFIX + alias) if name in types]
            is_alike = len({types[name] for name in sides}) == 1
            columns = (F.col(name) if is_alike else F.col(name).cast("string") for name in sides)
            merged[alias] = F.coalesce(*columns)
        return joined.withColumns(merged).drop(*(_PREFIX + alias for alias in self.aliases))

    def notes_on_matching(self, matched: int) -> list[str]:
        """Returns a note if some ids matched no record, given how many did. Raises DataError if none did."""
        if self.ids and not matched:
            raise DataError(
                f"None of the {self.ids:,} ids in {self.location} is in the runs. "
                "Spell them as the incoming tables did, leading zeros included."
            )
        if unmatched := self.ids - matched:
            return [f"No record matches {unmatched:,} of the {self.ids:,} ids in {self.location}."]
        return []


def _comparable(label: Column, exact: bool) -> Column:
    """Returns the label as text in which, unless it is `exact`, 1 and 1.0 are alike and so are Bad and bad."""
    text = F.trim(label.cast("string"))
    return text if exact else F.regexp_replace(F.lower(text), r"\.0+$", "")
