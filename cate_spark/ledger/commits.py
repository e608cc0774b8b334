"""The commit log: the numbered JSON files under `_ledger/`, each of which commits one run of the nightly job.

The ledger records every order for data. Creating the next file commits a run, and of two concurrent runs only one can.
A `.published` receipt follows when the run's tables are in place. Beside these files lie the state (`.state`), which is
the table of all orders, and the carried records (`.open`), which are undecided and kept for the next night.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import takewhile
from typing import Any

from cate_spark.errors import DataError
from cate_spark.ledger.products import Catalog
from cate_spark.ledger.runs import CARRIED_FOLDER, Manifest, PublishedRun, folder_name
from cate_spark.storage import consensus
from cate_spark.storage.folder import Folder, to_json
from cate_spark.storage.formats import FORMAT, migrate, require_known_format

Digests = dict[str, str]  # the SHA-256 of each file, by name
# Vendor files, by product and file name: [digest, day the name was first read, day the content was first read].
# A correction is also listed by its digest: [digest, time at which it was applied (see TIMES_PER_DAY), day of that].
FilesRead = dict[str, list[Any]]
_CONTROL_KEYS = ("rules", "budget", "orders", "overrides", "products")  # of the config
_NAME = re.compile(r"(\d{8})(?:-[0-9a-f]+)?\.(json|published|work|state|open)")


@dataclass(frozen=True)
class Commit:
    """The content of one commit file: a run's spend, and the names and digests of the files that it wrote."""

    number: int  # as in its file's name
    run_id: str
    run_date: str
    run_number: int  # how many runs are committed, this one included
    rows: int  # of the incoming table
    spend: int  # in millionths of the currency
    spent_on_date: int  # by this run and the earlier ones of its date
    runs_on_date: list[str]  # their ids
    work: str | None  # the folder of its files until they are published; None for `rebuild` and `erase`
    run_files: Digests
    state: str | None  # the folder of every record's orders, if there are any
    state_files: Digests
    products: Catalog
    # What the output folder contained: a digest of the names of the runs' folders, and the names of all other entries.
    runs_digest: str
    other_names: list[str]
    format: int = FORMAT
    open: str | None = None  # the folder of the carried records, if there are any
    open_files: Digests = field(default_factory=dict)
    open_columns: list[str] = field(default_factory=list)  # only in format 2: the columns that they came with
    vendor_files: FilesRead = field(default_factory=dict)
    # Parts of the runs' manifests (their JSON summaries), which are kept here too since a run's folder may be archived.
    controls: dict[str, Any] = field(default_factory=dict)  # the _CONTROL_KEYS of the run's config
    # By model version: the nightly test of the model's bound on how often it disagrees with the user's own scorecard.
    certificates: dict[str, Any] = field(default_factory=dict)
    had_vendor_rows: bool = False  # whether any run has read a row of a vendor's file
    erasures_on_date: int = 0  # how many times records have been erased since the first run of its date
    time: float = 0.0  # of the commit, in seconds since 1970

    def after_runs(self, earlier: Commit | None, manifests: Iterable[Manifest]) -> Commit:
        """Returns this commit with the parts of manifests that `earlier` keeps, updated from these manifests."""
        controls, certificates = (earlier.controls, dict(earlier.certificates)) if earlier else ({}, {})
        had_vendor_rows = bool(earlier and earlier.has_read_vendor_files)
        for manifest in manifests:
            controls = {key: manifest["config"].get(key) for key in _CONTROL_KEYS}
            had_vendor_rows |= "vendor_rows" in manifest
            if check := manifest.get("certificate"):
                certificates[manifest["model_version"]] = check
        return replace(self, controls=controls, certificates=certificates, had_vendor_rows=had_vendor_rows)

    @property
    def has_read_vendor_files(self) -> bool:
        """Whether any run has read one. Format 2 knows only the latest run's files, where responses have no digest."""
        return self.had_vendor_rows or any(digest for digest, *_ in self.vendor_files.values())

    def includes(self, run: PublishedRun) -> bool:
        """Returns whether this run was committed by this commit or an earlier one."""
        on_date = run.run_date == self.run_date and run.run_id in self.runs_on_date
        return (on_date or run.run_date < self.run_date) and (run.number or 0) <= self.run_number


