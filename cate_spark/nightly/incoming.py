"""The input table of a nightly scoring run (a night): its columns to read, conditions to test, and rows to shuffle.

The config's rules are SQL conditions that say for whom a data product may or must be bought. A record's key is its id
as text. Rows are shuffled into buckets by the hash of their key, and travel as blobs (many rows packed in one value).
A stretch is the part of the table that one task reads. Carried records are those kept from an earlier night.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints, scramble
from cate_spark.conditions.condition import Condition
from cate_spark.config.names import match_names, name_key, require_names
from cate_spark.config.operations import Operations, Override, Rule
from cate_spark.config.spec import Spec
from cate_spark.data.cell_tables import with_cells
from cate_spark.data.encoder import REPEATED_ID, Cells, Encoder
from cate_spark.data.ids import hash_buckets, id_keys, key_hashes
from cate_spark.ledger.runner import Runner
from cate_spark.model.columns import incoming_request, scoring_columns
from cate_spark.policy.overrides import OverrideList
from cate_spark.policy.rules import numbered_rules, rule_conditions
from cate_spark.readers.file_table import POSITION_BITS, ColumnSelection, InputTable, RowBlock
from cate_spark.storage.blobs import Blob, Blobs, scatter_narrow

INCOMING = "incoming"  # the label of the incoming rows' blobs

_SAMPLED_HASHES = 256


@dataclass(frozen=True, eq=False)
class NightColumns:
    """The columns that a nightly run reads from the incoming table, and the rules' conditions on those columns."""

    selection: ColumnSelection
    conditions: RuleConditions
    merged: tuple[str, ...] | None  # every column that a record may get from any source; None without merging

    @classmethod
    def of(cls, table: InputTable, encoder: Encoder, operations: Operations, merges: bool) -> NightColumns:
        """Returns the columns to read. `merges` is true if values may also come from vendor files or earlier nights."""
        spec, keeps_records = encoder.spec, operations.keep_records
        rules = numbered_rules(operations.rules, spec)
        ids = [spec.id] if spec.id else []
        require_names([*ids, *spec.free_columns], table.columns, table.location)
        extra = spec.audit_only if keeps_records else ()
        # A rule may read a column that only a vendor's file or an earlier night brings.
        inputs = [*ids, *scoring_columns(spec, rules), *extra]
        available = inputs if merges else list(match_names(inputs, table.columns))
        own_keys = set(map(name_key, available))
        others = [name for name in table.columns if name_key(name) not in own_keys]
        conditions = RuleConditions.of(
            spec, rules, operations.overrides, list(dict.fromkeys([*available, *others]))
        )
        extra = (*extra, *(name for name in conditions.names if name != spec.id))

        # Saved and carried records keep the columns that this model does not use, as the next model may need them.
        unused = frozenset() if keeps_records or merges else encoder.unused.difference(conditions.names)
        request = incoming_request(table.columns, spec, rules, unused, encoder.categories, extra)
        selection = table.select(request)
        merged = tuple(dict.fromkeys([*scoring_columns(spec, rules), *extra])) if merges else None
        return cls(selection, conditions.with_nested_for_spark(selection.types), merged)


@dataclass(frozen=True, eq=False)
class RuleConditions:
    """The SQL conditions: the rules' that NumPy evaluates (`own`), those that need Spark, and the overrides."""

    own: Mapping[str, Condition]  # by alias: a name such as `eligible0`, for who may buy product 0
    by_spark: Mapping[str, Condition]
    exact: Collection[str]  # the columns that are compared as text, so that `042` and `42` differ
    overrides: OverrideList

    @classmethod
    def of(
        cls, spec: Spec, rules: Mapping[int, Rule], overrides: tuple[Override, ...], columns: Sequence[str]
    ) -> RuleConditions:
        """Returns the parsed conditions. Raises if one reads a column that is not among `columns`."""
        conditions = {alias: Condition(sql, columns) for alias, sql in rule_conditions(rules).items()}
        exact = set(match_names(spec.exact_text, columns).values())
        by_spark = {alias: each for alias, each in conditions.items() if each.needs_spark(exact)}
        own = {alias: each for alias, each in conditions.items() if alias not in by_spark}
        listed = OverrideList(spec, overrides, columns)
        listed.require_columns()
        return cls(own, by_spark, exact, listed)

    @property
    def names(self) -> list[str]:
        return _column_names_in([*self.own.values(), *self.by_spark.values(), *self.overrides.conditions])

    @property
    def names_for_spark(self) -> list[str]:  # the columns that the `by_spark` conditions read
        return _column_names_in(self.by_spark.values())

    def with_nested_for_spark(self, types: Mapping[str, pa.DataType]) -> RuleConditions:
        """Returns a copy in which conditions that read a list, map or struct column are moved to `by_spark`."""
        nested = {name for name, kind in types.items() if pa.types.is_nested(kind)}
        moved = {alias: each for alias, each in self.own.items() if nested.intersection(each.names)}
        own = {alias: each for alias, each in self.own.items() if alias not in moved}
        return replace(self, own=own, by_spark={**self.by_spark, **moved})

    def evaluate(self, cells: Cells, size: int) -> dict[str, Flags]:
        """Returns which records meet each `own` condition, by alias. A column that `cells` lacks is empty."""
        cells = {name: cells[name] if name in cells else pa.nulls(size, pa.string()) for name in self.names}
        return {alias: condition.evaluate(cells, size, self.exact) for alias, condition in self.own.items()}


