"""The ledger of an output folder: the record of every order for data, so that the nightly job buys nothing twice.

A run prepares everything under `_ledger/`, then creates the next numbered commit file, which names its files with their
digests. That leaves no lock behind after a crash. The run is then published: its tables move into place, and its
manifest (a JSON summary) last. If that is cut short, the next run finishes it. The state is the table of all orders
after a commit. Carried (`open`) records are undecided ones, kept for the next night. Formats 1 and 2 are older layouts.
"""

from __future__ import annotations

import logging
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Any

from cate_spark.config.money import to_micros
from cate_spark.errors import ConfigError, DataError
from cate_spark.ledger.commits import Commit, CommitLog, Digests, FilesRead, digest_of
from cate_spark.ledger.products import Catalog, ProductChanges, catalog_of
from cate_spark.ledger.runs import (
    ERASURE_MARK,
    MANIFEST,
    REPORT,
    STATE_FOLDER,
    STATE_INDEX,
    TABLES,
    Manifest,
    PublishedRun,
    folder_name,
    in_sequence,
    part_names,
    read_manifest,
    read_runs,
    table_fault,
)
from cate_spark.ledger.stored_state import StoredState
from cate_spark.storage.folder import Folder, to_json
from cate_spark.storage.formats import FORMAT

_MAX_DAYS_AHEAD = 31
_RETRY_SECONDS = 6 * 3600  # a scheduler retries sooner than this, and the next night comes later
_MOST_RUNS_ALWAYS_READ = 100  # up to this many, run ids may be reused in rotation, such as weekdays

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedRun:
    """A run whose files are written, and what its commit is to record."""

    manifest: Manifest
    run_files: Digests  # by their paths in the run's folder
    state_files: Digests  # empty if the model has no id column, and so cannot track orders
    open_files: Digests | None  # None if it does not carry records
    products: Catalog
    files_read: FilesRead


