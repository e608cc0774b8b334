"""The label's classes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Ints
from cate_spark.errors import DataError, listing
from cate_spark.features.cells import level_key, to_levels, to_numbers
from cate_spark.spec import Spec

UNLABELLED = -1
MAX_CLASSES = 20


@dataclass(frozen=True)
class Classes:
    """Two classes are 0 and 1, where 1 is any of `positive`. More are the label's own values, in order."""

    names: tuple[str, ...]
    positive: tuple[str, ...] = ()

    @classmethod
    def fit(cls, spec: Spec, values: pa.Array) -> Classes:
        """From the label's distinct values."""
        found = _spellings(values)
        seen = f"It holds {listing(found.values()) or 'nothing'}."
        positive = tuple(map(level_key, spec.positive)) or (("1",) if set(found) == {"0", "1"} else ())
        if len(found) < 2:
            raise DataError(f"The label {spec.label!r} needs two classes or more. {seen}")
        if positive:
            if not set(positive) & set(found):
                raise DataError(f"label.positive {listing(spec.positive)} is never in {spec.label!r}. {seen}")
            if set(found) <= set(positive):
                raise DataError(f"label.positive covers every value of {spec.label!r}. {seen}")
            return cls(("0", "1"), positive)
        if len(found) == 2 or spec.decision:
            raise DataError(
                f"Set label.positive to the value of {spec.label!r} that is to be predicted. {seen}"
            )
        if len(found) > MAX_CLASSES:
            raise DataError(
                f"The label {spec.label!r} has more than {MAX_CLASSES} classes. {seen} "
                "Group them, or set label.positive."
            )
        if all(map(_is_whole, found)):
            return cls(tuple(sorted(found, key=int)))
        return cls(tuple(found.values()))

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def values(self) -> pa.Array:
        """What `prediction` holds for each class."""
        if self.positive:
            return pa.array([0, 1], pa.int32())
        whole = all(map(_is_whole, self.names))
        return pa.array([int(name) if whole else name for name in self.names])

    def read(self, cells: pa.Array) -> Ints:
        found = to_levels(cells)
        index = {level_key(name): number for number, name in enumerate(self.names)}
        classes = [
            int(key in self.positive) if self.positive else index.get(key, UNLABELLED) for key in found.keys
        ]
        known = np.where(_stand_for_nothing(found.keys), UNLABELLED, np.array(classes, np.intp))
        return np.append(known, UNLABELLED)[found.indices]


def _spellings(values: pa.Array) -> Mapping[str, str]:
    found = to_levels(values)
    labelled = zip(found.keys, found.spellings, _stand_for_nothing(found.keys), strict=True)
    used = set(found.indices.tolist())
    pairs = sorted((key, text) for i, (key, text, void) in enumerate(labelled) if i in used and not void)
    return dict(pairs)


def _stand_for_nothing(keys: list[str]) -> np.ndarray:
    """`NA`, `?` and the like are no outcome, least of all a good one."""
    values, unreadable = to_numbers(pa.array(keys, pa.string()))
    return np.isnan(values) & ~unreadable


def _is_whole(text: str) -> bool:
    return text.removeprefix("-").isdecimal() and len(text) < 19
