import numpy as np
import pytest
from sklearn.metrics import mutual_info_score

from cate_spark.data.counts import Counts, PairCounter
from cate_spark.selection.cate import MutualInformation


def counted(codes, labels, bins, classes):
    counter = PairCounter(bins, classes)
    counter.add(codes.astype(np.uint8), np.zeros(len(labels), int), labels)
    return dict(counter.drain())[0]


def bits(one, other):
    return mutual_info_score(one, other) / np.log(2)


def conditional_bits(one, other, given):
    return sum(
        (given == value).mean() * bits(one[given == value], other[given == value]) for value in set(given)
    )


@pytest.mark.parametrize("seed", range(5))
def test_counts_equal_a_plain_tally_however_the_rows_arrive(seed):
    rng = np.random.default_rng(seed)
    bins = rng.integers(2, 42, 7)
    codes = rng.integers(0, bins[:, None], (7, 600)).astype(np.uint8)
    clusters, labels = rng.integers(0, 3, 600), rng.integers(0, 3, 600)
    counter, partials = PairCounter(bins, 3), []
    for step, part in enumerate(np.array_split(np.arange(600), 5)):
        counter.add(codes[:, part], clusters[part], labels[part])
        if step % 2 == 0:
            partials.append(Counts.from_bytes(dict(counter.drain())[1].to_bytes()))
    counts = sum(partials[1:], partials[0])

    for first in range(7):
        expected = np.zeros((3, bins[first], bins.sum()), int)
        for second, start in enumerate(np.cumsum(bins) - bins):
            np.add.at(expected, (labels, codes[first], start + codes[second]), clusters == 1)
        np.testing.assert_array_equal(counts.pairs(first), expected)


@pytest.mark.parametrize("classes", [2, 3])
def test_information_terms_equal_scikit_learns(classes):
    rng = np.random.default_rng(classes)
    labels = rng.integers(0, classes, 800)
    codes = (rng.integers(0, 4, (5, 800)) + labels * np.arange(5)[:, None] + rng.integers(0, 3, 800)) % 9
    information = MutualInformation(counted(codes, labels, [10] * 5, classes))
    terms = information.against(2)
    np.testing.assert_allclose(information.relevance, [bits(x, labels) for x in codes], atol=1e-12)
    np.testing.assert_allclose(terms.redundancy, [bits(x, codes[2]) for x in codes], atol=1e-12)
    expected = [conditional_bits(x, codes[2], labels) for x in codes]
    np.testing.assert_allclose(terms.conditional_redundancy, expected, atol=1e-12)


@pytest.mark.parametrize(("size", "rate"), [(300, 0.5), (1500, 0.03), (5000, 0.3)])
def test_the_bias_is_what_noise_scores_even_in_sparse_tables(size, rate):
    rng = np.random.default_rng(0)
    labels, codes = (rng.random(size) < rate).astype(int), rng.integers(0, 9, (120, size))
    information = MutualInformation(counted(codes, labels, [9] * 120, 2))
    terms = information.against(0)
    conditional = information.relevance - terms.redundancy + terms.conditional_redundancy
    assert information.relevance_bias.mean() == pytest.approx(information.relevance.mean(), rel=0.15)
    assert terms.conditional_relevance_bias[1:].mean() == pytest.approx(conditional[1:].mean(), rel=0.05)
