"""Several ways of buying data, measured record by record on the same records.

A way of buying is a model's policy, a rival such as buying everything, or a stored version. One that explores buys
everything for a random share of its records. So each record is played both ways, and counts for each by its chance.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.evaluation.bootstrap import resampled_means
from cate_spark.evaluation.results import MEASURES, MeasureName
from cate_spark.training.audit import TreatedRecords

Part = TypeVar("Part")


@dataclass(frozen=True, eq=False)
class PlayedRecords:
    """What one play did to each record. Money is in currency units."""

    # "spend", "products", "buys" and each loss. Their means are corrected for a history that bought at random.
    figures: dict[str, Floats]
    uncorrected: dict[str, Floats]  # the same figures, which hold only for records with a `holder_weight`
    holder_weights: Floats  # for rates: the records whose history has all that they order stand for the rest
    swing: Floats  # how much higher the decision loss is if the outcome is 1 than if it is 0
    decision: Ints  # an index into `Way.decisions`, or NO_DECISION
    is_approved: Flags
    is_final: Flags
    score: Floats  # NaN unless the record is final by the model
    override: Ints  # the index of the override that decided it, or NO_OVERRIDE

    @property
    def treated(self) -> TreatedRecords:
        """The bills and decisions, as an audit needs them."""
        return TreatedRecords(self.figures["spend"], self.figures["buys"], self.decision, self.holder_weights)


@dataclass(frozen=True, eq=False)
class Way:
    """One way of buying: its records as it usually treats them, and as it treats explored ones."""

    decisions: tuple[str, ...]  # their names; empty if a record gets only a number
    usual: PlayedRecords
    explored: PlayedRecords  # the same as `usual` in a way that does not explore


class Amounts(NamedTuple):
    """An amount for each record, whose mean is wanted."""

    usual: Floats
    explored: Floats
    swing: Floats  # how much higher it is if the outcome is 1 than if it is 0


@dataclass(frozen=True, eq=False)
class PlayedWays:
    """The ways of buying by name, and what is known of the records. Every array has an entry for each record."""

    ways: dict[str, Way]
    explore_share: float
    ids: Ints
    weights: Floats
    classes: int  # how many the outcome has
    labels: Ints  # the outcome's class, or UNLABELLED
    bad_class: int
    chances: Floats  # the outcome as 0 or 1 or, where it is unknown, the chance that it is 1
    price_name: str | None  # "premium" or "frequency", if a record's score sets its price
    seed: int

    @property
    def measures(self) -> list[MeasureName]:
        """The losses that every way has. The first is the one that they are judged by."""
        return [name for name in MEASURES if all(name in way.usual.figures for way in self.ways.values())]

    @property
    def records(self) -> int:
        """The number of distinct records."""
        return len(np.unique(self.ids))

    def mix(self, usual: Any, explored: Any) -> Any:
        """Returns the expectation of a figure, from its value for a record that is not explored and for one that is."""
        return usual + self.explore_share * (explored - usual)

    def mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.weights))

    @cached_property
    def means(self) -> dict[str, dict[str, Floats]]:
        """The `resampled` means of the spend and of each loss, by way of buying and then by figure."""
        names = ["spend", *self.measures]
        rows = iter(
            self.resampled([self._amounts(way, name) for way in self.ways.values() for name in names])
        )
        return {way: {name: next(rows) for name in names} for way in self.ways}

    def resampled(self, amounts: Sequence[Amounts]) -> Floats:
        """Returns a row for each amount: its expected mean, and then that mean in each of the bootstrap's resamples.

        The resamples vary with the records, with which of them are explored, and with the outcomes that are unknown.
        """
        usual, explored, swing = (np.column_stack(each) for each in zip(*amounts, strict=True))
        lottery = math.sqrt(self.explore_share * (1 - self.explore_share)) * (explored - usual)
        outcomes = np.sqrt(self.chances * (1 - self.chances))[:, None] * swing
        means = resampled_means(
            self.mix(usual, explored), self.weights, self.ids, self.seed, lottery, outcomes
        )
        # Normal noise must not take a mean past what any record can have, such as a bill below zero.
        least, most = np.minimum(usual, explored) - abs(swing), np.maximum(usual, explored) + abs(swing)
        return means.clip(least.min(axis=0), most.max(axis=0)).T

    def _amounts(self, way: Way, name: str) -> Amounts:
        swing = self.mix(way.usual.swing, way.explored.swing) * (name == "decision_loss")
        return Amounts(way.usual.figures[name], way.explored.figures[name], swing)


def joined(parts: Sequence[Part]) -> Part:
    """Returns the results of several splits as one. Arrays are joined, and any other value is the first split's."""
    first: Any = parts[0]
    each: Sequence[Any] = parts
    if isinstance(first, np.ndarray):
        first = np.concatenate(each)
    elif isinstance(first, dict):
        first = {key: joined([part[key] for part in each]) for key in first}
    elif is_dataclass(first) and not isinstance(first, type):
        first = replace(
            first, **{f.name: joined([getattr(part, f.name) for part in each]) for f in fields(first)}
        )
    return first
