"""Which histories an incumbent's certificate refuses, and the ordinary ones near them that it takes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from cate_spark.config.operations import Gates
from cate_spark.data.encoder import Encoder
from cate_spark.errors import DataError
from cate_spark.targets.scorecard.coverage import check_coverage
from tests.scorecards import THREE_BANDS, applicants, config_of, scores_of, write_points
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


CUTOFF = np.quantile(HISTORY.score, 0.4)
IS_DECLINED = HISTORY.score < CUTOFF
CUT_SHORT = {
    "overrides": ~IS_DECLINED | (DRAWS < 0.02),
    "overrides near the cut-off": ~IS_DECLINED | (DRAWS < 0.1) & (HISTORY.score > CUTOFF - 15),
    "an older cut-off": HISTORY.score >= CUTOFF - 12,
    "an older cut-off with overrides": (HISTORY.score >= CUTOFF - 12) | (DRAWS < 0.02),
    "a tenth of the declines": ~IS_DECLINED | (DRAWS < 0.1),
    "a tenth of the approvals": IS_DECLINED | (DRAWS < 0.1),
}


def cut_at(*cutoffs, labels=("decline", "approve"), **keys):
    return {"labels": list(labels), "cutoffs": [float(cutoff) for cutoff in cutoffs], **keys}


@pytest.mark.parametrize("limit", [0.01, 0])
def test_a_missing_side_is_always_refused(points, limit):
    config = config_of(points, limit if points else 0.01, bands=THREE_BANDS)
    with pytest.raises(DataError, match=r"below the cut-off 490.*'decline'.*booked loans"):
        notes_on(HISTORY[HISTORY.score >= 490], config, selective_history="warn")
    with pytest.raises(DataError, match=r"at or above the cut-off 540.*'approve'"):
        notes_on(HISTORY[HISTORY.score < 540], config)


@pytest.mark.parametrize("kept", CUT_SHORT)
def test_a_side_that_is_cut_short_is_refused(points, kept):
    three = cut_at(CUTOFF, CUTOFF + 30, labels=["decline", "refer", "approve"])
    for bands in cut_at(CUTOFF), three:
        with pytest.raises(DataError, match=r"cut short.*`weight`.*max_disagreement: 0"):
            notes_on(HISTORY[CUT_SHORT[kept]], config_of(points, bands=bands))


@pytest.mark.parametrize("kept", ["overrides", "an older cut-off", "a tenth of the declines"])
@pytest.mark.parametrize("best", [{"best": "pass"}, {}])
def test_a_probability_of_default_is_tested_at_its_upper_end(kept, best):
    frame = HISTORY.assign(score=expit((450 - HISTORY.score) / 30))
    config = config_of(bands=cut_at(expit((450.5 - CUTOFF) / 30), labels=["pass", "fail"], **best))
    assert notes_on(frame, config) == []
    with pytest.raises(DataError, match="too few of its records score above"):
        notes_on(frame[CUT_SHORT[kept]], config)


def test_each_way_on_from_a_history_that_is_cut_short_works(points):
    frame = HISTORY.assign(w=np.where(IS_DECLINED, 10, 1))[CUT_SHORT["a tenth of the declines"]]
    bands = cut_at(CUTOFF)
    assert notes_on(frame, config_of(points, bands=bands, weight="w")) == []
    [note] = notes_on(frame, config_of(points, bands=bands), selective_history="warn")
    assert "certificate does not hold" in note
    if points:
        assert "No decision can differ" in notes_on(frame, config_of(points, 0, bands=bands))[0]
        with pytest.raises(DataError, match="cut short"):
            notes_on(frame, config_of(points, {"approve": 0, "decline": 0.01}, bands=bands))


@pytest.mark.parametrize("size", [300, 3000])
@pytest.mark.parametrize("declined", [0.01, 0.03, 0.3, 0.9])
def test_a_whole_history_passes_wherever_its_cutoff_lies(points, size, declined):
    for seed in range(3):
        frame = applicants(size, seed)
        assert notes_on(frame, config_of(points, bands=cut_at(frame.score.quantile(declined) + 0.5))) == []


@pytest.mark.parametrize(
    "scores",
    [
        HISTORY.score.clip(480, 550),
        HISTORY.score // 10 * 10,
        np.ceil(HISTORY.score.rank(method="first", pct=True) * 100),
        expit((HISTORY.score - 500) / 15).round(2),
    ],
    ids=["clipped", "in tens", "percentiles", "rounded probabilities"],
)
def test_scores_on_other_scales_pass(scores):
    for cutoff in np.quantile(scores[scores > scores.min()], [0, 0.03, 0.4]):
        assert notes_on(HISTORY.assign(score=scores), config_of(bands=cut_at(cutoff))) == []


@pytest.mark.parametrize("with_table", [True, False])
def test_lumpy_scores_pass_with_the_cutoff_in_any_gap_unless_they_are_cut_short(with_table, tmp_path):
    bins = {"age": [0, 7, 11], "debt": [90, 80, 0], "cash": [0, 3, 25]}
    edges = ["[-inf,-1)", "[-1,1)", "[1,inf)"]
    rows = [(name, *each) for name, points in bins.items() for each in zip(edges, points, strict=True)]
    pd.DataFrame(rows, columns=["variable", "bin", "points"]).to_csv(tmp_path / "few.csv", index=False)
    scores = sum(np.take(points, np.digitize(HISTORY[name], [-1, 1])) for name, points in bins.items())
    table = str(tmp_path / "few.csv") if with_table else None
    for cutoff in np.unique(scores)[1:]:
        assert notes_on(HISTORY.assign(score=scores), config_of(table, bands=cut_at(cutoff))) == []
    booked = HISTORY.assign(score=scores)[(scores >= 90) | (DRAWS < 0.02)]
    with pytest.raises(DataError, match="cut short"):
        notes_on(booked, config_of(table, bands=cut_at(90)))


def test_a_label_that_contradicts_the_direction_is_refused(points):
    def notes(slope, best="pass", positive=1, labels=("fail", "pass")):
        frame = HISTORY.assign(bad=(expit(-1.5 + slope * (HISTORY.score - 520) / 30) > DRAWS) * 1)
        label = {"column": "bad", "positive": positive}
        return notes_on(frame, config_of(points, label=label, bands=cut_at(520, labels=labels, best=best)))

    assert notes(-1) == notes(0) == notes(0.05) == notes(1, best="fail") == []
    for wrong in {"slope": 1}, {"slope": -1, "positive": 0}, {"slope": -1, "labels": ("pass", "fail")}:
        with pytest.raises(DataError, match=r"contradicts.*`bands\.best`.*`label\.positive`"):
            notes(**wrong)


def test_products_that_the_richest_never_had_are_refused_until_blank_says_why(points):
    def notes(is_blank, meaning=None):
        frame = HISTORY.assign(debt=HISTORY.debt.mask(is_blank))
        config = config_of(points)
        config["products"]["bureau"]["blank"] = meaning
        return notes_on(frame.assign(score=scores_of(frame)), config)

    is_rich = HISTORY.age > HISTORY.age.quantile(0.72)
    with pytest.raises(DataError, match=r"(?s)empty for 28%.*`products\.bureau\.blank`"):
        notes(is_rich)
    with pytest.raises(DataError, match=r"(?s)'bureau' was not bought.*`random_sample`"):
        notes(is_rich, "not_bought")
    assert notes(is_rich, "no_hit") == notes(DRAWS < 0.3) == []
