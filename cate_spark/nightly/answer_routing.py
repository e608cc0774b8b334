"""How the rows of responses and vendor files find their records' buckets.

An order id says nothing of its record. So rows that give one are first brought together with a directory of the
ledger's order ids, by the ids' own bits, and are sent on from there.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Ints
from cate_spark.errors import DataError
from cate_spark.features.cell_tables import flat
from cate_spark.features.ids import hash_buckets, key_hashes
from cate_spark.io.blobs import Blob, Blobs, scatter, unpack
from cate_spark.io.readers.selection import Rows
from cate_spark.nightly.ledger_files import DIRECTORY
from cate_spark.orders.answer_rows import ORDER_ID, AnswerReader
from cate_spark.orders.order_ids import find_ids, id_buckets
from cate_spark.orders.table import NONE

ANSWERS = "answers"  # the label of their blobs


def answers_to_buckets(blocks: Iterator[Rows], reader: AnswerReader, location: str, buckets: int) -> Blobs:
    """Yields each answer in the bucket of its order id if it gives one, and else in that of its record."""

    def with_buckets(rows: Rows) -> tuple[pa.Table, Ints]:
        answers = reader.read(rows)
        if reader.product == NONE and (faults := answers["fault"].drop_null()):
            raise DataError(
                f"{location}: {faults[0]}. Correct that row of the responses; nothing was booked."
            )
        keys, ids = flat(answers["key"]), flat(answers[ORDER_ID])
        anywhere = answers["position"].to_numpy() % buckets
        bucket = np.where(ids.is_valid().to_numpy(zero_copy_only=False), id_buckets(ids, buckets), anywhere)
        bucket[keys.is_valid().to_numpy(zero_copy_only=False)] = hash_buckets(
            key_hashes(keys.drop_null()), buckets
        )
        return answers, bucket

    return scatter(ANSWERS, map(with_buckets, blocks))


def to_their_records(bucket: int, blobs: list[Blob]) -> Blobs:
    """Sends each answer that names a known order on to the bucket of that order's record. The others stay."""
    answers = unpack(blob for blob in blobs if blob.label == ANSWERS)
    directories = unpack(blob for blob in blobs if blob.label == DIRECTORY)
    if not answers:
        return iter(())
    wanted = pa.concat_arrays([flat(table[ORDER_ID]) for table in answers])
    targets = np.full(len(wanted), bucket)
    for directory in directories:
        found = find_ids(wanted, directory[ORDER_ID])
        targets[found != NONE] = directory["bucket"].to_numpy()[found[found != NONE]]
    return scatter(ANSWERS, zip(answers, np.split(targets, np.cumsum(list(map(len, answers)))), strict=False))
