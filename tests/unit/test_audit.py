"""Adverse-impact ratios and their intervals, against repeated samples from a known population."""

import numpy as np
import pyarrow as pa

from cate_spark.training.audit import Audited, Treated
from tests.support import PLANTED, spec_of

SPEC = spec_of(PLANTED | {"audit_only": ["sex"]})


def audit(rng, size=600, copies=1):
    """With everything bought 80% of men are approved, and 60% of women. The policy declines a tenth of those women."""
    is_woman, draw = rng.random(size) < 0.4, rng.random(size)
    ones = np.ones(size * copies)

    def way(rate_of_women):
        declined = draw > np.where(is_woman, rate_of_women, 0.8)
        return Treated(ones, ones, declined.astype(int).repeat(copies), ones)

    ids, sex = np.arange(size).repeat(copies), pa.array(np.where(is_woman, "F", "M").repeat(copies))
    [found] = Audited(SPEC, 2, ids % 2, ids, ones, way(0.54), way(0.6)).audits({"sex": sex})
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
