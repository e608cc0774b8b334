"""Gradient boosting in stages, and the bridge to LightGBM, which grows the trees.

A stage is a few boosting rounds on one random draw of records, so that each stage can hide different products
(groups of paid columns). A code is a value's bin number. `TreeFeatures` turns codes into LightGBM's input, and
LightGBM's trees into a `Forest`, for scoring.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.data.column import FREE, NOT_BOUGHT, Column
from cate_spark.data.encoder import EncodedBatch
from cate_spark.errors import CateError
from cate_spark.model.families import MULTINOMIAL, Family
from cate_spark.model.trees.forest import LEAF, Forest, join_forests

Derivatives = Callable[[Floats], tuple[Floats, Floats]]  # a stage's logits so far -> gradient, Hessian

_LONGEST_STAGE = 24  # in rounds
_CODES = np.arange(256)  # every bin code that a column can have
_FLAG = FREE - 1  # in place of a product number, marks a feature that says whether a product was bought
_OTHER_PRODUCT_CHANCE = 1 / 3  # the chance that a tree may use each product besides its first
_LAST_RESORT = 1e-12  # scales the split gains of features that a tree should not use; LightGBM crashes on 0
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
    """The size and the regularisation of each tree."""

    leaves: int
    learning_rate: float
    leaf_rows: int
    l2: float
    few_products: bool = False  # whether each tree may use only a few random products
    split_features: float = 1.0  # the share of the features that each split may use
    level_prior: float = 0.0  # how much Hessian a category's level needs before its own mean is half believed
    largest_step: float = 0.0  # the most that a leaf may add, before the learning rate; zero for no limit
    random_thresholds: bool = False  # whether a split tries one random threshold per feature, which smooths
    first_stage: int = 4  # in rounds; early trees take big steps, so soon need a new draw, if draws differ

    def for_copies(self, copies: float) -> TreeSettings:
        """Returns the settings that restrain trees as much when each record is there this many times."""
        leaf_rows, l2, level_prior = (copies * each for each in (self.leaf_rows, self.l2, self.level_prior))
        return replace(self, leaf_rows=round(leaf_rows), l2=l2, level_prior=level_prior)


@dataclass(frozen=True, eq=False)
class MaskedRecords:
    """Training records with some products hidden, and the family of the loss to minimise."""

    batch: EncodedBatch
    shown: Flags  # [product, record]
    targets: Floats  # [record, target]: the probabilities or the frequency to learn
    weights: Floats  # [record]
    family: Family = MULTINOMIAL

    @property
    def prior(self) -> Floats:
        """The constant logits that fit the targets best."""
        return self.family.link(np.average(self.targets, axis=0, weights=self.weights))

    def take(self, records: Ints) -> MaskedRecords:
        batch, shown = self.batch.take(records), self.shown[:, records]
        return type(self)(batch, shown, self.targets[records], self.weights[records], self.family)

    def towards(self, means: Floats, weight: float | Floats) -> MaskedRecords:
        """Returns these records with their targets moved by `weight` towards these [record, target] means."""
        return replace(self, targets=weight * means + (1 - weight) * self.targets)

    def logits(self, forest: Forest) -> Floats:
        """Returns the forest's [record, output] logits, from the products that each record shows."""
        return forest.logits(self.batch, self.shown)

    def losses(self, logits: Floats) -> Floats:
        """Returns each record's weighted loss, which is never negative."""
        return self._times_weights(self.family.losses(logits, self.targets)).sum(axis=1)

    def derivatives(self, logits: Floats, added: Floats) -> tuple[Floats, Floats]:
        """Returns each record's gradient and Hessian of the loss, at `logits + added`."""
        first, second = self.family.derivatives(logits + added, self.targets)
        return self._times_weights(first).squeeze(), self._times_weights(second).squeeze()

    def _times_weights(self, values: Floats) -> Floats:
        return values * self.weights[:, None]


