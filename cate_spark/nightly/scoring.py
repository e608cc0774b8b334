"""A night's flow of data: every table goes to its buckets, each bucket is scored, and its files are stored."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cate_spark.data.cell_tables import flat
from cate_spark.errors import CateError
from cate_spark.ledger.cap import share_out
from cate_spark.ledger.runner import Dataset, Runner
from cate_spark.ledger.similar_ids import SimilarIds
from cate_spark.ledger.state import OPEN, STATE
from cate_spark.nightly.answer_routing import answers_to_buckets, to_their_records
from cate_spark.nightly.answer_tables import AnswerTables
from cate_spark.nightly.bucket_work import BucketWorker, finish_drafts
from cate_spark.nightly.buckets import choose_buckets
from cate_spark.nightly.incoming import IncomingRows
from cate_spark.nightly.ledger_files import LedgerFiles
from cate_spark.nightly.outputs import ABSENT
from cate_spark.nightly.platform import Platform
from cate_spark.nightly.receipts import DRAFT, StoredBuckets
from cate_spark.readers.file_table import FileTable, InputTable
from cate_spark.storage.blobs import Blobs, to_blob, unpack
from cate_spark.storage.folder import Folder
from cate_spark.storage.locations import TableFile

# Roughly the bytes that a worker holds for a cell, for a record's results, and for an order.
_CELL_BYTES, _RECORD_BYTES, _ORDER_BYTES = 8, 100, 200
_DIRECTORY_SHARE = 0.25  # of the memory that the whole state needs


@dataclass(frozen=True, eq=False)
class NightInputs:
    incoming: InputTable
    layout: IncomingRows
    answers: AnswerTables
    ledger: Mapping[str, LedgerFiles]  # the STATE and the OPEN records, where there are any
    orders_a_record: float  # as the model expects

    @property
    def tables(self) -> list[InputTable]:
        return [self.incoming, *(each.table for each in self.answers.tables)]

    @property
    def ledger_buckets(self) -> int:
        return self.ledger[STATE].buckets if STATE in self.ledger else 0

    def load(self) -> int:
        """Returns about how many bytes the workers need for all buckets together."""
        rows = self.incoming.estimated_rows()
        stored = {name: each.decoded_bytes for name, each in self.ledger.items()}
        # Tonight's records are often those that have the orders, so the two are not added up.
        orders = max(rows * self.orders_a_record * _ORDER_BYTES, stored.get(STATE, 0))
        incoming = rows * (len(self.layout.selection.types) * _CELL_BYTES + _RECORD_BYTES)
        return int(incoming + orders + stored.get(OPEN, 0) + self.answer_load())

    def answer_load(self) -> int:
        """Returns the part of the `load` that the responses and the vendor files make up."""
        return _CELL_BYTES * sum(each.estimated_cells for each in self.answers.tables)


class NightScorer:
    """Scores a night's inputs into files under a scratch folder."""

    def __init__(
        self, platform: Platform, inputs: NightInputs, has_spark_conditions: bool, scratch: Folder
    ) -> None:
        self._inputs, self._folders = inputs, (scratch / str(number) for number in count())
        self._platform = platform
        self._buckets = choose_buckets(
            inputs.load(), inputs.ledger_buckets, platform.min_buckets, platform.cores
        )
        has_catalog_table = not all(isinstance(table, FileTable) for table in inputs.tables)
        self._runner: Runner = platform.runner(
            scratch, self._buckets > 1 or has_catalog_table or has_spark_conditions
        )
        self._blobs = [self._incoming(), *self._ledger(), *self._answers()]

    def score(self, worker: BucketWorker) -> StoredBuckets:
        """Returns each bucket's finished files or, under a cap, its draft."""
        runner, blobs, conditions = self._runner, self._blobs, worker.step.conditions
        if conditions.by_spark:
            cells = runner.shuffle(blobs, self._buckets, worker.condition_inputs)
            blobs = [
                *blobs,
                runner.answer_conditions(
                    cells, worker.condition_schema, conditions.by_spark, conditions.exact
                ),
            ]
        stored = self._store(runner.shuffle(blobs, self._buckets, worker.score))
        if stored.stats.rows["ledger_files"] != sum(len(each.files) for each in self._inputs.ledger.values()):
            raise CateError("Spark passed over a file of the ledger, so nothing was ordered. Run again.")
        return stored

    def fill_cap(self, drafts: StoredBuckets, worker: BucketWorker, money: int) -> StoredBuckets:
        """Returns the finished files, in which the orders that this money does not reach are deferred."""
        files, quotas = drafts.table_files(DRAFT), share_out(money, drafts.baskets)
        by_name = {file.name: (bucket, quotas[bucket]) for file, bucket in files.items()}
        work = partial(finish_drafts, tables=worker.tables, quotas=by_name)
        finished = self._store(self._runner.read_files(list(files), work))
        drafts.stats.add(finished.stats)
        return replace(drafts, files=drafts.files + finished.files)

    def respelled_ids(self, stored: StoredBuckets) -> list[tuple[str, str]]:
        """Returns pairs of a sampled new key, and a key of the ledger that is absent tonight and looks like it."""
        if not (stored.stats.new_keys and (files := list(stored.table_files(ABSENT)))):
            return []
        work = partial(_respelled, new_keys=list(stored.stats.new_keys))
        found = unpack(self._runner.collect(self._runner.read_files(files, work)))
        return [(row["new"], row["old"]) for table in found for row in table.to_pylist()]

    def _store(self, blobs: Dataset) -> StoredBuckets:
        return StoredBuckets.store(self._runner, blobs, self._buckets, next(self._folders))

    def _incoming(self) -> Dataset:
        table, layout = self._inputs.incoming, self._inputs.layout
        if not layout.id_column:
            layout = layout.with_row_numbers(self._runner, table)
        return self._runner.scan(table, layout.selection, partial(layout.to_buckets, buckets=self._buckets))

    def _ledger(self) -> Iterator[Dataset]:
        for each in self._inputs.ledger.values():
            yield self._runner.read_files(each.files, partial(each.to_buckets, buckets=self._buckets))

    def _answers(self) -> Sequence[Dataset]:
        runner, buckets, state = self._runner, self._buckets, self._inputs.ledger.get(STATE)

        def spread(**how: Any) -> Iterator[Dataset]:
            for each in self._inputs.answers.tables:
                work = partial(answers_to_buckets, reader=each.reader, location=each.table.location, **how)
                yield runner.scan(each.table, each.selection, work)

        if not (state and buckets > 1 and self._inputs.answers.have_order_ids):
            return list(spread(buckets=buckets, by_order_id=False))
        load = self._inputs.answer_load() + state.decoded_bytes * _DIRECTORY_SHARE
        ranges = choose_buckets(load, 0, self._platform.min_buckets, self._platform.cores)
        directory = runner.read_files(
            state.files, partial(state.directory, buckets=buckets, id_ranges=ranges)
        )
        inputs = [*spread(buckets=ranges, by_order_id=True), directory]
        return [runner.shuffle(inputs, ranges, partial(to_their_records, buckets=buckets))]


def _respelled(files: Iterator[TableFile], new_keys: Sequence[str]) -> Blobs:
    similar, pairs = SimilarIds(new_keys), dict[str, str]()
    for file in files:
        keys = pq.ParquetFile(pa.BufferReader(file.read())).read(use_threads=False)["key"]
        pairs.update(similar.among(flat(keys)))
    return to_blob(0, "respelled", pa.table({"new": list(pairs), "old": list(pairs.values())}))
