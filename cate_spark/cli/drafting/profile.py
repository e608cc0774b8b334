"""The profile of one column: its kind and values in a table's first rows, and what they suggest about its role."""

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
_PHRASE_OR_EMAIL = r"\S\s+\S|@"
_SEXES = ({"m", "f"}, {"male", "female"}, {"man", "woman"})
_STATUSES = {"hit", "no_hit", "error"}


@dataclass(frozen=True, eq=False)
class Profile:
    """One column's cells, read as numbers, dates or a category, with the tests that `init` puts to them."""

    name: str
    cells: pa.Array
    kind: str  # number, date or category
    values: Floats  # NaN where empty or unreadable; in a category, a number for each spelling
    unreadable: Flags

    @classmethod
    def of(cls, name: str, cells: pa.Array) -> Profile:
        """Returns the profile of these cells, whose kind it guesses."""
        kind = guess_kind(cells)
        if kind != "category":
            return cls(name, cells, kind, *(to_days(cells) if kind == "date" else to_numbers(cells)))
        spellings = cells.dictionary_encode().indices.to_numpy(zero_copy_only=False)
        values = np.where(is_filled(cells), spellings, np.nan)
        return cls(name, cells, kind, values, np.zeros(len(cells), bool))

    @cached_property
    def filled(self) -> Floats:
        return self.values[~np.isnan(self.values)]

    @cached_property
    def distinct(self) -> int:
        return len(np.unique(self.filled))

    @cached_property
    def special_values(self) -> tuple[int, ...]:
        """The numbers, such as -9 or 999, that look like codes for "no answer"."""
        return special_codes(self.values) if self.kind == "number" else ()

    @property
    def is_integer(self) -> bool:
        return self.kind == "number" and not (self.filled % 1).any()

    @property
    def is_constant(self) -> bool:
        """Whether all rows are alike. Being empty or unreadable in some rows counts as a difference."""
        return self.distinct + (len(self.filled) < len(self.cells)) + bool(self.unreadable.any()) < 2

    @property
    def is_row_number(self) -> bool:
        """Whether it counts up by one, or is named as pandas names a saved index."""
        if naming.words(self.name)[:1] == ["unnamed"] or self.name == "__index_level_0__":
            return True
        return (
            self.is_integer and len(self.filled) >= _FEWEST_ROWS and bool((np.diff(self.filled) == 1).all())
        )

    @property
    def is_mostly_unique(self) -> bool:
        return self.distinct >= _FEWEST_ROWS and 2 * self.distinct > len(self.filled)

    @property
    def could_be_id(self) -> bool:
        """Whether nearly all values differ, and either its name or its values look like an id's."""
        if not (self.is_integer or self.kind == "category"):
            return False
        texts = self.cells.cast(pa.string())  # because long ids lose digits as floats
        distinct = pc.count_distinct(texts.filter(pa.array(is_filled(self.cells)))).as_py()
        if distinct < (1 - _MOST_REPEATED_IDS) * len(self.cells):
            return False
        if naming.could_be_identifier(self.name):
            return True
        is_text = self.kind == "category" and distinct >= _FEWEST_ROWS
        return is_text and not pc.any(pc.match_substring_regex(texts, _PHRASE_OR_EMAIL)).as_py()

    @property
    def is_code(self) -> bool:
        """Whether its whole numbers stand for categories, going by its name."""
        return self.is_integer and self.distinct > 2 and naming.is_code(self.name, self.distinct)

    @property
    def is_protected(self) -> bool:
        """Whether it is named as a protected attribute, or holds values such as M and F."""
        return naming.is_protected(self.name) or any(sexes <= self._few_levels for sexes in _SEXES)

    @property
    def is_marker(self) -> bool:
        """Whether it is a `<product>_status` or `<product>_as_of` column, which a config need not list."""
        name = self.name.casefold()
        is_status = name.endswith("_status") and "hit" in self._few_levels and self._few_levels <= _STATUSES
        return is_status or (name.endswith("_as_of") and self.kind == "date")

    @cached_property
    def coarse_bins(self) -> Codes:
        """Each row's bin, among the column's commonest levels or a few ranges of its numbers."""
        column = Column.fit(self.name, FREE, self.cells, self.is_code, self.special_values)
        return column.coarse_codes(column.read(self.cells)[0])

    def auc(self, label: LabelGuess, as_category: bool) -> float:
        """Returns the AUC with which this column alone predicts the label, in the better of fine and coarse bins."""
        column = Column.fit(self.name, FREE, self.cells, as_category, self.special_values)
        values = column.read(self.cells)[0] if column.is_category else self.values
        return max(label.auc(column.fine_codes(values)), label.auc(column.coarse_codes(values)))

    @cached_property
    def _few_levels(self) -> set[str]:
        """The levels of a category that has only a few, and otherwise none."""
        return set(to_levels(self.cells).keys) if self.kind == "category" and self.distinct <= 8 else set()
