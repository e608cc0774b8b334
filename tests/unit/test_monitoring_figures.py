"""The intervals of `monitor` cover the truth as often as they say, and its small groups are pooled."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.stats import norm

from cate_spark.data.groups import Grouping
from cate_spark.monitoring.figures import Aggregator, auc, ks, mean, share
from tests.support import PLANTED, spec_of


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


def test_a_months_small_groups_are_pooled_and_a_small_pool_is_left_out():
    grouping = Grouping.fit(spec_of(PLANTED), "sex", pa.array(["F", "M", "X", "Y"] * 20))
    aggregator = Aggregator({}, {}, {"group0": grouping}, None)

    def shown(**sizes):
        sums = pd.DataFrame({"column": "group0", "group": list(sizes), "records": list(sizes.values())})
        return {cell["group"].iloc[0]: cell["records"].sum() for cell in aggregator.reportable_groups(sums)}

    assert shown(F=20, M=19, X=1) == {"sex=F": 20, "sex=other": 20}
    assert shown(F=20, M=30, X=10, Y=9) == {"sex=F": 20, "sex=M": 30}
