"""The label, which is the outcome that a model predicts: its classes, and checks of what its values mean."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.spec import Spec
from cate_spark.data.cells import Levels, is_minus_sign, is_missing_word, level_key, to_levels, to_numbers
from cate_spark.errors import DataError, listing

UNLABELLED = -1
MAX_CLASSES = 20

_OPPOSITES = ({"yes", "no"}, {"y", "n"}, {"t", "f"}, {"good", "bad"}, {"+", "-"})
_LEAST_AUC, _STANDARD_ERRORS = 0.55, 3.0  # an AUC must pass both for a score's direction to be clear

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Classes:
    """A label's classes. A binary label has 0 and 1, where 1 is any of `positive`; others keep their own values.

    A count has two classes, of the low counts and the high ones. They serve only to stratify samples, folds and splits.
    """

    names: tuple[str, ...]
    positive: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()  # words such as "None" that usually mean missing, but are outcomes here
    exact: bool = False  # whether values are compared as exact text
    highest_low_count: int | None = None  # only for a count; it is 0 if most records have no claim

    @classmethod
    def fit(cls, spec: Spec, values: pa.Array, counts: Sequence[int] | None = None) -> Classes:
        """Returns the classes in `values`, which occur `counts` times (default 1). Raises a DataError if unusable."""
        if spec.has_counts:
            return cls._of_counts(spec, values, np.ones(len(values)) if counts is None else np.array(counts))
        exact = spec.label in spec.exact_text
        positive = tuple(level_key(value, exact) for value in spec.positive)
        found = label_spellings(values, positive, exact)
        kept = tuple(filter(is_missing_word, found))
        seen = f"It holds {listing(found.values()) or 'nothing'}."
        positive = positive or (("1",) if set(found) == {"0", "1"} else ())
        levels = to_levels(values, exact)
        if unknown := {word for word in levels.spellings if level_key(word, exact) not in found}:
            log.warning(
                "Records whose label is %s are left out as unlabelled. "
                "If that is an outcome, list %r under `exact_text`.",
                listing(sorted(unknown)),
                spec.label,
            )
        if len(found) < 2:
            raise DataError(f"The label {spec.label!r} needs two classes or more. {seen}")
        if positive:
            if not set(positive) & set(found):
                raise DataError(f"label.positive {listing(spec.positive)} is never in {spec.label!r}. {seen}")
            if set(found) <= set(positive):
                raise DataError(f"label.positive covers every value of {spec.label!r}. {seen}")
            assumed = [found[key] for key in kept if key not in positive and not is_minus_sign(key, found)]
            if assumed:
                log.warning(
                    "The label's value %s is taken as a negative outcome. If it means unknown, empty those cells.",
                    listing(assumed),
                )
            return cls(("0", "1"), positive, kept, exact)
        if spec.label_kind is None and looks_like_counts(_sizes(levels, counts, found)):
            raise DataError(
                f"The label {spec.label!r} looks like a count, such as a number of claims. {seen} "
                "To predict its frequency, set `label.kind: count`, with any `label.time_on_risk`. "
                f"To predict the chance of one or more, set `label.positive: [{_positive_counts_text(found)}]`. "
                "If its values are classes with no order, set `label.kind: classes`."
            )
        advice = "" if spec.label_kind else advice_on_counts(found)
        if len(found) == 2 or spec.decision:
            raise DataError(
                f"Set label.positive to the value of {spec.label!r} that is to be predicted. {seen}{advice}"
            )
        if len(found) > MAX_CLASSES:
            raise DataError(
                f"The label {spec.label!r} has more than {MAX_CLASSES} classes. {seen} "
                f"Group them, or set label.positive.{advice}"
            )
        names = sorted(found, key=int) if all(map(_is_whole, found)) else found.values()
        return cls(tuple(names), (), kept, exact)

    @classmethod
    def _of_counts(cls, spec: Spec, values: pa.Array, rows: Floats) -> Classes:
        """Returns the classes of a count, which part near its median. Raises a DataError if the count never varies."""
        numbers, _ = to_numbers(values)
        is_count = (numbers >= 0) & (numbers % 1 == 0)
        distinct, place = np.unique(numbers[is_count], return_inverse=True)
        if len(distinct) < 2:
            raise DataError(
                f"The label {spec.label!r} needs whole numbers from 0 that are not all the same, as its kind is count. "
                f"It holds {listing(label_spellings(values).values()) or 'nothing'}."
            )
        below = np.bincount(place, rows[is_count]).cumsum()
        low = int(distinct[np.abs(below[:-1] - below[-1] / 2).argmin()])
        names = (f"up to {low} claims", f"over {low} claims") if low else ("no claim", "a claim")
        return cls(names, highest_low_count=low)

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def values(self) -> pa.Array:
        """The value that the column `prediction` holds for each class."""
        if self.positive:
            return pa.array([0, 1], pa.int32())
        whole = all(map(_is_whole, self.names)) and not self.exact
        return pa.array([int(name) if whole else name for name in self.names])

    def read(self, cells: pa.Array) -> Ints:
        """Returns the class of each cell, or UNLABELLED."""
        if self.highest_low_count is not None:
            # An impossible count has a class too, so that its row is refused with a cause.
            numbers, unreadable = to_numbers(cells)
            return np.where(np.isnan(numbers) & ~unreadable, UNLABELLED, numbers > self.highest_low_count)
        return to_levels(cells, self.exact).map(self._class_of_key, UNLABELLED, np.intp)

    def _class_of_key(self, key: str) -> int:
        if is_missing_word(key) and key not in self.kept:
            return UNLABELLED
        return int(key in self.positive) if self.positive else self._class_by_key.get(key, UNLABELLED)

    @cached_property
    def _class_by_key(self) -> dict[str, int]:
        return {level_key(name, self.exact): number for number, name in enumerate(self.names)}


ONE_CLASS = Classes(("all",))  # used when no label is learnt, so that all records are sampled uniformly


def read_labels(spec: Spec, classes: Classes, cells: Mapping[str, pa.Array], rows: int) -> Ints:
    """Returns the class of each row. If the model learns no label, all rows are of one class."""
    return classes.read(cells[spec.learnt_label]) if spec.learnt_label else np.zeros(rows, np.intp)


def label_spellings(cells: pa.Array, positive: Collection[str] = (), exact: bool = False) -> dict[str, str]:
    """Returns the label's outcomes as a sorted map from canonical key to spelling, without `NA`, `?` and the like.

    The text `None` is an outcome if the other values are words such as Minor and Serious, but not if they are numbers,
    or yes and no. `-` is an outcome if `+` is one. With `exact`, every spelling counts.
    """
    found = to_levels(cells, exact)
    spellings = dict(sorted(zip(found.keys, found.spellings, strict=True)))
    outcomes = {key for key in spellings if exact or key in positive or not is_missing_word(key)}
    outcomes |= {key for key in spellings if is_minus_sign(key, [*spellings, *positive])}
    _, words = to_numbers(pa.array(list(outcomes), pa.string()))
    if words.any() and outcomes not in _OPPOSITES:
        outcomes |= {key for key in spellings if key.lower() == "none"}
    return {key: spelling for key, spelling in spellings.items() if key in outcomes}


def looks_like_counts(sizes: Mapping[str, int]) -> bool:
    """Returns whether a label seems to count events, given the number of rows that have each of its values.

    Counts are whole numbers from 0. Either the last is open-ended, as in `3+`, or they thin out towards the largest and
    are spread about as widely as a Poisson count. Codes for classes of similar sizes do neither.
    """
    if not _are_whole_from_zero(sizes):
        return False
    if any(key.endswith("+") for key in sizes):
        return True
    numbers, rows = np.array([float(key) for key in sizes]), np.array(list(sizes.values()))
    mean = np.average(numbers, weights=rows)
    variance = np.average((numbers - mean) ** 2, weights=rows)  # of a Poisson count, it equals the mean
    with_largest, even_size = rows[numbers.argmax()], rows.mean()
    is_rare = with_largest < min(rows.sum() / 6, 0.75 * even_size)
    is_beyond_chance = with_largest < even_size - 3.5 * np.sqrt(even_size)
    return bool(1 in numbers and is_rare and is_beyond_chance and variance > 2 / 3 * mean)


def advice_on_counts(keys: Collection[str]) -> str:
    """Returns a sentence to append to a message if the label may count events, and otherwise nothing."""
    if not _are_whole_from_zero(keys):
        return ""
    return (
        " If it is a count, such as a number of claims, set `label.kind: count` to predict its frequency, or "
        f"set `label.positive: [{_positive_counts_text(keys)}]` to predict the chance of one or more."
    )


@dataclass(frozen=True)
class Direction:
    """The direction of a score: whether its high or its low end goes with bad outcomes."""

    higher_is_worse: bool
    auc: float  # of the score, when it is read in that direction


def score_direction(scores: Floats, is_bad: Flags) -> Direction | None:
    """Returns the direction that the outcomes show by the Mann-Whitney test, or None if it is not clear."""
    bad, good = scores[is_bad], np.sort(scores[~is_bad])
    if not (pairs := len(bad) * len(good)):
        return None
    auc = float((np.searchsorted(good, bad) + np.searchsorted(good, bad, "right")).sum() / (2 * pairs))
    error = np.sqrt((len(scores) + 1) / (12 * pairs))
    if abs(auc - 0.5) < max(_LEAST_AUC - 0.5, _STANDARD_ERRORS * error):
        return None
    return Direction(auc > 0.5, max(auc, 1 - auc))


def _sizes(found: Levels, counts: Sequence[int] | None, outcomes: Collection[str]) -> Counter[str]:
    """Returns the number of rows that have each outcome, however it is spelt."""
    by_spelling = np.bincount(found.indices + 1, counts, len(found.keys) + 1)[1:]
    sizes: Counter[str] = Counter()
    for key, size in zip(found.keys, by_spelling, strict=True):
        if key in outcomes:
            sizes[key] += int(size)
    return sizes


def _are_whole_from_zero(keys: Collection[str]) -> bool:
    return len(keys) > 2 and "0" in keys and all(key.removesuffix("+").isdecimal() for key in keys)


def _positive_counts_text(keys: Collection[str]) -> str:
    counts = sorted(set(keys) - {"0"}, key=lambda key: int(key.removesuffix("+")))
    return ", ".join(counts[:MAX_CLASSES]) + ", ..." * (len(counts) > MAX_CLASSES)


def _is_whole(text: str) -> bool:
    return text.removeprefix("-").isdecimal() and len(text) < 19
