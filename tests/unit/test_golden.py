"""Models stored by each released format still open whole, and still give the same answers."""

from pathlib import Path

import pandas as pd
import pytest

import cate_spark
from cate_spark.cli import main
from cate_spark.io.formats import FORMAT
from cate_spark.io.registry.folder import ModelStore
from cate_spark.report import model_page

GOLDEN = Path(__file__).parents[1] / "golden"
MODELS = sorted(GOLDEN.glob("format-*/models/*"))


def test_the_current_format_has_golden_files():
    assert GOLDEN / f"format-{FORMAT}" in {folder.parents[1] for folder in MODELS}


@pytest.mark.parametrize("folder", MODELS, ids=lambda folder: f"{folder.parents[1].name}-{folder.name}")
def test_a_stored_model_opens_whole_and_answers_as_it_did(folder):
    bundle = ModelStore(folder).open().bundle()
    assert bundle.card.version in model_page(bundle.model, bundle.card)
    assert sum(counts.class_sizes.sum() for counts in bundle.replan_cache.counts) == sum(
        bundle.card.rows.by_class
    )
    assert main(["inspect", "--model", folder]) == 0

    model, records = cate_spark.load(folder), pd.read_parquet(folder.parents[1] / "records.parquet")
    for name, table in {"plans": model.plan(records), "predictions": model.predict(records)}.items():
        expected = pd.read_parquet(folder.parents[1] / "answers" / f"{folder.name}-{name}.parquet")
        pd.testing.assert_frame_equal(table[list(expected)], expected, atol=1e-9, rtol=0)
