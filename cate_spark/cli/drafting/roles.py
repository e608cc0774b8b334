"""Sorts a table's columns into the id, inputs, protected attributes, and those that are left out.

Inputs that may stand in for a protected attribute.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Codes
from cate_spark.cli.drafting import naming
from cate_spark.cli.drafting.label import LabelGuess
from cate_spark.cli.drafting.profile import Profile
from cate_spark.config.names import name_key
from cate_spark.config.operations import Gates
from cate_spark.config.spec import EVERY_COLUMN
from cate_spark.errors import DataError, listing
from cate_spark.model.results import RESERVED_NAMES

_STRONG_ASSOCIATION = 0.5  # Cramér's V


def proxy_warnings(inputs: Collection[Profile], protected: Collection[Profile]) -> Iterator[str]:
    advice = "They are still inputs. Move any that you cannot justify to audit_only."
    found = (
        [f"{listing(named)}, by name"]
        if (named := [p.name for p in inputs if naming.is_proxy(p.name)])
        else []
    )
    for attribute in protected:
        if close := [
            p.name for p in inputs if association(p.groups, attribute.groups) >= _STRONG_ASSOCIATION
        ]:
            found.append(f"{listing(close)}, for going closely with {attribute.name!r}")
    if found:
        yield f"Likely proxies for protected attributes: {'; '.join(found)}. {advice}"


def association(one: Codes, other: Codes) -> float:
    """Cramér's V, less what chance alone would give."""
    (rows, row), (columns, column) = (np.unique(codes, return_inverse=True) for codes in (one, other))
    table = np.bincount(row * len(columns) + column, minlength=len(rows) * len(columns)).reshape(
        len(rows), -1
    )
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / len(one)
    excess = ((table - expected) ** 2 / expected).sum() - (len(rows) - 1) * (len(columns) - 1)
    return float(np.sqrt(max(excess, 0) / len(one) / max(min(table.shape) - 1, 1)))


_CERTAIN_LEAK, _LIKELY_LEAK, _LONE_LEAK = 0.995, 0.93, 0.8  # the AUC of one column
_LONE_LEAD = 1.75  # times the runner-up's lead over chance
_MOST_LOST_ROWS = Gates.max_reject_share / 2


@dataclass
class Roles:
    id: str | None = None
    inputs: dict[str, Profile] = field(default_factory=dict)
    categorical: list[str] = field(default_factory=list)
    audit_only: list[str] = field(default_factory=list)
    markers: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # with the reason
    strengths: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def leave_out(self, name: str, reason: str) -> None:
        self.inputs.pop(name, None)
        self.left_out[name] = reason


def assign_roles(
    table: pa.Table, label: LabelGuess | None, priced: Collection[str], targets: Collection[str]
) -> Roles:
    """`targets` are the label and the incumbent's score, which have their roles already."""
    roles = Roles()
    profiles = _profiles(table, targets, roles)
    roles.id = _choose_id([profile for profile in profiles if profile.name not in priced])
    for profile in (profile for profile in profiles if profile.name != roles.id):
        if profile.is_marker:
            roles.markers.append(profile.name)
        elif profile.is_protected and not profile.is_constant:
            roles.audit_only.append(profile.name)
        elif reason := _why_useless(profile, profile.name in priced):
            roles.leave_out(profile.name, reason)
        else:
            roles.inputs[profile.name] = profile
    if roles.audit_only:
        roles.warnings.append(
            f"Likely protected attributes are under audit_only, and so no inputs: {listing(roles.audit_only)}. "
            "They were told by name, so look for others."
        )
    roles.categorical = [name for name, profile in roles.inputs.items() if profile.is_code]
    _spare_rows(roles, len(table))
    roles.strengths = dict.fromkeys(roles.inputs, 0.5)
    if label:
        _find_leaks(roles, label, priced)
    protected = [profile for profile in profiles if profile.name in roles.audit_only]
    roles.warnings += proxy_warnings(roles.inputs.values(), protected)
    return roles


