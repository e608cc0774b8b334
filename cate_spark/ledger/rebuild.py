"""The `rebuild` command's repair of a damaged or lost ledger, which is the record of every order for data.

Each nightly run commits a state (the table of all orders) and publishes its output. The repair takes the newest intact
state, if any, and replays the later runs. A gap is a missing or damaged run, whose orders might be placed again.
Carried records are undecided ones that a run keeps for the next night.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace

from cate_spark.config.money import to_micros
from cate_spark.config.operations import Orders
from cate_spark.errors import DataError
from cate_spark.ledger.commits import Commit, CommitLog, Digests, digest_of, finish_commits
from cate_spark.ledger.ledger import commit_fault, is_unpublished, products_after, publish, with_open_records
from cate_spark.ledger.products import Catalog, ProductChanges, catalog_of
from cate_spark.ledger.replay import ReplayedRun, RunChanges, replay
from cate_spark.ledger.runs import (
    CARRIED_FOLDER,
    MANIFEST,
    PUBLISHED,
    REPORT,
    STATE_FOLDER,
    UNREADABLE,
    PublishedRun,
    folder_name,
    in_sequence,
    part_names,
    read_batches,
    read_runs,
)
from cate_spark.ledger.state import OPEN
from cate_spark.ledger.stored_state import StoredState
from cate_spark.storage.folder import Folder

_UNKNOWN_CONFIG = {"id": True, "products": {}, "orders": vars(Orders())}


@dataclass(frozen=True)
class RebuildResult:
    start: str | None  # the run whose state it began with
    replayed: list[str]  # the ids of the runs after that
    warnings: list[str]


def rebuild_ledger(location: str, allow_missing: bool = False) -> RebuildResult:
    """Commits a rebuilt state, and returns what was replayed. Raises DataError for gaps, unless `allow_missing`."""
    finish_commits(output := Folder(location))
    warnings = list(_finish_or_withdraw(CommitLog(output)))
    history = _RunHistory(output)
    commits, base, runs = history.commits, history.base, history.runs
    if not (base or runs):
        if warnings and not commits.last_published and not any(commits.newest_first()):
            return RebuildResult(None, [], warnings)  # the only run was withdrawn
        raise DataError(
            f"{output} has no sound ledger and no published run. Check --output, or restore a backup."
        )

    run_files = {(c.run_id, c.run_number): c.run_files for c in commits.newest_first() if c.work}
    faults = {run.run_id: _fault(run, run_files.get((run.run_id, run.number or 0), {})) for run in runs}
    gaps = [f"The run {run_id!r} is incomplete: {fault}." for run_id, fault in faults.items() if fault]
    gaps += history.missing_runs()
    _require_no_gaps(gaps, allow_missing)

    steps, products = history.steps([run for run in runs if not faults[run.run_id] or _is_readable(run)])
    warnings += [
        f"The run {step.run.run_id!r} has lost files of {STATE_FOLDER}/, so its orders were read from its tables. The "
        "dates of its data and its final results are not known."
        for step in steps
        if not step.stored and "buckets" in step.run.manifest
    ]
    name = f"{commits.next_number:08d}-{uuid.uuid4().hex[:12]}"
    start = StoredState.of(commits.folder, base) if base else None
    state, unmatched = replay(start, steps, commits.folder / f"{name}.state")
    if unmatched:
        gaps.append(f"{unmatched:,} events are of orders that no run here has issued.")
    try:
        _require_no_gaps(gaps, allow_missing)
        commit = history.new_commit(f"{name}.state", state.files, products)
        commit = history.with_latest_parts(commit, f"{name}.open", warnings)
        if not commits.append(commit):
            raise DataError(f"Another run committed to {output} during the rebuild. Run it again.")
    except DataError:
        state.folder.remove()
        (commits.folder / f"{name}.open").remove()
        raise
    receipt = commits.receipt()
    commits.write_receipt(commit, unsent=bool(receipt.get("unsent")) and receipt["run_id"] == commit.run_id)
    return RebuildResult(base.run_id if base else None, [step.run.run_id for step in steps], warnings + gaps)


class _RunHistory:
    """What is left in an output folder: its newest sound commit as the `base`, and the published `runs` after that."""

    def __init__(self, output: Folder) -> None:
        self._names = set(part_names(output))
        self.commits, self._published = CommitLog(output), read_runs(output, self._names)
        sound = (c for c in self.commits.newest_first() if not commit_fault(self.commits, c, self._published))
        self.base = base = next(map(self.commits.with_runs_on_date, sound), None)
        self.runs = in_sequence(run for run in self._published.values() if not (base and base.includes(run)))

    def missing_runs(self) -> Iterator[str]:
        """Yields a message for each committed run whose folder is gone, and for each other gap in the run numbers."""
        commits, base = self.commits, self.base
        found = {run.run_id for run in self.runs} | ({base.run_id} if base else set())
        start = base.number if base else 0
        named = {c.run_number: c.run_id for c in commits.newest_first() if c.work and c.number > start}
        if commits.last_published > start and (receipt := commits.receipt()):
            named[receipt["run_number"]] = receipt["run_id"]
        yield from (f"The run {named[n]!r} is missing." for n in sorted(named) if named[n] not in found)

        previous: int | None = base.run_number if base else 0
        for run in self.runs:
            if run.number and previous is not None and set(range(previous + 1, run.number)) - set(named):
                yield f"Of the runs before {run.run_id!r}, {run.number - previous - 1:,} are missing."
            previous = run.number

    def steps(self, runs: list[PublishedRun]) -> tuple[list[ReplayedRun], Catalog]:
        """Returns the runs to replay (those whose model has an id column), and the product catalog after the last."""
        intact = [run for run in in_sequence(self._published.values()) if run.manifest]
        base, steps = self.base, []
        products, previous_date = (products_after(base, self._published), base.run_date) if base else ({}, "")
        for run in runs:
            # A run that has lost its manifest is taken to have had the config of the latest one before it.
            nearest = [*(r for r in intact if r.run_date <= run.run_date), *([run] if run.manifest else [])]
            config = nearest[-1].manifest["config"] if nearest else _UNKNOWN_CONFIG
            if config["id"]:
                known = {} if run.manifest.get("format") == 1 else products  # format 1 tracked no renames
                changes = ProductChanges.between(known, catalog_of(config), previous_date)
                products = changes.catalog if known else products | changes.catalog
                steps.append(ReplayedRun(run, config, changes, RunChanges.read(run)))
            previous_date = run.run_date
        return steps, products

    def new_commit(self, state: str, state_files: Digests, products: Catalog) -> Commit:
        """Returns a commit of the rebuilt state, which takes the place of the last run's commit."""
        run_id, run_date, rows, spend, spent, on_date = "", "", 0, 0, 0, []
        if base := self.base:
            run_id, run_date, rows, spend = base.run_id, base.run_date, base.rows, base.spend
            spent, on_date = base.spent_on_date, base.runs_on_date
        for run in self.runs:
            if run.run_date > run_date:
                run_date, spent, on_date = run.run_date, 0, []
            run_id, rows = run.run_id, run.manifest["rows"]["incoming"] if run.manifest else 0
            spend = run.spend() if run.manifest else _issued_amount(run)
            spent, on_date = max(spent, run.spend("earlier_on_this_date")) + spend, [*on_date, run_id]
        counted = (base.run_number if base else 0) + len(self.runs)
        erasures = [base.erasures_on_date if base and base.run_date == run_date else 0]
        erasures += (run.erasures_on_date() for run in self._published.values() if run.run_date == run_date)
        return Commit(
            number=self.commits.next_number,
            run_id=run_id,
            run_date=run_date,
            run_number=max([counted, *(run.number or 0 for run in self.runs)]),
            rows=rows,
            spend=spend,
            spent_on_date=spent,
            runs_on_date=on_date,
            work=None,
            run_files={},
            state=state,
            state_files=state_files,
            products=products,
            runs_digest=digest_of(sorted(self._published)),
            other_names=sorted(self._names - set(self._published)),
            erasures_on_date=max(erasures),
        ).after_runs(base, (run.manifest for run in self.runs if run.manifest))

    def with_latest_parts(self, commit: Commit, open_name: str, warnings: list[str]) -> Commit:
        """Returns the commit with the vendor files read and the carried records, which only the latest run has.

        If the ledger has lost the carried records, that run's copy is restored to the folder `open_name`.
        """
        runs = (run for run in reversed(in_sequence(self._published.values())) if run.manifest)
        last_run = next((run for run in runs if run.manifest["config"]["id"]), None)
        if self.base and not self.runs and last_run and last_run.number != self.base.run_number:
            last_run = None  # the latest run's folder has been archived
        stored, newest = (
            RunChanges.read(last_run) if last_run else None,
            next(self.commits.newest_first(), None),
        )
        is_same_run = newest and (newest.run_id, newest.run_number) == (commit.run_id, commit.run_number)
        if stored and not is_same_run:
            commit = replace(commit, vendor_files=stored.vendor_files)
        elif newest:
            commit = replace(commit, vendor_files=newest.vendor_files, time=newest.time if is_same_run else 0)
        carried = StoredState.open_records(self.commits.folder, newest) if newest and is_same_run else None
        if newest and carried and not carried.fault(None):
            return with_open_records(commit, newest)
        if stored and stored.carried.files and not stored.carried.fault(None):
            for name in stored.carried.files:
                (self.commits.folder / open_name).write(name, stored.carried.folder.read(name))
            return replace(commit, open=open_name, open_files=stored.carried.files)
        if carried or (last_run and last_run.manifest["rows"].get(OPEN)):
            warnings.append(
                f"The carried records are lost, as the latest run has no sound copy in {CARRIED_FOLDER}/. Send the "
                "open applications again, with their vendor files. Nothing will be ordered twice."
            )
        return commit