def boost(
    features: TreeFeatures,
    draw: Callable[[], MaskedRecords],
    rounds: int,
    settings: TreeSettings,
    rng: Generator,
) -> Iterator[Forest]:
    """Yields the stages that sum to the model, each fitted on a call of `draw`. Only the first has an intercept."""
    stages: list[Forest] = []
    done, drawn = 0, None
    while done < rounds:
        previous, drawn = drawn, draw()
        baseline = np.zeros_like(stages[0].baseline) if stages else drawn.prior
        if drawn is not previous:
            grow = features.grower(drawn.batch, drawn.shown)
            logits = (
                drawn.logits(join_forests(stages)) if stages else np.tile(baseline, (len(drawn.batch), 1))
            )
        else:
            logits = logits + drawn.logits(stages[-1]) - stages[-1].baseline
        length = min(settings.first_stage + done // 4, _LONGEST_STAGE, rounds - done)
        stages.append(grow(partial(drawn.derivatives, logits), baseline, length, settings, rng))
        done += length
        yield stages[-1]


class TreeFeatures:
    """LightGBM's features, each a function of one column's code: its bin, or a flag of whether its product was bought.

    "Not bought" is the missing value, and so is a code that never occurs in `batch`.
    """

    def __init__(
        self, batch: EncodedBatch, flags: bool, directions: Ints | None = None, bins: int = 256
    ) -> None:
        """`flags` adds the flags, `directions` are monotone constraints, and a number has at most `bins` bins."""
        features: list[_Feature] = []
        flagged, visible = {FREE}, batch.visible(batch.held)
        for index, column in enumerate(batch.columns):
            seen = np.bincount(batch.codes[index, visible[index]], minlength=256) > 0
            if seen.sum() > 1:
                direction = 0 if directions is None else directions[index]
                features += _features_of(index, column, seen, direction, bins)
            if flags and column.product not in flagged:
                flagged.add(column.product)
                features.append(_Feature(index, _CODES != NOT_BOUGHT, False, _FLAG))
        features = features or [_Feature(0, _CODES > 0, False, _FLAG)]  # LightGBM needs at least one
        columns, values, is_category, owners, signs = zip(*features, strict=True)
        self._columns, self._is_category, self._owners = map(np.array, (columns, is_category, owners))
        self._constraints = {"monotone_constraints": list(map(int, signs))} if any(signs) else {}
        self._by_code = np.array(values, np.float32)
        self._is_missing = np.where(self._is_category[:, None], self._by_code == 0, np.isnan(self._by_code))

    def __getstate__(self) -> dict[str, object]:
        """Returns the fields without LightGBM's bins, which cannot be pickled and are built again."""
        return {name: value for name, value in vars(self).items() if name != "_bins"}

    @cached_property
    def _bins(self) -> Any:
        # Bins are built from data with each value equally often: LightGBM cannot train on a sparse feature's bins.
        every_value = np.array([np.resize(np.unique(row), 256) for row in self._by_code]).T
        return self._lightgbm_dataset(every_value, None).construct()

    def grower(self, batch: EncodedBatch, held: Flags) -> Callable[..., Forest]:
        """Returns a function that grows a stage of trees on these records, and may be called any number of times."""
        matrix = self._matrix(batch, held)
        dataset = self._lightgbm_dataset(matrix, self._bins)
        has_missing = np.where(self._is_category, (matrix == 0).any(axis=0), np.isnan(matrix).any(axis=0))

        def grow(
            derivatives: Derivatives, baseline: Floats, rounds: int, settings: TreeSettings, rng: Generator
        ) -> Forest:
            parameters = {
                "num_class": len(baseline),
                "num_leaves": settings.leaves,
                "learning_rate": settings.learning_rate,
                "min_data_in_leaf": settings.leaf_rows,
                "lambda_l2": settings.l2,
                "feature_fraction_bynode": settings.split_features,
                "max_delta_step": settings.largest_step,
                "extra_trees": settings.random_thresholds,
                "seed": int(rng.integers(2**31)),
            }
            if settings.level_prior:
                parameters |= {"cat_smooth": settings.level_prior, "cat_l2": settings.level_prior}
            booster = _lightgbm().Booster(_SETTINGS | parameters | self._constraints, dataset)
            for _ in range(rounds):
                if settings.few_products:
                    weights = np.where(self._of_a_few_products(rng), 1, _LAST_RESORT)
                    booster.reset_parameter({"feature_contri": weights.tolist()})
                booster.update(fobj=lambda sums, _: derivatives(sums.reshape(len(batch), -1)))
            roots = [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
            return self._to_forest(roots, baseline, has_missing)

        return grow

    def _matrix(self, batch: EncodedBatch, held: Flags) -> np.ndarray:
        """Returns the [record, feature] matrix. Products that are false in `held[product, record]` are hidden."""
        codes = batch.codes | (~batch.visible(held)).view(np.uint8) * np.uint8(NOT_BOUGHT)
        return np.array([row.take(codes[c]) for c, row in zip(self._columns, self._by_code, strict=True)]).T

    def _lightgbm_dataset(self, matrix: np.ndarray, bins: Any) -> Any:
        categories = np.flatnonzero(self._is_category).tolist()
        return _lightgbm().Dataset(matrix, reference=bins, categorical_feature=categories, params=_SETTINGS)

    def _of_a_few_products(self, rng: Generator) -> Flags:
        """Returns which features one tree may use: all those of a few random products, some free ones, and the flags.

        A tree that may use any product leans on the strongest. The other products, and above all their interactions,
        then go unlearnt, though they are just what a record without the strongest needs.
        """
        products = rng.permutation(np.unique(self._owners[self._owners > FREE]))
        chosen = products[: 1 + rng.binomial(max(len(products) - 1, 0), _OTHER_PRODUCT_CHANCE)]
        free = (self._owners == FREE) & (rng.random(len(self._owners)) < rng.random() ** 2)
        return free | np.isin(self._owners, [*chosen, _FLAG])

    def _to_forest(self, roots: Sequence[dict[str, Any]], baseline: Floats, has_missing: Flags) -> Forest:
        """Returns LightGBM's dumped trees as a `Forest`, with the nodes numbered breadth first."""
        nodes = list(roots)
        for node in nodes:
            if "split_feature" in node:
                nodes += [node["left_child"], node["right_child"]]
        is_split = np.array(["split_feature" in node for node in nodes])
        splits = [node for node in nodes if "split_feature" in node]

        column, goes_left = np.full(len(nodes), LEAF, np.int32), np.zeros((len(nodes), 32), np.uint8)
        if splits:
            column[is_split] = self._columns[[split["split_feature"] for split in splits]]
            sides = [self._goes_left(split, has_missing) for split in splits]
            goes_left[is_split] = np.packbits(sides, axis=1)
        left = (len(roots) + 2 * np.cumsum(is_split) - 2).astype(np.int32)
        value = np.array([node.get("leaf_value", 0.0) for node in nodes], float)
        root_nodes = np.arange(len(roots), dtype=np.int32)
        return Forest(root_nodes, column, goes_left, left, left + 1, value, baseline)

    def _goes_left(self, split: dict[str, Any], has_missing: Flags) -> Flags:
        """Returns a mask of the codes sent left. A missing value that training never saw follows the majority."""
        feature, threshold = split["split_feature"], split["threshold"]
        by_code, is_missing = self._by_code[feature], self._is_missing[feature]
        if self._is_category[feature]:
            goes_left = np.isin(by_code, np.array(threshold.split("||"), int))
        else:
            goes_left = np.where(is_missing, split["default_left"], by_code <= min(threshold, 256))
        if not has_missing[feature]:
            left = split["left_child"]
            left_records = left.get("internal_count", left.get("leaf_count"))
            goes_left[is_missing] = 2 * left_records > split["internal_count"]
        return goes_left


class _Feature(NamedTuple):
    column: int
    by_code: np.ndarray  # the feature's value for each of the column's 256 codes
    is_category: bool
    owner: int  # the column's product, FREE or _FLAG
    direction: int = 0  # of the monotone constraint


def _features_of(index: int, column: Column, seen: Flags, direction: int, bins: int) -> list[_Feature]:
    """Returns a column's feature, or up to two if it has a monotone `direction`. `seen` marks the codes that occur."""
    if column.is_category:
        # LightGBM keeps a missing category on one side, so there it is a category like any other.
        return [_Feature(index, np.where(seen, np.cumsum(seen), 0), True, column.product)]
    is_quantity = (len(column.specials) < _CODES) & (_CODES != NOT_BOUGHT)
    ranks = np.cumsum(seen & is_quantity)
    ranks = np.ceil(ranks / np.ceil(max(ranks[-1], 1) / bins))  # neighbouring bins are merged evenly
    if not direction:
        by_code = np.where(seen, np.cumsum(seen & ~is_quantity) + ranks, np.nan)
        return [_Feature(index, by_code, False, column.product)]
    # Only ordinary values have an order. Empty cells and special codes get a second, unconstrained feature.
    ranks = np.where(is_quantity, ranks.clip(1), np.nan)
    features = [_Feature(index, ranks, False, column.product, direction)]
    if (others := seen & ~is_quantity).any():
        kinds = np.where(others, 1 + np.cumsum(others), is_quantity)
        features.append(_Feature(index, kinds, True, column.product))
    return features


def _lightgbm() -> Any:
    """Returns the lightgbm module. It is imported late, as scoring needs neither it nor the OpenMP that it loads."""
    try:
        import lightgbm
    except OSError as error:
        raise CateError(
            f"LightGBM, which grows the trees, cannot load OpenMP ({str(error).splitlines()[0]}). Install it: "
            "`apt install libgomp1`, `dnf install libgomp` or `brew install libomp`."
        ) from None
    return lightgbm
