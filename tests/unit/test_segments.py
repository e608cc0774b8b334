"""Segments as a router: the tree, its pruning, its words, and its use for classes and scorecards."""

import re
from itertools import product

import numpy as np
import pytest

from cate_spark.model.decide import simulate
from cate_spark.policy.segments import SCORE, Segments
from cate_spark.registry import codec
from cate_spark.report.segments import conditions_of
from cate_spark.selection.losses import BasketLosses
from cate_spark.selection.waterfall.induction import _best_subtrees
from cate_spark.selection.waterfall.segmenting import Segmenter
from tests.policies import MOTOR, policies
from tests.scorecards import applicants, config_of, write_points
from tests.support import PLANTED, bundle_of, cells_of, plan, planted, spec_of, state_of


def random_tree(rng, leaves):
    if leaves == 1:
        return Segments()
    left, codes = int(rng.integers(1, leaves)), tuple(np.flatnonzero(rng.random(6) < 0.5).tolist())
    children = random_tree(rng, left), random_tree(rng, leaves - left)
    return Segments(int(rng.integers(SCORE, 3)), codes, float(rng.normal()), children)


@pytest.mark.parametrize("seed", range(5))
def test_each_record_reaches_the_one_leaf_whose_path_it_meets(seed):
    rng = np.random.default_rng(seed)
    tree, codes = random_tree(rng, 12), rng.integers(6, size=(3, 500)).astype(np.uint8)
    records, scores = rng.permutation(500)[:200], rng.normal(size=200)

    def goes_left(split, place):
        return (
            scores[place] <= split.edge
            if split.column == SCORE
            else codes[split.column, records[place]] in split.codes
        )

    paths = list(tree.paths())
    met = [
        [all(goes_left(split, place) == side for split, side in path) for path in paths]
        for place in range(200)
    ]
    np.testing.assert_array_equal(np.nonzero(met)[1], tree.leaf_of(codes, records, scores))
    keys = rng.integers(2, size=12)
    merged, parts = tree.merged(keys.__getitem__)
    firsts = np.array([part[0] for part in parts])
    before, after = tree.leaf_of(codes, records, scores), firsts[merged.leaf_of(codes, records, scores)]
    np.testing.assert_array_equal(keys[before], keys[after])


@pytest.mark.parametrize("seed", range(5))
def test_pruning_finds_the_cheapest_rules(seed):
    rng = np.random.default_rng(seed)
    tree, costs, line_costs = random_tree(rng, 6), rng.random((3, 6)), np.array([0.1, 0.3, 0.3])

    def total(options):
        lines = tree.merged(options.__getitem__)[1]
        return costs[options, range(6)].sum() + sum(line_costs[options[line[0]]] for line in lines)

    least, chosen = _best_subtrees(tree, costs, line_costs)
    assert (
        least == pytest.approx(total(chosen)) == pytest.approx(min(map(total, product(range(3), repeat=6))))
    )


def meets(table, test):
    """Reads one test of a rule as a person would."""
    name, rest = test.split(" ", 1)
    rest, *also = rest.removesuffix(")").split(" (or ")
    cells = table[name]
    extra = cells.isna() if also else False
    if rest.startswith("is "):
        names = re.split(", | or ", rest.removeprefix("is ").removeprefix("not "))
        return cells.fillna("empty").isin(names) != rest.startswith("is not ")
    numbers = list(map(float, re.findall(r"-?[\d.]+", rest)))
    low, high = {"up": [-np.inf, *numbers], "above": [*numbers, np.inf][:2]}[rest.split()[0]]
    return ((cells > low) & (cells <= high)) | extra


def test_the_words_select_the_same_records_as_the_tree():
    table = policies(6000, base=1)
    table = table.assign(age=table.age.mask(table.index % 7 == 0), use=table.use.mask(table.index % 9 == 0))
    state = state_of(table, MOTOR | {"classifier": "glm"})
    losses, model = BasketLosses(state.spec, state.out_of_fold()), plan(state, state.spec).model
    table, scores = table.iloc[state.sample_rows], losses.routing_scores((1, 2))
    tree = Segmenter(losses, [(1, 2), (0, 1, 2)], 24).segments((1, 2))
    leaves = tree.leaf_of(state.sample.batch.codes, np.arange(len(table)), scores)
    assert tree.leaves > 12
    for leaf, condition in enumerate(conditions_of(tree, model)):
        tests = condition.replace("frequency so far", "so_far").split(" and ")
        assert not any(test.startswith("points") for test in tests)  # which is not in hand
        selected = np.all([meets(table.assign(so_far=np.exp(scores)), test) for test in tests], axis=0)
        assert (selected != (leaves == leaf)).mean() <= (
            0.005 if "so far" in condition else 0
        )  # it is rounded


def test_classes_get_segments_only_where_held_out_records_favour_them():
    config = PLANTED | {"selector": "waterfall", "decision": {"false_negative": 60, "false_positive": 40}}
    config |= {"classifier": "boosting", "costs": dict.fromkeys(PLANTED["costs"], 4)}
    state, new = state_of(planted(4000), config), planted(4000, seed=1)

    def cost(router):
        model = plan(state, spec_of(config | {"selector": {"name": "waterfall", "router": router}})).model
        final = simulate(codec.decode(*codec.encode(model)), model.encoder.encode(cells_of(new))[0])
        loss = np.where(final.decision, 40 * (1 - new.y), 60 * new.y)
        return model.policy.plans[0].nodes[0].router, np.mean(loss + model.prices.bill(final.held) / 1e6)

    (router, by_segments), (_, by_score) = cost("auto"), cost("score")
    assert router == "segment"
    assert by_segments < by_score - 1
    alike = planted(4000).assign(income=np.random.default_rng(0).normal(size=4000), age=40)
    model = bundle_of(state_of(alike, config)).model
    assert all(node.segments is None for node in model.policy.plans[0].nodes)


def test_a_scorecard_can_route_by_segments_and_keep_its_bound(tmp_path):
    config = config_of(write_points(tmp_path)) | {"selector": {"name": "waterfall", "router": "segments"}}
    bundle = bundle_of(state_of(applicants(4000, 0), config))
    agreement = bundle.card.certificate.agreement
    assert any(node.segments for node in bundle.model.policy.plans[0].nodes)
    assert agreement.spend < agreement.full_bill
    assert agreement.disagreements <= bundle.model.spec.disagreement_bound * agreement.records
