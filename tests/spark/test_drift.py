"""Warnings on the nights of a waterfall, whose buyers are no cross-section of history."""

import numpy as np
import pytest

from tests.spark.nights import Nights, store
from tests.support import PLANTED, SIGNALS, bundle_of, planted, state_of

CONFIG = PLANTED | {
    "costs": dict.fromkeys(SIGNALS, 1),
    "decision": {"false_negative": 90, "false_positive": 60},
    "selector": "waterfall",
    "rounds": 3,
}


def applicants(size, seed, no_hits):
    frame, rng = planted(size, seed), np.random.default_rng(seed)
    frame["y"] = (frame[SIGNALS].sum(axis=1) + rng.logistic(size=size) / 2 > 1).astype(int)
    return frame.assign(**{name: frame[name].mask(rng.random(size) < no_hits) for name in SIGNALS})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return store(bundle_of(state_of(applicants(6000, 0, 0.08), CONFIG)), tmp_path_factory.mktemp("model"))


def warnings_of_nights(nights, truth, count):
    table, warnings = truth[["id", "income", "age"]].copy(), []
    for name in SIGNALS:
        table[name], table[f"{name}_status"] = np.nan, "error"
    for night in range(count):
        run = nights.score(table, on=night)
        warnings += run.manifest["warnings"]
        for name, orders in run.orders.groupby("product"):
            bought = truth.id.isin(orders.id)
            table.loc[bought, name] = truth[name]
            table.loc[bought, f"{name}_status"] = np.where(truth[name][bought].isna(), "no_hit", "hit")
    assert run.manifest["drift"].keys() & set(SIGNALS)
    return " ".join(warnings)


def test_later_rounds_and_the_usual_no_hits_give_no_warning(cate, model, tmp_path):
    assert warnings_of_nights(Nights(cate, model, tmp_path), applicants(3000, 1, 0.08), 3) == ""


def test_a_changed_no_hit_rate_is_named_as_such(cate, model, tmp_path):
    warnings = warnings_of_nights(Nights(cate, model, tmp_path), applicants(3000, 1, 0.4), 2)
    assert "The no-hit rate of 'signal" in warnings
    assert "Drift" not in warnings


def test_a_change_of_scale_stops_the_night_and_a_rise_does_not(cate, model, tmp_path):
    nights, new = Nights(cate, model, tmp_path), applicants(400, 2, 0)[["id", "income", "age", "signal0"]]
    in_new_units = new.assign(income=new.income * 1000, signal0=new.signal0 / 100)
    printed = nights.score(in_new_units, expect=3).printed
    assert "'income' has changed its scale" in printed
    assert "'signal0' has changed its scale" in printed
    assert not [path for path in nights.output.rglob("*") if path.is_file()]

    warned = nights.score(in_new_units, "gates.dead_feeds=warn", flags=["--dry-run"])
    assert "times as large as the history's" in " ".join(warned.manifest["warnings"])
    assert "scale" not in " ".join(nights.score(new.assign(income=new.income * 1.05)).manifest["warnings"])
