"""The guess at each column's role (id, input, protected attribute or left out) for the config file that `init` writes.

`assign_roles` guesses from a `Profile` of each column. It also warns of label leaks (inputs known only after the
outcome) and of proxies for protected attributes. A priced column is one that a vendor sells, as part of a product.
A level is one of the distinct values of a category.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Codes, Flags, Floats
from cate_spark.cli.drafting import naming
from cate_spark.cli.drafting.label import LabelGuess
from cate_spark.config.names import name_key
from cate_spark.config.operations import Gates
from cate_spark.config.spec import EVERY_COLUMN
from cate_spark.data.cells import guess_kind, is_filled, to_days, to_levels, to_numbers
from cate_spark.data.column import FREE, Column, special_codes
from cate_spark.errors import DataError, listing
from cate_spark.model.columns import RESERVED_NAMES

_FEWEST_ROWS = 20  # with fewer rows, values could all differ by chance
_MOST_REPEATED_IDS = 0.002  # as a share of the rows
_PHRASE_OR_EMAIL = r"\S\s+\S|@"
_SEXES = ({"m", "f"}, {"male", "female"}, {"man", "woman"})
_STATUSES = {"hit", "no_hit", "error"}  # of a vendor's answer
_STRONG_ASSOCIATION = 0.5  # Cramér's V
_CERTAIN_LEAK, _LIKELY_LEAK, _LONE_LEAK = 0.995, 0.93, 0.8  # thresholds on the AUC of a single column
_LONE_LEAD = 1.75  # the best column is suspect if its AUC - 0.5 is over this many times the runner-up's
_MOST_LOST_ROWS = Gates.max_reject_share / 2  # the largest share of rows to reject for unreadable cells
_MOST_LEVELS = 50  # a numeric column with no more distinct values loses little by being read as a category


@dataclass
class Roles:
    """A table's columns by role, and the warnings about them. The steps of writing the config change it in place."""

    id: str | None = None
    inputs: dict[str, Profile] = field(default_factory=dict)
    categorical: list[str] = field(default_factory=list)
    audit_only: list[str] = field(default_factory=list)  # protected attributes: reported on, and never inputs
    markers: list[str] = field(default_factory=list)  # the `<product>_status` and `<product>_as_of` columns
    left_out: dict[str, str] = field(default_factory=dict)  # with the reason
    aucs: dict[str, float] = field(default_factory=dict)  # of each input alone; 0.5 without a label
    warnings: list[str] = field(default_factory=list)

    def leave_out(self, names: Iterable[str], reason: str) -> None:
        """Takes these columns out of the inputs, and keeps the reason, to be listed at the end of the config file."""
        for name in names:
            self.inputs.pop(name, None)
            self.left_out[name] = reason


def assign_roles(
    table: pa.Table, label: LabelGuess | None, priced: Collection[str], targets: Collection[str]
) -> Roles:
    """Returns the role of each column except the `targets`: the label, and any score from the user's own model."""
    roles = Roles()
    profiles = _profiles(table, targets, roles)
    roles.id = _choose_id([profile for profile in profiles if profile.name not in priced])
    for profile in (profile for profile in profiles if profile.name != roles.id):
        if profile.is_marker:
            roles.markers.append(profile.name)
        elif profile.is_protected and not profile.is_constant:
            roles.audit_only.append(profile.name)
        elif reason := _why_useless(profile, profile.name in priced):
            roles.leave_out([profile.name], reason)
        else:
            roles.inputs[profile.name] = profile
    if roles.audit_only:
        roles.warnings.append(
            f"Likely protected attributes are under audit_only, and so no inputs: {listing(roles.audit_only)}. "
            "They were told by name, so look for others."
        )
    roles.categorical = [name for name, profile in roles.inputs.items() if profile.is_code]
    _handle_unreadable_cells(roles, len(table))
    roles.aucs = dict.fromkeys(roles.inputs, 0.5)
    if label:
        _find_leaks(roles, label, priced)
    _warn_of_proxies(roles, [profile for profile in profiles if profile.name in roles.audit_only])
    return roles


@dataclass(frozen=True, eq=False)
class Profile:
    """One column's cells, read as numbers, dates or a category, with the properties that suggest its role."""

    name: str
    cells: pa.Array
    kind: str  # number, date or category
    values: Floats  # NaN where empty or unreadable; in a category, an index for each distinct text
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
        """The `values` of the cells that are neither empty nor unreadable."""
        return self.values[~np.isnan(self.values)]

    @cached_property
    def distinct(self) -> int:
        """The number of distinct values, not counting empty or unreadable cells."""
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
        """Whether the column counts up by one, or has the name of a saved pandas index, such as "Unnamed: 0"."""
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
        """Returns this column's AUC for the label by itself: the higher of the AUCs with fine and with coarse bins."""
        column = Column.fit(self.name, FREE, self.cells, as_category, self.special_values)
        values = column.read(self.cells)[0] if column.is_category else self.values
        return max(label.auc(column.fine_codes(values)), label.auc(column.coarse_codes(values)))

    @cached_property
    def _few_levels(self) -> set[str]:
        """The column's levels if it is a category with at most 8 of them, and otherwise an empty set."""
        return set(to_levels(self.cells).keys) if self.kind == "category" and self.distinct <= 8 else set()


def _profiles(table: pa.Table, targets: Collection[str], roles: Roles) -> list[Profile]:
    """Returns a profile of each column but the targets. Leaves out those whose name or type a config cannot use."""
    profiles, taken = [], {*map(name_key, targets), EVERY_COLUMN}
    for name, cells in zip(table.column_names, table.columns, strict=True):
        if name in targets:
            continue
        if name_key(name) in taken:
            roles.leave_out([name], "needs another name, to be told apart in a config")
            roles.warnings.append(
                f"{name!r} is left out, as a config cannot tell it from another column. Rename it."
            )
            continue
        taken.add(name_key(name))
        try:
            profiles.append(Profile.of(name, cells.combine_chunks()))
        except DataError:
            roles.leave_out([name], "not numbers, text, booleans or dates")
    return profiles


