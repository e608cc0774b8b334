"""History that was bought selectively ends in a refusal, or in the model that full history would give."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy.special import expit

from cate_spark.config.operations import Gates
from cate_spark.data.encoder import Encoder
from cate_spark.errors import DataError
from cate_spark.model.decide import simulate
from cate_spark.model.target import objective_for
from cate_spark.training import pipeline
from cate_spark.training.diagnosis import check_history
from tests.support import cells_of, history_of

PRODUCTS = ["cheap", "dear", "noise"]
CONFIG = {
    "label": "y",
    "observed": ["free", "month"],
    "costs": {"cheap": 0.5, "dear": 1, "noise": 1},
    "decision": {"false_negative": 100, "false_positive": 40},
    "clusters": 1,
    "classifier": "logistic",
}
EXPLORED = CONFIG | {"random_sample": "explored"}
SELECTORS = ["cate", "waterfall", "borderline", "fixed"]


def applicants(size=8000, seed=0, dear=1.5, noise=0.0, hunch=0.0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(size, 5)).round(3), columns=["free", *PRODUCTS, "hunch"])
    risk = expit(-1.2 + frame.to_numpy() @ [0.8, 0.8, dear, noise, hunch])
    return frame.assign(month=rng.integers(24, size=size), draw=rng.random(size), y=rng.binomial(1, risk))


def bought(frame, share=0.0, **planned):
    """A product that is not named is held by all. A `share` is explored, as `collect` would write it."""
    explored = frame.draw < share
    rule = pd.DataFrame({name: planned.get(name, True) for name in PRODUCTS}, frame.index)
    frame = frame.assign(**{name: frame[name].where(rule[name] | explored) for name in PRODUCTS})
    frame = frame.assign(
        **{f"{name}_status": np.where(frame[name].notna(), "hit", None) for name in PRODUCTS}
    )
    names = [",".join(rule.columns[row]) for row in rule.to_numpy()]
    return frame.assign(explored=explored, planned_products=names) if share else frame


def notes_on(frame, config=CONFIG, answers=None, **gates):
    history = replace(history_of(frame, config), answers=answers or {})
    return " ".join(check_history(history, Encoder.fit(history.spec, history.cells), Gates(**gates)))


def trained(frame, config=CONFIG):
    return pipeline.train(history_of(frame, config), Gates())


def shares(bundle):
    return dict(zip(PRODUCTS, bundle.card.purchase_shares, strict=True))


def played(model, frame):
    """The decisions, and their mean loss."""
    final = simulate(model, model.encoder.encode(cells_of(frame), history=True)[0])
    return final, objective_for(model.spec).losses(final.outputs, frame.y.to_numpy()).mean()


def total_cost(model, frame):
    final, loss = played(model, frame)
    return loss + model.prices.bill(final.held).mean() / 1e6


def test_outcomes_for_approvals_only_trip_the_gate_unless_the_user_has_answered_for_them():
    frame = applicants()
    frame = frame.assign(y=frame.y.where(frame.free + frame.cheap < 0.5), w=1 + (frame.free > 0))
    with pytest.raises(DataError, match=r"(?s)gates\.selective_history.*no outcome.*`incumbent`.*`weight`"):
        notes_on(frame)
    assert "understate" in notes_on(frame, selective_history="warn")
    assert "reject inference" in notes_on(frame, CONFIG | {"weight": "w"})


def test_a_screen_that_leaves_hardly_any_trend_trips_the_gate_too():
    frame = applicants(20_000)
    risk = np.where(frame.dear > 0.3, 0.6, 0.1 + 0.01 * frame.dear.clip(-3))
    frame["y"] = pd.Series(frame.draw < risk, dtype=float).where(frame.dear <= 0.3)
    with pytest.raises(DataError, match="the bought data tells who they are"):
        notes_on(frame)


def test_a_hunch_trips_the_gate_and_a_random_sample_mends_it():
    frame = applicants(hunch=1.5)
    with pytest.raises(DataError, match="Who holds 'noise' predicts 'y'"):
        notes_on(bought(frame, noise=frame.hunch > 0.5))
    bundle = trained(bought(frame, 0.1, noise=frame.hunch > 0.5), EXPLORED)
    assert shares(bundle) == {"cheap": 1, "dear": 1, "noise": 0}


@pytest.mark.parametrize("seed", range(3))
def test_harmless_histories_trip_no_gate(seed):
    frame = applicants(seed=seed)
    assert notes_on(frame) == notes_on(frame.assign(y=frame.y.where(frame.draw < 0.6))) == ""
    assert "their month is typically" in notes_on(frame.assign(y=frame.y.where(frame.month < 18)))
    first = frame.free > -0.5
    two_steps = bought(frame, cheap=first, dear=first & (frame.free + frame.cheap > 0.3))
    assert "only for records that a rule chose" in notes_on(two_steps)


def with_blank(meaning, name="noise"):
    costs = {other: price for other, price in CONFIG["costs"].items() if other != name}
    return CONFIG | {"costs": costs, "products": {name: {"price": 1, "columns": [name], "blank": meaning}}}


def test_a_product_pulled_on_a_hunch_and_blank_otherwise_is_refused_until_blank_says_why():
    frame = applicants(4000, hunch=1.5)
    frame["noise"] = frame.noise.where(frame.hunch > 0.5)
    with pytest.raises(DataError, match=r"(?s)differ from the rest in 'y'.*`products\.noise\.blank`"):
        notes_on(frame)
    assert notes_on(frame, with_blank("no_hit")) == ""
    assert "taken as bought" in notes_on(frame, selective_history="warn")
    with pytest.raises(DataError, match="Who holds 'noise' predicts 'y'"):
        notes_on(frame, with_blank("not_bought"))


@pytest.mark.parametrize("teller", ["free", "cheap"])
def test_the_lines_that_the_refusal_gives_settle_the_blanks_of_costs(teller):
    frame = applicants(2000).drop(columns=["hunch", "draw"]).rename(columns={"dear": "no: 1"})
    frame.loc[frame[teller] > 0.6, ["no: 1", "noise"]] = np.nan
    config = CONFIG | {"costs": {"*": 1250.5}}
    with pytest.raises(DataError, match=f"differ from the rest in '{teller}'") as refusal:
        notes_on(frame, config)
    lines = yaml.safe_load("\n".join(str(refusal.value).splitlines()[2:-1]))
    assert {name: each["price"] for name, each in lines["products"].items()} == {
        "no: 1": 1250.5,
        "noise": 1250.5,
    }
    assert notes_on(frame, config | lines) == ""


def test_blanks_outside_a_random_sample_need_the_key():
    frame = applicants(3000).assign(explored=lambda frame: frame.draw < 0.1)
    frame["noise"] = frame.noise.where(frame.explored)
    with pytest.raises(DataError, match="differ from the rest in 'explored'"):
        notes_on(frame, EXPLORED)
    assert "A random sample of" in notes_on(frame, with_blank("not_bought") | {"random_sample": "explored"})


@pytest.mark.parametrize("size", [200, 3000, 30_000])
def test_blanks_that_are_few_or_like_the_rest_need_no_key(size):
    for seed in range(5):
        frame = applicants(size, seed)
        no_hit = frame.draw < 0.3
        assert notes_on(frame.assign(dear=frame.dear.mask(no_hit), noise=frame.noise.mask(no_hit))) == ""
        assert notes_on(frame.assign(dear=frame.dear.mask(frame.free > 2.1), noise=np.nan)) == ""


def test_records_that_a_rule_kept_from_a_product_are_explained():
    frame = applicants(4000, hunch=1.5)
    consents = (frame.hunch < 0.5).to_numpy()
    answers = {"eligible2": consents}
    assert notes_on(frame.assign(noise=frame.noise.where(consents)), answers=answers) == ""
    assert notes_on(bought(frame, noise=consents), answers=answers) == ""
    assert "a rule chose" in notes_on(bought(frame, noise=consents & (frame.free > 0)), answers=answers)
    with pytest.raises(DataError, match="Who holds 'noise' predicts 'y'"):
        notes_on(bought(frame, noise=frame.hunch < -0.5), answers=answers)


@pytest.mark.parametrize("selector", SELECTORS)
def test_a_product_held_by_a_random_fifth_is_valued_as_if_all_held_it(selector):
    frame, config, test = applicants(), CONFIG | {"selector": selector}, applicants(20_000, seed=1)
    full, partial = trained(frame, config), trained(bought(frame, dear=frame.draw < 0.2), config)
    assert shares(partial)["dear"] == pytest.approx(shares(full)["dear"], abs=0.1)
    assert total_cost(partial.model, test) == pytest.approx(total_cost(full.model, test), rel=0.03)
    card = partial.card.quality["policy"]
    assert card.decision_loss == pytest.approx(played(partial.model, test)[1], abs=3 * card.loss_error)


def next_generation(model, frame, share):
    alone = played(model, frame)[0].held
    return bought(frame, share, **dict(zip(PRODUCTS, alone, strict=True)))


def test_the_worth_does_not_decay_over_five_generations():
    config, test = {"selector": "waterfall", "rounds": 2}, applicants(40_000, seed=99)
    model = trained(applicants(), CONFIG | config).model
    first = total_cost(model, test)
    nothing = total_cost(trained(applicants(), CONFIG | {"budget": {"per_record": 0}}).model, test)
    for seed in range(1, 6):
        model = trained(next_generation(model, applicants(seed=seed), 0.05), EXPLORED | config).model
        assert (nothing - total_cost(model, test)) / (nothing - first) > 0.95


def test_only_exploring_finds_a_product_that_has_become_the_best():
    model, changed = trained(applicants()).model, applicants(seed=1, dear=0, noise=2)
    assert shares(trained(next_generation(model, changed, 0.05), EXPLORED)) == {
        "cheap": 1,
        "dear": 0,
        "noise": 1,
    }
    blind = trained(next_generation(model, changed, 0))
    assert shares(blind)["noise"] == 0
    assert "'noise' for next to no records, so it cannot tell" in " ".join(blind.card.notes)


@pytest.mark.parametrize("classifier", ["logistic", "boosting"])
def test_weights_give_weighted_estimates_whatever_their_unit(classifier):
    frame, config = applicants(4000), CONFIG | {"weight": "w", "classifier": classifier}
    thinned = frame[(frame.y == 1) | (frame.draw < 0.25)]
    weights = np.where(thinned.y, 1, 4)
    bundle, scaled = (trained(thinned.assign(w=weights * unit), config) for unit in (1, 0.0137))
    final, loss = played(bundle.model, test := applicants(20_000, seed=1))
    assert final.probabilities[:, 1].mean() == pytest.approx(test.y.mean(), abs=0.02)
    card = bundle.card.quality["policy"]
    assert card.decision_loss == pytest.approx(loss, abs=3 * card.loss_error)
    assert np.array_equal(played(scaled.model, test)[0].outputs, final.outputs)
    assert scaled.card.quality["policy"] == card


def test_significance_goes_by_the_effective_sample_size():
    for seed in range(5):
        frame = applicants(3000, seed)
        weights = np.random.default_rng(seed).lognormal(0, 1.5, len(frame))
        config = CONFIG | {"weight": "w", "selector": {"name": "cate", "review": False}}
        assert shares(trained(frame.assign(w=weights), config))["noise"] == 0


@pytest.mark.parametrize(
    "keys",
    [
        {"selector": {"name": "ensemble", "search": "greedy"}},
        {"classifier": {"name": "svm", "rows": 1000}},
        {"fill": "mean"},
        {"label": "grade", "decision": None},
        {"budget": {"max_products": "auto"}, "clusters": "auto"},
        {
            "selector": "waterfall",
            "bands": {"labels": ["approve", "refer", "decline"], "cutoffs": [0.2, 0.4]},
        },
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_other_methods_learn_from_weighted_and_explored_history(keys):
    frame = applicants(3000)
    frame = frame.assign(grade=frame.y + frame.y * (frame.month > 11), w=1 + frame.month % 3)
    bundle = trained(
        bought(frame, 0.2, dear=frame.free > 0.5, noise=frame.free < 0), EXPLORED | {"weight": "w"} | keys
    )
    assert shares(bundle)["dear"] > 0.5
    assert shares(bundle)["noise"] == 0