def _profiles(table: pa.Table, targets: Collection[str], roles: Roles) -> list[Profile]:
    profiles, taken = [], {*map(name_key, targets), EVERY_COLUMN}
    for name, cells in zip(table.column_names, table.columns, strict=True):
        if name in targets:
            continue
        if name_key(name) in taken:
            roles.leave_out(name, "needs another name, to be told apart in a config")
            roles.warnings.append(
                f"{name!r} is left out, as a config cannot tell it from another column. Rename it."
            )
            continue
        taken.add(name_key(name))
        try:
            profiles.append(Profile.of(name, cells.combine_chunks()))
        except DataError:
            roles.leave_out(name, "not numbers, text, booleans or dates")
    return profiles


def _choose_id(profiles: list[Profile]) -> str | None:
    candidates = [p.name for p in profiles if name_key(p.name) not in RESERVED_NAMES and p.could_be_id]
    return min(candidates, key=lambda name: not naming.is_identifier(name), default=None)


def _why_useless(profile: Profile, is_priced: bool) -> str | None:
    if profile.is_constant:
        return "empty, or the same in every row"
    if profile.counts_rows:
        return "a row number"
    if profile.is_mostly_unique and profile.kind == "category":
        return "free text or an identifier: most values differ"
    if profile.could_be_id or (profile.is_mostly_unique and profile.is_code):
        return "an identifier"
    if profile.kind == "date" and not is_priced:
        return "a date, which new records will lie beyond; it can serve `evaluate --out-of-time`"
    return None


def _spare_rows(roles: Roles, rows: int) -> None:
    """An unreadable cell rejects its row, and the draft must stay within the gate on rejects."""
    lost = np.zeros(rows, bool)
    for profile in sorted(roles.inputs.values(), key=lambda profile: profile.unreadable.sum()):
        if profile.name in roles.categorical or not profile.unreadable.any():
            continue
        if (lost | profile.unreadable).mean() <= _MOST_LOST_ROWS:
            lost |= profile.unreadable
            outcome = "Their rows will be rejected."
        elif profile.kind == "number" and profile.fits_as_category:
            roles.categorical.append(profile.name)
            outcome = "So it is under `categorical`."
        else:
            roles.leave_out(profile.name, "has cells that cannot be read")
            outcome = "It is left out until they are corrected or emptied."
        if profile.kind == "date":
            outcome += " If they are dates, state their format, as in `--set date_format=DD/MM/YYYY`."
        roles.warnings.append(
            f"{profile.name!r} has {profile.unreadable.sum():,} of {rows:,} cells that are not a "
            f"{profile.kind}, such as {profile.first_unreadable}. {outcome}"
        )


def _find_leaks(roles: Roles, label: LabelGuess, priced: Collection[str]) -> None:
    roles.strengths = {name: p.strength(label, name in roles.categorical) for name, p in roles.inputs.items()}
    certain = [name for name, auc in roles.strengths.items() if auc >= _CERTAIN_LEAK]
    if certain and len(roles.inputs) - len(certain) >= 2:
        for name in certain:
            roles.leave_out(name, "a likely label leak")
        roles.warnings.append(
            f"Left out as a likely label leak, for giving the label away: {listing(certain)}."
        )

    ranked = sorted(roles.inputs, key=roles.strengths.__getitem__, reverse=True)
    aucs = [roles.strengths[name] for name in ranked]
    likely = [name for name, auc in zip(ranked, aucs, strict=True) if auc >= _LIKELY_LEAK]
    if len(aucs) > 4 and aucs[0] >= _LONE_LEAK and aucs[0] - 0.5 > _LONE_LEAD * (aucs[1] - 0.5):
        likely = likely or ranked[:1]
    # What a vendor sells is known before the outcome, however well it predicts.
    unpriced = [name for name in likely if name not in priced]
    if unpriced and len(roles.inputs) - len(unpriced) >= 2:
        for name in unpriced:
            roles.leave_out(name, "a likely label leak")
        roles.warnings.append(
            f"Left out as a likely label leak: {listing(unpriced)}, which alone predicts the label with an AUC of up "
            f"to {roles.strengths[unpriced[0]]:.2f}. Put back any that is known before the decision."
        )
    if kept := [name for name in likely if name in roles.inputs]:
        roles.warnings.append(
            f"A possible label leak: {listing(kept)} alone predicts the label, with an AUC of up to "
            f"{roles.strengths[kept[0]]:.2f}. Remove any column that is filled in only once the outcome is known."
        )
