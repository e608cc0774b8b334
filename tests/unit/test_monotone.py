"""`monotone` holds in every basket, even where the history says otherwise."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from cate_spark.errors import ConfigError
from tests.support import bundle_of, cells_of, spec_of, state_of

DIRECTIONS = {"income": "down", "late": "up", "debt": "up"}
CONFIG = {
    "label": "y",
    "observed": ["income", "region"],
    "products": {
        "bureau": {"price": 1, "columns": ["late", "age"]},
        "bank": {"price": 1, "columns": ["debt"]},
        "other": {"price": 1, "columns": ["rent"]},
    },
    "special_values": {"late": [-7]},
    "clusters": 1,
    "monotone": DIRECTIONS,
}


def borrowers(size, seed):
    """Risk waves with `late`, falls with `debt`, and is highest for the special code."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        rng.normal(size=(size, 5)).round(2), columns=["income", "late", "age", "debt", "rent"]
    )
    is_special = rng.random(size) < 0.15
    risk = frame.late + 1.5 * np.sin(3 * frame.late) - 0.5 * frame.debt + frame.income * (frame.rent - 0.5)
    explored = rng.random(size) < 0.3
    return frame.assign(
        y=(rng.logistic(size=size) < np.where(is_special, 3, risk)).astype(int),
        late=frame.late.mask(is_special, -7).mask(rng.random(size) < 0.1),
        region=rng.choice(["north", "south"], size),
        explored=explored,
        status=np.where(explored | (frame.income < 0), "hit", ""),
    )


def breaches(model, frame):
    grid, found = np.linspace(-3.5, 3.5, 40), 0
    for name, direction in DIRECTIONS.items():
        varied = frame.loc[frame.index.repeat(len(grid))].assign(**{name: np.tile(grid, len(frame))})
        batch = model.encoder.encode(cells_of(varied), history=True)[0]
        for basket in product([False, True], repeat=3):
            logits = model.classifier.logits(batch, batch.held & np.array(basket)[:, None])
            steps = np.diff(logits.reshape(len(frame), -1)) * (1 if direction == "up" else -1)
            found += (steps < -1e-12).sum()
    return found


@pytest.mark.parametrize(
    ("seed", "classifier", "selective"),
    [(0, "boosting", False), (1, "boosting", True), (2, "logistic", False), (3, "logistic", True)],
)
def test_no_basket_breaks_the_order(seed, classifier, selective):
    history, config = borrowers(1500, seed), CONFIG | {"classifier": classifier}
    if selective:
        history, config = (
            history.rename(columns={"status": "bank_status"}),
            config | {"random_sample": "explored"},
        )
    model = bundle_of(state_of(history, config)).model
    assert breaches(model, borrowers(60, seed + 10)) == 0

    probe = borrowers(200, 9)
    special, lowest = (
        model.classifier.logits(
            batch := model.encoder.encode(cells_of(probe.assign(late=late)))[0], batch.held
        )
        for late in (-7, -3)
    )
    assert special.mean() > lowest.mean() + 1


def test_without_the_key_that_history_breaks_it():
    model = bundle_of(state_of(borrowers(1500, 0), CONFIG | {"monotone": {}})).model
    assert breaches(model, borrowers(60, 10)) > 100


def test_what_has_no_order_is_refused():
    with pytest.raises(ConfigError, match="holds categories"):
        state_of(borrowers(300, 0), CONFIG | {"monotone": {"region": "up"}})
    with pytest.raises(ConfigError, match="needs classifier"):
        spec_of(CONFIG | {"classifier": "svm"})
