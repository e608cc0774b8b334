"""ADAPT-LIN (Nan and Saligrama, NIPS 2017), a baseline that is evaluated and never stored.

A sparse linear gate sends each record to a cheap linear model, which reads a few products (paid data), or to an RBF
SVM, which needs them all. The records that go to the SVM are called hard.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, log_expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_predict, train_test_split
from sklearn.svm import SVC

from cate_spark.arrays import Flags, Floats, Ints, logit
from cate_spark.config.spec import Spec
from cate_spark.data.design_matrix import DesignMatrix
from cate_spark.data.prices import Prices, prices_for
from cate_spark.data.sample import Sample
from cate_spark.errors import DataError
from cate_spark.policy.record_state import RecordState, is_blocked
from cate_spark.training.simulation import FinalHoldings

_SVM_ROWS = 2000
_GATE_ROWS = 3000
_VALIDATION_ROWS = 4000
_LEAST_OF_A_CLASS = 8  # training rows
_SHARES = (0.0, 0.1, 0.3, 0.5, 0.7)  # the shares of hard records that are tried
# The sparsity penalties λ to try, as multiples of the λ at which a first product is bought. 1e9 buys nothing.
_STRENGTHS = (1e9, *np.geomspace(0.7, 0.005, 7))
ALTERNATIONS = 50  # the most rounds of choosing the hard rows and refitting
_PROXIMAL_STEPS = 8  # in each alternation
_TOLERANCE = 1e-2  # the alternations stop once no weight changes by this much


class GatedBuyer:
    """A purchase policy by ADAPT-LIN. A hard record buys every product, so the budget is kept only on average."""

    def __init__(self, spec: Spec, sample: Sample) -> None:
        batch, prices = sample.batch, prices_for(spec, sample)
        self._design = DesignMatrix.fit(batch, range(len(batch.columns)))
        self._offset = sample.offset
        owners = np.array([batch.columns[column].product for column in self._design.columns], np.intp)
        points = self._design.points(batch, batch.held)
        self._gates = fit_gates(points, sample.labels, owners, prices.expected + prices.fee, spec.seed)
        self._bills, self._products = [], []  # each gate's means over the training records
        for gate in self._gates:
            bought = gate.bought(points).T
            self._bills.append(round(np.average(prices.bill(bought), weights=sample.weights)))
            self._products.append(round(np.average(bought.sum(0), weights=sample.weights), 9))

    def simulate(self, spec: Spec, start: RecordState, test: Sample) -> FinalHoldings:
        """Returns the test set's [product, record] purchases and [record, 1] logits, by the best gate within budget."""
        budget, allowed = spec.budget, ~is_blocked(start.standing)
        points = self._design.points(test.batch, test.batch.held & allowed)
        limits = [limit for limit in (budget.average, budget.per_record) if limit is not None]
        is_allowed = np.array(self._bills) <= min(limits, default=np.inf)
        is_allowed &= np.array(self._products) <= Prices.of(spec).max_products
        gate = self._gates[np.flatnonzero(is_allowed).max(initial=0)]
        bought = (gate.bought(points).T | start.required) & allowed
        probability = gate.probability(points).clip(1e-12, 1 - 1e-12)
        return bought, logit(probability)[:, None] + self._offset


@dataclass(frozen=True)
class CalibratedSvm:
    """The expensive model: an SVM, and the logistic curve that turns its margin into a probability."""

    svm: SVC
    curve: LogisticRegression

    def positive_probability(self, rows: np.ndarray) -> np.ndarray:
        return self.curve.predict_proba(self.svm.decision_function(rows)[:, None])[:, 1]


@dataclass(frozen=True)
class Gate:
    """One fitted gate, with the cheap and the expensive model that it chooses between."""

    weights: np.ndarray  # the gate's and the cheap model's, side by side; the last row holds the intercepts
    basket: np.ndarray  # by product: whether the gate or the cheap model reads it, so that all records buy it
    expensive: CalibratedSvm
    spend: float  # mean bill on the validation rows
    loss: float  # log loss on them

    def bought(self, rows: np.ndarray) -> np.ndarray:
        """Returns which products each row buys, as [row, product]."""
        hard, _ = _route(self.weights, rows)
        return self.basket | hard[:, None]

    def probability(self, rows: np.ndarray) -> np.ndarray:
        """Returns each row's probability of the positive class, by the model that the gate sends it to."""
        hard, probability = _route(self.weights, rows)
        if hard.any():
            probability[hard] = self.expensive.positive_probability(rows[hard])
        return probability


def fit_gates(rows: Floats, labels: Ints, owner: Ints, prices: Floats, seed: int = 0) -> list[Gate]:
    """Returns the fitted gates by rising spend and falling loss. The first of them spends nothing.

    `rows` is standardised and dense, and `labels` are 0 or 1. `owner` is each column's product, or -1 if it is free.
    """
    labels, prices = np.asarray(labels, dtype=int), np.asarray(prices, dtype=float)
    counts = np.bincount(labels, minlength=2)
    if len(counts) > 2 or counts.min() < _LEAST_OF_A_CLASS:
        raise DataError(
            f"adapt_lin needs two classes with at least {_LEAST_OF_A_CLASS} training rows each, "
            f"and got classes of {counts.tolist()} rows. Leave it out of --methods."
        )
    rng = np.random.default_rng(seed)
    positions = np.arange(len(rows))
    train, held_out = train_test_split(positions, test_size=0.25, stratify=labels, random_state=seed)
    train = train[_at_most(_GATE_ROWS, labels[train], rng)]
    held_out = held_out[_at_most(_VALIDATION_ROWS, labels[held_out], rng)]

    expensive, log_likelihood = _fit_svm(rows[train], labels[train], rng)
    members = np.append(owner, -1) == np.arange(len(prices))[:, None]  # products by columns and the intercept
    problem = _GateSolver(rows[train], labels[train], log_likelihood, members, prices)
    candidates = [problem.solve(strength, share) for strength in _STRENGTHS for share in _SHARES]
    always = np.zeros_like(candidates[0])
    always[-1, 0] = 1

    gates = []
    by_svm = expensive.positive_probability(rows[held_out])
    for weights in [*candidates, always]:
        hard, by_cheap = _route(weights, rows[held_out])
        basket = members @ weights.any(axis=1)
        spend = float(np.mean((basket | hard[:, None]) @ prices))
        loss = float(log_loss(labels[held_out], np.where(hard, by_svm, by_cheap)))
        gates.append(Gate(weights, basket, expensive, spend, loss))
    return _frontier(gates)


