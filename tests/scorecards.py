"""A small scorecard whose score is known by plain arithmetic, and models trained around it without Spark."""

import numpy as np
import pandas as pd

from cate_spark.config.operations import Gates
from cate_spark.config_file.config import Config
from cate_spark.training import pipeline
from cate_spark.training.promotion import with_controls
from tests.support import cells_of, history_of

CUTS = [-1.2, -0.6, 0, 0.6, 1.2]
WEIGHTS = {"age": 12, "debt": -14, "cash": 7, "rent": 3}  # points for each bin further up
HOMES = {"own": 10, "rent": -5, "None": -20}
MISSING = {"debt": -30}
PRICES = {"bureau": 3, "bank": 2, "landlord": 1.5}
TWO_BANDS = {"labels": ["decline", "approve"], "cutoffs": [520]}
THREE_BANDS = {"labels": ["decline", "refer", "approve"], "cutoffs": [490, 540]}
COLUMNS = {"bureau": "debt", "bank": "cash", "landlord": "rent"}


def write_points(folder):
    edges = ["-inf", *CUTS, "inf"]
    rows = [("basepoints", "", 500), *(("home", home, points) for home, points in HOMES.items())]
    for name, weight in WEIGHTS.items():
        rows += [(name, f"[{edges[n]},{edges[n + 1]})", weight * n) for n in range(len(CUTS) + 1)]
        rows += [(name, "missing", MISSING[name])] if name in MISSING else []
    pd.DataFrame(rows, columns=["variable", "bin", "points"]).to_csv(folder / "points.csv", index=False)
    return str(folder / "points.csv")


def scores_of(frame):
    total = 500 + frame["home"].map(HOMES)
    for name, weight in WEIGHTS.items():
        total += np.where(
            frame[name].isna(), MISSING.get(name, np.nan), weight * np.digitize(frame[name], CUTS)
        )
    return total.astype(float)


def applicants(size, seed=0):
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(size, 1))
    frame = pd.DataFrame((0.5 * shared + rng.normal(size=(size, 4))).round(3), columns=list(WEIGHTS))
    frame = frame.assign(id=[f"a{seed}-{n}" for n in range(size)], home=rng.choice(list(HOMES), size))
    return frame.assign(score=scores_of(frame), sex=rng.choice(["F", "M"], size))


def config_of(points=None, limit=0.02, **keys):
    given = {"scorecard": points} if points else {"score_column": "score"}
    return {
        "id": "id",
        "observed": ["age", "home"],
        "products": {name: {"price": price, "columns": [COLUMNS[name]]} for name, price in PRICES.items()},
        "incumbent": given | {"max_disagreement": limit},
        "bands": TWO_BANDS,
        "rounds": 3,
    } | keys


def trained(frame, config, stored=None):
    history = history_of(frame, config)
    controls = Config(config).operations_for(history.spec).controls
    return with_controls(pipeline.train(history, Gates(), stored), controls)


def encoded(model, frame, history=True):
    batch, errors = model.encoder.encode(cells_of(frame), history=history)
    assert not errors.reasons
    return batch


def bands_of(frame, bands=TWO_BANDS):
    return np.digitize(frame["score"], bands["cutoffs"])


def play(model, truth, supply_score=False, free=("id", "age", "home")):
    """Delivers what a loaded model orders, until it orders nothing. Gives the predictions, and all the orders."""
    table, orders = truth[list(free)].assign(debt=np.nan, cash=np.nan, rent=np.nan), []
    while len(plans := model.plan(table).query("action == 'order'")):
        orders.append(plans.assign(night=len(orders)))
        for product, own in plans.groupby("product"):
            table.loc[table.id.isin(own.id), COLUMNS[product]] = truth[COLUMNS[product]]
    if supply_score:
        table["score"] = truth.score.where(table.notna().all(axis=1))
    return model.predict(table), pd.concat(orders)
