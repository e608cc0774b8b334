"""Reason codes, against a hand calculation and against exact Shapley values."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

import cate_spark
from cate_spark.arrays import sigmoid
from cate_spark.data.column import NOT_BOUGHT
from cate_spark.errors import ConfigError
from cate_spark.model.decide import decide
from cate_spark.model.reasons import shortfalls
from cate_spark.model.trees.forest import LEAF
from cate_spark.training.explanations import just_passed
from tests import scorecards
from tests.scorecards import CUTS, HOMES, MISSING, WEIGHTS, applicants
from tests.spark.nights import store
from tests.support import PLANTED, SIGNALS, bundle_of, cells_of, planted, spec_of, state_of
from tests.tree_shap import shap_values

REASONS = [f"reason_{rank}" for rank in (1, 2, 3)]
OWN = PLANTED | {"reasons": 3, "decision": {"false_negative": 100, "false_positive": 100}}
BOOSTED = OWN | {"classifier": {"name": "boosting", "trees": 40}}


@pytest.fixture(scope="module")
def boosted():
    state = state_of(planted(3000), BOOSTED)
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
    reference_rows = history[history.score.between(520, reference.highest_score)]
    assert 0.1 <= len(reference_rows) / (history.score >= 520).sum() < 0.15

    found = cate_spark.load(store(bundle, tmp_path / "model")).predict(new)
    gaps = points_of(reference_rows).mean() - points_of(new)
    for row, own in gaps.rename(columns={"debt": "R12 Too much debt"}).iterrows():
        expected = list(own[own > 0].sort_values(ascending=False).index[:3])
        is_declined = found.decision[row] == "decline"
        assert list(found.loc[row, REASONS].dropna()) == (expected if is_declined else [])
    assert 50 < found.reason_1.notna().sum() < 350


def with_no_hits(frame, share, seed):
    frame["debt"] = frame.debt.mask(np.random.default_rng(seed).random(len(frame)) < share)
    return frame.assign(score=scorecards.scores_of(frame))


def test_no_hits_and_shared_codes_of_a_points_table_are_those_of_a_hand_calculation(tmp_path):
    codes = {"Bureau": "R01 No file", "cash": "R2 Money", "rent": "R2 Money"}
    history, new = with_no_hits(applicants(3000), 0.1, 0), with_no_hits(applicants(600, seed=1), 0.3, 1)
    config = scorecards.config_of(scorecards.write_points(tmp_path), reasons={"top": 3, "codes": codes})
    bundle = scorecards.trained(history, config)
    new["bureau_status"] = np.where(new.debt.isna(), "no_hit", "hit")
    found = cate_spark.load(store(bundle, tmp_path / "model")).predict(new.drop(columns="score"))

    def points(frame):
        return points_of(frame).assign(debt=lambda table: table.debt.mask(frame.debt.isna(), MISSING["debt"]))

    gaps = points(history[history.score.between(520, bundle.card.reference.highest_score)]).mean() - points(
        new
    )
    gaps["R2 Money"] = gaps.pop("cash") + gaps.pop("rent")
    gaps["R01 No file"], gaps["debt"] = gaps.debt * new.debt.isna(), gaps.debt * new.debt.notna()
    for row, own in gaps[found.decision == "decline"].iterrows():
        expected = own[own > 0].sort_values(ascending=False).index[:3]
        assert list(found.loc[row, REASONS].dropna()) == list(expected)


@pytest.mark.parametrize("best", ["high", "low"])
def test_a_record_in_the_best_bin_of_all_else_is_told_only_of_its_no_hit(tmp_path, best):
    sign, rng = (1 if best == "high" else -1), np.random.default_rng(0)
    rows = [("basepoints", "", 0), ("debt", "missing", -100)]
    for name in ("age", "debt", "cash"):
        rows += [(name, "[-inf,0)", -10), (name, "[0,inf)", 10)]
    table = pd.DataFrame(rows, columns=["variable", "bin", "points"])
    table.assign(points=sign * table.points).to_csv(tmp_path / "points.csv", index=False)
    history = applicants(3000).assign(debt=lambda frame: frame.debt.mask(rng.random(3000) < 0.1))
    bands = {"labels": ["fail", "pass"][::sign], "cutoffs": [0], "best": "pass"}
    config = scorecards.config_of(str(tmp_path / "points.csv"), reasons=3, bands=bands)
    model = cate_spark.load(store(scorecards.trained(history, config), tmp_path / "model"))

    new = applicants(2).assign(age=1, cash=1, debt=[np.nan, 1], bureau_status=["no_hit", "hit"])
    found = model.predict(new.drop(columns="score"))
    assert found.decision.tolist() == ["fail", "pass"]
    assert [list(row.dropna()) for _, row in found[REASONS].iterrows()] == [["bureau"], []]


@pytest.mark.parametrize("classifier", ["logistic", {"name": "boosting", "trees": 30}])
@pytest.mark.parametrize(
    ("offer", "reason"),
    [
        ({"products": {"bureau": {"price": 1, "columns": ["a", "b"], "blank": "no_hit"}}}, "R01 No file"),
        ({"products": {"a": {"price": 1, "columns": ["a", "b"], "blank": "no_hit"}}}, "a"),
    ],
)
def test_our_own_models_give_one_reason_for_a_no_hit(classifier, offer, reason, tmp_path):
    rng = np.random.default_rng(0)
    history = pd.DataFrame(rng.normal(size=(2000, 3)), columns=["free", "a", "b"])
    no_hit = rng.random(2000) < 0.15
    history["y"] = (
        np.where(no_hit, 6, history.a + history.b) + history.free + rng.logistic(size=2000) > 1
    ) * 1
    history.loc[no_hit, ["a", "b"]] = np.nan
    [product] = offer["products"]
    codes = {product: "R01 No file", "a": "R2 Too high"}
    config = {"label": "y", "observed": "free", "clusters": 1, "classifier": classifier} | offer
    bundle = bundle_of(state_of(history, config | {"reasons": {"top": 3, "codes": codes}}))
    new = pd.DataFrame({"free": [-1.5], "a": np.nan, "b": np.nan, f"{product}_status": "no_hit"})
    found = cate_spark.load(store(bundle, tmp_path)).predict(new)
    assert list(found.loc[0, REASONS].dropna()) == [reason]


def test_no_reason_is_given_without_a_shortfall(tmp_path):
    """Whoever lacks the product is flagged here, however good the free column is."""
    rng = np.random.default_rng(0)
    history = pd.DataFrame({"free": rng.normal(size=2000), "a": rng.normal(size=2000)})
    history["y"] = (3 + 0.5 * history.free + 4 * history.a + rng.logistic(size=2000) > 0) * 1
    config = {"label": "y", "observed": "free", "costs": {"a": 5}, "budget": {"per_record": 1}, "clusters": 1}
    config["costs"]["noise"], history["noise"] = 1, rng.normal(size=2000)
    bundle = bundle_of(state_of(history, config | {"classifier": "logistic", "reasons": 1}))
    found = cate_spark.load(store(bundle, tmp_path)).predict(pd.DataFrame({"free": [-1, 1]}))
    assert found.prediction.tolist() == [1, 1]
    assert found.reason_1.fillna("").tolist() == ["", "free"]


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
    model, batch = bundle.model, bundle.model.encoder.encode(cells_of(planted(600, seed=1)))[0]
    decisions = decide(model, batch)
    records = np.flatnonzero(decisions.decision == 1)[:100]
    reference = state.sample.batch.codes[
        :,
        just_passed(
            model.spec, sigmoid(model.classifier.logits(state.sample.batch, state.sample.batch.held)[:, 0])
        ),
    ]
    exact = shap_values(model.classifier.scorer, batch.take(records).codes, reference)
    assert (shortfalls(model, decisions, records).argmax(axis=1) == exact.argmax(axis=1)).mean() >= 0.85


@pytest.mark.parametrize("keys", [{}, {"classifier": "logistic"}, {"classifier": "logistic", "fill": "mean"}])
def test_only_final_flagged_records_get_reasons_and_only_for_data_that_they_hold(boosted, keys, tmp_path):
    bundle = bundle_of(state_of(planted(3000), OWN | keys)) if keys else boosted[1]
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
    assert not found.reason_1[~is_explained].any()
    assert found.reason_1[is_explained].notna().mean() > 0.9
    for row, own in statuses.iterrows():
        hits, named = list(own.index[own == "hit"]), list(found.loc[row, REASONS].dropna())
        assert found.products_hit[row] == ",".join(hits)
        assert len(set(named)) == len(named)
        assert set(named) <= {*hits, "income", "age"}
    alone = is_explained.idxmax()
    assert model.predict(new.loc[[alone]])[REASONS].equals(found.loc[[alone], REASONS])


def test_columns_with_one_code_give_it_once(boosted, tmp_path):
    spec = spec_of(BOOSTED | {"reasons": {"top": 3, "codes": dict.fromkeys(SIGNALS, "Credit file")}})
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
