import numpy as np
import pytest

from cate_spark.errors import DataError
from cate_spark.targets.classes import adapt_lin
from cate_spark.targets.classes.adapt_lin import fit_gates

OWNER = np.array([-1, 0, 1, 1, 2])
PRICES = np.array([1.0, 8.0, 1.0])


def planted(rows, seed):
    """The free column marks the hard records. Product 0 settles the easy, product 1 the hard; 2 is noise."""
    rng = np.random.default_rng(seed)
    table = rng.normal(size=(rows, 5))
    hard = rng.random(rows) < 0.3
    table[:, 0] = np.where(hard, 1.5, -0.65) + 0.2 * table[:, 0]
    labels = np.where(hard, table[:, 2] * table[:, 3] > 0, table[:, 1] > 0).astype(int)
    return table, labels, hard


@pytest.fixture(scope="module")
def gates():
    table, labels, _ = planted(1200, seed=0)
    return fit_gates(table, labels, OWNER, PRICES)


def test_recovers_a_planted_split_of_easy_and_hard_records(gates):
    table, labels, hard = planted(2000, seed=1)
    gate = next(gate for gate in gates if gate.loss < gates[-1].loss + 0.03)
    bought = gate.bought(table)
    assert gate.basket.tolist() == [True, False, False]
    assert np.mean(bought[:, 1] == hard) > 0.95
    assert np.mean((gate.probability(table) > 0.5) == labels) > 0.93


def test_the_frontier_starts_free_and_pays_only_for_a_lower_loss(gates):
    assert gates[0].spend == 0
    assert (np.diff([gate.spend for gate in gates]) > 0).all()
    assert (np.diff([gate.loss for gate in gates]) < 0).all()


def test_no_answer_depends_on_a_column_that_was_not_bought(gates):
    table, _, _ = planted(200, seed=2)
    for gate in gates:
        bought = gate.bought(table)
        scrambled = np.where((OWNER < 0) | bought[:, OWNER], table, 99.0)
        np.testing.assert_array_equal(gate.bought(scrambled), bought)
        np.testing.assert_allclose(gate.probability(scrambled), gate.probability(table))


def test_dollars_and_cents_give_the_same_gates(monkeypatch):
    monkeypatch.setattr(adapt_lin, "ALTERNATIONS", 3)
    table, labels, _ = planted(100, seed=3)
    prices = np.array([1.0, 8.0, 0.0])
    dollars, cents = (fit_gates(table, labels, OWNER, prices * scale) for scale in (1, 100))
    assert [100 * gate.spend for gate in dollars] == pytest.approx([gate.spend for gate in cents])
    assert [gate.loss for gate in dollars] == pytest.approx([gate.loss for gate in cents])


@pytest.mark.parametrize("labels", [[0] * 60, [0] * 57 + [1] * 3, [0, 1, 2] * 20])
def test_refuses_anything_but_two_classes_of_some_size(labels):
    with pytest.raises(DataError, match="two classes"):
        fit_gates(np.zeros((60, 5)), np.array(labels), OWNER, PRICES)
