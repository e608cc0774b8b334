"""Two nights on public portfolios, with their configs as they are."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

from tests.spark.nights import Nights, save, settings

OTHERS = ["bank", "carclaims", "heloc", "polish", "thyroid"]


@pytest.fixture
def two_nights(cate, public_data, tmp_path):
    def simulate(name, *overrides):
        path = public_data / "portfolios" / f"{name}.yaml"
        config, table = yaml.safe_load(path.read_text()), pd.read_parquet(path.with_suffix(".parquet"))
        outcomes = table[config["label"]["column"]].isin(np.atleast_1d(config["label"]["positive"]))
        history, order_table = train_test_split(table, test_size=0.3, stratify=outcomes, random_state=0)
        nights = Nights(cate, tmp_path / "model", tmp_path)
        cate(
            "train",
            "--config",
            path,
            "--history",
            save(history, tmp_path),
            "--model",
            nights.model,
            *settings(overrides),
        )

        incoming = order_table[["record_id", *config["observed"]]].copy()
        first = nights.score(incoming, *overrides, flags=["--config", path])
        for product, orders in first.orders.groupby("product"):
            bought = order_table.record_id.isin(orders.record_id)
            incoming[f"{product}_status"] = np.where(bought, "hit", None)
            for column in config["products"][product]["columns"]:
                incoming[column] = order_table[column].where(bought)
        second = nights.score(incoming, *overrides, on=1, flags=["--config", path])
        truth = outcomes.set_axis(table.record_id)[order_table.record_id]

        assert second.plans.empty
        assert set(second.predictions.status) == {"final"}
        assert first.manifest["warnings"] == second.manifest["warnings"] == []
        before, after = (
            run.predictions.set_index("record_id").probability[truth.index] for run in (first, second)
        )
        return first.orders, truth, before, after

    return simulate


def test_taiwan_is_bought_for_within_its_budget_and_predicted_well(two_nights):
    orders, truth, before, after = two_nights("taiwan", "budget.per_record=3.0")
    assert 0 < orders.groupby("record_id").cost.sum().max() <= Decimal(3)
    assert roc_auc_score(truth, after) >= 0.74
    assert [before.mean(), after.mean()] == pytest.approx([truth.mean()] * 2, rel=0.05)


@pytest.mark.platform
@pytest.mark.parametrize("name", OTHERS)
def test_buying_improves_the_other_portfolios(two_nights, name):
    _, truth, before, after = two_nights(name)
    assert roc_auc_score(truth, after) > roc_auc_score(truth, before) + 0.03
