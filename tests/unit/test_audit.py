"""Adverse-impact ratios and their intervals, against repeated samples from a known population."""

import numpy as np
import pyarrow as pa
import pytest

from cate_spark.training.audit import AuditedRecords, TreatedRecords
from tests.support import PLANTED, spec_of

SPEC = spec_of(PLANTED | {"audit_only": ["sex"]})


def audit(rng, size=600, copies=1):
    """With everything bought 80% of men are approved, and 60% of women. The policy declines a tenth of those women."""
    is_woman, draw = rng.random(size) < 0.4, rng.random(size)
    ones = np.ones(size * copies)

    def way(rate_of_women):
        declined = draw > np.where(is_woman, rate_of_women, 0.8)
        return TreatedRecords(ones, ones, declined.astype(int).repeat(copies), ones)

    ids, sex = np.arange(size).repeat(copies), pa.array(np.where(is_woman, "F", "M").repeat(copies))
    [found] = AuditedRecords(SPEC, 2, ids % 2, ids, ones, way(0.54), way(0.6)).audits({"sex": sex})
    assert found.benchmark == "M"
    return next(group for group in found.groups if group.name == "F")


def test_the_intervals_cover_the_truth_19_times_in_20():
    rng = np.random.default_rng(0)
    groups = [audit(rng) for _ in range(300)]
    for estimates, truth in (
        ([group.policy.ratio for group in groups], 0.54 / 0.8),
        ([group.everything.ratio for group in groups], 0.6 / 0.8),
        ([group.ratio_change for group in groups], -0.06 / 0.8),
    ):
        assert 0.9 < np.mean([each.low <= truth <= each.high for each in estimates]) < 0.985


def test_copies_of_an_id_do_not_narrow_them():
    once, thrice = (audit(np.random.default_rng(1), copies=copies) for copies in (1, 3))
    assert np.allclose(list(vars(once.policy.ratio).values()), list(vars(thrice.policy.ratio).values()))
    assert np.isclose(once.ratio_change.low, thrice.ratio_change.low)


def audit_of(values, approval_rates=None, ids=None, spec=SPEC):
    """Each value's records are approved at its own rate, or else at one half."""
    size = len(values)
    rates = np.array([(approval_rates or {}).get(value, 0.5) for value in values])
    declined, ones = np.random.default_rng(0).random(size) > rates, np.ones(size)
    way, ids = (
        TreatedRecords(ones, ones, declined.astype(int), ones),
        np.arange(size) if ids is None else np.array(ids),
    )
    return AuditedRecords(spec, 2, ids % 2, ids, ones, way, way).audits({"sex": pa.array(values)})[0]


def sizes_of(audit):
    return {group.name: group.records for group in audit.groups}


@pytest.mark.parametrize(
    "favoured",
    [[None] * 200, ["Other"] * 200, ["Unknown"] * 200, ["NA"] * 200, [f"x{n}" for n in range(200)]],
)
def test_the_benchmark_is_an_identifiable_group(favoured):
    rates = dict.fromkeys(favoured, 1) | {"M": 0.7}
    assert audit_of(["F", "M"] * 300 + favoured, rates).benchmark == "M"


def test_a_special_value_is_no_benchmark_and_a_rare_code_joins_no_other_code():
    spec = spec_of(PLANTED | {"audit_only": ["sex"], "special_values": {"sex": [-9]}})
    found = audit_of([1, 2, -9] * 200 + [7], {-9: 1, 2: 0.7}, spec=spec)
    assert (found.benchmark, sizes_of(found), found.withheld) == ("2", {"-9": 200, "1": 200, "2": 200}, 1)


def test_groups_of_under_20_people_are_pooled_and_a_pool_of_under_20_is_only_counted():
    common = ["F"] * 100 + ["M"] * 20
    pooled = audit_of(common + ["a"] * 19 + ["other"] * 3 + [None] * 2)
    assert (sizes_of(pooled), pooled.withheld) == ({"F": 100, "M": 20, "other": 24}, 0)
    one_person = audit_of(common + ["a"] * 50, ids=[*range(120), *[120] * 50])
    assert (sizes_of(one_person), one_person.withheld) == ({"F": 100, "M": 20}, 1)
    assert audit_of(["F", "M"] * 5).groups == ()


def test_small_ranges_join_their_neighbours_and_the_outer_ones_are_open():
    assert sizes_of(audit_of([*range(1, 96), 7_654_321])) == {
        "up to 24": 24,
        "25 to 48": 24,
        "49 to 72": 24,
        "73 and over": 24,
    }


@pytest.mark.parametrize(("best", "benchmark"), [("pass", "M"), ("fail", "F")])
def test_approval_follows_the_best_band(best, benchmark):
    bands = {"labels": ["pass", "fail"], "cutoffs": [0.5], "best": best}
    spec = spec_of(
        PLANTED
        | {"audit_only": ["sex"], "bands": bands, "decision": {"false_negative": 1, "false_positive": 1}}
    )
    assert audit_of(["F", "M"] * 300, {"M": 0.8, "F": 0.3}, spec=spec).benchmark == benchmark
