"""Models stored by each released format still open whole, and still give the same answers."""

import json
import shutil
from collections import Counter
from datetime import date
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cate_spark
from cate_spark.cli import main
from cate_spark.registry.store import ModelStore
from cate_spark.report.pages import model_page
from cate_spark.storage.formats import FORMAT
from tests.interface import run
from tests.nights import night_in_process
from tests.simulation import ledger_rows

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


@pytest.mark.parametrize("version", [1, 2, 3])
def test_only_a_model_of_an_older_format_reads_the_values_beside_a_no_hit(version):
    folder = GOLDEN / f"format-{version}"
    encoder = ModelStore(folder / "models/waterfall").open().model().encoder
    records = pd.read_parquet(folder / "records.parquet").assign(signal0=9003.0, signal0_status="no_hit")
    batch, _ = encoder.encode({name: pa.array(column) for name, column in records.items()})
    assert (batch.values == 9003).any() == (version < 3)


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


def has_all_of(found, stored):
    """Returns whether `found` is the same JSON as `stored`, but for keys that a later release added."""
    if isinstance(stored, dict):
        return all(name in found and has_all_of(found[name], inner) for name, inner in stored.items())
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(has_all_of, found, stored))
    return found == stored


@pytest.mark.parametrize(
    "folder", sorted(GOLDEN.glob("format-*/nights")), ids=lambda folder: folder.parent.name
)
def test_stored_nights_with_a_correction_and_an_erasure_are_explained_and_rebuilt(folder, tmp_path):
    runs = shutil.copytree(folder, tmp_path / "runs")
    story = json.loads((folder.parent / "answers/story.json").read_text())
    assert has_all_of(json.loads(run("explain", story["id"], "--runs", runs, "--json")), story)

    shutil.rmtree(runs / "_ledger")
    assert "Warning" not in run("rebuild", "--output", runs)
    assert ledger_rows(runs / "_ledger") == ledger_rows(folder / "_ledger")
