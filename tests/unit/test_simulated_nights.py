"""A thousand nights, each of which is refused or right."""

import os
from collections import Counter
from functools import cache

import pytest

from cate_spark.spec.money import to_micros
from cate_spark.spec.operations import Operations
from tests.local_night import local_night
from tests.simulation import CAP, TERMS, Simulation, trained_bundle

SEEDS, NIGHTS = 40, 25
OPERATIONS = Operations(nightly_cap=to_micros(CAP), orders=TERMS)


def test_nothing_is_ordered_twice_no_limit_is_passed_and_the_bill_is_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    trained, seen = trained_bundle().model, Counter()
    model_of = cache(lambda offer: offer.model(trained))
    for seed in range(SEEDS):
        folder = tmp_path / str(seed)

        def score(offer, *night, output=folder / "runs", tasks=1 + (seed % 4 == 0)):
            local_night(output, model_of(offer), *night, OPERATIONS, tasks)

        simulation = Simulation(folder, score, seed)
        for night in range(NIGHTS):
            try:
                simulation.night()
            except Exception as error:
                raise pytest.fail.Exception(f"seed {seed}, night {night}") from error
        seen += simulation.seen

    assert set(seen) >= {"order", "pending", "deferred", "ineligible", "unavailable", "missing"}
    assert set(seen) >= {"hit", "no_hit", "error", "expired", "prices", "names", "baskets", "rollback"}
    assert set(seen) >= {"crash", "refused", "empty", "cut", "flip", "delete", "copy", "restore", "lose"}
