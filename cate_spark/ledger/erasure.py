"""The `erase` command's removal of some records from every run in an output folder, and from its ledger of orders.

Money and order ids stay. So the rows of `plans/` and `ledger/` lose only their ids, and the ledger keeps the orders
under a key that tells nothing, where they can still be answered or expire. Every other row of those records is removed.

Each file is replaced by itself, in one step, with one that passes for it (`storage/redaction.py`). So every verb works
at any moment, and an erasure that was killed is finished by running it again.
"""

from __future__ import annotations

import hashlib
import io
import re
import secrets
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cate_spark.arrays import Flags
from cate_spark.data.cell_tables import flat, is_not_null, is_true
from cate_spark.data.ids import id_keys
from cate_spark.errors import DataError
from cate_spark.ledger.commits import finish_commits
from cate_spark.ledger.ledger import Ledger
from cate_spark.ledger.runs import MANIFEST, PUBLISHED, UNREADABLE, Manifest, part_names, read_manifest
from cate_spark.ledger.state import ERASED_KEY, OPEN, REMOVED, STATE
from cate_spark.ledger.stored_state import read_rows, table_of_file
from cate_spark.storage.folder import Folder, to_json
from cate_spark.storage.locations import map_in_threads
from cate_spark.storage.redaction import original_of, redacted, rows_removed

_TABLES_OF_MONEY = ("plans", "ledger")
_SALT = (
    "erasure.salt"  # kept under `_ledger/` until an erasure ends, so that a rerun gives a record the same key
)
_UNFINISHED_WRITE = re.compile(r"\.(.+\.parquet|manifest\.json)\.[0-9a-f]{32}")
_BETWEEN_CELLS = r"""[,;|\t'"]|\\t"""  # in the text of a row that a rejection quotes


@dataclass
class Erasure:
    """What an erasure found, and the other copies of those records, which it cannot reach."""

    found: set[str] = field(default_factory=set)  # the keys (ids as text) that any file had
    rows: Counter[str] = field(default_factory=Counter)  # removed or stripped of their ids, by table
    runs: dict[str, Manifest] = field(default_factory=dict)  # those that had any, by folder
    unreadable: list[str] = field(default_factory=list)  # damaged files, which could not be searched
    strangers: list[str] = field(default_factory=list)  # what else is in the output folder

    @property
    def catalog_tables(self) -> list[str]:
        return sorted(
            {name for run in self.runs.values() for name in run["config"].get("publish", {}).values()}
        )

    @property
    def input_tables(self) -> list[str]:
        kinds = (own for run in self.runs.values() for own in run["inputs"].values())
        return sorted(
            {table["location"] for own in kinds for table in (own if isinstance(own, list) else [own])}
        )


def id_columns(location: str) -> list[str]:
    """Returns the names that the id column has had in an output folder's runs, the latest first."""
    output = Folder(location)
    folders = (parent / name for parent in (output / "_trial", output) for name in part_names(parent))
    manifests = filter(
        None, map_in_threads(read_manifest, [folder for folder in folders if folder.is_folder()])
    )
    if not (names := [manifest["config"]["id"] for manifest in manifests if manifest["config"]["id"]]):
        raise DataError(f"There are no runs with ids in {location}. Give the --output folder of `score`.")
    return list(dict.fromkeys(reversed(names)))


def erase_records(location: str, keys: pa.Array) -> Erasure:
    """Erases the records that have these keys from an output folder, and returns what was done."""
    output, erasure = Folder(location), Erasure()
    ledger_folder = output / "_ledger"
    output.require_writable()
    if not ledger_folder.has(_SALT):
        ledger_folder.write(_SALT, secrets.token_bytes(32))
    eraser = _Eraser(keys.drop_null().unique(), ledger_folder.read(_SALT), erasure)
    # A night that commits meanwhile may have read the ledger before it was cleared, and then all is done again.
    while True:
        finish_commits(output)
        ledger = Ledger(location)
        ledger.finish_interrupted("")
        erasure.unreadable, erasure.strangers = [], []
        for name in ledger_folder.names():
            if name.endswith((".state", ".open")):
                eraser.clear_folder(ledger_folder / name, OPEN if name.endswith(".open") else STATE)
            elif name.endswith(".work") and not ledger.head:
                (ledger_folder / name).remove()
        for name in (output / "_trial").names():
            if name.endswith(".work"):
                (output / "_trial" / name).remove()
        for parent in (output, output / "_trial"):
            for name in part_names(parent):
                eraser.clear_run(parent / name)
        if ledger.commit_erasure():
            (ledger_folder / _SALT).remove()
            erasure.unreadable = [file for file in erasure.unreadable if Folder(file).has()]
            return erasure


