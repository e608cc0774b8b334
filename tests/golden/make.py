"""Writes the golden files of a new format: `python -m tests.golden.make`. It never touches an existing one."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

import cate_spark
from cate_spark.cli import main
from cate_spark.config_file.config import Config
from cate_spark.storage.formats import FORMAT
from cate_spark.training.promotion import with_controls
from tests import scorecards
from tests.interface import run
from tests.spark.nights import day, store
from tests.support import PLANTED, bundle_of, planted, state_of

COMMON = PLANTED | {
    "observed": ["income", "age", "region"],
    "special_values": {"signal1": [-9]},
    "fees": {"visit": 0.5},
    "costs": {"signal0": 1},
    "products": {name: {"price": 0.75, "columns": name, "fee": "visit"} for name in ("signal1", "signal2")},
    "decision": {"false_negative": 0.003, "false_positive": 0.002, "exposure": "income"},
}
COUNTS = {
    "label": {"column": "claims", "kind": "count", "time_on_risk": "years", "amount": "incurred"},
    "decision": None,
    "pricing": {"price_elasticity": 4, "conversion": 0.05},
}
VARIANTS = {
    "waterfall": {"selector": "waterfall", "rounds": 2, "classifier": {"trees": 12}},
    "bands": {
        "selector": "waterfall",
        "bands": {"labels": ["approve", "refer", "decline"], "cutoffs": [0.2, 0.5]},
        "products": COMMON["products"]
        | {"noise0": {"price": 0.1, "columns": "noise0", "required_for": ["approve"]}},
    },
    "vendors": {
        "selector": "waterfall",
        "classifier": {"trees": 12},
        "reasons": {"top": 2, "codes": {"signal1": "R1"}},
        "monotone": {"signal1": "up"},
        "products": COMMON["products"]
        | {
            "signal1": COMMON["products"]["signal1"]
            | {"price_by": {"column": "region", "prices": {"north": 30}}, "no_hit_price": 0.25},
            "spare": {"price": 1, "backs_up": "signal1"},
        },
    },
    "controls": {
        "classifier": "logistic",
        "rules": {"signal1": {"eligible": "region = 'north'", "max_age_days": 90}},
        "budget": {"nightly": 8},
        "orders": {"retries": 1},
    },
    "overrides": {
        "selector": "waterfall",
        "rounds": 2,
        "classifier": {"trees": 12},
        "bands": {"labels": ["approve", "decline"], "cutoffs": [0.4]},
        "rules": {"signal0": {"eligible": "age > 29"}},
        "overrides": [
            {"when": "income < 18000", "decision": "withdrawn"},
            {"when": "signal2 > 1", "decision": "decline", "reason": "R9"},
        ],
    },
    "counts": COUNTS | {"selector": {"name": "waterfall", "router": "segments"}, "classifier": {"trees": 12}},
    "glm": COUNTS | {"classifier": "glm"},
    "paper": {"classifier": {"name": "svm", "rows": 100}, "fill": "mean"},
    "classes": {
        "label": "segment",
        "decision": None,
        "observed": ["region"],
        "clusters": 1,
        "costs": {"age": 1},
    },
}

INCUMBENT = {
    "id": "id",
    "label": "y",
    "observed": ["age", "region"],
    "costs": {"signal0": 1, "signal1": 2},
    "incumbent": {"scorecard": "points.csv", "max_disagreement": {"approve": 0.02, "decline": 0.05}},
    "bands": {"labels": ["decline", "approve"], "cutoffs": [500]},
    "rounds": 2,
}
POINTS = """variable,bin,points
basepoints,,500
region,north,8
region,"south%,%missing",-4
signal0,"[-inf,-0.5)",30
signal0,"[-0.5,0.5)",0
signal0,"[0.5,inf)",-30
signal1,-9,-3
signal1,"[-inf,1.5)",2
signal1,"[1.5,inf)",-12
"""
RATING_PLAN = {
    "id": "id",
    "observed": ["age", "income"],
    "costs": {"signal0": 4, "signal2": 9},
    "incumbent": {
        "rating_plan": "plan.csv",
        "base_rate": 412.1,
        "min_premium": 380,
        "max_leakage": 0.1,
        "if_not_ordered": {"signal0": 0},
    },
    "pricing": {"conversion": 0.3},
    "rounds": 2,
}
RELATIVITIES = """factor,level,relativity
age,<33,1.6
age,33+,0.9
signal0,<0.5,1
signal0,0.5+,1.3
signal2,<1,1
signal2,1+,1.4
"""


def table(size, seed):
    frame = planted(size, seed).assign(region=np.resize(["north", "south", None], size))
    return frame.assign(signal1=frame.signal1.mask(frame.index % 11 == 0, -9))


def with_claims(frame):
    rng, years = np.random.default_rng(0), np.resize([1, 0.5, 0.25], len(frame))
    claims = rng.poisson((0.1 + 2 * frame.y) * years)
    return frame.assign(years=years, claims=claims, incurred=claims * rng.integers(500, 3000, len(frame)))


def write_model(name, bundle, records):
    model = cate_spark.load(store(bundle, f"models/{name}"))
    model.plan(records).to_parquet(f"answers/{name}-plans.parquet")
    model.predict(records).to_parquet(f"answers/{name}-predictions.parquet")


def write_models(records):
    history = table(1200, seed=0)
    for name, variant in VARIANTS.items():
        bundle = bundle_of(state_of(with_claims(history), COMMON | variant))
        controls = Config(variant).operations_for(bundle.model.spec).controls
        write_model(name, with_controls(bundle, controls), records)
    partly_bought = history.assign(explored=np.arange(1200) % 4 == 0)
    partly_bought["signal0_status"] = np.where(partly_bought.explored | (history.age < 32), "hit", "")
    write_model(
        "selective", bundle_of(state_of(partly_bought, COMMON | {"random_sample": "explored"})), records
    )
    for name, config, file, text in (
        ("incumbent", INCUMBENT, Path("points.csv"), POINTS),
        ("rating-plan", RATING_PLAN, Path("plan.csv"), RELATIVITIES),
    ):
        file.write_text(text)
        bundle = scorecards.trained(history, config)
        file.unlink()
        write_model(name, bundle, records)


def score(model, output, run_id, on, *flags):
    loop = "--set", "explore=0.2", "--set", "keep_records=true", "--set", "orders.carry_open=true"
    where = "--model", f"models/{model}", "--output", output, "--run-id", run_id, "--run-date", day(on)
    assert main(["score", *where, *loop, *flags]) == 0


def write_nights(truth):
    """Writes three nights with rules, overrides, a vendor's file and its correction, and then an erasure."""
    free, files = (
        truth[["id", "income", "age", "region"]],
        [Path(f"{name}.csv") for name in ("new", "answers")],
    )
    new, answers = files
    free[:20].to_csv(new, index=False)
    score("overrides", "nights", "first", 0, "--incoming", new)

    orders = pd.read_parquet("nights/first/plans").query("action == 'order' and product == 'signal2'")
    answered = orders[["id", "order_id"]].merge(truth[["id", "signal2"]])[:-2]
    free[20:].to_csv(new, index=False)
    answered.to_csv(answers, index=False)
    score("overrides", "nights", "second", 1, "--incoming", new, "--vendor-file", f"signal2={answers}")

    free[:0].to_csv(new, index=False)
    answered[:2].assign(signal2=1.5).to_csv(answers, index=False)
    score("overrides", "nights", "third", 2, "--incoming", new, "--correction", f"signal2={answers}")

    answered[["id"]][2:3].to_csv(new, index=False)
    assert main(["erase", "--runs", "nights", "--ids", new]) == 0
    Path("answers/story.json").write_text(run("explain", answered.id[0], "--runs", "nights", "--json"))
    for file in files:
        file.unlink()


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"format-{FORMAT}")
    (folder / "answers").mkdir(parents=True)
    os.chdir(folder)
    records = table(30, seed=1).drop(columns="y")
    records.loc[::2, "signal0"] = records.loc[::3, ["signal1", "signal2"]] = np.nan
    records.to_parquet("records.parquet")
    write_models(records)
    score("waterfall", "runs", "first", 0, "--incoming", "records.parquet")
    write_nights(table(30, seed=1))
