"""The matching of names, such as column names, whatever their letter case and spacing."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping

from cate_spark.errors import DataError, did_you_mean, listing

_MOST_NAMED = 10
_MARKER = re.compile(r"(^|_)(as_of|status|order_id|attempt)$")
_SEPARATORS = re.compile(r"[ _.-]")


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
    wanted, spellings = list(wanted), defaultdict(list)
    for name in present:
        spellings[name_key(name)].append(name)
    matched = {}
    for name in wanted:
        alike = spellings.get(name_key(name)) or _respelled_markers(name, spellings, wanted)
        matches = [spelling for spelling in alike if spelling == name] or alike
        if len(matches) > 1:
            raise DataError(
                f"{len(matches)} columns could be {name!r}: {listing(matches)}. Rename or remove all but one."
            )
        if matches:
            matched[name] = matches[0]
    return matched


def _respelled_markers(name: str, spellings: Mapping[str, list[str]], wanted: list[str]) -> list[str]:
    """Returns the headings that spell one of the product's own column names with other separators, as `As Of` does."""
    if not _MARKER.search(name):
        return []
    letters = _SEPARATORS.sub("", name_key(name))
    keys = {key for key in spellings if _SEPARATORS.sub("", key) == letters}
    return [heading for key in sorted(keys and keys - name_keys(wanted)) for heading in spellings[key]]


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