class Ledger:
    """An output folder as it stood when this run began, with the means to verify it and to commit the run."""

    def __init__(self, location: str) -> None:
        self.output = Folder(location)
        # Listed before the commits, so that a concurrent run is never seen without its commit.
        self._names = set(part_names(self.output))
        self._other_names: set[str] = set()
        self._log = CommitLog(self.output)
        self.head = self._log.head()  # the latest commit
        self._products: Catalog = {}
        self.run_number = self.head.run_number + 1 if self.head else 1
        self._name = f"{self._log.next_number:08d}-{uuid.uuid4().hex[:12]}"
        self._committed = False
        self.work = self._log.folder / f"{self._name}.work"  # its `run` folder gets the run's tables
        self.trial_work = self.output / "_trial" / f"_{self._name}.work"  # the same, for a dry run
        self.next_state = self._log.folder / f"{self._name}.state"  # gets the new table of orders
        self.next_open = self._log.folder / f"{self._name}.open"  # gets the carried records
        self.open_records = StoredState.open_records(self._log.folder, self.head) if self.head else None

    def run_folder(self, run_id: str, trial: bool = False) -> Folder:
        return (self.output / "_trial" if trial else self.output) / folder_name(run_id)

    def finish_interrupted(self, run_id: str) -> None:
        """Publishes the latest run if it was committed but not moved into place. `run_id` is this run's."""
        if not (head := self.head):
            return
        if is_unpublished(self._log, head):
            if fault := publish(self._log, head):
                raise self._log.refusal(
                    f"The run {head.run_id!r} was cut short after its commit, and {fault}"
                )
            self._log.write_receipt(head, unsent=head.run_id != run_id)
            self._names.add(folder_name(head.run_id))
            log.warning("The run %r was cut short after its commit, and has now been published.", head.run_id)
        elif head.run_id == run_id and self._log.receipt().get("unsent"):
            self._log.write_receipt(head, unsent=False)

    def warnings(self, run_id: str) -> Iterator[str]:
        """Yields a warning for each earlier run whose orders may never have been sent to the vendors."""
        if (receipt := self._log.receipt()).get("unsent"):
            yield (
                f"The run {receipt['run_id']!r} was cut short after its commit, and was published later. Its "
                f"orders are booked: send them too, from {self.run_folder(receipt['run_id'])}."
            )
        if self.head and run_id in self.head.runs_on_date and not self.run_folder(run_id).has(MANIFEST):
            yield (
                f"An earlier run {run_id!r} was committed, and its folder is gone. Its orders stay booked, and "
                "are not listed as orders again. Any that were never sent are retried once they expire."
            )

    def manifest(self, run_id: str) -> Manifest | None:
        """Returns the manifest of the published run of this id, or None if there is none. Raises if it is damaged."""
        folder = _require_folder(self.output, run_id)
        if not any(map(folder.has, (MANIFEST, *TABLES))):
            return None
        manifest = read_manifest(folder)
        if fault := table_fault(folder, manifest) if manifest else f"{MANIFEST} is gone or damaged":
            raise DataError(
                f"The run in {folder} is incomplete: {fault}. What it ordered stays booked, and it is never "
                "overwritten. Restore the folder from a backup, or go on under a new --run-id."
            )
        return manifest

    def latest_controls(self) -> Mapping[str, Any] | None:
        """Returns the latest run's config for purchase rules, budget, orders and products, or None if unknown."""
        if not self.head or self.head.controls:
            return self.head.controls if self.head else None
        manifest = read_manifest(self.run_folder(self.head.run_id))  # commits before format 3 lack them
        return manifest["config"] if manifest else None

    def run_before_midnight(self, today: date) -> str | None:
        """Returns the latest run's id if that id is yesterday's date and the run is under six hours old, else None."""
        yesterday, head = (today - timedelta(1)).isoformat(), self.head
        if head and head.run_id == head.run_date == yesterday and time.time() - head.time < _RETRY_SECONDS:
            return head.run_id
        return None

    def require_date(self, run_date: date, allow_future: bool) -> None:
        """Raises if the date is before the latest run's, or so far ahead that it is probably a mistake."""
        latest = date.fromisoformat(self.head.run_date) if self.head else date.min
        if run_date < latest:
            raise DataError(
                f"The ledger in {self.output} has reached {latest}, so it cannot book {run_date}. "
                "Use a later --run-date, or --dry-run."
            )
        if (run_date - max(latest, date.today())).days > _MAX_DAYS_AHEAD and not allow_future:
            raise ConfigError(
                f"--run-date {run_date} is over {_MAX_DAYS_AHEAD} days past both today and the latest run. Pending "
                "orders would expire and be sent again, and no earlier date could follow. Correct the date, or "
                "give --allow-future-date."
            )

    def verify(self, check_digests: bool = True) -> StoredState | None:
        """Returns the table of all orders, if any. Raises DataError if it or a run contradicts the latest commit.

        The nightly job turns `check_digests` off where its workers check the files as they read them.
        """
        head, runs = self.head, self._runs_to_check()
        if ahead := [run for run in in_sequence(runs.values()) if not (head and head.includes(run))]:
            raise self._log.refusal(
                f"The published run {ahead[0].run_id!r} of {ahead[0].run_date} is ahead of the ledger, which "
                + (f"ends with {head.run_id!r}" if head else "is empty or gone")
            )
        if not head:
            return None
        if fault := commit_fault(self._log, head, runs, check_digests):
            raise self._log.refusal(fault)
        if self.open_records and (fault := self.open_records.fault(None, check_digests)):
            raise self._log.refusal(fault)
        self._products = products_after(head, runs)
        return StoredState.of(self._log.folder, head)

    def product_changes(self, config: Mapping[str, Any]) -> ProductChanges:
        """Returns how this config's products differ from the ledger's. Call `verify` first."""
        previous_date = self.head.run_date if self.head else ""
        return ProductChanges.between(self._products, catalog_of(config), previous_date)

    def spent_on(self, run_date: str) -> int:
        """Returns what the committed runs of this date have spent, in millionths of the currency."""
        return self.head.spent_on_date if self.head and self.head.run_date == run_date else 0

    def erasures_on(self, run_date: str) -> int:
        """Returns how many times records have been erased since the first run of this date."""
        return self.head.erasures_on_date if self.head and self.head.run_date == run_date else 0

    def runs(self) -> list[PublishedRun]:
        """Returns the published runs, oldest first."""
        return in_sequence(read_runs(self.output, self._names).values())

    def commit(self, run: PreparedRun) -> None:
        """Commits and publishes a run, once its tables, its orders and its carried records have been written."""
        if run.state_files:
            copies = {path: digest for path, digest in run.run_files.items() if path.startswith("_")}
            index = {"files": copies, "vendor_files": run.files_read}
            (self.work / "run" / STATE_FOLDER).write(
                STATE_INDEX, to_json(index | {"sha256": digest_of(index)})
            )
        commit = self._build_commit(run).after_runs(self.head, [run.manifest])
        if run.open_files:
            commit = replace(commit, open=f"{self._name}.open", open_files=run.open_files)
        elif self.head and run.open_files is None:  # with no id column, carried records stay as they were
            commit = with_open_records(commit, self.head)
        self._require_no_newer_commit()
        self.manifest(commit.run_id)  # raises if something else has taken the folder's name meanwhile
        for folder in (self.work / "run", self.work, self._log.folder, self.output):
            folder.sync()
        # If creating the commit file raises, the file may exist all the same, so the run's files have to stay.
        self._committed = True
        try:
            self._committed = self._log.append(commit)
        except OSError:
            # On a local disk we can check. If the disk is full, a retry needs the space that the run's files take.
            if self.output.is_local:
                self._committed = self._log.is_begun(commit)
            raise
        if not self._committed:
            raise self._overtaken_error()
        if fault := publish(self._log, commit, check_digests=False):
            raise self._log.refusal(f"The run {commit.run_id!r} was committed, but {fault}")
        self._log.write_receipt(commit, unsent=False)
        self._log.sweep(commit, self.head)

    def commit_erasure(self) -> bool:
        """Commits the ledger as it stands, so that a run which read it earlier cannot. Returns False if one has."""
        if not (head := self.head):
            return not CommitLog(self.output).head()
        erasures = head.erasures_on_date + 1
        if (run := self.run_folder(head.run_id)).has(
            STATE_FOLDER
        ):  # for `rebuild`, as order ids depend on it
            (run / STATE_FOLDER).write(f"{ERASURE_MARK}{erasures}", b"")
        commit = replace(
            head, number=self._log.next_number, work=None, run_files={}, erasures_on_date=erasures
        )
        if head.format == 1:
            state, runs = StoredState.of(self._log.folder, head), read_runs(self.output, self._names)
            files = state.folder.digests(state.files) if state else {}
            commit = replace(commit, state_files=files, products=products_after(head, runs))
        if not self._log.append(replace(commit, format=FORMAT)):
            return False
        self._log.write_receipt(commit, unsent=bool(self._log.receipt().get("unsent")))
        previous = next((each for each in self._log.newest_first() if each.state != head.state), None)
        self._log.sweep(commit, previous)
        return True

    def abandon(self) -> None:
        """Deletes a failed run's files unless it was committed. Raises DataError if another run overtook it."""
        if self._committed:
            return
        for folder in (self.next_state, self.next_open, self.work):
            folder.remove()
        # The run that commits first deletes the files of concurrent runs. If that caused this failure, say so.
        self._require_no_newer_commit()

    def _runs_to_check(self) -> dict[str, PublishedRun]:
        """Returns the published runs by folder name. If there are many, it skips older ones already checked."""
        names, head = self._names, self.head
        is_long = len(names) > _MOST_RUNS_ALWAYS_READ
        if head and is_long and digest_of(sorted(names - set(head.other_names))) == head.runs_digest:
            names = names & {*head.other_names, folder_name(head.run_id)}
        runs = read_runs(self.output, names)
        self._other_names = names - set(runs)
        return runs

    def _build_commit(self, run: PreparedRun) -> Commit:
        head, manifest = self.head, run.manifest
        run_id, run_date = manifest["run_id"], manifest["run_date"]
        state, state_files = f"{self._name}.state", run.state_files
        earlier_state, earlier_files = (head.state, head.state_files) if head else (None, {})
        other_names, spend = self._other_names - {folder_name(run_id)}, to_micros(manifest["spend"]["total"])
        return Commit(
            number=self._log.next_number,
            run_id=run_id,
            run_date=run_date,
            run_number=self.run_number,
            rows=manifest["rows"]["incoming"],
            spend=spend,
            spent_on_date=spend + self.spent_on(run_date),
            runs_on_date=[*(head.runs_on_date if head and head.run_date == run_date else ()), run_id],
            work=f"{self._name}.work",
            run_files=run.run_files | (self.work / "run").digests([REPORT, MANIFEST]),
            # A model with no id column cannot track orders, so its commit keeps the previous table of orders.
            state=state if state_files else earlier_state,
            state_files=state_files or earlier_files,
            products=run.products if state_files else self._products,
            runs_digest=digest_of(sorted({*self._names, folder_name(run_id)} - other_names)),
            other_names=sorted(other_names),
            vendor_files=run.files_read if state_files or not head else head.vendor_files,
            erasures_on_date=self.erasures_on(run_date),
            time=int(time.time()),
        )

    def _require_no_newer_commit(self) -> None:
        if CommitLog(self.output).head() != self.head:
            raise self._overtaken_error()

    def _overtaken_error(self) -> DataError:
        return DataError(
            f"Another run committed to {self.output} while this one was working, so this one ordered and "
            "published nothing. Run it again if it is still needed."
        )


