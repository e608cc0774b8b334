"""The format number that stored models, ledgers and runs share, and the migration of an older format to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from cate_spark.errors import DataError

FORMAT = 3

T = TypeVar("T")


def require_known_format(found: int, what: str) -> None:
    """Raises DataError if `what`, such as a model, is stored in a newer format than this release reads."""
    if found > FORMAT:
        raise DataError(
            f"{what} has format {found}, from a newer cate_spark; this one reads up to {FORMAT}. Upgrade it."
        )


def migrate(value: T, found: int, migrations: Mapping[int, Callable[[T], T]]) -> T:
    """Returns a value of format `found` in the current one. `migrations[n]`, if there is one, turns n into n + 1."""
    for number in range(found, FORMAT):
        if number in migrations:
            value = migrations[number](value)
    return value
