"""A new version is held back when it is clearly worse or dearer than the live one, and ordinary changes go live."""

from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

from cate_spark.config.operations import Gates
from cate_spark.registry.store import ModelStore
from cate_spark.training import pipeline
from cate_spark.training.promotion import reasons_to_hold_back
from tests import scorecards
from tests.support import NOISE, PLANTED, SIGNALS, history_of, planted

GOLDEN = sorted((Path(__file__).parents[1] / "golden").glob("format-*/models/*"))
DECISION = {"false_negative": 40, "false_positive": 20}
ROWS = planted(3000)


def version(frame=ROWS, **keys):
    return pipeline.train(history_of(frame, PLANTED | keys), Gates())


def verdict(new, live, **gates):
    return " ".join(reasons_to_hold_back(new, live, Gates(**gates)))


def shuffled(frame, share=1.0):
    labels, some = frame["y"].to_numpy().copy(), int(share * len(frame))
    labels[:some] = np.random.default_rng(0).permutation(labels[:some])
    return frame.assign(y=labels)


def priced(price):
    return dict.fromkeys(SIGNALS + NOISE, price)


@pytest.fixture(scope="module")
def live():
    return version()


def test_shuffled_labels_are_held_back_with_both_figures(live):
    new = version(shuffled(ROWS))
    reason = verdict(new, live)
    assert "no better than chance" in reason
    assert all(f"{each.card.quality['everything'].auc:.3f}" in reason for each in (new, live))
    assert not verdict(version(shuffled(planted(3000, 1))), new)


def test_partly_shuffled_labels_are_held_back(live):
    assert "predicts clearly worse" in verdict(version(shuffled(ROWS, 0.4)), live)


def test_a_far_smaller_history_must_show_that_it_is_not_much_worse():
    live = version(classifier="boosting")
    reasons = [verdict(version(planted(137, seed), classifier="boosting"), live) for seed in range(1, 6)]
    assert sum("predicts" in reason for reason in reasons) >= 3
    assert any("too few rows" in reason and "137 rows" in reason for reason in reasons)
    assert not verdict(version(planted(1500, 1), classifier="boosting"), live)


def test_a_selector_that_buys_the_wrong_things_for_as_much_is_held_back():
    live, new = (version(selector=name, budget={"per_record": 1}) for name in ("cate", "fixed"))
    assert "with what its policy buys" in verdict(new, live)
    assert not verdict(live, new)


def test_rows_that_repeat_an_id_do_not_pass_for_more_evidence():
    def trained(seed):
        people = planted(150, seed)
        history = history_of(people.loc[people.index.repeat(20)], PLANTED | {"budget": {"average": 1}})
        history = replace(history, has_ids=True, draws=history.draws[::20].repeat(20))
        return pipeline.train(history, Gates()), history

    pairs = list(permutations(map(trained, range(4)), 2))
    assert any(reasons_to_hold_back(new, live, Gates()) for (new, _), (live, _) in pairs)
    assert not any(reasons_to_hold_back(new, live, Gates(), history) for (new, history), (live, _) in pairs)


def test_a_plan_that_differs_by_chance_goes_live_but_a_lost_budget_on_as_few_rows_does_not():
    versions = [version(planted(200, seed), selector="waterfall", rounds=2) for seed in range(5)]
    bills = [each.model.policy.spend for each in versions]
    assert max(bills) > 1.5 * min(bills)
    assert not any(verdict(new, live) for new, live in permutations(versions, 2))
    capped = version(planted(200, 9), selector="waterfall", rounds=2, budget={"average": 0.5})
    assert all("gates.max_change" in verdict(new, capped) for new in versions)


def test_several_classes_are_judged_too():
    def three_classes(seed):
        frame = planted(2000, seed)
        return frame.assign(
            y=np.where(frame["y"] == 1, "bad", np.where(frame["signal0"] > 0, "fair", "good"))
        )

    live = version(three_classes(0))
    assert not verdict(version(three_classes(1)), live)
    assert "no better than chance" in verdict(version(shuffled(three_classes(1))), live)


@pytest.mark.parametrize(
    "keys", [{}, {"decision": DECISION}, {"decision": DECISION, "selector": "waterfall"}]
)
def test_the_same_rows_and_fresh_samples_go_live(keys):
    live = version(**keys)
    assert not any(verdict(version(planted(3000, seed), **keys), live) for seed in range(3))


def test_any_budget_of_its_own_goes_live_and_a_lost_one_does_not(live):
    small, large = (version(budget={"average": average}) for average in (0.3, 6))
    assert large.model.policy.spend > 3 * small.model.policy.spend > 0
    assert not verdict(small, live)
    assert not verdict(large, small)
    assert "The live version has a budget.average of 0.30." in verdict(live, small)
    assert not verdict(live, small, max_change=10)


def test_a_modest_price_rise_goes_live_and_a_steep_one_does_not(live):
    assert not verdict(version(costs=priced(1.3)), live)
    assert not verdict(version(planted(3000, 1), costs=priced(1.3)), live)
    assert "gates.max_change" in verdict(version(costs=priced(3)), live)
    assert "gates.max_change" in verdict(version(planted(3000, 1), costs=priced(3)), live)


def test_a_trifling_rise_from_next_to_nothing_goes_live():
    costs = priced(50) | {"signal0": 0.01}
    live, new = (version(costs=costs, budget={"per_record": limit}) for limit in (0.001, 0.02))
    assert new.model.policy.spend > live.model.policy.spend == 0
    assert not verdict(new, live)


def test_another_task_is_held_back_only_if_it_has_no_skill(live):
    assert not verdict(version(costs={"signal1": 1, "noise0": 1}), live)
    assert not verdict(version(shuffled(ROWS, 0.4).rename(columns={"y": "late"}), label="late"), live)
    assert "chance" in verdict(version(shuffled(ROWS).rename(columns={"y": "late"}), label="late"), live)


@pytest.mark.parametrize("has_table", [True, False])
def test_an_incumbent_on_too_few_rows_is_held_back_and_a_fresh_sample_is_not(has_table, tmp_path):
    config = scorecards.config_of(scorecards.write_points(tmp_path) if has_table else None)
    live, fresh, few = (
        scorecards.trained(scorecards.applicants(size, seed), config)
        for seed, size in enumerate([6000, 6000, 137])
    )
    assert not verdict(fresh, live)
    assert "137 rows, and the live one on 6,000" in verdict(few, live, max_change=10)
    assert not verdict(live, few)
    assert not verdict(few, replace(live, model=replace(live.model, certificate_failed=True)))


def test_an_incumbent_and_our_own_model_may_replace_each_other(live):
    config = scorecards.config_of(budget={"average": 6.5})
    incumbent = scorecards.trained(scorecards.applicants(500), config)
    assert not verdict(incumbent, live)
    assert not verdict(live, incumbent)
    assert "would replace the incumbent" in verdict(version(shuffled(ROWS)), incumbent)


@pytest.mark.parametrize("folder", GOLDEN, ids=lambda folder: f"{folder.parents[1].name}-{folder.name}")
def test_versions_of_older_formats_can_be_judged(folder):
    stored = ModelStore(folder).open().bundle()
    assert not verdict(stored, stored)
    auc = stored.card.quality["everything"].auc  # only a model of classes has one
    had_skill = auc is None or auc > 0.6
    assert ("no better than chance" in verdict(version(shuffled(ROWS)), stored)) == had_skill
