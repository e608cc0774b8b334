"""How the rows of responses and vendor files find their records' buckets.

An order id says nothing of its record. So rows that give one are first brought together with a directory of the
ledger's order ids, by the ids' own bits, and are sent on from there."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Ints
from cate_spark.data.cell_tables import flat
from cate_spark.data.ids import hash_buckets, key_hashes
from cate_spark.errors import DataError
from cate_spark.ledger.answers import ORDER_ID, AnswerReader
from cate_spark.ledger.order_ids import find_ids, id_buckets
from cate_spark.ledger.orders import NONE
from cate_spark.nightly.ledger_files import DIRECTORY
from cate_spark.readers.file_table import RowBlock
from cate_spark.storage.blobs import Blob, Blobs, scatter, unpack

ANSWERS = "answers"  # the label of their blobs


def answers_to_buckets(
    blocks: Iterator[RowBlock], reader: AnswerReader, location: str, buckets: int, by_order_id: bool
) -> Blobs:
    """Yields each answer in the bucket of its order id, or else in that of the record that it names."""

    def with_buckets(rows: RowBlock) -> tuple[pa.Table, Ints]:
        answers = reader.read(rows)
        if reader.product == NONE and (faults := answers["fault"].drop_null()):
            raise DataError(
                f"{location}: {faults[0]}. Correct that row of the responses; nothing was booked."
            )
        if not by_order_id:
            return answers, _key_buckets(answers, buckets)
        ids = flat(answers[ORDER_ID])
        return answers, np.where(_is_valid(ids), id_buckets(ids, buckets), _any_buckets(answers, buckets))

    return scatter(ANSWERS, map(with_buckets, blocks))


def to_their_records(_: int, blobs: list[Blob], buckets: int) -> Blobs:
    """Sends answers on from the bucket of their order ids to the `buckets` of the records that they are for."""
    answers = unpack(blob for blob in blobs if blob.label == ANSWERS)
    if not answers:
        return iter(())
    wanted = pa.concat_arrays([flat(table[ORDER_ID]) for table in answers])
    targets = np.concatenate([_key_buckets(table, buckets) for table in answers])
    for directory in unpack(blob for blob in blobs if blob.label == DIRECTORY):
        found = find_ids(wanted, directory[ORDER_ID])
        targets[found != NONE] = directory["bucket"].to_numpy()[found[found != NONE]]
    return scatter(ANSWERS, zip(answers, np.split(targets, np.cumsum(list(map(len, answers)))), strict=False))


def _key_buckets(answers: pa.Table, buckets: int) -> Ints:
    keys, targets = flat(answers["key"]), _any_buckets(answers, buckets)
    targets[_is_valid(keys)] = hash_buckets(key_hashes(keys.drop_null()), buckets)
    return targets


def _any_buckets(answers: pa.Table, buckets: int) -> Ints:
    """Returns an even spread, for the rows that are for nobody and need only be counted."""
    return answers["position"].to_numpy() % buckets


def _is_valid(cells: pa.Array) -> Flags:
    return cells.is_valid().to_numpy(zero_copy_only=False)
