"""A nightly run's flow of data: the input rows are split into buckets, each is scored, and its files are stored.

A bucket is a range of hashed record ids, small enough for one worker's memory. Rows travel to it as blobs, which
pack many rows in one value. A runner moves the blobs, on Spark or in this process. The inputs are tonight's records,
the ledger (earlier orders for data, and undecided records), and the vendors' answers to those orders.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cate_spark.data.cell_tables import flat
from cate_spark.errors import CateError
from cate_spark.ledger.cap import share_out
from cate_spark.ledger.runner import Dataset, LocalRunner
from cate_spark.ledger.similar_ids import SimilarIds
from cate_spark.ledger.state import OPEN, STATE
from cate_spark.nightly.answer_tables import AnswerTables
from cate_spark.nightly.bucket_work import BucketWorker, finish_drafts
from cate_spark.nightly.buckets import choose_buckets
from cate_spark.nightly.incoming import IncomingLayout, NightColumns
from cate_spark.nightly.partitioning import LedgerFiles, answers_to_buckets, forward_answers
from cate_spark.nightly.platform import Platform
from cate_spark.nightly.recall import Recall
from cate_spark.nightly.receipts import DRAFT, StoredBuckets
from cate_spark.readers.file_table import FileTable, InputTable
from cate_spark.storage.blobs import Blobs, to_blob, unpack
from cate_spark.storage.folder import Folder
from cate_spark.storage.locations import TableFile

# Roughly the bytes that a worker holds for a cell, for a record's results, and for an order.
_CELL_BYTES, _RECORD_BYTES, _ORDER_BYTES = 8, 100, 200
_SEARCHED_BY_DRIVER_BYTES = 8 << 20  # of ids. A Spark job would take longer to start
_DIRECTORY_SHARE = 0.25  # the size of the order-id lookup table, as a share of the stored orders' size


@dataclass(frozen=True, eq=False)
class NightInputs:
    """Everything that a night reads, opened but not yet read."""

    incoming: InputTable  # tonight's records
    columns: NightColumns  # which of its columns are read
    layout: IncomingLayout  # how its rows reach the workers
    answers: AnswerTables  # the vendors' answers to orders
    ledger_files: Mapping[str, LedgerFiles]  # earlier orders (STATE) and undecided records (OPEN), if any
    orders_per_record: float  # the mean that the model expects, for estimating memory

    @property
    def tables(self) -> list[InputTable]:
        """The user's tables: tonight's records, and then the tables of the vendors' answers."""
        return [self.incoming, *(each.table for each in self.answers.tables)]

    def estimated_bytes(self) -> int:
        """Returns about how much memory the workers need for all buckets together."""
        rows = self.incoming.estimated_rows()
        stored = {name: each.decoded_bytes for name, each in self.ledger_files.items()}
        # The stored orders often belong to tonight's records, so take the larger size and not the sum.
        orders = max(rows * self.orders_per_record * _ORDER_BYTES, stored.get(STATE, 0))
        incoming = rows * (len(self.layout.selection.types) * _CELL_BYTES + _RECORD_BYTES)
        return int(incoming + orders + stored.get(OPEN, 0) + self.answers.estimated_cells * _CELL_BYTES)


