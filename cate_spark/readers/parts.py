"""The interface that the readers of Parquet, text and workbooks share: a `Part` of a table yields `Block`s of rows.

A role marks a column that is not a quantity: an id, text that must stay exactly as written, or a category. Readers
convert decimal commas only in columns with no role, and convert dates only in those and in categories.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import pyarrow as pa

from cate_spark.storage.locations import TableFile

Role = Literal["id", "exact", "category"]


class Block(NamedTuple):
    """Some rows of a part, column by column."""

    columns: list[pa.Array]
    problems: pa.Array  # for each row, null or why it is not a record, as in "it is a totals line"


@dataclass(frozen=True, eq=False)
class Part(ABC):
    """A reader of one file of a table, or of a piece of that file. It is small enough to send to a Spark worker."""

    file: TableFile
    names: tuple[str, ...]  # of its columns: trimmed, in the file's order, and empty for an unnamed one

    @abstractmethod
    def blocks(self, positions: Sequence[int], roles: Mapping[int, Role]) -> Iterator[Block]:
        """Yields the columns at these positions, block by block. `roles` is keyed by column position too."""

    def type_of(self, position: int) -> pa.DataType:
        """Returns the type in which a column is read."""
        return pa.string()

    def split(self, size: int) -> Sequence[Part]:
        """Returns parts of about `size` bytes for several workers, or just this part if it cannot be split."""
        return [self]


def text_roles(categories: Iterable[str], exact: Iterable[str], ids: Iterable[str] = ()) -> dict[str, Role]:
    """Returns each column's role by its name. A column in several arguments gets the role of the last."""
    by_role: dict[Role, Iterable[str]] = {"category": categories, "exact": exact, "id": ids}
    return {name: role for role, names in by_role.items() for name in names}


def may_hold_dates(role: Role | None) -> bool:
    return role not in ("id", "exact")