class _Eraser:
    """A rewriter of the files that have rows of some records."""

    def __init__(self, keys: pa.Array, salt: bytes, erasure: Erasure) -> None:
        self._keys, self._salt, self._erasure = keys, salt, erasure

    def clear_run(self, run: Folder) -> None:
        """Clears a run's tables and its copies of the ledger's rows, and then corrects its manifest's row counts."""
        names = run.names() if run.is_folder() else []
        _finish_writes(run, names)
        manifest = read_manifest(run) if names else None
        if not (manifest or set(names) & set(PUBLISHED)):
            self._erasure.strangers.append(str(run))
            return
        if manifest and not manifest["config"]["id"]:  # its ids are row numbers
            return
        before = self._erasure.rows.total()
        sizes = {table: self.clear_folder(run / table, table) for table in PUBLISHED if table in names}
        for name in names:
            if name.startswith("_") and (run / name).is_folder():
                self.clear_folder(run / name, STATE)
        if not manifest:
            return
        rows = manifest["rows"] | {table: size for table, size in sizes.items() if size is not None}
        if rows != manifest["rows"]:
            run.write(MANIFEST, to_json(manifest | {"rows": rows}))
        if rows != manifest["rows"] or self._erasure.rows.total() > before:
            self._erasure.runs[str(run)] = manifest

    def clear_folder(self, folder: Folder, table: str) -> int | None:
        """Clears a folder's Parquet files. Returns their rows if some have ever been erased from them, or else None."""
        _finish_writes(folder, folder.names())
        names = [name for name in part_names(folder) if name.endswith(".parquet")]
        files = map_in_threads(lambda name: self._clear_file(folder, name, table_of_file(name, table)), names)
        for name, file in zip(names, files, strict=True):
            if file is None:
                self._erasure.unreadable.append(str(folder / name))
            elif file.rows_found:
                self._erasure.found.update(file.keys)
                self._erasure.rows[table_of_file(name, table)] += file.rows_found
        sound = list(filter(None, files))
        is_changed = len(sound) == len(files) and any(file.has_lost_rows for file in sound)
        return sum(file.rows for file in sound) if is_changed else None

    def _clear_file(self, folder: Folder, name: str, table: str) -> _ClearedFile | None:
        """Replaces the file if it has any of the records. Returns None if it cannot be read."""
        try:
            with folder.open(name, "rb") as stream:
                file = pq.ParquetFile(stream)
                footer, first = file.metadata, file.schema_arrow.names[0]
                rows = file.read([first, "cause"] if table == "rejects" else [first], use_threads=False)
            is_found = self._find(rows, table)
            content = folder.read(name) if is_found.any() else b""
            cleared = redacted(content, self._without_records(content, table)) if content else b""
        except UNREADABLE:
            return None
        if cleared:
            (folder / f".{name}.crc").remove()  # Hadoop's checksum of the old file
            folder.write(name, cleared)
            footer = pq.read_metadata(pa.BufferReader(cleared))
        keys = id_keys(flat(rows[0].filter(is_found))).drop_null().unique().to_pylist()
        return _ClearedFile(footer.num_rows, rows_removed(footer) > 0, int(is_found.sum()), keys)

    def _find(self, rows: pa.Table, table: str) -> Flags:
        """Returns which rows are of the records. A rejected row that was not split into cells may quote its id."""
        ids = flat(rows[0])
        is_found = is_true(pc.is_in(id_keys(ids), self._keys))
        if table == "rejects" and ids.null_count:
            cells = pc.split_pattern_regex(flat(rows["cause"]), _BETWEEN_CELLS)
            is_quoted = pc.is_in(id_keys(cells.flatten()), self._keys)
            quoting = pc.list_parent_indices(cells).filter(is_quoted).to_numpy()
            is_found[quoting] |= ~is_not_null(ids)[quoting]
        return is_found

    def _without_records(self, content: bytes, table: str) -> Iterator[pa.Table]:
        """Yields the file's row groups, in the current format, without the records' ids and values."""
        file = pq.ParquetFile(io.BytesIO(content), coerce_int96_timestamp_unit="us")
        groups = (file.read_row_group(group, use_threads=False) for group in range(file.num_row_groups))
        for rows in read_rows(io.BytesIO(content)) if table == STATE else groups:
            is_found, ids = self._find(rows, table), flat(rows[0])
            if table in _TABLES_OF_MONEY:
                yield rows.set_column(0, rows.field(0).with_nullable(True), pc.if_else(is_found, None, ids))
            elif table in (STATE, REMOVED):
                keys = pa.array(map(self._new_key, ids.filter(is_found).to_pylist()), pa.string())
                rows = rows.set_column(0, rows.field(0), pc.replace_with_mask(ids, pa.array(is_found), keys))
                for name in ("values_hash", "prior_hash") if table == STATE else ():
                    rows = _zeroed(rows, name, is_found)
                yield rows
            else:
                yield rows.filter(~is_found)

    def _new_key(self, key: str) -> str:
        # In letters only, so that no search for an id's digits finds them by chance.
        digest = hashlib.sha256(self._salt + key.encode()).hexdigest()[:32]
        return ERASED_KEY + digest.translate(str.maketrans("0123456789", "ghijklmnop"))


@dataclass(frozen=True)
class _ClearedFile:
    rows: int
    has_lost_rows: bool  # to this erasure or an earlier one
    rows_found: int
    keys: list[str]


def _zeroed(rows: pa.Table, name: str, where: Flags) -> pa.Table:
    values = np.where(where, 0, rows[name].to_numpy())
    return rows.set_column(rows.schema.get_field_index(name), rows.field(name), pa.array(values))


def _finish_writes(folder: Folder, names: list[str]) -> None:
    """Removes what a killed erasure was writing, or puts it in place if a store had already deleted the old file."""
    for found in filter(None, map(_UNFINISHED_WRITE.fullmatch, names)):
        if found[1] not in names and (found[1] == MANIFEST or original_of(folder.read(found[0]))):
            folder.move(found[0], folder, found[1])
        else:
            (folder / found[0]).remove()
