"""Which histories an incumbent's certificate refuses, and the ordinary ones near them that it takes."""

from dataclasses import replace

import numpy as np
import pytest

from cate_spark.errors import DataError
from cate_spark.features.encoder import Encoder
from cate_spark.spec.operations import Gates
from cate_spark.training.incumbent.coverage import check_coverage
from tests.scorecards import applicants, config_of, write_points
from tests.support import history_of

HISTORY = applicants(3000)
DRAWS = np.random.default_rng(5).random(len(HISTORY))


@pytest.fixture(scope="module", params=["table", "column"])
def points(request, tmp_path_factory):
    return write_points(tmp_path_factory.mktemp("scorecard")) if request.param == "table" else None


def notes_on(frame, config, answers=None, **gates):
    history = replace(history_of(frame, config), answers=answers or {})
    return check_coverage(history, Encoder.fit(history.spec, history.cells), Gates(**gates))


def without_bureau(frame, lacks):
    return frame.assign(
        debt=frame.debt.mask(lacks), score=frame.score.mask(lacks), bureau_status=np.where(lacks, None, "hit")
    )


@pytest.mark.parametrize("share", [0.04, 0.6])
def test_records_that_a_rule_kept_from_a_product_are_no_cause_for_refusal(points, share):
    refused = share > DRAWS
    frame = without_bureau(HISTORY, refused)
    for each in frame, frame.drop(columns="bureau_status"):
        assert notes_on(each, config_of(points), {"eligible0": ~refused}) == []


def test_a_lack_that_no_rule_explains_is_refused_with_the_ways_on(points):
    frame = without_bureau(HISTORY, DRAWS < 0.08).assign(study=True)
    with pytest.raises(DataError, match=r"(?s)'bureau' was not.*`rules.bureau.eligible`.*`random_sample`"):
        notes_on(frame, config_of(points), {"eligible0": DRAWS > 0.04, "eligible1": DRAWS > 0.08})
    with pytest.raises(DataError, match=r"rules\.bureau\.eligible") as refusal:
        notes_on(frame, config_of(points, random_sample="study"))
    assert "random_sample" not in str(refusal.value)


def test_in_a_collected_history_only_explored_records_may_lack_a_product(points):
    frame = without_bureau(HISTORY, DRAWS < 0.04).assign(explored=True, planned_products="bank")
    assert notes_on(frame, config_of(points, random_sample="explored")) == []
    with pytest.raises(DataError, match="set `random_sample: explored`"):
        notes_on(frame.assign(explored=DRAWS > 0.9), config_of(points))
