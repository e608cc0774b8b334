"""The passes over a history's usable rows, which reach Python workers as a night's rows do.

A row's draw is a seeded hash of its id, or else of its values. Where the workers can tell by themselves which rows are
usable and what their draws are, they parse the files. Otherwise Spark reads the rows, and passes them on.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cate_spark.config.spec import Spec
from cate_spark.data.history import Rows
from cate_spark.data.ids import id_keys, seeded_hashes
from cate_spark.readers.file_table import ColumnRequest, FileTable, RowBlock
from cate_spark.spark.batches import Batches, after_all_input, map_packed
from cate_spark.spark.runner import map_file_rows
from cate_spark.spark.tables import Table, id_key

_HASHED_COLUMNS = 256


@dataclass(frozen=True)
class HistoryRows:
    """A history's rows. Those that cannot be read, or whose id is empty, are left out of every pass."""

    spec: Spec
    table: Table  # its frame holds just the usable rows
    request: ColumnRequest  # of the table's columns
    files: FileTable | None  # None unless the usable rows are all the readable rows of these files

    def map(
        self,
        work: Callable[[Rows], Batches],
        schema: str,
        columns: Collection[str],
        draws: bool,
        flags: Collection[str] = (),
        hint: Column | None = None,
    ) -> DataFrame:
        """Returns what `work` yields from each task's cells of these columns. Draws are zero unless asked for.

        `flags` names booleans in the frame to add to the cells. `work` has no use for rows that fail the `hint`.
        """
        id_name = self.spec.id if self.spec.id in self.table.names else None
        if self.files and not flags and (id_name or not draws):
            names = [name for name in self.table.names if name in columns or name == id_name]
            selection = self.files.select(replace(self.request, names=names))
            seed = self.spec.seed if draws else None
            spark = self.table.frame.sparkSession
            return map_file_rows(
                spark, self.files, selection, lambda blocks: work(_usable(blocks, id_name, seed)), schema
            )

        frame = self.table.frame.withColumn("draw", F.lit(0).cast("long"))
        frame = _with_draws(self.table, self.spec) if draws else frame
        labels = {name: f"c{index}" for index, name in enumerate(self.table.names) if name in columns}
        labels |= {flag: flag for flag in flags}

        def run(batches: Batches) -> Batches:
            cells = (
                ({name: b[label] for name, label in labels.items()}, b["draw"].to_numpy()) for b in batches
            )
            return after_all_input(work(cells))

        frame = frame if hint is None else frame.where(hint)
        return map_packed(frame.select(*labels.values(), "draw"), run, schema)


def _usable(blocks: Iterator[RowBlock], id_name: str | None, seed: int | None) -> Rows:
    """Yields the cells and the draws of the rows that are readable and have an id. With no `seed`, draws are zero."""
    for block in blocks:
        cells, is_usable = block.cells, block.problems.is_null()
        if id_name:
            keys = id_keys(cells[id_name])
            is_usable = pc.and_(is_usable, keys.is_valid())
        if is_usable.false_count:
            cells = {name: column.filter(is_usable) for name, column in cells.items()}
        if size := is_usable.true_count:
            yield (
                cells,
                np.zeros(size, np.int64) if seed is None else seeded_hashes(keys.filter(is_usable), seed),
            )


def _with_draws(table: Table, spec: Spec) -> DataFrame:
    """Returns the frame with `draw`: a hash of the id, or else of the row's values and its rank among equal rows."""
    if spec.id and spec.id in table.names:
        draw = F.xxhash64(id_key(table, spec.id), F.lit(spec.seed))
        return table.frame.withColumn("draw", draw)
    hashed = []
    for name, field in zip(table.names[:_HASHED_COLUMNS], table.frame.schema.fields, strict=False):
        if name in (spec.weight, *spec.audit_only):  # neither may change which rows are sampled
            continue
        # 7, 7.0 and "7" hash alike, and so do all kinds of empty.
        is_number = isinstance(field.dataType, T.NumericType | T.BooleanType)
        text = F.lower(F.trim(F.col(field.name).cast("string")))
        may_be_number = is_number or field.dataType == T.StringType()
        number = F.expr(f"try_cast({field.name} AS DOUBLE)") if may_be_number else F.lit(None)
        hashed.append(F.coalesce(number, F.lit(float("nan"))))
        hashed += [] if is_number else [F.when(number.isNull() & (text != ""), text)]
    rank = F.row_number().over(Window.partitionBy("draw").orderBy("draw"))
    frame = table.frame.withColumn("draw", F.xxhash64(*hashed))
    return frame.withColumn("draw", F.xxhash64("draw", rank, F.lit(spec.seed)))
