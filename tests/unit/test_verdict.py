"""The verdict on planted savings, whose means and standard errors are known."""

import numpy as np
import pytest

from cate_spark.evaluation.bootstrap import resampled_means
from cate_spark.evaluation.verdict import headline
from cate_spark.report.verdict import answer, explanation


def verdict_on(size=400, in_money=True, **ways):
    """Each way of buying is its spend, its mean loss, and the standard deviation of that loss."""
    rng, means, measure = np.random.default_rng(0), {}, "decision_loss" if in_money else "log_loss"
    for name in ("policy", "nothing", "everything", "fixed"):
        spend, mean, deviation = ways[name]
        noise = rng.normal(size=size)
        values = np.column_stack(
            [np.full(size, spend), mean + deviation * (noise - noise.mean()) / noise.std()]
        )
        resampled = resampled_means(values, np.ones(size), np.arange(size), 0)
        means[name] = dict(zip(("spend", measure), resampled.T, strict=True))
    return headline(means, measure, size, ("bureau",))


def test_a_saving_whose_interval_spans_zero_is_inconclusive_until_there_are_enough_records():
    ways = {
        "policy": (5, 992, 100),
        "fixed": (5, 1000, 0),
        "nothing": (0, 1200, 0),
        "everything": (20, 990, 0),
    }
    found = verdict_on(**ways)
    assert answer(found) == "Inconclusive: the test cannot tell whether the policy beats one fixed basket"
    words = " ".join(explanation(found))
    assert f"about {found.records_needed:,} test records would tell" in words
    assert "enough" not in words
    assert found.records_needed == pytest.approx((2.8 * 100 / 8) ** 2, rel=0.2)  # the textbook's sample size
    assert verdict_on(found.records_needed, **ways).verdict == "policy"


@pytest.mark.parametrize(
    ("policy", "fixed", "everything", "words"),
    [
        ((2, 50, 1), (2, 50, 0), (10, 50, 0), "One fixed basket does as well as the policy"),
        ((2, 50, 30), (2, 50, 0), (10, 50, 0), "Inconclusive: the test cannot tell whether the policy beats one"),
        ((2, 60, 30), (2, 50, 0), (10, 50, 0), "One fixed basket does better than the policy"),
        ((2, 40, 30), (2, 50, 0), (10, 40, 0), "The policy saves 8.00 a record against buying everything"),
        ((2, 40, 30), (2, 50, 0), (10, 33, 0), "The policy saves 10.00 a record against the best fixed basket"),
        ((2, 99, 5), (0, 100, 0), (10, 99, 5), "Nothing is worth buying"),
        ((2, 95, 90), (0, 100, 0), (10, 99, 5), "Inconclusive: the test cannot tell whether the policy beats buy"),
        ((0, 100, 0), (2, 95, 90), (10, 99, 5), "Inconclusive: the test cannot tell whether one fixed basket"),
        ((0, 100, 0), (0, 100, 0), (10, 85, 90), "Inconclusive: nothing was found worth buying"),
        ((0, 100, 0), (0, 100, 0), (10, 50, 5), "Buying everything beats buying nothing, but the policy does"),
    ],
)  # fmt: skip
def test_in_money_each_answer_needs_its_interval(policy, fixed, everything, words):
    found = verdict_on(policy=policy, fixed=fixed, everything=everything, nothing=(0, 100, 0))
    assert answer(found).startswith(words)
    assert ("it is enough" in " ".join(explanation(found))) == words.startswith("One fixed")


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ((1, 0.5, 0.01), "The policy saves 9.00 a record against buying everything, but predicts less well"),
        ((1, 0.49, 0.3), "Inconclusive"),  # cheaper, but it may predict much worse
        ((2, 0.5, 0.01), "One fixed basket does as well as the policy"),
        ((1, 0.55, 0.01), "One fixed basket predicts better than the policy"),
        ((10, 0.4, 0.01), "The policy predicts better than a fixed basket"),
    ],
)
def test_in_log_loss_spend_counts_only_between_equals(policy, words):
    rivals = {"fixed": (2, 0.5, 0), "everything": (10, 0.4, 0), "nothing": (0, 0.69, 0)}
    assert answer(verdict_on(in_money=False, policy=policy, **rivals)).startswith(words)