def _finish_or_withdraw(commits: CommitLog) -> Iterator[str]:
    """Publishes the latest commit's run if that was cut short, or else withdraws it. Yields a message if so."""
    commit = next(commits.newest_first(), None)
    if not (commit and commit.number > commits.last_published and is_unpublished(commits, commit)):
        return
    folder = commits.output / folder_name(commit.run_id)
    if not publish(commits, commit):
        commits.write_receipt(commit, unsent=True)
        yield f"The run {commit.run_id!r} had been cut short, and is now published. Send its orders."
    elif (commits.folder / f"{commit.work}/run").has(MANIFEST) and not folder.has(MANIFEST):
        # Its manifest never appeared, so nothing of it was sent.
        for name in (*PUBLISHED, STATE_FOLDER, CARRIED_FOLDER, REPORT):
            (folder / name).remove()
        commits.withdraw(commit)
        yield f"The run {commit.run_id!r} was never published, and its orders are withdrawn. Run it again."
    else:
        yield (
            f"Files of the run {commit.run_id!r} are lost. Its orders may have been sent, so they stay booked, "
            "and are retried if nobody answers."
        )


def _fault(run: PublishedRun, files: Digests) -> str | None:
    """Returns a phrase such as `its rows cannot be read`, or None if the run fits its manifest and file digests."""
    if fault := run.fault():
        return fault
    needed = {name: digest for name, digest in files.items() if name.startswith(("plans/", "ledger/"))}
    if changed := [name for name in needed if not run.folder.has(name)] or run.folder.changed(needed):
        return f"{min(changed)} does not match its digest"
    if not _is_readable(run):
        return "its rows cannot be read"
    amounts = (sum(batch["amount"].to_pylist()) for batch in read_batches(run.folder / "ledger"))
    if to_micros(sum(amounts)) != run.spend("ledger_change"):
        return "ledger/ does not sum as its manifest says"
    return None


def _is_readable(run: PublishedRun) -> bool:
    try:
        sum(len(batch) for table in ("plans", "ledger") for batch in read_batches(run.folder / table))
    except UNREADABLE:
        return False
    return True


def _require_no_gaps(gaps: list[str], allowed: bool) -> None:
    if gaps and not allowed:
        advice = (
            "Restore those folders, or a later backup of _ledger/, and run this again. --allow-missing-runs goes on "
            "without them; what they ordered may then be ordered again."
        )
        raise DataError("\n".join([*gaps[:10], advice]))


def _issued_amount(run: PublishedRun) -> int:
    """Returns the cost of the orders that the run issued, in millionths, or 0 if its tables cannot be read."""
    batches = read_batches(run.folder / "ledger") if _is_readable(run) else ()
    rows = (row for batch in batches for row in batch.to_pylist())
    return sum(to_micros(row["amount"]) for row in rows if row["event"] == "issued")
