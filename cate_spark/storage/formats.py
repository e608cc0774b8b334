"""The format number that models, ledgers and runs share, and the walk from an older format to the current one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from cate_spark.errors import DataError

FORMAT = 3

T = TypeVar("T")


def require_known_format(found: int, what: str) -> None:
    if found > FORMAT:
        raise DataError(
            f"{what} has format {found}, from a newer cate_spark; this one reads up to {FORMAT}. Upgrade it."
        )


def migrate(value: T, found: int, migrations: Mapping[int, Callable[[T], T]]) -> T:
    """`migrations[n]` turns format n into format n + 1. A format that changed nothing here needs no entry."""
    for number in range(found, FORMAT):
        if number in migrations:
            value = migrations[number](value)
    return value
