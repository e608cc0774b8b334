"""The label's classes."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Ints
from cate_spark.errors import DataError, listing
from cate_spark.features.cells import is_missing_word, level_key, to_levels, to_numbers
from cate_spark.spec import Spec

UNLABELLED = -1
MAX_CLASSES = 20

_OPPOSITES = ({"yes", "no"}, {"y", "n"}, {"t", "f"}, {"good", "bad"})

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Classes:
    """Two classes are 0 and 1, where 1 is any of `positive`. More are the label's own values, in order."""

    names: tuple[str, ...]
    positive: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()  # the words for "missing" that are outcomes here, as None beside Minor
    exact: bool = False  # whether values are compared as exact text

    @classmethod
    def fit(cls, spec: Spec, values: pa.Array, counts: Sequence[int] | None = None) -> Classes:
        """The classes among these values of the label. `counts` says how many rows have each, by default one."""
        exact = spec.label in spec.exact_text
        positive = tuple(level_key(value, exact) for value in spec.positive)
        found = label_spellings(values, positive, exact)
        kept = tuple(filter(is_missing_word, found))
        seen = f"It holds {listing(found.values()) or 'nothing'}."
        positive = positive or (("1",) if set(found) == {"0", "1"} else ())
        if unknown := {
            word for word in to_levels(values, exact).spellings if level_key(word, exact) not in found
        }:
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
            if assumed := [found[key] for key in kept if key not in positive]:
                log.warning(
                    "The label's value %s is taken as a negative outcome. If it means unknown, empty those cells.",
                    listing(assumed),
                )
            return cls(("0", "1"), positive, kept, exact)
        advice = advice_on_counts(found)
        if len(found) == 2 or spec.decision:
            raise DataError(
                f"Set label.positive to the value of {spec.label!r} that is to be predicted. {seen}{advice}"
            )
        if len(found) > MAX_CLASSES:
            raise DataError(
                f"The label {spec.label!r} has more than {MAX_CLASSES} classes. {seen} "
                f"Group them, or set label.positive.{advice}"
            )
        if advice:
            log.warning("The label %r is learnt as %d unordered classes.%s", spec.label, len(found), advice)
        names = sorted(found, key=int) if all(map(_is_whole, found)) else found.values()
        return cls(tuple(names), (), kept, exact)

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def values(self) -> pa.Array:
        """What `prediction` holds for each class."""
        if self.positive:
            return pa.array([0, 1], pa.int32())
        whole = all(map(_is_whole, self.names)) and not self.exact
        return pa.array([int(name) if whole else name for name in self.names])

    def read(self, cells: pa.Array) -> Ints:
        found = to_levels(cells, self.exact)
        return np.array([*map(self._class_of, found.keys), UNLABELLED], np.intp)[found.indices]

    def _class_of(self, key: str) -> int:
        if is_missing_word(key) and key not in self.kept:
            return UNLABELLED
        return int(key in self.positive) if self.positive else self._numbers.get(key, UNLABELLED)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {level_key(name, self.exact): number for number, name in enumerate(self.names)}


ONE_CLASS = Classes(("all",))  # of a history whose label is not learnt, and which is thus sampled uniformly


def label_spellings(cells: pa.Array, positive: Collection[str] = (), exact: bool = False) -> dict[str, str]:
    """Each outcome's spelling, by its key, in order. `NA`, `?` and the like are no outcome.

    `None` is one beside words such as Minor and Serious, but not beside numbers, or yes and no. In `exact` text,
    every spelling is one.
    """
    found = to_levels(cells, exact)
    spellings = dict(sorted(zip(found.keys, found.spellings, strict=True)))
    outcomes = {key for key in spellings if exact or key in positive or not is_missing_word(key)}
    _, words = to_numbers(pa.array(list(outcomes), pa.string()))
    if words.any() and outcomes not in _OPPOSITES:
        outcomes |= {key for key in spellings if key.lower() == "none"}
    return {key: spelling for key, spelling in spellings.items() if key in outcomes}


def advice_on_counts(keys: Collection[str]) -> str:
    """A sentence to append where the label may count events, or nothing."""
    if len(keys) < 3 or "0" not in keys or not all(key.removesuffix("+").isdecimal() for key in keys):
        return ""
    counts = sorted(set(keys) - {"0"}, key=lambda key: int(key.removesuffix("+")))
    events = ", ".join(counts[:MAX_CLASSES]) + ", ..." * (len(counts) > MAX_CLASSES)
    return (
        " If it is a count, as of claims, counts cannot be predicted: "
        f"set `label.positive: [{events}]` to predict one or more."
    )


def _is_whole(text: str) -> bool:
    return text.removeprefix("-").isdecimal() and len(text) < 19
