"""The runs under one output folder, and how one is committed.

A run prepares everything under `_ledger/`, then creates the next numbered commit file. That exclusive create
is the commit: only one of two rival runs succeeds, and no lock is left behind by a crash. The run's files
then move into place, the manifest last; if that is cut short, the next run finishes it.
"""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any
from urllib.parse import quote

from cate_spark.errors import ConfigError, DataError
from cate_spark.io.files import Folder, to_json
from cate_spark.io.formats import FORMAT, migrate, require_known_format

MANIFEST = "manifest.json"
_COMMIT_NAME = re.compile(r"(\d{8})\.json")
_WORK_NAME = re.compile(r"(\d{8})-[0-9a-f]+\.(work|state)")
_MAX_FOLDER_NAME = 200
_MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}  # of a commit, by its format


@dataclass(frozen=True)
class Commit:
    run_id: str
    run_date: str
    work: str  # the folder that its files wait in
    state: str | None  # the folder of every record's orders, if there are any
    spent_on_date: int  # by this run and the earlier ones of its date, in millionths
    rows: int
    spend: int
    format: int = FORMAT


class Ledger:
    """An output folder as it stood when this run began."""

    def __init__(self, location: str) -> None:
        self.output = Folder(location)
        self._folder = self.output / "_ledger"
        self._sequence, self.head = self._latest()
        self._name = f"{self._sequence + 1:08d}-{uuid.uuid4().hex[:12]}"
        self._committed = False
        self.work = self._folder / f"{self._name}.work"
        self.trial_work = self.output / "_trial" / f"_{self._name}.work"
        self.next_state = self._folder / f"{self._name}.state"

    @property
    def state(self) -> Folder | None:
        if not (self.head and self.head.state):
            return None
        if not self._folder.has(self.head.state):
            raise DataError(
                f"{self._folder / self.head.state} is gone, and without it everything would be ordered again. "
                "Restore it from a backup."
            )
        return self._folder / self.head.state

    def run_folder(self, run_id: str, trial: bool = False) -> Folder:
        # Spark and pandas pass over names that start with `_` or `.`, and ours are among them.
        name = re.sub(r"^[_.]", lambda first: f"%{ord(first[0]):02X}", quote(run_id, safe=""))
        if not 0 < len(name) <= _MAX_FOLDER_NAME:
            raise ConfigError(f"--run-id must have from 1 to {_MAX_FOLDER_NAME} characters, once escaped.")
        return self.output / "_trial" / name if trial else self.output / name

    def manifest(self, run_id: str) -> dict[str, Any] | None:
        folder = self.run_folder(run_id)
        if not folder.has(MANIFEST):
            return None
        try:
            manifest = folder.read_json(MANIFEST)
            require_known_format(manifest["format"], f"The run {folder}")
        except (json.JSONDecodeError, KeyError):
            raise DataError(f"{folder / MANIFEST} is damaged. Restore it, or use a new --run-id.") from None
        return manifest

    def finish_interrupted(self) -> str | None:
        """Publishes the latest run if it was committed but not moved into place, and returns its id."""
        if not (self.head and (self._folder / self.head.work / "run").has(MANIFEST)):
            return None
        self._publish(self.head)
        return self.head.run_id

    def commit(self, run_id: str, run_date: str, rows: int, spend: int, has_state: bool) -> None:
        """`work/run` holds the run's files and, with `has_state`, `next_state` every record's orders."""
        state_before = self.head.state if self.head else None
        state = f"{self._name}.state" if has_state else state_before
        spent = spend + self.spent_on(run_date)
        commit = Commit(run_id, run_date, f"{self._name}.work", state, spent, rows, spend)
        self._require_no_rival()
        # If the create itself fails, nobody knows whether it took, and the files have to stay.
        self._committed = True
        self._committed = self._folder.create(f"{self._sequence + 1:08d}.json", to_json(asdict(commit)))
        if not self._committed:
            raise self._overtaken()
        self._publish(commit)
        self._sweep(keep={state, state_before})

    def spent_on(self, run_date: str) -> int:
        return self.head.spent_on_date if self.head and self.head.run_date == run_date else 0

    def _require_no_rival(self) -> None:
        if self._latest()[1] != self.head:
            raise self._overtaken()

    def abandon(self) -> None:
        """Cleans up after a failure, unless it came after the commit."""
        if self._committed:
            return
        self.work.remove()
        self.next_state.remove()
        # A run that wins removes its rivals' files, which then fail in ways that say nothing of the cause.
        self._require_no_rival()

    def _publish(self, commit: Commit) -> None:
        (self._folder / commit.work / "run").move_to(self.run_folder(commit.run_id), last=MANIFEST)

    def _sweep(self, keep: set[str | None]) -> None:
        """Old states, and what dead or beaten runs left. The state before ours stays, for a dry run under way."""
        for name in self._folder.names():
            if (
                (found := _WORK_NAME.fullmatch(name))
                and int(found[1]) <= self._sequence + 1
                and name not in keep
            ):
                (self._folder / name).remove()

    def _latest(self) -> tuple[int, Commit | None]:
        numbers = [int(found[1]) for name in self._folder.names() if (found := _COMMIT_NAME.fullmatch(name))]
        for number in reversed(numbers):
            # An empty file is a run that died between creating and writing it, and committed nothing.
            if content := self._folder.read(f"{number:08d}.json"):
                return numbers[-1], self._parse(content, number)
        return max(numbers, default=0), None

    def _parse(self, content: bytes, number: int) -> Commit:
        try:
            fields = json.loads(content)
            require_known_format(fields["format"], f"The ledger {self._folder}")
            return Commit(**migrate(fields, fields["format"], _MIGRATIONS))
        except (json.JSONDecodeError, KeyError, TypeError):
            raise DataError(
                f"{self._folder}/{number:08d}.json is damaged. Restore it from a backup."
            ) from None

    def _overtaken(self) -> DataError:
        return DataError(
            f"Another run committed to {self.output} while this one was working, so this one ordered and "
            "published nothing. Run it again if it is still needed."
        )
