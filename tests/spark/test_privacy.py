"""Through the command line: no planted value reaches a model, a manifest, a page or a table of results."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from tests import scorecards
from tests.spark.nights import Nights, save, store
from tests.support import PLANTED, SIGNALS, planted
from tests.unit.test_privacy import INPUTS, KEYS, secrets_in, with_secrets


def test_no_verb_writes_a_planted_value(cate, tmp_path):
    config = PLANTED | KEYS | {"observed": ["income", *INPUTS], "costs": dict.fromkeys(SIGNALS, 1)}
    config |= {"keep_records": True, "gates": {"max_reject_share": 0.6}, "orders": {"carry_open": True}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shown, people = tmp_path / "shown", with_secrets(planted(600))
    people["income"] = people.income.astype(str).mask(people.index == 50, "12x-secret")
    given = "--config", tmp_path / "config.json", "--history", save(people, tmp_path)
    cate("train", *given, "--model", shown / "model")
    cate(
        "evaluate",
        *given,
        "--output",
        shown / "evaluation",
        "--splits",
        2,
        "--no-sweep",
        "--methods",
        "cate",
    )

    nights, keys = Nights(cate, shown / "model", tmp_path), ("--config", tmp_path / "config.json")
    tonight = people.drop_duplicates("id")
    tonight.loc[100:110, SIGNALS] = np.nan
    (tmp_path / "tonight.csv").write_text(tonight.to_csv(index=False) + "astronaut,has,too few cells\n")
    first = nights.score(tmp_path / "tonight.csv", flags=keys)
    assert first.rejects.cause.str.contains("12x-secret|astronaut").sum() == 2
    product = first.orders["product"].iloc[0]
    answers = first.orders.query("product == @product")[["order_id"]].assign(**{product: "1"})
    answers.iloc[0, 1] = "12x-secret"
    answers = pd.concat([answers, answers[-1:].assign(order_id="f" * 32, **{product: "1"})])
    second = nights.score(
        tonight[:0], on=1, flags=[*keys, "--vendor-file", f"{product}={save(answers, tmp_path)}"]
    )
    assert "cannot be read" in " ".join(second.manifest["warnings"])
    for number, run in enumerate([first, second]):
        for name in ("manifest.json", "report.html"):
            shutil.copy(run.folder / name, shown / f"{number}-{name}")

    outcomes = save(tonight[["id", "y"]], tmp_path)
    printed = cate(
        "monitor", "--runs", nights.output, "--outcomes", outcomes, "--output", shown / "monitoring"
    )
    assert "'religion' leave out 1 of" in printed
    results = pd.read_csv(shown / "monitoring/results.csv")
    assert {"religion=a", "religion=b", "trade=nurse"} < set(results.group)
    assert results.records.min() >= 20
    assert secrets_in(shown) == set()


@pytest.mark.parametrize("best", ["low", "high", None])
def test_the_auc_of_monitor_follows_the_best_band(cate, tmp_path, best):
    bands = {"labels": ["low", "high"], "cutoffs": [520]} | ({"best": best} if best else {})
    bundle = scorecards.trained(
        scorecards.applicants(1500), scorecards.config_of(scorecards.write_points(tmp_path), bands=bands)
    )
    nights, new = Nights(cate, store(bundle, tmp_path / "model"), tmp_path), scorecards.applicants(300, 1)
    nights.score(new.drop(columns="score"))
    new["bad"] = (new.score + np.random.default_rng(0).normal(0, 20, 300) > 540) * 1
    argv = "--runs", nights.output, "--outcomes", save(new[["id", "bad"]], tmp_path), "--set", "label=bad"
    printed = cate("monitor", *argv, "--output", tmp_path / "monitoring")
    if not best:
        assert "--set bands.best" in printed
        assert pd.read_csv(tmp_path / "monitoring/results.csv").auc_roc.isna().all()
        cate("monitor", *argv, "--set", "bands.best=low", "--output", tmp_path / "monitoring")
    [found] = pd.read_csv(tmp_path / "monitoring/results.csv").auc_roc
    assert found == pytest.approx(
        roc_auc_score(new.bad, -new.score if best == "high" else new.score), abs=0.005
    )
