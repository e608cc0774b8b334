"""No value of a few people is in a model, a card or a page, and ordinary columns learn what they would anyway."""

import io
import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import cate_spark
from cate_spark.config.operations import Gates
from cate_spark.data.column import FREE, OTHER, Column
from cate_spark.data.encoder import Encoder, RowErrors
from cate_spark.data.privacy import inner_range, round_edges, without_cell_text
from cate_spark.registry.store import ModelStore
from cate_spark.report.pages import model_page
from cate_spark.training.explanations import trait_of
from cate_spark.training.pipeline import fit_state
from tests import scorecards
from tests.spark.nights import store
from tests.support import PLANTED, bundle_of, cells_of, history_of, planted, spec_of, state_of

TOP_SALARY, TOP_BONUS = 87_654_321, 31_337.5
WORDS = ["@example.org", "Zoroastrian", "lighthouse", "astronaut", "12x-secret"]


def with_secrets(frame):
    """Row 0 has the top salary and a religion of its own. Rows 1 to 30 are one person, with a job of their own."""
    rng, size = np.random.default_rng(0), len(frame)
    frame = frame.assign(
        email=[f"person{number}@example.org" for number in range(size)],
        religion=rng.choice(["a", "b"], size),
        job=rng.choice(["clerk", "nurse"], size),
        salary=rng.lognormal(10.5, 0.4, size).round(),
        bonus=rng.choice([0.0, 5000, 10_000], size),
    )
    frame.loc[0, ["religion", "salary"]] = "Zoroastrian", TOP_SALARY
    frame.loc[1:30, ["id", "job", "bonus"]] = frame.id[1], "lighthouse keeper", TOP_BONUS
    frame.loc[40:43, "job"] = "astronaut"
    return frame.assign(pay=frame.salary, trade=frame.job)


def secrets_in(folder):
    """The planted words and numbers that any file holds, as text or in an array; also as the middle of a gap."""
    found = set()
    for path in (path for path in folder.rglob("*") if path.is_file()):
        if path.suffix == ".npz":
            arrays = list(np.load(io.BytesIO(path.read_bytes())).values())
            text = " ".join(str(array.tolist()) for array in arrays if array.dtype.kind in "US")
            numbers = np.concatenate([[], *(array.ravel() for array in arrays if array.dtype.kind in "fiu")])
        else:
            text = path.read_text()
            plain = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text) if path.suffix == ".html" else text
            words = re.findall(r"(?<!\w)\d+\.?\d*(?!\w)", f"{text} {plain}")
            numbers = np.array([*map(float, words)])
        found |= {(path.name, word) for word in WORDS if word.lower() in text.lower()}
        for secret in (TOP_SALARY, TOP_SALARY / 2, TOP_BONUS, (TOP_BONUS + 10_000) / 2):
            if np.isclose(numbers, secret, rtol=0.02 if secret > 1e6 else 0, atol=0.6).any():
                found.add((path.name, secret))
    return found


def stored_with_page(bundle, folder):
    store(bundle, folder)
    (folder / "page.html").write_text(model_page(bundle.model, bundle.card))
    return folder


KEYS = {"audit_only": ["religion", "pay", "trade"]}
INPUTS = ["email", "job", "salary", "bonus"]


@pytest.mark.parametrize("classifier", ["logistic", {"trees": 10}, {"name": "svm", "rows": 300}])
def test_a_model_and_its_card_hold_no_planted_value(classifier, tmp_path):
    people = with_secrets(planted(600))
    history = history_of(people, PLANTED | KEYS | {"observed": ["income", *INPUTS], "classifier": classifier})
    state = fit_state(
        replace(history, has_ids=True, draws=history.draws[pd.factorize(people.id)[0]]), Gates()
    )
    assert secrets_in(stored_with_page(bundle_of(state), tmp_path)) == set()
    assert cate_spark.load(tmp_path).predict(people[31:]).probability.between(0, 1).all()


def test_an_incumbents_model_and_card_hold_no_planted_value(tmp_path):
    history = with_secrets(scorecards.applicants(2000))
    config = scorecards.config_of(
        scorecards.write_points(tmp_path), observed=["age", "home", *INPUTS], **KEYS
    )
    assert secrets_in(stored_with_page(scorecards.trained(history, config), tmp_path / "model")) == set()


