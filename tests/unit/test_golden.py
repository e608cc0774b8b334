"""Models stored by each released format still open whole, and still give the same answers."""

import shutil
from collections import Counter
from datetime import date
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import cate_spark
from cate_spark.cli import main
from cate_spark.registry.store import ModelStore
from cate_spark.report.pages import model_page
from cate_spark.storage.formats import FORMAT
from tests.nights import night_in_process

GOLDEN = Path(__file__).parents[1] / "golden"
MODELS = sorted(GOLDEN.glob("format-*/models/*"))


def test_the_current_format_has_golden_files():
    assert GOLDEN / f"format-{FORMAT}" in {folder.parents[1] for folder in MODELS}


@pytest.mark.parametrize("folder", MODELS, ids=lambda folder: f"{folder.parents[1].name}-{folder.name}")
def test_a_stored_model_opens_whole_and_answers_as_it_did(folder):
    bundle = ModelStore(folder).open().bundle()
    assert bundle.card.version in model_page(bundle.model, bundle.card)
    if not bundle.model.spec.incumbent:  # which is planned without counts
        counted = sum(counts.class_sizes.sum() for counts in bundle.replan_cache.counts)
        assert counted == sum(bundle.card.rows.by_class)
    assert main(["inspect", "--model", folder]) == 0

    model, records = cate_spark.load(folder), pd.read_parquet(folder.parents[1] / "records.parquet")
    for name, table in {"plans": model.plan(records), "predictions": model.predict(records)}.items():
        expected = pd.read_parquet(folder.parents[1] / "answers" / f"{folder.name}-{name}.parquet")
        if "decision" in expected:  # format 2 also gave one to a record that still waited for data
            expected["decision"] = expected.decision.where(expected.status == "final", None)
        pd.testing.assert_frame_equal(table[list(expected)], expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("folder", sorted(GOLDEN.glob("format-*")), ids=lambda folder: folder.name)
def test_a_stored_ledger_still_knows_its_orders(folder, tmp_path):
    runs, model = (
        shutil.copytree(folder / "runs", tmp_path / "runs"),
        ModelStore(folder / "models/waterfall").open().model(),
    )
    records = pq.read_table(
        folder / "records.parquet", columns=["id", *model.spec.observed, *model.spec.priced_columns]
    )
    ordered = len(pd.read_parquet(runs / "first/plans"))
    manifest = night_in_process(
        runs,
        model,
        ModelStore(folder / "models/waterfall").open().card(),
        "second",
        date(2025, 3, 2),
        records,
    )
    assert Counter(manifest["actions"]) == Counter(pending=ordered)
