"""What the first rows show of one column, and whether a model could use it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Codes, Flags, Floats
from cate_spark.cli.drafting import naming
from cate_spark.cli.drafting.label import LabelGuess
from cate_spark.data.cells import guess_kind, is_filled, to_days, to_levels, to_numbers
from cate_spark.data.column import FREE, Column
from cate_spark.data.special_codes import special_codes

_FEWEST_ROWS = 20  # for values that all differ to be no accident
_MOST_REPEATED_IDS = 0.002
_MOST_LEVELS = 50  # of numbers that would lose little by being read as a category
_SEXES = ({"m", "f"}, {"male", "female"}, {"man", "woman"})
_STATUSES = {"hit", "no_hit", "error"}


@dataclass(frozen=True, eq=False)
class Profile:
    name: str
    cells: pa.Array
    kind: str  # number, date or category
    values: Floats  # NaN where empty or unreadable; in a category, a number for each spelling
    unreadable: Flags

    @classmethod
    def of(cls, name: str, cells: pa.Array) -> Profile:
        kind = guess_kind(cells)
        if kind != "category":
            return cls(name, cells, kind, *(to_days(cells) if kind == "date" else to_numbers(cells)))
        spellings = cells.dictionary_encode().indices.to_numpy(zero_copy_only=False)
        return cls(
            name, cells, kind, np.where(is_filled(cells), spellings, np.nan), np.zeros(len(cells), bool)
        )

    @cached_property
    def filled(self) -> Floats:
        return self.values[~np.isnan(self.values)]

    @cached_property
    def distinct(self) -> int:
        return len(np.unique(self.filled))

    @cached_property
    def specials(self) -> tuple[int, ...]:
        return special_codes(self.values) if self.kind == "number" else ()

    @property
    def is_whole(self) -> bool:
        return self.kind == "number" and not (self.filled % 1).any()

    @property
    def is_constant(self) -> bool:
        """Being empty in some rows is a difference too."""
        return self.distinct + (len(self.filled) < len(self.cells)) + bool(self.unreadable.any()) < 2

    @property
    def counts_rows(self) -> bool:
        in_sequence = self.is_whole and len(self.filled) >= _FEWEST_ROWS and (np.diff(self.filled) == 1).all()
        return (
            bool(in_sequence)
            or naming.words(self.name)[:1] == ["unnamed"]
            or self.name == "__index_level_0__"
        )

    @property
    def is_mostly_unique(self) -> bool:
        return self.distinct >= _FEWEST_ROWS and 2 * self.distinct > len(self.filled)

    @property
    def could_be_id(self) -> bool:
        if not (self.is_whole or self.kind == "category"):
            return False
        # Counted on the cells, because long ids lose digits as floats.
        distinct = pc.count_distinct(
            self.cells.cast(pa.string()).filter(pa.array(is_filled(self.cells)))
        ).as_py()
        if distinct < (1 - _MOST_REPEATED_IDS) * len(self.cells):
            return False
        if naming.could_be_identifier(self.name):
            return True
        is_token = self.kind == "category" and distinct >= _FEWEST_ROWS
        return (
            is_token
            and not pc.any(pc.match_substring_regex(self.cells.cast(pa.string()), r"\S\s+\S|@")).as_py()
        )

    @property
    def is_code(self) -> bool:
        return self.is_whole and self.distinct > 2 and naming.is_code(self.name, self.distinct)

    @property
    def fits_as_category(self) -> bool:
        return self.distinct <= _MOST_LEVELS

    @property
    def is_protected(self) -> bool:
        return naming.is_protected(self.name) or any(sexes <= self._few_levels for sexes in _SEXES)

    @property
    def is_marker(self) -> bool:
        """`<product>_status` and `<product>_as_of` are read by their names, and need no listing."""
        name = self.name.casefold()
        is_status = name.endswith("_status") and "hit" in self._few_levels and self._few_levels <= _STATUSES
        return is_status or (name.endswith("_as_of") and self.kind == "date")

    @property
    def first_unreadable(self) -> str:
        return repr(self.cells[int(self.unreadable.argmax())].as_py())[:60]

    @cached_property
    def groups(self) -> Codes:
        """Its commonest levels, or a few ranges."""
        column = Column.fit(self.name, FREE, self.cells, self.is_code, self.specials)
        return column.coarse_codes(column.read(self.cells)[0])

    def strength(self, label: LabelGuess, as_category: bool) -> float:
        column = Column.fit(self.name, FREE, self.cells, as_category, self.specials)
        values = column.read(self.cells)[0] if column.is_category else self.values
        return max(label.strength(column.fine_codes(values)), label.strength(column.coarse_codes(values)))

    @cached_property
    def _few_levels(self) -> set[str]:
        return set(to_levels(self.cells).keys) if self.kind == "category" and self.distinct <= 8 else set()