def _require_folder(output: Folder, run_id: str) -> Folder:
    """Returns the run's folder, which need not exist. Raises if it could not be made or written to."""
    folder = output / folder_name(run_id)
    if not folder.is_folder() and folder_name(run_id) in output.names():
        raise DataError(f"{folder} is in the way of the run's folder. Move it, or use another --run-id.")
    if folder.has() and not folder.has(MANIFEST):
        folder.require_writable()
    return folder


def commit_fault(
    commits: CommitLog, commit: Commit, runs: Mapping[str, PublishedRun], check_digests: bool = True
) -> str | None:
    """Returns how the commit's table of orders is damaged or contradicts its run's manifest, or else None."""
    own, state = runs.get(folder_name(commit.run_id)), StoredState.of(commits.folder, commit)
    if not (own and own.manifest and own.run_date == commit.run_date):
        return state.fault(None, check_digests) if state else None
    if commit.format == 1 and own.spend() + own.spend("earlier_on_this_date") != commit.spent_on_date:
        return f"The run {commit.run_id!r} and its commit disagree on the spend"
    return state.fault(own.manifest, check_digests) if state else None


def with_open_records(commit: Commit, other: Commit) -> Commit:
    """Returns `commit` with the carried records of `other` in place of its own."""
    return replace(commit, open=other.open, open_files=other.open_files, open_columns=other.open_columns)


