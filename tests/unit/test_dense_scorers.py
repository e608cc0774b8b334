import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

from cate_spark.arrays import to_probabilities
from cate_spark.data.sample import class_quotas
from cate_spark.learners.fitting import fit_for_any_basket, fit_for_plans
from cate_spark.learners.svm import to_kernel
from cate_spark.learners.training_data import TrainingData
from cate_spark.model.scorers import LinearScorer
from tests.support import PLANTED, planted, spec_of, state_of


@pytest.fixture(params=[2, 3])
def masked(request):
    frame = planted(400)
    frame = frame.assign(
        y=frame.y + (request.param == 3) * (frame.noise0 > 0), kind=np.resize(list("abc"), 400)
    )
    sample = state_of(frame, PLANTED | {"observed": ["income", "kind"], "clusters": 1}).sample
    data = TrainingData(sample, masked=True, seed=0)
    design = data.design_points(1).design
    held = np.random.default_rng(0).random(sample.batch.held.shape) < 0.6
    return sample, design, held, design.points(sample.batch, held)


def test_the_linear_scorer_equals_scikit_learn(masked):
    sample, design, held, points = masked
    model = LogisticRegression().fit(points, sample.labels)
    ours = to_probabilities(LinearScorer(design, model.coef_.T, model.intercept_).logits(sample.batch, held))
    np.testing.assert_allclose(ours, model.predict_proba(points), atol=1e-9, rtol=0)


def test_the_kernel_scorer_equals_scikit_learn(masked):
    sample, design, held, points = masked
    targets = [1] if sample.classes == 2 else range(3)
    machines = [SVC(gamma=0.1).fit(points, sample.labels == target) for target in targets]
    margins = np.column_stack([machine.decision_function(points) for machine in machines] + [held.T])
    calibration = LogisticRegression().fit(margins, sample.labels)
    ours = to_probabilities(to_kernel([machines, machines], calibration, design).logits(sample.batch, held))
    np.testing.assert_allclose(ours, calibration.predict_proba(margins), atol=1e-9, rtol=0)


@pytest.mark.parametrize(
    "classifier", [{"name": "logistic", "balanced": True}, {"name": "svm", "rows": 1000}]
)
def test_class_weights_and_dense_sampling_are_undone_in_the_probability(classifier):
    frame = planted(20_000, seed=7)
    frame["y"] *= np.random.default_rng(8).random(20_000) < 0.1
    everyone = state_of(frame, PLANTED | {"clusters": 1}).sample
    sample = everyone.at_most(2000)
    assert sample.labels.mean() > 3 * frame.y.mean()
    live = fit_for_any_basket(spec_of(PLANTED | {"classifier": classifier}), sample).classifier
    for held in (everyone.batch.held, ~everyone.batch.held):
        probability = to_probabilities(live.logits(everyone.batch, held))[:, 1]
        assert probability.mean() == pytest.approx(frame.y.mean(), rel=0.25)


def test_the_papers_fills_are_a_raw_zero_and_the_mean_of_what_was_bought():
    frame = planted(300)
    sample = state_of(frame, PLANTED | {"clusters": 1}).sample
    bought = np.zeros_like(sample.batch.held)
    bought[0] = sample.batch.values[2] > 0
    zero, mean = (
        fit_for_plans(spec_of(PLANTED | {"fill": fill}), sample, bought).fill for fill in ("zero", "mean")
    )
    assert not zero[2:].any()
    assert mean[2] == pytest.approx(frame.signal0[frame.signal0 > 0].mean())


@pytest.mark.parametrize("seed", range(10))
def test_quotas_keep_the_bound_and_every_class(seed):
    sizes = (10 ** np.random.default_rng(seed).uniform(0, 6, 4)).astype(int)
    quotas = class_quotas(sizes, 1000)
    assert min(sizes.sum(), 996) <= quotas.sum() <= 1000
    assert ((quotas >= np.minimum(sizes, 50)) & (quotas <= sizes)).all()
