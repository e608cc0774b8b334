from itertools import combinations

import numpy as np
import pytest
from scipy.stats import pearsonr
from sklearn.metrics import mutual_info_score, normalized_mutual_info_score, roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from cate_spark.selection.ensemble import base_selectors, search
from cate_spark.selection.ensemble.accuracy import (
    PUBLISHED_PANEL,
    ClassifierPanel,
    SubsetScorer,
    accuracy,
    auc,
    stratified_parts,
)
from cate_spark.selection.ensemble.base_selectors import (
    ColumnSubset,
    SelectionTable,
    quantile_bins,
    standardise,
)
from cate_spark.selection.ensemble.method import draw_samples
from cate_spark.selection.ensemble.search import Vote, VoteParameters, acc_scores, feat_scores


def tangled(seed, classes=2, width=8):
    """Columns that share factors with the label and with each other."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=300)
    factors = rng.normal(size=(300, 3)) + labels[:, None]
    return factors[:, np.arange(width) % 3] * rng.random(width) * 2 + rng.normal(size=(300, width)), labels


def bits(one, other):
    return mutual_info_score(one, other) / np.log(2)


def test_scores_and_penalties_match_a_worked_example():
    subsets = [ColumnSubset((0, 1, 2, 3)), ColumnSubset((1, 4)), ColumnSubset((0, 4), ranked=False)]
    accuracies = np.array([0.7, 0.9, 0.8])  # below, above and equal to all columns'
    assert [feat_scores(subset, 6).tolist() for subset in subsets] == [
        [1, 0.75, 0.5, 0.25, -0.25, -0.25],
        [-0.5, 1, -0.5, -0.5, 0.5, -0.5],
        [0.5, -0.5, -0.5, -0.5, 0.5, -0.5],
    ]
    assert acc_scores(accuracies) == pytest.approx([1 / 3, 1, 2 / 3])

    vote = Vote(subsets, accuracies, all_columns=0.8, width=6)
    assert 24 * vote.scores(VoteParameters()) == pytest.approx([4, 22, -16, -18, 18, -22])
    # In 24ths, ψ = 2 halves the first row to 4 3 2 1 -1 -1, and τ = 3 turns the second's -12 into -36.
    assert 24 * vote.scores(VoteParameters(psi=2, tau=3)) == pytest.approx([-24, 19, -42, -43, 19, -45])
    assert vote.kept(VoteParameters(theta=0)) == (0, 1, 4)
    assert vote.kept(VoteParameters(theta=0.75)) == (1,)
    assert vote.kept(VoteParameters(theta=-9)) == (0, 1, 2, 3, 4)


def test_selectors_that_tie_have_an_equal_say():
    assert acc_scores(np.array([0.9, 0.5, 0.9, 0.7])).tolist() == [1, 0.25, 1, 0.5]


@pytest.mark.parametrize(("seed", "classes"), [(0, 2), (1, 3)])
def test_information_gain_and_mrmr_match_a_literal_reference(seed, classes):
    values, labels = tangled(seed, classes)
    values[::7, 2] = np.nan
    table = SelectionTable(values, labels)
    bins = table.bins.T
    relevance = [bits(column, labels) for column in bins]
    assert table.relevance == pytest.approx(relevance)
    assert base_selectors.information_gain(table, 5).columns == tuple(np.argsort(relevance)[::-1][:5])

    chosen = []
    for _ in range(5):
        redundancy = [np.mean([bits(column, bins[other]) for other in chosen] or 0) for column in bins]
        chosen.append(max(set(range(8)) - set(chosen), key=(np.array(relevance) - redundancy).__getitem__))
    assert base_selectors.mrmr(table, 5).columns == tuple(chosen)


@pytest.mark.parametrize("classes", [2, 3])
def test_pearson_matches_scipy(classes):
    values, labels = tangled(2, classes)
    members = [labels == label for label in range(classes)]
    expected = [
        sum(each.mean() * abs(pearsonr(column, 1.0 * each)[0]) for each in members) for column in values.T
    ]
    assert base_selectors.correlations(SelectionTable(values, labels)) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(2))
def test_cfs_finds_the_best_merit_of_all_subsets(seed):
    table = SelectionTable(*tangled(seed, width=6))
    columns = [*table.bins.T, table.labels]
    uncertainty = np.array([[normalized_mutual_info_score(a, b) for a in columns] for b in columns])
    subsets = [list(subset) for size in range(1, 7) for subset in combinations(range(6), size)]
    best = max(subsets, key=lambda s: uncertainty[-1, s].sum() / np.sqrt(uncertainty[np.ix_(s, s)].sum()))
    assert base_selectors.cfs(table, 6) == ColumnSubset(tuple(best), ranked=False)


def test_one_r_counts_correct_rows_or_weighs_the_classes_equally():
    labels = np.repeat([0, 1], [90, 10])
    rows = np.arange(100)
    sure_of_few, wide_net = rows >= 98, rows >= 70  # accuracy 0.92 and 0.90; balanced, 0.60 and 0.89
    values = np.column_stack([rows % 2, sure_of_few, wide_net]).astype(float)
    assert base_selectors.one_r(SelectionTable(values, labels), 1).columns == (1,)
    assert base_selectors.one_r(SelectionTable(values, labels, balanced=True), 1).columns == (2,)


def test_bins_are_even_and_keep_rare_flags_and_missing_values_apart():
    rows = np.arange(800.0)
    bins = quantile_bins(np.column_stack([rows, rows > 2, np.where(rows < 5, np.nan, 1)]))
    assert np.bincount(bins[:, 0]).tolist() == [0] + [100] * 8
    assert sorted(np.unique(bins[:, 1], return_counts=True)[1]) == [3, 797]
    assert np.flatnonzero(bins[:, 2] == 0).tolist() == [0, 1, 2, 3, 4]


def test_auc_matches_scikit_learn():
    rng = np.random.default_rng(0)
    labels, probabilities = rng.integers(3, size=60), rng.multinomial(5, [1 / 3] * 3, size=60) / 5
    assert auc(labels, probabilities) == pytest.approx(
        roc_auc_score(labels, probabilities, multi_class="ovr")
    )


def test_cross_validated_accuracy_matches_scikit_learn():
    values, labels = tangled(3)
    rows = np.arange(100, 300)
    classifiers = [KNeighborsClassifier(1), KNeighborsClassifier(15)]
    panel = ClassifierPanel(standardise, lambda rows, seed: classifiers, accuracy, folds=4)
    folds = [
        (np.delete(np.arange(200), fold), fold)
        for fold in stratified_parts(labels[rows], 4, np.random.default_rng(7))
    ]
    expected = np.mean([cross_val_score(each, values[rows], labels[rows], cv=folds) for each in classifiers])
    assert panel.score(values, labels, np.arange(100), rows, seed=7) == pytest.approx(expected)


def test_the_published_panel_is_the_authors():
    forest, bagging, neighbours = PUBLISHED_PANEL.classifiers(1000, 0)
    assert (forest.n_estimators, forest.max_depth, bagging.n_estimators) == (100, 2, 100)
    assert (neighbours.n_neighbors, neighbours.weights, PUBLISHED_PANEL.folds) == (15, "distance", 10)


def test_a_subset_is_scored_once_in_whatever_order_it_comes():
    class Counting:
        calls = 0

        def score(self, numbers, *_):
            self.calls += 1
            return numbers.sum()

    panel, numbers = Counting(), np.array([[1.0, 2.0, 4.0]])
    scorer = SubsetScorer(panel, numbers, numbers[:, :0], None, [(None, None)], seed=0, n_jobs=None)
    assert scorer.scores([[(0, 2)], [(1,)], [(2, 0)]]).tolist() == [5, 2, 5]
    assert scorer.scores([[(1,)]]).tolist() == [2]
    assert panel.calls == 2


def test_the_samples_are_disjoint_and_stratified():
    labels = np.repeat([0, 1, 2], [40, 21, 1])
    for samples in draw_samples(labels, 6, None, np.random.default_rng(0)):
        assert sorted(np.concatenate(samples)) == list(range(62))
        assert np.ptp([np.bincount(labels[rows], minlength=3) for rows in samples], axis=0).max() <= 1


def landscape(fitness):
    return lambda genomes: [search.Trial(genome, fitness(genome), size=-genome.theta) for genome in genomes]


def test_the_greedy_search_settles_theta_then_tau_then_psi():
    evaluate = landscape(lambda p: -abs(p.theta - 0.4) - abs(p.tau - 6) - abs(p.psi - 1.2))
    result = search.greedy(evaluate, VoteParameters())
    assert result.best.parameters == (1.2, 6, 0.4)
    assert {trial.parameters[::2] for trial in result.effects["tau"]} == {(1, 0.4)}


def test_a_tie_goes_to_the_smaller_subset():
    assert search.greedy(landscape(lambda p: 0.5), VoteParameters()).best.parameters == (1, 1, 1)


def test_the_genetic_search_climbs_beyond_the_greedy_grids_and_never_falls_back():
    evaluate = landscape(lambda p: -abs(p.theta - 2) - abs(p.tau - 17) / 10 - abs(p.psi - 7) / 4)
    result = search.genetic(
        evaluate, lambda p: np.linspace(3, -3, 61), VoteParameters(), 50, 25, np.random.default_rng(0)
    )
    assert result.best.parameters == pytest.approx((7, 17, 2), rel=0.05)
    assert (np.diff([generation["best"] for generation in result.generations]) >= 0).all()
    assert result.generations[-1]["mean"] > result.generations[0]["mean"]
