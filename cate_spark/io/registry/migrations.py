"""How the objects of an older model format become today's. Stored files are never rewritten.

A migration gets an object's fields, with those that are objects already migrated. A new field that has a default
needs none.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]


def _replan_cache_from_1(fields: Fields) -> Fields:
    tables = fields.pop("validation_tables")
    return fields | {
        "prediction_tables": {key.replace("surprise:", "log_loss:"): tables[key] for key in tables}
    }


# By the stored name of the type, and then by the format that is migrated from.
MIGRATIONS: dict[str, dict[int, Callable[[Fields], Fields]]] = {"groundwork": {1: _replan_cache_from_1}}
