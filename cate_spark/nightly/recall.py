"""Recalling a closed record: reading its cells (input values) back from the `records/` table of an earlier run.

A night needs that for a final record whose answer is corrected, or which comes again changed and without its data. It
cannot know which those are before it has scored, so it then reads just their rows, and scores once more. A row is out
of date, and is not recalled, if a later run scored its record without keeping it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cate_spark.arrays import Ints
from cate_spark.config.spec import KEPT_COLUMNS, RUN_COLUMNS
from cate_spark.data.cell_tables import flat, is_not_null, is_true
from cate_spark.data.ids import hash_buckets, id_keys, key_hashes
from cate_spark.ledger.orders import day_number
from cate_spark.ledger.runs import PREDICTIONS, RECORDS, PublishedRun
from cate_spark.ledger.state import as_dates, open_rows
from cate_spark.model.model import PROVISIONAL, STATUSES
from cate_spark.storage.blobs import Blobs, scatter
from cate_spark.storage.locations import TableFile

RECALLED = "recalled"  # the label of blobs that have rows of the `open` table, and these two columns
SEQUENCE = "sequence"  # the place of a row's run among the runs, from the oldest
IS_KEPT = "is_kept"  # false for a row with no cells, which only says that its run scored the record


class WantedRecord(NamedTuple):
    key: str
    since: (
        int  # the day of its latest order or earlier correction, before which its kept cells are out of date
    )
    period: int  # the first day of its latest review period


class _Source(NamedTuple):
    sequence: int
    day: int
    products: Mapping[str, Any]  # as in its run's config
    table: str  # RECORDS or PREDICTIONS
    keeps_records: bool  # whether its run has both tables


@dataclass(frozen=True, eq=False)
class Recall:
    """The records to recall, and the files that may have them."""

    wanted: pa.Table  # with the fields of WantedRecord
    files: list[TableFile]
    sources: Mapping[str, _Source]  # by the file's URL

    @classmethod
    def of(cls, wanted: Iterable[WantedRecord], runs: Iterable[PublishedRun]) -> Recall:
        """Returns the search for these records among the runs, which come oldest first."""
        table = pa.table(list(zip(*wanted, strict=True)), WantedRecord._fields)
        hashes, since = key_hashes(flat(table["key"])), table["since"].to_numpy()
        files, sources = list[TableFile](), dict[str, _Source]()
        for sequence, run in enumerate(runs):
            day = day_number(date.fromisoformat(run.run_date))
            if not (run.manifest and (since <= day).any()):
                continue
            products, rows = run.manifest["config"]["products"], run.manifest["rows"]
            # A run's predictions matter only after a run that has a row for them to outdate.
            for name in [PREDICTIONS] * bool(files) + [RECORDS] * bool(rows.get(RECORDS)):
                own = run.files_with(name, hashes[since <= day])
                source = _Source(sequence, day, products, name, RECORDS in rows)
                files, sources = files + own, sources | {file.url: source for file in own}
        return cls(table, files, sources)

    def to_buckets(self, files: Iterator[TableFile], buckets: int) -> Blobs:
        """Yields the wanted records' rows of these files, as blobs for this number of buckets."""
        tables = filter(len, map(self._read, files))
        return scatter(
            RECALLED, ((each, hash_buckets(key_hashes(flat(each["key"])), buckets)) for each in tables)
        )

    def _read(self, file: TableFile) -> pa.Table:
        source = self.sources[file.url]
        parquet = pq.ParquetFile(pa.BufferReader(file.read()))
        rows = parquet.read(use_threads=False) if source.table == RECORDS else _not_kept(parquet, source)
        wanted = self.wanted.filter(pc.field("since") <= source.day)
        place = pc.index_in(id_keys(flat(rows[0])), flat(wanted["key"]))
        rows, wanted = rows.filter(place.is_valid()), wanted.take(place.drop_null())
        names = (name for name in rows.column_names[1:] if name not in (*KEPT_COLUMNS, *RUN_COLUMNS))
        cells = {name: flat(rows[name]) for name in names}
        arrived = as_dates(wanted["period"].to_numpy().astype(np.int32))
        table = open_rows(
            flat(wanted["key"]), flat(rows[0]), arrived, cells, _empty_flags(cells, source.products)
        )
        table = table.append_column(IS_KEPT, pa.repeat(source.table == RECORDS, len(table)))
        return table.append_column(SEQUENCE, pa.repeat(source.sequence, len(table)))


def latest_rows(recalled: pa.Table) -> pa.Table:
    """Returns each record's row from the latest run among these, if that run kept it, as a row of the `open` table."""
    recalled = recalled.sort_by([(SEQUENCE, "descending")])
    records: Ints = flat(recalled["key"]).dictionary_encode().indices.to_numpy()
    latest = recalled.take(np.unique(records, return_index=True)[1])
    return latest.filter(latest[IS_KEPT]).drop_columns([IS_KEPT, SEQUENCE])


def _not_kept(predictions: pq.ParquetFile, source: _Source) -> pa.Table:
    """Returns the ids of the records that a run scored and did not keep. No run keeps a provisional record."""
    rows = predictions.read([predictions.schema_arrow.names[0], "status"], use_threads=False)
    is_provisional = pc.field("status").cast(pa.string()) == STATUSES[PROVISIONAL]
    return (rows.filter(is_provisional) if source.keeps_records else rows).select([0])


def _empty_flags(cells: Mapping[str, pa.Array], products: Mapping[str, Any]) -> dict[str, pa.Array]:
    """Returns which cells are known to be empty: the null ones, but for those of a product that returned no data."""
    is_hit = defaultdict[str, Any](bool)
    for name, source in products.items():
        while source.get("backs_up"):
            source = products[source["backs_up"]]
        status = cells.get(f"{name}_status")
        for column in source["columns"]:
            is_hit[column] |= status is not None and is_true(pc.equal(status.cast(pa.string()), "hit"))
    return {
        name: pa.array(~is_not_null(own) & is_hit.get(name, True))
        for name, own in cells.items()
        if own.null_count
    }