def _route(weights: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns which rows go to the SVM, and the cheap model's probability for each row."""
    gate, cheap = (rows @ weights[:-1] + weights[-1]).T
    return gate > 0, expit(cheap)


def _frontier(gates: list[Gate]) -> list[Gate]:
    """Returns the Pareto frontier: the gates whose loss is below that of every cheaper gate, by rising spend."""
    frontier: list[Gate] = []
    for gate in sorted(gates, key=lambda gate: (gate.spend, gate.loss)):
        if not frontier or gate.loss < frontier[-1].loss:
            frontier.append(gate)
    return frontier


def _at_most(size: int, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns the positions of a stratified sample of about this size, in which a rare class survives."""
    classes = [rng.permutation(np.flatnonzero(labels == label)) for label in (0, 1)]
    quotas = (max(size * len(each) // len(labels), _LEAST_OF_A_CLASS) for each in classes)
    return np.concatenate([each[:quota] for each, quota in zip(classes, quotas, strict=True)])


def _fit_svm(rows: Floats, labels: Ints, rng: np.random.Generator) -> tuple[CalibratedSvm, Floats]:
    """Returns the SVM, and the log of its out-of-fold probability of each row's own label."""
    seen = _at_most(_SVM_ROWS, labels, rng)
    svm = SVC(class_weight="balanced").fit(rows[seen], labels[seen])
    margins = svm.decision_function(rows)
    margins[seen] = cross_val_predict(svm, rows[seen], labels[seen], cv=3, method="decision_function")
    curve = LogisticRegression().fit(margins[:, None], labels)
    return CalibratedSvm(svm, curve), log_expit((2 * labels - 1) * curve.decision_function(margins[:, None]))


class _GateSolver:
    """The optimiser, which alternates between choosing the hard rows and fitting the gate and the cheap model."""

    def __init__(
        self, rows: Floats, labels: Ints, log_likelihood: Floats, members: Flags, prices: Floats
    ) -> None:
        self.design = np.column_stack([rows, np.ones(len(rows))])
        self.labels, self.log_likelihood, self.members = labels, log_likelihood, members.astype(float)
        # One over the gradient's Lipschitz bound.
        self.step = 4 * len(rows) / np.linalg.norm(self.design, ord=2) ** 2
        logistic = LogisticRegression(max_iter=500).fit(rows, labels)
        self.start = np.zeros((self.design.shape[1], 2))
        self.start[:, 1] = np.append(logistic.coef_, logistic.intercept_)
        # Scaling λ to the data makes the sweep the same in any currency.
        pull = np.sqrt(self.members @ (self.design.T @ (labels - labels.mean()) / len(rows)) ** 2)
        self.penalties = prices * np.max(pull[prices > 0] / prices[prices > 0], initial=1e-12)

    def solve(self, strength: float, share: float) -> np.ndarray:
        """Returns the weights of a `Gate`, for this penalty and this share of hard rows."""
        weights = self.start
        for _ in range(ALTERNATIONS):
            previous, weights = weights, self._descend(weights, self._assign(weights, share), strength)
            if np.abs(weights - previous).max() < _TOLERANCE:
                break
        return weights

    def _assign(self, weights: np.ndarray, share: float) -> np.ndarray:
        """Returns each row's chance q of going to the SVM, with a mean of `share`."""
        if share == 0:
            return np.zeros(len(self.labels))
        gate, cheap = (self.design @ weights).T
        log_odds = self.log_likelihood + gate - log_expit((2 * self.labels - 1) * cheap)
        reach = np.abs(log_odds).max() + 10
        log_kappa = brentq(lambda shift: expit(log_odds + shift).mean() - share, -reach, reach, xtol=1e-3)
        return expit(log_odds + log_kappa)

    def _descend(self, weights: np.ndarray, hard: np.ndarray, strength: float) -> np.ndarray:
        """Returns the weights after accelerated proximal steps on two logistic losses, under a group lasso."""
        targets = np.column_stack([hard, self.labels])
        row_weights = np.column_stack([np.ones_like(hard), 1 - hard]) / len(hard)
        ahead = weights
        for count in range(_PROXIMAL_STEPS):
            gradient = self.design.T @ (row_weights * (expit(self.design @ ahead) - targets))
            previous, weights = weights, self._shrink(ahead - self.step * gradient, strength)
            ahead = weights + count / (count + 3) * (weights - previous)
        return weights

    def _shrink(self, weights: np.ndarray, strength: float) -> np.ndarray:
        """Returns the result of the group lasso's proximal step, which shrinks each product's weights towards zero."""
        norms = np.sqrt(self.members @ (weights**2).sum(axis=1))
        lost = np.minimum(1, self.step * strength * self.penalties / np.maximum(norms, 1e-12))
        return weights * (1 - lost @ self.members)[:, None]