def _choose_id(profiles: list[Profile]) -> str | None:
    """Returns the first column that could be the id, preferring one with a word such as `id`, or None."""
    candidates = [p.name for p in profiles if name_key(p.name) not in RESERVED_NAMES and p.could_be_id]
    return min(candidates, key=lambda name: not naming.is_identifier(name), default=None)


def _why_useless(profile: Profile, is_priced: bool) -> str | None:
    """Returns the reason why the column cannot be an input, or None if it can."""
    if profile.is_constant:
        return "empty, or the same in every row"
    if profile.is_row_number:
        return "a row number"
    if profile.is_mostly_unique and profile.kind == "category":
        return "free text or an identifier: most values differ"
    if profile.could_be_id or (profile.is_mostly_unique and profile.is_code):
        return "an identifier"
    if profile.kind == "date" and not is_priced:
        return "a date, which new records will lie beyond; it can serve `evaluate --out-of-time`"
    return None


def _handle_unreadable_cells(roles: Roles, rows: int) -> None:
    """Makes columns categorical, or leaves them out, where their unreadable cells would reject too many rows."""
    lost = np.zeros(rows, bool)
    for profile in sorted(roles.inputs.values(), key=lambda profile: profile.unreadable.sum()):
        if profile.name in roles.categorical or not profile.unreadable.any():
            continue
        if (lost | profile.unreadable).mean() <= _MOST_LOST_ROWS:
            lost |= profile.unreadable
            outcome = "Their rows will be rejected."
        elif profile.kind == "number" and profile.distinct <= _MOST_LEVELS:
            roles.categorical.append(profile.name)
            outcome = "So it is under `categorical`."
        else:
            roles.leave_out([profile.name], "has cells that cannot be read")
            outcome = "It is left out until they are corrected or emptied."
        if profile.kind == "date":
            outcome += " If they are dates, state their format, as in `--set date_format=DD/MM/YYYY`."
        example = repr(profile.cells[int(profile.unreadable.argmax())].as_py())[:60]
        roles.warnings.append(
            f"{profile.name!r} has {profile.unreadable.sum():,} of {rows:,} cells that are not a "
            f"{profile.kind}, such as {example}. {outcome}"
        )


def _find_leaks(roles: Roles, label: LabelGuess, priced: Collection[str]) -> None:
    """Measures each input's AUC, and leaves out or warns of those that predict the label suspiciously well."""
    roles.aucs = {name: p.auc(label, name in roles.categorical) for name, p in roles.inputs.items()}
    certain = [name for name, auc in roles.aucs.items() if auc >= _CERTAIN_LEAK]
    if certain and len(roles.inputs) - len(certain) >= 2:
        roles.leave_out(certain, "a likely label leak")
        roles.warnings.append(
            f"Left out as a likely label leak, for giving the label away: {listing(certain)}."
        )

    ranked = sorted(roles.inputs, key=roles.aucs.__getitem__, reverse=True)
    aucs = [roles.aucs[name] for name in ranked]
    likely = [name for name, auc in zip(ranked, aucs, strict=True) if auc >= _LIKELY_LEAK]
    if len(aucs) > 4 and aucs[0] >= _LONE_LEAK and aucs[0] - 0.5 > _LONE_LEAD * (aucs[1] - 0.5):
        likely = likely or ranked[:1]
    # What a vendor sells is known before the outcome, however well it predicts.
    unpriced = [name for name in likely if name not in priced]
    if unpriced and len(roles.inputs) - len(unpriced) >= 2:
        roles.leave_out(unpriced, "a likely label leak")
        roles.warnings.append(
            f"Left out as a likely label leak: {listing(unpriced)}, which alone predicts the label with an AUC of up "
            f"to {roles.aucs[unpriced[0]]:.2f}. Put back any that is known before the decision."
        )
    if kept := [name for name in likely if name in roles.inputs]:
        roles.warnings.append(
            f"A possible label leak: {listing(kept)} alone predicts the label, with an AUC of up to "
            f"{roles.aucs[kept[0]]:.2f}. Remove any column that is filled in only once the outcome is known."
        )


def _warn_of_proxies(roles: Roles, protected: Collection[Profile]) -> None:
    """Warns of the inputs that may stand in for a protected attribute, by their names or by their values."""
    found = []
    if named := list(filter(naming.is_proxy, roles.inputs)):
        found.append(f"{listing(named)}, by name")
    for attribute in protected:
        close = [name for name, p in roles.inputs.items() if _cramers_v(p, attribute) >= _STRONG_ASSOCIATION]
        if close:
            found.append(f"{listing(close)}, for going closely with {attribute.name!r}")
    if found:
        roles.warnings.append(
            f"Likely proxies for protected attributes: {'; '.join(found)}. "
            "They are still inputs. Move any that you cannot justify to audit_only."
        )


def _cramers_v(one: Profile, other: Profile) -> float:
    """Returns Cramér's V between two columns' bins, corrected for the association that chance alone would give."""
    (rows, row), (columns, column) = (np.unique(p.coarse_bins, return_inverse=True) for p in (one, other))
    counts = np.bincount(row * len(columns) + column, minlength=len(rows) * len(columns))
    table = counts.reshape(len(rows), -1)
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / len(row)
    excess = ((table - expected) ** 2 / expected).sum() - (len(rows) - 1) * (len(columns) - 1)
    return float(np.sqrt(max(excess, 0) / len(row) / max(min(table.shape) - 1, 1)))
