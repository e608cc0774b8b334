"""Generated motor policies whose true frequencies are known."""

import numpy as np
import pandas as pd

MOTOR = {
    "id": "id",
    "label": {"column": "claims", "kind": "count", "time_on_risk": "years", "amount": "incurred"},
    "observed": ["age", "use"],
    "products": {
        "record": {"price": 9, "columns": ["points"]},
        "vehicle": {"price": 2, "columns": ["power"]},
        "noise": {"price": 1, "columns": ["colour"]},
    },
    "clusters": 6,  # enough for the couriers to have their own
}


def policies(size, seed=0, base=0.15):
    """Only couriers' driving records vary, though they are no riskier on average. The riskiest cancel soonest."""
    rng = np.random.default_rng(seed)
    age, use = (
        rng.integers(18, 80, size),
        rng.choice(["courier", "commute", "leisure"], size, p=[0.3, 0.4, 0.3]),
    )
    points = np.where(use == "courier", rng.choice([0, 6], size, p=[0.7, 0.3]), 3)
    power = rng.normal(size=size).round(2)
    by_points = np.select([points == 0, points == 6], [0.25, 2.75], 1)
    relativity = by_points * np.exp(0.3 * power - 0.012 * (age - 48))
    years = (rng.uniform(0.3, 1.6, size) / np.sqrt(relativity)).clip(0.02, 1).round(3)
    claims = rng.poisson(base * relativity * years)
    return pd.DataFrame(
        {
            "id": [f"p{seed}-{number}" for number in range(size)],
            "age": age,
            "use": use,
            "sex": rng.choice(["F", "M"], size),
            "points": points,
            "power": power,
            "colour": rng.choice(list("abcdefgh"), size),
            "years": years,
            "claims": claims,
            "incurred": rng.gamma(2 * claims + 1e-9, 1000).round(2),
            "truth": (base * relativity).round(7),
        }
    )
