"""What every kind of file offers to the reader."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import pyarrow as pa

from cate_spark.storage.locations import TableFile

# What the config says of a column that is no quantity. A decimal mark touches none of these, and a date's format
# only a category.
Role = Literal["id", "exact", "category"]


def text_roles(categories: Iterable[str], exact: Iterable[str], ids: Iterable[str] = ()) -> dict[str, Role]:
    return {
        **dict.fromkeys(categories, "category"),
        **dict.fromkeys(exact, "exact"),
        **dict.fromkeys(ids, "id"),
    }


def may_hold_dates(role: Role | None) -> bool:
    return role not in ("id", "exact")


class Block(NamedTuple):
    columns: list[pa.Array]
    problems: pa.Array  # for each row, null or why it is no record


class Part(Protocol):
    """One file of a table, or a stretch of one. It is small, and travels to a worker."""

    @property
    def file(self) -> TableFile: ...

    @property
    def names(self) -> tuple[str, ...]:
        """Trimmed, in the file's order; empty for an unnamed column."""

    def type_of(self, position: int) -> pa.DataType: ...

    def split(self, size: int) -> Sequence[Part]:
        """Stretches of about `size` bytes, for several workers."""

    def blocks(self, positions: Sequence[int], roles: Mapping[int, Role]) -> Iterator[Block]: ...
