"""Rows that workers parse from the files, against those that Spark reads for them."""

import datetime as dt
from decimal import Decimal
from itertools import chain

import numpy as np
import pyarrow as pa
import pytest

from cate_spark.config.operations import TextFormat
from cate_spark.config_file.config import Config
from cate_spark.data.encoder import Encoder
from cate_spark.errors import DataError
from cate_spark.model.clustering import Clustering
from cate_spark.readers.file_table import ColumnRequest, FileTable
from cate_spark.selection.counting import POOLED, count_by_cluster
from cate_spark.spark import history_rows
from cate_spark.spark.batches import unwrap_worker_errors
from cate_spark.spark.history import read_history
from cate_spark.spark.tables import FileSource, open_table
from tests.spark.test_tables import read, save

CONFIG = {"id": "id", "label": "y", "observed": ["x"], "costs": {"*": 1}, "sample_rows": 300, "seed": 7}


def history_at(spark, location):
    return read_history(
        open_table(spark, str(location), ["id"], TextFormat()), Config(CONFIG).spec(), draws=True
    )


def counted(history):
    encoder = Encoder.fit(history.spec, history.cells)
    clustering = Clustering.single(history.sample(encoder)[0].batch)
    return count_by_cluster(history, encoder, clustering, lambda *_: None)[POOLED][0]


def assert_same_both_ways(spark, location, names, pools):
    by_spark, files = (
        read(spark, location, names, pools=pools).collect(),
        FileTable(str(location), names, TextFormat()),
    )
    selection = files.select(ColumnRequest(names, {}, pools))
    direct = pa.concat_tables(pa.table(block.cells) for block in files.read(selection))
    rows = (
        zip(*table.select(range(direct.num_columns)).to_pydict().values(), strict=True)
        for table in (direct, by_spark)
    )
    assert sorted(map(repr, next(rows))) == sorted(map(repr, next(rows)))
    return direct


def test_workers_and_spark_draw_the_same_sample_and_count_the_same_rows(spark, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)

    def columns(ids):
        x = rng.integers(0, 50, len(ids))
        labels = pa.array((x + rng.normal(0, 9, len(ids)) > 40).astype(int), mask=rng.random(len(ids)) < 0.1)
        days = [dt.date(2024, 1, 1 + each % 28) for each in x.tolist()]
        return {"id": ids, "x": x, "y": labels, "day": days, "sum": [Decimal(int(each)) / 4 for each in x]}

    save(tmp_path / "zip=007" / "one + 1%.parquet", columns([*range(600), None]))
    second = columns([*(f" {number}.0" for number in range(600, 1200)), ""])
    save(tmp_path / "zip=a" / "é [2].parquet", second | {"x": second["x"] + 0.5, "late": ["yes"] * 601})

    def both_passes():
        history = history_at(spark, tmp_path)
        part = history.where(lambda _, draws: draws % 3 == 0)
        return (
            history,
            history.sample(Encoder.fit(history.spec, history.cells))[0],
            counted(history),
            counted(part),
        )

    with monkeypatch.context() as patch:
        patch.setattr(history_rows, "map_packed", None)  # so that no row can come through Spark
        history, sample, whole, part = both_passes()
    monkeypatch.setattr(FileSource, "files", None)
    other_history, other_sample, other_whole, other_part = both_passes()

    assert history.unreadable == {"the id is empty": 2}
    assert whole.records == 1200 - history.unlabelled
    assert part.records == pytest.approx(whole.records / 3, rel=0.2)
    assert len(sample) == pytest.approx(300, abs=2)
    np.testing.assert_array_equal(history.draws, other_history.draws)
    np.testing.assert_array_equal(sample.batch.values, other_sample.batch.values)
    np.testing.assert_array_equal(whole.upper, other_whole.upper)
    np.testing.assert_array_equal(part.upper, other_part.upper)


def test_a_pool_is_true_where_any_of_its_columns_is_filled(spark, tmp_path):
    rng = np.random.default_rng(0)

    def mostly_null(*values, kind=None):
        return pa.array(
            [[*values, None][at] for at in rng.integers(0, 2 * len(values), 90).clip(max=len(values))], kind
        )

    def columns(first_id):
        return {
            "id": np.arange(first_id, first_id + 90),
            "a.b": mostly_null(0.0, float("nan"), float("inf")),
            "half": mostly_null(float("nan"), 1.0, kind=pa.float32()),
            "word": mostly_null("x", "", " \u00a0", " Null", "\\N").dictionary_encode(),
            "day": mostly_null(dt.date(2024, 1, 31)),
            "flag": mostly_null(False),
            "mixed": mostly_null("", "A") if first_id else mostly_null(float("nan"), 7.0),
        }

    files = [columns(0), columns(90) | {"late": mostly_null(0)}]
    save(tmp_path / "zip=007" / "a.parquet", files[0], row_group_size=40)
    save(tmp_path / "zip=__HIVE_DEFAULT_PARTITION__" / "b.parquet", files[1])
    pools = [["absent", "a.b", "HALF"], ["word", "day", "mixed"], ["late", "flag"], ["zip"], ["nowhere"]]

    def filled(value):
        return value is not None and value == value and str(value).strip() not in ("", "Null", "\\N")

    files[0]["zip"] = ["007"] * 90
    rows = [row for file in files for row in pa.table(file).to_pylist()]
    found = assert_same_both_ways(spark, tmp_path, ["id", *chain(*pools)], pools)
    for pool, column in zip(pools, found.columns[1:5], strict=False):
        assert column.to_pylist() == [any(filled(row.get(n.lower())) for n in pool) or None for row in rows]


def test_spark_and_arrow_agree_on_which_characters_are_blank(spark, tmp_path):
    characters = [chr(code) for code in range(0x10000) if not 0xD800 <= code < 0xE000]
    path = save(tmp_path / "t.parquet", {"word": characters})
    found = assert_same_both_ways(spark, path, ["word"], [["word"]])
    assert found["word"].is_null().to_pylist() == [c.isspace() or c in "?.-–—" for c in characters]


def test_a_file_that_changes_meanwhile_is_refused_in_words(spark, tmp_path):
    columns = {"id": range(20), "x": range(20), "paid": range(20), "y": [0, 1] * 10}
    history = history_at(spark, save(tmp_path / "t.parquet", columns))
    save(tmp_path / "t.parquet", columns | {"x": range(1, 21)})
    with pytest.raises(DataError, match=r"t\.parquet changed during the run"), unwrap_worker_errors():
        counted(history)