def products_after(commit: Commit, runs: Mapping[str, PublishedRun]) -> Catalog:
    """Returns the paid data products as of this commit. Format 1 lists none, so they come from the runs' configs."""
    if commit.format > 1:
        return commit.products
    earlier = in_sequence(run for run in runs.values() if run.manifest and commit.includes(run))
    return {name: product for run in earlier for name, product in catalog_of(run.manifest["config"]).items()}


def is_unpublished(commits: CommitLog, commit: Commit) -> bool:
    """Returns whether the commit's run has yet to be moved into place."""
    if commit.format == 1:
        return (commits.folder / f"{commit.work}/run").has(MANIFEST)
    if commit.work is None or commits.last_published >= commit.number:
        return False
    # With no work folder and a manifest in place, the run did finish, and only its `.published` marker is missing.
    return commits.folder.has(commit.work) or not (commits.output / folder_name(commit.run_id)).has(MANIFEST)


def publish(commits: CommitLog, commit: Commit, check_digests: bool = True) -> str | None:
    """Moves the run's tables into place, checks them, and then moves its manifest. Returns any fault, or None."""
    source, target = commits.folder / f"{commit.work}/run", _require_folder(commits.output, commit.run_id)
    source.move_to(target, [name for name in source.names() if name != MANIFEST])
    expected = {name: digest for name, digest in commit.run_files.items() if name != MANIFEST}
    if lost := set(expected) - set(target.files()):
        return f"{target / min(lost)} is gone"
    if check_digests:
        if changed := target.changed(expected):
            return f"{target / changed[0]} does not match its digest"
        manifest = read_manifest(source) or read_manifest(target)
        if fault := table_fault(target, manifest) if manifest else f"its {MANIFEST} is gone or damaged":
            return fault
    source.move_to(target, [MANIFEST])
    commits.output.sync()
    return None
