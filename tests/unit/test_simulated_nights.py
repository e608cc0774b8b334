"""A thousand nights, each of which is refused or right."""

import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from unittest import mock

from cate_spark.spec.money import to_micros
from cate_spark.spec.operations import Operations
from tests.local_night import local_night
from tests.simulation import CAP, TERMS, Simulation, trained_bundle

SEEDS, NIGHTS = 40, 25
OPERATIONS = Operations(nightly_cap=to_micros(CAP), orders=TERMS)


def play(trained, folder, seed):
    folder, model_of = folder / str(seed), cache(lambda offer: offer.model(trained))

    def score(offer, *night):
        local_night(folder / "runs", model_of(offer), *night, OPERATIONS, tasks=1 + (seed % 4 == 0))

    simulation = Simulation(folder, score, seed, trouble=0.2)
    with mock.patch.object(os, "fsync"):
        for night in range(NIGHTS):
            try:
                simulation.night()
            except Exception as error:
                raise AssertionError(f"seed {seed}, night {night}") from error
    return simulation.seen


def test_nothing_is_ordered_twice_no_limit_is_passed_and_the_bill_is_exact(tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        seen = sum(processes.map(partial(play, trained_bundle().model, tmp_path), range(SEEDS)), Counter())

    assert set(seen) >= {"order", "pending", "deferred", "ineligible", "unavailable", "missing"}
    assert set(seen) >= {"hit", "no_hit", "error", "expired", "prices", "names", "baskets", "rollback"}
    assert set(seen) >= {"crash", "refused", "empty", "cut", "flip", "delete", "copy", "restore", "lose"}
