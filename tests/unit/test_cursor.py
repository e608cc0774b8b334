"""Rows by their addresses, against the same rows of a table that was read whole."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cate_spark.config.operations import TextFormat
from cate_spark.errors import DataError
from cate_spark.readers import parquet
from cate_spark.readers.parquet import RowCursor
from cate_spark.readers.tables import open_parts, read_part

SCHEMA = pa.schema({"x": pa.float64(), "word": pa.string()})
GROUPS = {"a.parquet": [300], "b.parquet": [70, 0, 1, 129, 100], "c.parquet": [0, 50, 0]}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_BLOCK_CELLS", 16 * 32)
    for number, (name, groups) in enumerate(GROUPS.items()):
        rows = np.arange(sum(groups))
        table = pa.table({"word": [f"{name} {row}" for row in rows], "X": pa.array(1000 * number + rows)})
        with pq.ParquetWriter(tmp_path / name, table.schema) as writer:
            for end, size in zip(np.cumsum(groups), groups, strict=True):
                writer.write_table(table.slice(end - size, size))
    return {part.file.name: (part.file, part.footer) for part in open_parts(str(tmp_path), [], TextFormat())}


def cursor_over(files):
    return RowCursor(files, SCHEMA, lambda part: read_part(part, SCHEMA.names))


def take(cursor, addresses):
    names, rows = zip(*addresses, strict=True)
    columns = cursor.take(pa.array(names, pa.string()), pa.array(rows, pa.int64()))
    assert [column.type for column in columns] == SCHEMA.types
    return list(zip(*(column.to_pylist() for column in columns), strict=True))


def cells_at(name, row):
    return (1000 * list(GROUPS).index(name) + row, f"{name} {row}") if name else (None, None)


@pytest.mark.parametrize("seed", range(12))
def test_any_addresses_in_any_order_give_their_own_rows(files, seed):
    rng = np.random.default_rng(seed)
    every = [(name, row) for name, groups in GROUPS.items() for row in range(sum(groups))]
    every += [(None, None)] * 30
    chosen = rng.choice(len(every), rng.choice([5, 200, len(every)]), replace=seed % 2)
    addresses = [every[index] for index in (np.sort(chosen) if seed % 3 else chosen)]
    cursor, size = cursor_over(files), rng.integers(1, 400)
    taken = [row for at in range(0, len(addresses), size) for row in take(cursor, addresses[at : at + size])]
    assert taken == [cells_at(*address) for address in addresses]


def test_rows_in_order_are_decoded_once_and_other_row_groups_not_at_all(files, monkeypatch):
    decoded, blocks = [], parquet.ParquetPart.blocks

    def counting(*arguments):
        for block in blocks(*arguments):
            decoded.append(len(block.problems))
            yield block

    monkeypatch.setattr(parquet.ParquetPart, "blocks", counting)
    cursor = cursor_over(files)
    for row in range(200, 300, 3):
        take(cursor, [("b.parquet", row)])
    assert sum(decoded) == 100


def test_a_file_that_was_rewritten_is_refused(files, tmp_path):
    table = pq.read_table(tmp_path / "a.parquet")
    pq.write_table(table.slice(1), tmp_path / "a.parquet")
    with pytest.raises(DataError, match=r"a\.parquet changed during the run"):
        take(cursor_over(files), [("a.parquet", 299)])