class NightScorer:
    """A scorer that turns a night's inputs into output files under a scratch folder."""

    def __init__(self, platform: Platform, inputs: NightInputs, scratch: Folder) -> None:
        self._inputs, self._folders = inputs, (scratch / str(number) for number in count())
        self._choose_buckets = partial(choose_buckets, least=platform.min_buckets, cores=platform.cores)
        self._state = state = inputs.ledger_files.get(STATE)
        self._buckets = self._choose_buckets(inputs.estimated_bytes(), state.buckets if state else 0)
        has_catalog_table = not all(isinstance(table, FileTable) for table in inputs.tables)
        needs_spark = self._buckets > 1 or has_catalog_table or bool(inputs.columns.conditions.by_spark)
        self._runner = platform.runner(scratch, needs_spark)
        self._blobs = [self._bucketed_incoming(), *self._bucketed_ledger(), *self._bucketed_answers()]

    def score(self, worker: BucketWorker) -> StoredBuckets:
        """Scores every bucket and returns the stored files. If spend is capped, `fill_cap` must then finish them."""
        runner, blobs, conditions = self._runner, self._blobs, worker.step.conditions
        if conditions.by_spark:
            cells = runner.shuffle(blobs, self._buckets, worker.condition_inputs)
            schema = worker.condition_schema
            blobs = [*blobs, runner.answer_conditions(cells, schema, conditions.by_spark, conditions.exact)]
        stored = self._store_in_new_folder(runner.shuffle(blobs, self._buckets, worker.score))
        expected = sum(len(each.files) for each in self._inputs.ledger_files.values())
        if stored.stats.rows["ledger_files"] != expected:
            raise CateError("Spark passed over a file of the ledger, so nothing was ordered. Run again.")
        return stored

    def fill_cap(self, drafts: StoredBuckets, worker: BucketWorker, money: int) -> StoredBuckets:
        """Returns the files from `score`, finished: orders are funded up to `money`, and the rest are deferred."""
        files, quotas = drafts.table_files(DRAFT), share_out(money, drafts.baskets)
        by_name = {file.name: (bucket, quotas[bucket]) for file, bucket in files.items()}
        work = partial(finish_drafts, tables=worker.tables, quotas=by_name)
        finished = self._store_in_new_folder(self._runner.read_files(list(files), work))
        drafts.stats.add(finished.stats)
        return replace(drafts, files=drafts.files + finished.files)

    def recall(self, recall: Recall) -> None:
        """Adds the rows that earlier runs kept of some records to the inputs of every later call of `score`."""
        self._blobs.append(
            self._runner.read_files(recall.files, partial(recall.to_buckets, buckets=self._buckets))
        )

    def respelled_ids(self, stored: StoredBuckets, keys: Collection[str], table: str) -> dict[str, str]:
        """Returns, for each of the `keys` that looks like another key in this table of `stored`, that other key."""
        if not (keys and (files := list(stored.table_files(table)))):
            return {}
        work = partial(_respelled_pairs, new_keys=list(keys))
        runner = (
            LocalRunner() if sum(file.size for file in files) <= _SEARCHED_BY_DRIVER_BYTES else self._runner
        )
        found = unpack(runner.collect(runner.read_files(files, work)))
        return {row["new"]: row["old"] for each in found for row in each.to_pylist()}

    def _store_in_new_folder(self, blobs: Dataset) -> StoredBuckets:
        return StoredBuckets.store(self._runner, blobs, self._buckets, next(self._folders))

    def _bucketed_incoming(self) -> Dataset:
        table, layout = self._inputs.incoming, self._inputs.layout
        if not layout.id_column:
            layout = layout.with_row_numbers(self._runner, table)
        return self._runner.scan(table, layout.selection, partial(layout.to_buckets, buckets=self._buckets))

    def _bucketed_ledger(self) -> Iterator[Dataset]:
        for each in self._inputs.ledger_files.values():
            yield self._runner.read_files(each.files, partial(each.to_buckets, buckets=self._buckets))

    def _bucketed_answers(self) -> Sequence[Dataset]:
        """Returns the answers in their records' buckets. A lookup table gives the bucket for an answer's order id."""
        runner, buckets, state, answers = self._runner, self._buckets, self._state, self._inputs.answers

        def spread(**how: Any) -> Iterator[Dataset]:
            for each in answers.tables:
                work = partial(answers_to_buckets, reader=each.reader, location=each.table.location, **how)
                yield runner.scan(each.table, each.selection, work)

        if not (state and buckets > 1 and answers.have_order_ids):
            return list(spread(buckets=buckets, by_order_id=False))
        load = answers.estimated_cells * _CELL_BYTES + state.decoded_bytes * _DIRECTORY_SHARE
        ranges = self._choose_buckets(load, 0)
        directory = partial(state.directory, buckets=buckets, id_ranges=ranges)
        inputs = [*spread(buckets=ranges, by_order_id=True), runner.read_files(state.order_files, directory)]
        return [runner.shuffle(inputs, ranges, partial(forward_answers, buckets=buckets))]


def _respelled_pairs(files: Iterator[TableFile], new_keys: Sequence[str]) -> Blobs:
    """Returns blobs of a table that pairs `new` record ids with similar `old` ids that are in these files."""
    similar, pairs = SimilarIds(new_keys), dict[str, str]()
    for file in files:
        keys = pq.ParquetFile(pa.BufferReader(file.read())).read(use_threads=False)["key"]
        pairs.update((new, old) for new, old in similar.among(flat(keys)) if new != old)
    return to_blob(0, "respelled", pa.table({"new": list(pairs), "old": list(pairs.values())}))