@dataclass(frozen=True, eq=False)
class IncomingLayout:
    """The incoming table's columns, files and id, with which a worker turns its rows into blobs."""

    selection: ColumnSelection
    file_names: Sequence[str]
    id_column: str | None  # without one, a record's id is its row's number
    run_id: str
    first_numbers: Mapping[int, int] | None = None  # stretch -> its first row's number, if rows are numbered

    @property
    def schema(self) -> pa.Schema:
        """The schema of the rows in a bucket. `hash` is the key's hash, and `file` indexes `file_names`."""
        types = dict(self.selection.types)
        own = {"id": types.pop(self.id_column or "", pa.int64()), "hash": pa.int64(), "file": pa.int32()}
        table = pa.schema(own | {"problem": pa.string()}).empty_table()
        return with_cells(table, {name: pa.nulls(0, kind) for name, kind in types.items()}).schema

    def keys(self, ids: pa.Array) -> pa.Array:
        """Returns the keys of these ids. Row numbers are unique only within a run, so the run id is prefixed."""
        keys = id_keys(ids)
        return keys if self.id_column else pc.binary_join_element_wise(self.run_id, keys, "\x1f")

    def with_row_numbers(self, runner: Runner, table: InputTable) -> IncomingLayout:
        """Returns a layout that numbers the rows from zero in the order of reading. It counts each stretch first."""
        sizes: Counter[int] = Counter()
        for blob in runner.collect(runner.scan(table, self.selection, _count_rows)):
            sizes[blob.bucket] += int(blob.label)
        starts = accumulate((sizes[stretch] for stretch in sorted(sizes)), initial=0)
        return replace(self, first_numbers=dict(zip(sorted(sizes), starts, strict=False)))

    def to_buckets(self, blocks: Iterator[RowBlock], buckets: int) -> Blobs:
        """Yields the rows packed into blobs, with each row assigned to one of `buckets` buckets by its hash."""
        tables = ((each, hash_buckets(each["hash"].to_numpy(), buckets)) for each in map(self._table, blocks))
        return scatter_narrow(INCOMING, tables, self.schema)

    def _table(self, rows: RowBlock) -> pa.Table:
        """Returns the rows as a table of `schema`: id, hash, file, problem (why to reject it), then the values."""
        cells = dict(rows.cells)
        ids = cells.pop(self.id_column) if self.id_column else pa.array(self._row_numbers(rows))
        keys = self.keys(ids)
        hashes, problems = key_hashes(keys.fill_null("")), rows.problems
        # Rows that are sure to be rejected get a random hash. Otherwise a broken export would all go to one bucket.
        is_surplus = _surplus_copies(keys, hashes)
        rejected = np.flatnonzero(is_surplus | keys.is_null().to_numpy(zero_copy_only=False))
        hashes[rejected] = (scramble(rows.position + rejected, 0) - 0.5) * 2.0**64
        if is_surplus.any():
            problems = pc.coalesce(problems, pc.if_else(is_surplus, REPEATED_ID, None))
        own = pa.table({"id": ids, "hash": hashes, "file": rows.files, "problem": problems})
        return with_cells(own, cells)

    def _row_numbers(self, rows: RowBlock) -> Ints:
        assert self.first_numbers is not None
        stretch, offset = divmod(rows.position, 1 << POSITION_BITS)
        return self.first_numbers[stretch] + offset + np.arange(len(rows))


def _column_names_in(conditions: Collection[Condition]) -> list[str]:
    return list(dict.fromkeys(name for condition in conditions for name in condition.names))


def _surplus_copies(keys: pa.Array, hashes: Ints) -> Flags:
    """Returns whether each row is its key's third or later copy. All are False unless a sample shows repeats."""
    is_surplus, sample = np.zeros(len(keys), bool), hashes[:: len(hashes) // _SAMPLED_HASHES + 1]
    if len(np.unique(sample)) < len(sample):
        codes = keys.dictionary_encode().indices.fill_null(-1).to_numpy()
        order = np.argsort(codes, kind="stable")
        is_surplus[order[2:]] = (codes[order[2:]] == codes[order[:-2]]) & (codes[order[2:]] >= 0)
    return is_surplus


def _count_rows(blocks: Iterator[RowBlock]) -> Blobs:
    """Yields an empty blob for each stretch, with the stretch as its bucket and the count as its label."""
    sizes: Counter[int] = Counter()
    for rows in blocks:
        sizes[rows.position >> POSITION_BITS] += len(rows)
    return (Blob(stretch, str(size), b"") for stretch, size in sizes.items())
