"""Writes the golden files of a new format: `python -m tests.golden.make`. It never touches an existing one."""

import os
from pathlib import Path

import numpy as np

import cate_spark
from cate_spark.cli import main
from cate_spark.config_file.config import Config
from cate_spark.storage.formats import FORMAT
from cate_spark.training.promotion import with_controls
from tests import scorecards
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


def table(size, seed):
    frame = planted(size, seed).assign(region=np.resize(["north", "south", None], size))
    return frame.assign(signal1=frame.signal1.mask(frame.index % 11 == 0, -9))


def write_answers(name, model, records):
    model.plan(records).to_parquet(f"answers/{name}-plans.parquet")
    model.predict(records).to_parquet(f"answers/{name}-predictions.parquet")


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"format-{FORMAT}")
    (folder / "answers").mkdir(parents=True)
    os.chdir(folder)
    records = table(30, seed=1).drop(columns="y")
    records.loc[::2, "signal0"] = records.loc[::3, ["signal1", "signal2"]] = np.nan
    records.to_parquet("records.parquet")
    for name, variant in VARIANTS.items():
        bundle = bundle_of(state_of(table(1200, seed=0), COMMON | variant))
        controls = Config(variant).operations_for(bundle.model.spec).controls
        model = cate_spark.load(store(with_controls(bundle, controls), f"models/{name}"))
        write_answers(name, model, records)
    history = table(1200, seed=0).assign(explored=np.arange(1200) % 4 == 0)
    history["signal0_status"] = np.where(history.explored | (history.age < 32), "hit", "")
    selective = bundle_of(state_of(history, COMMON | {"random_sample": "explored"}))
    write_answers("selective", cate_spark.load(store(selective, "models/selective")), records)
    points = Path("points.csv")
    points.write_text(POINTS)
    history = table(1200, seed=0)
    model = cate_spark.load(store(scorecards.trained(history, INCUMBENT), "models/incumbent"))
    points.unlink()
    write_answers("incumbent", model, records)
    where = "--incoming", "records.parquet", "--model", "models/waterfall", "--output", "runs"
    loop = "--set", "explore=0.2", "--set", "keep_records=true", "--set", "orders.carry_open=true"
    main(["score", *where, *loop, "--run-id", "first", "--run-date", day(0)])
