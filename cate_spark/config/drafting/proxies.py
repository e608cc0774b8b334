"""Inputs that may stand in for a protected attribute."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from cate_spark.arrays import Codes
from cate_spark.config.drafting import naming
from cate_spark.config.drafting.profile import Profile
from cate_spark.errors import listing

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
