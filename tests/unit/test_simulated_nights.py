"""A thousand nights of the product's own steps, each of which is refused or right."""

import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import pyarrow as pa

from cate_spark.config.money import to_micros
from cate_spark.config.operations import Gates, Operations, Rule
from tests.nights import night_in_process
from tests.simulation import BACKUP, CAP, TERMS, Simulation, trained_bundle
from tests.support import SIGNALS

SEEDS, NIGHTS = 40, 25
# Vendors here answer without delivering, and often enough to trip the gate on missing data.
OPERATIONS = Operations(nightly_cap=to_micros(CAP), orders=TERMS, gates=Gates(max_missing_share=1))


def vendor_files(simulation, offer, answers):
    """Each answer as a row in the file of its order's product. Every value of a hit is 0.5."""
    files = {}
    for name, column in offer.columns.items():
        if own := [answer for answer in answers if simulation.accounts.orders[answer[0]].column == column]:
            columns = dict(zip(["order_id", "status", "attempt"], zip(*own, strict=True), strict=True))
            files[name] = pa.table(columns | {SIGNALS[0] if column == BACKUP else column: [0.5] * len(own)})
    return files


def play(trained, card, folder, seed):
    folder, model_of = folder / str(seed), cache(lambda offer: offer.model(trained))

    def score(offer, *night):
        *night, answers = night
        operations, files = replace(OPERATIONS, rules={offer.names[2]: Rule(eligible="consent")}), {}
        # Every other seed has vendors' terms. Every other of those also carries records, and gets vendor files.
        if seed % 4 == 3:
            operations = replace(operations, orders=replace(TERMS, carry_open=True))
            answers, files = answers[::2], vendor_files(simulation, offer, answers[1::2])
        # For a third of the seeds, the ledger keeps changing its number of buckets.
        buckets = 1 + (seed % 3 == 0) * (simulation.day // 3 % 3)
        night_in_process(folder / "runs", model_of(offer), card, *night, answers, operations, buckets, files)

    simulation = Simulation(folder, score, seed, trouble=0.2, has_terms=bool(seed % 2), has_consent=True)
    with mock.patch.object(os, "fsync"):
        for night in range(NIGHTS):
            try:
                simulation.night()
            except Exception as error:
                raise AssertionError(f"seed {seed}, night {night}") from error
    return simulation.seen


def test_nothing_is_ordered_twice_no_limit_is_passed_and_the_bill_is_exact(tmp_path):
    bundle = trained_bundle()
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        seen = sum(processes.map(partial(play, bundle.model, bundle.card, tmp_path), range(SEEDS)), Counter())

    assert set(seen) >= {"order", "pending", "deferred", "ineligible", "unavailable", "missing", "backup"}
    assert set(seen) >= {"hit", "no_hit", "error", "expired", "prices", "names", "baskets", "rollback"}
    assert set(seen) >= {"crash", "refused", "empty", "cut", "flip", "delete", "copy", "restore", "lose"}
    assert set(seen) >= {"no consent", "gate"}