def test_the_search_finds_what_is_there(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", np.array([(TOP_SALARY + 90_000) / 2]))
    (tmp_path / "b.json").write_text(json.dumps(["an Astronaut", TOP_BONUS]))
    (tmp_path / "c.html").write_text(f"up to {TOP_SALARY:,}")
    assert secrets_in(tmp_path) == {
        ("a.npz", TOP_SALARY / 2),
        ("b.json", "astronaut"),
        ("b.json", TOP_BONUS),
        ("c.html", TOP_SALARY),
    }


def test_no_support_vector_shares_a_number_with_a_record(tmp_path):
    state = state_of(planted(200), PLANTED | {"classifier": "svm"})
    bundle = ModelStore(store(bundle_of(state), tmp_path)).open().bundle()
    for classifier in (bundle.model.classifier, *bundle.replan_cache.fold_classifiers):
        points = classifier.scorer.design.points(state.sample.batch, state.sample.batch.held)
        assert not np.isin(classifier.scorer.support.round(10), points.round(10)).any()


def test_a_level_needs_five_people_unless_the_config_names_it():
    sizes = {"a": 20, "b": 19, "c": 5, "d": 4, "named": 1, "None": 1}
    frame = pd.DataFrame({"region": np.repeat(list(sizes), list(sizes.values())), "x": 1})
    product = {"price": 1, "columns": "x", "price_by": {"column": "region", "prices": {"Named": 2}}}
    spec = spec_of({"label": "y", "observed": "region", "products": {"p": product}})
    column = Encoder.fit(spec, cells_of(frame)).columns[0]
    assert (column.levels, column.rare_levels) == (("a", "b", "c", "named", "None"), ("b", "c"))
    assert column.read(pa.array(["d"]))[0].tolist() == [OTHER]


def test_a_trait_names_no_rare_level_and_describes_no_handful():
    cells = pa.array(["common"] * 200 + ["rare"] * 19 + ["rarer"] * 6)
    column = Column.fit("x", FREE, cells, False, ())
    values = column.read(cells)[0]
    assert trait_of(column, values[-50:], values).typical == "other (50%)"
    assert trait_of(column, values[:19], values).typical == "too few records to show"


def test_hundreds_of_rare_levels_leave_the_common_ones_to_be_learnt(tmp_path):
    rng = np.random.default_rng(0)
    employer = np.where(rng.random(1500) < 0.5, rng.choice(["good", "bad"], 1500), rng.integers(0, 600, 1500))
    history = planted(1500).assign(employer=np.char.add("at ", employer))
    history["y"] = (
        rng.random(1500) < np.select([employer == "good", employer == "bad"], [0.1, 0.9], 0.5)
    ) * 1
    store(bundle_of(state_of(history, PLANTED | {"observed": "employer", "clusters": 1})), tmp_path)
    found = cate_spark.load(tmp_path).predict(
        pd.DataFrame({"id": [1, 2, 3], "employer": ["at good", "at bad", "new"]})
    )
    assert found.probability.tolist() == pytest.approx([0.1, 0.9, 0.5], abs=0.08)


@pytest.mark.parametrize("seed", range(5))
def test_a_round_edge_still_parts_its_two_values(seed):
    rng = np.random.default_rng(seed)
    values = np.unique(rng.normal(size=2000) * 10.0 ** rng.integers(-8, 12, 2000))
    for own in (values, np.unique(values.round()), 1e9 + np.unique(rng.random(100).round(4))):
        edges = round_edges(own[:-1], own[1:])
        assert ((own[:-1] < edges) & (edges < own[1:])).all()


def test_an_ordinary_column_keeps_equal_bins_and_is_not_clipped():
    values = np.random.default_rng(0).normal(50, 10, 6300)
    column = Column.fit("x", FREE, pa.array(values), False, ())
    assert np.bincount(column.fine_codes(values))[1:].tolist() == [100] * 63
    finer = Column.fit("x", FREE, pa.array(values), False, (), finer=True)
    assert set(np.bincount(finer.fine_codes(values))[1:]) == {33, 34}
    assert column.limits[0] < values.min() < values.max() < column.limits[1]


def test_counted_causes_quote_no_cell_and_no_row():
    errors, cells = RowErrors(4), pa.array(["12x", "it's {13}", "-1", None])
    ragged = "the header has 3 cells, but the row starting 'Ann has 2,x' has 2"
    errors.add(np.array([1, 1, 0, 0], bool), "age", "{} is not a number", cells)
    errors.add(np.array([1, 0, 1, 0], bool), "w", "the weight {} is not a number of zero or more", cells)
    errors.add(np.ones(4, bool), None, ragged)
    assert errors.reasons[0] == ("age", "'12x' is not a number")
    assert errors.counted() == {
        ("age", "the value is not a number"): 2,
        ("w", "the weight is not a number of zero or more"): 1,
        (None, "the header has 3 cells, but the row has 2"): 1,
    }
    assert without_cell_text("score: 'a: b is not c' is not a number") == "score: the value is not a number"


@pytest.mark.parametrize("seed", range(20))
def test_the_inner_range_is_that_of_the_fifth_person_from_each_end(seed):
    rng = np.random.default_rng(seed)
    values, people = rng.normal(size=2 * seed).round(1), rng.integers(0, 1 + seed, 2 * seed)
    own = pd.Series(values).groupby(people)
    expected = (sorted(own.min())[4], sorted(own.max())[-5]) if own.ngroups >= 5 else None
    assert inner_range(values, people) == expected
