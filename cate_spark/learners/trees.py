"""Gradient boosting in stages, each of which learns from a fresh draw of records and masks.

Between LightGBM and our Forest: its input from our bin codes, and our nodes from its trees.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from cate_spark.arrays import Flags, Floats, Ints, sigmoid, to_probabilities
from cate_spark.data.column import FREE, NOT_BOUGHT, Column
from cate_spark.data.encoder import Encoded
from cate_spark.errors import CateError
from cate_spark.model.trees.forest import LEAF, Forest, join

Derivatives = Callable[
    [Floats], tuple[Floats, Floats]
]  # of a loss, at the [record, output] sums of new trees

_CODES = np.arange(256)
_FLAG = FREE - 1  # the owner of the features that say what is held
_OTHER_PRODUCT_CHANCE = 1 / 3  # that a product joins a tree's first
_LAST_RESORT = 1e-12  # the weight of the gains of other features; LightGBM crashes on a weight of zero
_SETTINGS = {
    "objective": "none",
    "verbosity": -1,
    "num_threads": 1,  # sums that are split among threads round differently
    "force_row_wise": True,
    # Our codes are bins already, and each must stay one.
    "min_data_in_bin": 1,
    "feature_pre_filter": False,
    "enable_bundle": False,
    "is_enable_sparse": False,
    # Categories are split as freely as numbers.
    "cat_l2": 0,
    "max_cat_to_onehot": 1,
    "max_cat_threshold": 255,
    "min_data_per_group": 1,
}


@dataclass(frozen=True)
class TreeSettings:
    leaves: int
    learning_rate: float
    leaf_rows: int
    l2: float
    few_products: bool = False  # for each tree
    split_features: float = 1.0  # the share that each split may use


class _Feature(NamedTuple):
    column: int
    by_code: np.ndarray
    is_category: bool
    owner: int
    direction: int = 0


class Features:
    """Each feature is a function of one column's fine code: its bin, or whether its product is held.

    "Not bought" is the missing value, and so is a code that history never showed.
    """

    def __init__(self, batch: Encoded, flags: bool, directions: Ints | None = None) -> None:
        features: list[_Feature] = []
        flagged, visible = {FREE}, batch.visible(batch.held)
        for index, column in enumerate(batch.columns):
            seen = np.bincount(batch.codes[index, visible[index]], minlength=256) > 0
            if seen.sum() > 1:
                features += _features_of(index, column, seen, 0 if directions is None else directions[index])
            if flags and column.product not in flagged:
                flagged.add(column.product)
                features.append(_Feature(index, _CODES != NOT_BOUGHT, False, _FLAG))
        columns, values, is_category, owners, signs = zip(
            *features or [_Feature(0, _CODES > 0, False, _FLAG)], strict=True
        )
        self._columns, self._is_category, self._owners = map(np.array, (columns, is_category, owners))
        self._constraints = {"monotone_constraints": list(map(int, signs))} if any(signs) else {}
        self._by_code = np.array(values, np.float32)
        self._is_missing = np.where(self._is_category[:, None], self._by_code == 0, np.isnan(self._by_code))
        # Each value equally often: LightGBM cannot train on bins that it laid out for a sparse feature.
        every_value = np.array([np.resize(np.unique(row), 256) for row in self._by_code]).T
        self._bins = self._dataset(every_value, None).construct()

    def matrix(self, batch: Encoded, held: Flags) -> np.ndarray:
        """[record, feature]"""
        codes = batch.codes | (~batch.visible(held)).view(np.uint8) * np.uint8(NOT_BOUGHT)
        return np.array([row.take(codes[c]) for c, row in zip(self._columns, self._by_code, strict=True)]).T

    def grower(self, batch: Encoded, held: Flags) -> Callable[..., Forest]:
        """A function that grows trees on these records, any number of times."""
        matrix = self.matrix(batch, held)
        dataset = self._dataset(matrix, self._bins)
        has_missing = np.where(self._is_category, (matrix == 0).any(axis=0), np.isnan(matrix).any(axis=0))

        def grow(
            derivatives: Derivatives, baseline: Floats, rounds: int, settings: TreeSettings, rng: Generator
        ) -> Forest:
            booster = _lightgbm().Booster(
                _parameters(settings, len(baseline), rng) | self._constraints, dataset
            )
            for _ in range(rounds):
                if settings.few_products:
                    weights = np.where(self._of_a_few_products(rng), 1, _LAST_RESORT)
                    booster.reset_parameter({"feature_contri": weights.tolist()})
                booster.update(fobj=lambda sums, _: derivatives(sums.reshape(len(batch), -1)))
            roots = [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
            return self._to_forest(roots, baseline, has_missing)

        return grow

    def _dataset(self, matrix: np.ndarray, bins: Any) -> Any:
        categories = np.flatnonzero(self._is_category).tolist()
        return _lightgbm().Dataset(matrix, reference=bins, categorical_feature=categories, params=_SETTINGS)

    def _of_a_few_products(self, rng: Generator) -> Flags:
        """All features of some products, some free ones, and the flags.

        A tree that may use any product leans on the strongest. The others then go unlearnt, and above all
        what they tell together, which is just what a record without the strongest needs.
        """
        products = rng.permutation(np.unique(self._owners[self._owners > FREE]))
        chosen = products[: 1 + rng.binomial(max(len(products) - 1, 0), _OTHER_PRODUCT_CHANCE)]
        free = (self._owners == FREE) & (rng.random(len(self._owners)) < rng.random() ** 2)
        return free | np.isin(self._owners, [*chosen, _FLAG])

    def _to_forest(self, roots: Sequence[dict[str, Any]], baseline: Floats, has_missing: Flags) -> Forest:
        nodes = list(roots)
        for node in nodes:
            if "split_feature" in node:
                nodes += [node["left_child"], node["right_child"]]
        is_split = np.array(["split_feature" in node for node in nodes])
        splits = [node for node in nodes if "split_feature" in node]

        column, goes_left = np.full(len(nodes), LEAF, np.int32), np.zeros((len(nodes), 32), np.uint8)
        if splits:
            column[is_split] = self._columns[[split["split_feature"] for split in splits]]
            goes_left[is_split] = np.packbits(
                [self._goes_left(split, has_missing) for split in splits], axis=1
            )
        left = (len(roots) + 2 * np.cumsum(is_split) - 2).astype(np.int32)
        value = np.array([node.get("leaf_value", 0.0) for node in nodes], float)
        return Forest(
            np.arange(len(roots), dtype=np.int32), column, goes_left, left, left + 1, value, baseline
        )

    def _goes_left(self, split: dict[str, Any], has_missing: Flags) -> Flags:
        """[code]. A missing value that training never saw goes with most of the records."""
        feature, threshold = split["split_feature"], split["threshold"]
        if self._is_category[feature]:
            goes_left = np.isin(self._by_code[feature], np.array(threshold.split("||"), int))
        else:
            goes_left = np.where(
                self._is_missing[feature],
                split["default_left"],
                self._by_code[feature] <= min(threshold, 256),
            )
        if not has_missing[feature]:
            left = split["left_child"]
            goes_left[self._is_missing[feature]] = (
                2 * left.get("internal_count", left.get("leaf_count")) > split["internal_count"]
            )
        return goes_left


def _features_of(index: int, column: Column, seen: Flags, direction: int) -> list[_Feature]:
    if not direction:
        # LightGBM keeps a missing category on one side, so there it is a category like any other.
        by_code = np.where(seen, np.cumsum(seen), 0 if column.is_category else np.nan)
        return [_Feature(index, by_code, column.is_category, column.product)]
    # Only quantities are in order. Empty cells and special codes get a second feature, which is free.
    is_quantity = (len(column.specials) < _CODES) & (_CODES != NOT_BOUGHT)
    ranks = np.where(is_quantity, np.cumsum(seen & is_quantity).clip(1), np.nan)
    features = [_Feature(index, ranks, False, column.product, direction)]
    if (others := seen & ~is_quantity).any():
        kinds = np.where(others, 1 + np.cumsum(others), is_quantity)
        features.append(_Feature(index, kinds, True, column.product))
    return features


def _parameters(settings: TreeSettings, outputs: int, rng: Generator) -> dict[str, Any]:
    return _SETTINGS | {
        "num_class": outputs,
        "num_leaves": settings.leaves,
        "learning_rate": settings.learning_rate,
        "min_data_in_leaf": settings.leaf_rows,
        "lambda_l2": settings.l2,
        "feature_fraction_bynode": settings.split_features,
        "seed": int(rng.integers(2**31)),
    }


def _lightgbm() -> Any:
    """Imported late, because scoring needs neither it nor the system library that it loads."""
    try:
        import lightgbm
    except OSError as error:
        raise CateError(
            f"LightGBM, which grows the trees, cannot load OpenMP ({str(error).splitlines()[0]}). Install it: "
            "`apt install libgomp1`, `dnf install libgomp` or `brew install libomp`."
        ) from None
    return lightgbm


_FIRST_STAGE, _LONGEST_STAGE = 4, 24  # in rounds; early trees take big steps, so soon need a new draw
_LEAST_IMPROVEMENT = 0.003  # that a stage must bring, as a share of the fall in loss so far


@dataclass(frozen=True, eq=False)
class MaskedRecords:
    batch: Encoded
    shown: Flags  # [product, record]
    targets: Floats  # [record, class]: the probabilities to learn
    weights: Floats  # [record]

    @property
    def prior(self) -> Floats:
        logs = np.log(np.average(self.targets, axis=0, weights=self.weights).clip(1e-6))
        return logs[1:] - logs[0] if len(logs) == 2 else logs - logs.mean()

    def take(self, records: Ints) -> MaskedRecords:
        return type(self)(
            self.batch.take(records), self.shown[:, records], self.targets[records], self.weights[records]
        )

    def towards(self, probabilities: Floats, weight: float) -> MaskedRecords:
        return replace(self, targets=weight * probabilities + (1 - weight) * self.targets)

    def logits(self, forest: Forest) -> Floats:
        return forest.logits(self.batch, self.shown)

    def loss(self, logits: Floats) -> float:
        return -float(self._weighted(self.targets * np.log(to_probabilities(logits).clip(1e-12))).sum())

    def derivatives(self, logits: Floats, added: Floats) -> tuple[Floats, Floats]:
        """The first and second of the loss, at the sum of these two."""
        outputs = logits.shape[1]
        predicted = sigmoid(logits + added) if outputs == 1 else to_probabilities(logits + added)
        first, second = predicted - self.targets[:, -outputs:], predicted * (1 - predicted)
        return self._weighted(first).squeeze(), self._weighted(second).squeeze()

    def _weighted(self, values: Floats) -> Floats:
        return values * self.weights[:, None]


def boost(
    features: Features, draw: Callable[[], MaskedRecords], rounds: int, settings: TreeSettings, rng: Generator
) -> Iterator[Forest]:
    """Stages whose sum is the model. Only the first has a baseline."""
    stages: list[Forest] = []
    done, drawn = 0, None
    while done < rounds:
        previous, drawn = drawn, draw()
        baseline = np.zeros_like(stages[0].baseline) if stages else drawn.prior
        if drawn is not previous:
            grow = features.grower(drawn.batch, drawn.shown)
            logits = drawn.logits(join(stages)) if stages else np.tile(baseline, (len(drawn.batch), 1))
        else:
            logits = logits + drawn.logits(stages[-1]) - stages[-1].baseline
        length = min(_FIRST_STAGE + done // 4, _LONGEST_STAGE, rounds - done)
        stages.append(grow(partial(drawn.derivatives, logits), baseline, length, settings, rng))
        done += length
        yield stages[-1]


def early_stopping(runs: Sequence[Iterator[Forest]], held_out: Sequence[MaskedRecords]) -> list[Forest]:
    """Boosts all folds in step while their joint held-out loss falls: one fold alone is too noisy."""
    kept: list[tuple[Forest, ...]] = []
    logits, losses = [np.zeros(1) for _ in runs], [np.inf]
    for stages in _side_by_side(runs):
        logits = [z + draw.logits(stage) for z, draw, stage in zip(logits, held_out, stages, strict=True)]
        losses.append(sum(draw.loss(z) for draw, z in zip(held_out, logits, strict=True)))
        if losses[-1] < losses[-2]:
            kept.append(stages)
        if losses[-2] - losses[-1] <= _LEAST_IMPROVEMENT * (losses[1] - losses[-1]):
            break
    return [join(stages) for stages in zip(*kept, strict=True)]


def _side_by_side(runs: Sequence[Iterator[Forest]]) -> Iterator[tuple[Forest, ...]]:
    """`zip`, on threads. Each run has random numbers of its own, so the number of cores changes nothing."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        while stages := tuple(filter(None, threads.map(lambda run: next(run, None), runs))):
            yield stages
