"""The user's table of outcomes, checked, with one row for each id."""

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
    location: str
    frame: DataFrame  # `key`, and a column for each of `labels`
    labels: tuple[str, ...]
    ids: int

    @classmethod
    def read(cls, source: Source, spec: Spec, optional: Mapping[str, str]) -> Outcomes:
        """Reads the label as `label`, and those of the `optional` columns that are there, by their labels."""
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
        columns = {label: table.column(name) for label, name in wanted.items() if name in table.names}
        filled = {label: F.when(F.trim(c.cast("string")) != "", c) for label, c in columns.items()}
        label = _comparable(filled.get("label", F.lit(None)), spec.label in spec.exact_text)
        rows = table.frame.where(F.col("problem").isNull() | ~F.col("problem").isin(TOTALS, FOOTNOTE))
        by_id = rows.groupBy(id_key(table, spec.id).alias("key")).agg(
            *(F.max(column).alias(_PREFIX + label) for label, column in filled.items()),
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

    def column(self, label: str) -> Column:
        return F.col(_PREFIX + label)

    def joined_to(self, records: DataFrame) -> DataFrame:
        """Adds `has_outcome_row`. Where both have a column, the record's own value wins."""
        joined = records.join(self.frame.withColumn("has_outcome_row", F.lit(True)), "key", "left")
        types, merged = dict(joined.dtypes), {}
        for label in self.labels:
            sides = [name for name in (label, _PREFIX + label) if name in types]
            is_alike = len({types[name] for name in sides}) == 1
            merged[label] = F.coalesce(
                *(F.col(name) if is_alike else F.col(name).cast("string") for name in sides)
            )
        return joined.withColumns(merged).drop(*(_PREFIX + label for label in self.labels))

    def notes_on_matching(self, matched: int) -> list[str]:
        if self.ids and not matched:
            raise DataError(
                f"None of the {self.ids:,} ids in {self.location} is in the runs. "
                "Spell them as the incoming tables did, leading zeros included."
            )
        unmatched = self.ids - matched
        return [f"No record matches {unmatched:,} of the {self.ids:,} ids in {self.location}."] * bool(
            unmatched
        )


def _comparable(label: Column, exact: bool) -> Column:
    """Text in which 1 and 1.0 are alike, and so are Bad and bad."""
    text = F.trim(label.cast("string"))
    return text if exact else F.regexp_replace(F.lower(text), r"\.0+$", "")
