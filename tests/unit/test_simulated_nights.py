"""A thousand nights, each of which is refused or right."""

import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from unittest import mock

from cate_spark.spec.money import to_micros
from cate_spark.spec.operations import Operations
from tests.local_night import local_night
from tests.simulation import CAP, TERMS, Simulation, trained_bundle

SEEDS, NIGHTS = 40, 25
OPERATIONS = Operations(nightly_cap=to_micros(CAP), orders=TERMS)
CARRYING = replace(OPERATIONS, orders=replace(TERMS, carry_open=True))


def play(trained, folder, seed):
    folder, model_of = folder / str(seed), cache(lambda offer: offer.model(trained))

    def score(offer, *night):
        *night, answers = night
        # Every other seed has vendors' terms. Every other of those also carries records, and gets vendor files.
        operations, responses, rows = (
            (CARRYING, answers[::2], answers[1::2]) if seed % 4 == 3 else (OPERATIONS, answers, ())
        )
        local_night(
            folder / "runs", model_of(offer), *night, responses, operations, 1 + (seed % 3 == 0), rows
        )

    simulation = Simulation(folder, score, seed, trouble=0.2, has_terms=bool(seed % 2))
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

    assert set(seen) >= {"order", "pending", "deferred", "ineligible", "unavailable", "missing", "backup"}
    assert set(seen) >= {"hit", "no_hit", "error", "expired", "prices", "names", "baskets", "rollback"}
    assert set(seen) >= {"crash", "refused", "empty", "cut", "flip", "delete", "copy", "restore", "lose"}
