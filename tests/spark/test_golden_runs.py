"""An output folder of each released format is carried on by the next night."""

import shutil
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pytest

from tests.spark.nights import Nights

FORMATS = sorted((Path(__file__).parents[1] / "golden").glob("format-*"))


@pytest.mark.parametrize("golden", FORMATS, ids=lambda folder: folder.name)
def test_a_stored_ledger_is_carried_on(cate, golden, tmp_path):
    nights = Nights(cate, golden / "models" / "waterfall", tmp_path)
    shutil.copytree(golden / "runs", nights.output)
    assert "already committed" in nights.score(golden / "records.parquet", run_id="first").printed

    orders = pd.read_parquet(golden / "runs" / "first" / "plans").query("action == 'order'")
    responses = orders[["order_id"]].assign(status="error")
    run = nights.score(golden / "records.parquet", on=1, responses=responses)
    assert run.ledger.query("event == 'error'").amount.sum() == -orders.cost.sum() < Decimal(0)
    assert (set(run.orders.order_id), set(run.orders.attempt)) == (set(orders.order_id), {2})
