"""Reason codes, against a hand calculation and against exact Shapley values."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

import cate_spark
from cate_spark.errors import ConfigError
from cate_spark.features.column import NOT_BOUGHT
from cate_spark.model.trees.forest import LEAF
from tests import scorecards
from tests.scorecards import CUTS, HOMES, WEIGHTS, applicants
from tests.spark.nights import store
from tests.support import PLANTED, SIGNALS, bundle_of, cells_of, planted, spec_of, state_of
from tests.tree_shap import first_reason_agreement, shap_values

REASONS = [f"reason_{rank}" for rank in (1, 2, 3)]
OWN = PLANTED | {"reasons": 3, "decision": {"false_negative": 100, "false_positive": 100}}


@pytest.fixture(scope="module")
def boosted():
    state = state_of(planted(3000), OWN | {"classifier": {"name": "boosting", "trees": 40}})
    return state, bundle_of(state)


def points_of(frame):
    numbers = {name: weight * np.digitize(frame[name], CUTS) for name, weight in WEIGHTS.items()}
    return pd.DataFrame(numbers | {"home": frame.home.map(HOMES)})


def test_a_points_table_gives_the_reasons_of_a_hand_calculation(tmp_path):
    history, new = applicants(3000), applicants(400, seed=1).drop(columns="score")
    reasons = {"top": 3, "codes": {"DEBT": "R12 Too much debt"}}
    bundle = scorecards.trained(
        history, scorecards.config_of(scorecards.write_points(tmp_path), reasons=reasons)
    )
    reference = bundle.card.reference
    assert reference.lowest_score == 520
    just_passed = history[history.score.between(520, reference.highest_score)]
    assert 0.1 <= len(just_passed) / (history.score >= 520).sum() < 0.15

    found = cate_spark.load(store(bundle, tmp_path / "model")).predict(new)
    shortfalls = points_of(just_passed).mean() - points_of(new)
    for row, own in shortfalls.rename(columns={"debt": "R12 Too much debt"}).iterrows():
        expected = list(own[own > 0].sort_values(ascending=False).index[:3])
        is_declined = found.decision[row] == "decline"
        assert list(found.loc[row, REASONS].dropna()) == (expected if is_declined else [])
    assert 50 < found.reason_1.notna().sum() < 350


def test_the_reference_for_trees_is_the_shapley_value_by_its_definition(boosted):
    state, bundle = boosted
    forest, codes = bundle.model.classifier.scorer, state.sample.batch.codes
    forest = replace(forest, roots=forest.roots[:2])
    record, others = codes[:, :1].copy(), codes[:, 1:4]
    record[5:] = NOT_BOUGHT

    def output(own):
        total = 0
        for node in forest.roots:
            while (column := forest.column[node]) != LEAF:
                goes_left = np.unpackbits(forest.goes_left[node])[own[column]]
                node = (forest.left if goes_left else forest.right)[node]
            total += forest.value[node]
        return total

    expected, orders = np.zeros(len(codes)), list(permutations(range(5)))
    for other in others.T:
        for order in orders:
            mixed = np.where(record[:, 0] == NOT_BOUGHT, NOT_BOUGHT, other)
            for column in order:
                before, mixed[column] = output(mixed), record[column, 0]
                expected[column] += (output(mixed) - before) / len(orders) / others.shape[1]
    assert expected.any()
    assert shap_values(forest, record, others)[0] == pytest.approx(expected)


def test_the_first_reason_of_trees_is_nearly_always_treeshaps(boosted):
    state, bundle = boosted
    batch = bundle.model.encoder.encode(cells_of(planted(600, seed=1)))[0]
    assert first_reason_agreement(bundle.model, state.sample, batch, 100) >= 0.85


@pytest.mark.parametrize("keys", [{}, {"classifier": "logistic"}, {"classifier": "logistic", "fill": "mean"}])
def test_only_final_flagged_records_get_reasons_and_only_for_data_that_they_hold(boosted, keys, tmp_path):
    bundle = bundle_of(boosted[0], replace(spec_of(OWN | keys)) if keys else None)
    new, rng = planted(900, seed=2), np.random.default_rng(0)
    statuses = pd.DataFrame(
        {name: rng.choice(["hit", "no_hit", ""], len(new), p=[0.7, 0.1, 0.2]) for name in SIGNALS}
    )
    new[SIGNALS] = new[SIGNALS].where(statuses == "hit")
    model = cate_spark.load(store(bundle, tmp_path))
    new = new.drop(columns=["noise0", "noise1", "noise2"]).join(statuses.add_suffix("_status"))
    found = model.predict(new)

    is_explained = (found.status == "final") & (found.prediction == 1)
    assert is_explained.sum() > 50
    assert (found.reason_1.notna() == is_explained).all()
    for row, own in statuses.iterrows():
        hits, named = list(own.index[own == "hit"]), list(found.loc[row, REASONS].dropna())
        assert found.products_hit[row] == ",".join(hits)
        assert len(set(named)) == len(named)
        assert set(named) <= {*hits, "income", "age"}
    alone = is_explained.idxmax()
    assert model.predict(new.loc[[alone]])[REASONS].equals(found.loc[[alone], REASONS])


def test_columns_with_one_code_give_it_once(boosted, tmp_path):
    spec = spec_of(OWN | {"reasons": {"top": 3, "codes": dict.fromkeys(SIGNALS, "Credit file")}})
    found = cate_spark.load(store(bundle_of(boosted[0], spec), tmp_path)).predict(planted(300, seed=3))
    assert (found[REASONS] == "Credit file").sum(axis=1).max() == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"classifier": "svm"}, "needs classifier: boosting or logistic"),
        ({"reasons": {"for": "decline"}}, "Add `bands`"),
        ({"reasons": {"codes": {"singal0": "x"}}}, "Did you mean 'signal0'"),
        ({"id": "reason_2"}, "also the name of an output column"),
        (
            {"incumbent": {"score_column": "s"}, "bands": scorecards.TWO_BANDS, "classifier": None},
            "needs incumbent.scorecard",
        ),
    ],
)
def test_what_cannot_be_explained_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        spec_of(OWN | keys)
