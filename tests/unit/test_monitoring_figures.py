"""The intervals of `monitor` cover the truth as often as they say."""

import numpy as np
import pytest
from scipy.stats import norm

from cate_spark.monitoring.figures import auc, ks, mean, share


def test_the_intervals_of_auc_and_ks_cover_the_truth():
    rng, edges, covered = np.random.default_rng(0), np.linspace(-5, 6, 500), []
    for _ in range(400):
        bads, goods = (np.histogram(rng.normal(*each), edges)[0] for each in ((1, 1, 400), (0, 1, 2000)))
        found = (auc(bads, goods), norm.cdf(2**-0.5)), (ks(bads, goods), 2 * norm.cdf(0.5) - 1)
        covered.append([each.low <= truth <= each.high for each, truth in found])
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.95], abs=0.04)


def test_a_single_record_has_a_value_and_no_interval():
    assert share(0, 0) is mean(0, 0, 0) is None
    for figure in (mean(1, 1, 1), auc(np.array([0, 1]), np.array([5, 0]))):
        assert figure.value == 1
        assert np.isnan([figure.low, figure.high]).all()
