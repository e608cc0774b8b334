"""The matching of names, such as column names, whatever their letter case and spacing."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from cate_spark.errors import DataError, did_you_mean, listing

_MOST_NAMED = 10


def name_key(name: str) -> str:
    """Returns the name in the form used for comparison: case-folded, Unicode-normalised and single-spaced."""
    # A header cell may be wrapped over lines, or spaced with no-break spaces.
    return " ".join(unicodedata.normalize("NFC", name.casefold()).split())


def name_keys(names: Iterable[str]) -> frozenset[str]:
    return frozenset(map(name_key, names))


def by_name_key(names: Iterable[str]) -> dict[str, str]:
    """Returns each name under its `name_key`. Of two names with the same key, the later one is kept."""
    return {name_key(name): name for name in names}


def match_names(wanted: Iterable[str], present: Iterable[str]) -> dict[str, str]:
    """Maps each `wanted` name found in `present` to its spelling there. Exact matches win; a tie raises DataError."""
    spellings = defaultdict(list)
    for name in present:
        spellings[name_key(name)].append(name)
    matched = {}
    for name in wanted:
        alike = spellings.get(name_key(name), [])
        matches = [spelling for spelling in alike if spelling == name] or alike
        if len(matches) > 1:
            raise DataError(
                f"{len(matches)} columns could be {name!r}: {listing(matches)}. Rename or remove all but one."
            )
        if matches:
            matched[name] = matches[0]
    return matched


def require_names(wanted: Iterable[str], present: Iterable[str], where: str) -> dict[str, str]:
    """Returns what `match_names` does, or raises DataError if a name is absent. `where` names the table."""
    wanted, present = list(dict.fromkeys(wanted)), list(present)
    matched = match_names(wanted, present)
    absent = [name for name in wanted if name not in matched]
    if not absent:
        return matched
    taken = set(matched.values())
    spare = [name for name in present if name not in taken]
    lines = [f"{where} has no column {name!r}.{did_you_mean(name, spare)}" for name in absent[:_MOST_NAMED]]
    if len(absent) > _MOST_NAMED:
        lines.append(f"It lacks {len(absent) - _MOST_NAMED} more.")
    raise DataError("\n".join([*lines, f"Its columns are {listing(present, 20)}."]))