class CommitLog:
    """The commits and receipts in `_ledger/`, as they were when this object listed the folder."""

    def __init__(self, output: Folder) -> None:
        self.output, self.folder = output, output / "_ledger"
        self._entries = [(int(m[1]), m[2], m[0]) for m in map(_NAME.fullmatch, self.folder.names()) if m]
        self.last_published = max(self._file_numbers("published"), default=0)
        self.next_number = max([self.last_published, *self._file_numbers("json")]) + 1

    def newest_first(self) -> Iterator[Commit]:
        """Yields the commits that are intact."""
        return filter(None, map(self._read, reversed(self._file_numbers("json"))))

    def head(self) -> Commit | None:
        """Returns the latest intact commit, or None. Raises DataError if a later one was published and then lost."""
        # A file that was left unfinished by a crash or a full disk does not count as a commit.
        head = next(self.newest_first(), None)
        names, written = {name for _, _, name in self._entries}, self._file_numbers("json")
        # Ledger format 1 has no receipts. There, a `.state` folder without its `.work` folder marks a published run.
        published = [
            number
            for number, kind, name in self._entries
            if kind == "published"
            or (kind == "state" and number in written and name.replace(".state", ".work") not in names)
        ]
        if max(published, default=0) > (head.number if head else 0):
            raise self.refusal(f"{self.folder}/{max(published):08d}.json is gone or damaged")
        return self.with_runs_on_date(head) if head else None

    def with_runs_on_date(self, commit: Commit) -> Commit:
        """Returns the commit with `runs_on_date` filled in, which ledger format 1 did not store."""
        if commit.format > 1:
            return commit
        earlier = (other for other in self.newest_first() if other.number <= commit.number)
        same_date = takewhile(lambda other: other.run_date == commit.run_date, earlier)
        return replace(commit, runs_on_date=[other.run_id for other in same_date])

    def append(self, commit: Commit) -> bool:
        """Creates the commit's file. Returns False if another run has taken its number."""
        fields = asdict(commit)
        content = to_json(fields | {"sha256": digest_of(fields)})
        return self.folder.create(f"{commit.number:08d}.json", content.encode())

    def is_begun(self, commit: Commit) -> bool:
        """Returns whether the commit's file exists, or enough of its creation for the next run to finish it."""
        return consensus.is_begun(self.folder, f"{commit.number:08d}.json")

    def withdraw(self, commit: Commit) -> None:
        """Removes a commit that was never published, and the folders that it made."""
        for name in (f"{commit.number:08d}.json", commit.state, commit.open, commit.work):
            if name and name.startswith(f"{commit.number:08d}"):
                (self.folder / name).remove()

    def write_receipt(self, commit: Commit, unsent: bool) -> None:
        """Records that the commit's run is published. It is `unsent` if nobody has been told to send its orders."""
        receipt = {"run_id": commit.run_id, "run_number": commit.run_number, "unsent": unsent}
        self.folder.write(f"{commit.number:08d}.published", to_json(receipt))
        self.last_published = commit.number

    def receipt(self) -> dict[str, Any]:
        """Returns the latest receipt, which is empty if it cannot be read."""
        with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            receipt = self.folder.read_json(f"{self.last_published:08d}.published")
            return {key: receipt[key] for key in ("run_id", "run_number", "unsent")}
        return {}

    def sweep(self, commit: Commit, previous: Commit | None) -> None:
        """Removes old states and what failed runs left. The previous state stays, for a dry run or a rebuild.

        Carried records are personal data, so only the latest run keeps its copy of them.
        """
        keep = {commit.state, commit.open, previous and previous.state, f"{commit.number:08d}.published"}
        for number, kind, name in CommitLog(self.output)._entries:
            if kind != "json" and number <= commit.number and name not in keep:
                owner = self._read(number) if kind == "open" else None
                if owner and owner.run_id != commit.run_id:
                    (self.output / folder_name(owner.run_id) / CARRIED_FOLDER).remove()
                (self.folder / name).remove()

    def refusal(self, cause: str) -> DataError:
        return untrusted_ledger(cause, str(self.output))

    def _file_numbers(self, extension: str) -> list[int]:
        return [number for number, kind, _ in self._entries if kind == extension]

    def _read(self, number: int) -> Commit | None:
        """Returns the commit of this number in the current format, or None if its file is gone or damaged."""
        try:
            fields = self.folder.read_json(f"{number:08d}.json")
            require_known_format(fields["format"], f"The ledger {self.folder}")
            checksum = fields.pop("sha256", None)
            is_unsigned = fields["format"] == 1 and not checksum
            if not (is_unsigned or (checksum == digest_of(fields) and fields["number"] == number)):
                return None
            return Commit(**migrate(fields | {"number": number}, fields["format"], _MIGRATIONS))
        except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            return None


def digest_of(value: object) -> str:
    """Returns the SHA-256 of the value's JSON, in hex."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def untrusted_ledger(cause: str, output: str) -> DataError:
    """Returns the error that refuses a damaged ledger, and says how to repair it."""
    return DataError(
        f"{cause}. The ledger cannot be trusted to prevent a second purchase, so nothing was ordered. "
        f"Repair it from the published runs: cate-spark rebuild --output {output}"
    )


def finish_commits(output: Folder) -> None:
    """Finishes any commit whose run was killed halfway. A commit takes several steps."""
    consensus.finish_all(output / "_ledger")


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns a format 1 commit's fields, with placeholders for those it lacks. `Ledger.verify` allows for them."""
    unknown = {"run_files": {}, "state_files": {}, "products": {}, "runs_digest": "", "other_names": []}
    return fields | unknown | {"run_number": fields["number"], "runs_on_date": [fields["run_id"]]}


_MIGRATIONS = {1: _from_format_1}
