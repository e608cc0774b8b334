"""Repairs a ledger: takes its newest sound state, if it has one, and replays the published runs after that."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from cate_spark.errors import DataError
from cate_spark.io.files import Folder
from cate_spark.orders.commits import Commit, CommitLog, digest_of
from cate_spark.orders.ledger import folder_name, is_unpublished, products_of, publish
from cate_spark.orders.products import Catalog, ProductChanges, catalog_of
from cate_spark.orders.replay import Step, replay
from cate_spark.orders.runs import (
    MANIFEST,
    REPORT,
    TABLES,
    UNREADABLE,
    PublishedRun,
    in_sequence,
    part_names,
    read_batches,
    read_runs,
)
from cate_spark.orders.stored_state import StoredState
from cate_spark.spec.money import to_micros
from cate_spark.spec.operations import Orders


@dataclass(frozen=True)
class Rebuilt:
    start: str | None  # the run whose state it began with
    replayed: list[str]
    warnings: list[str]


def rebuild_ledger(location: str, allow_missing: bool = False) -> Rebuilt:
    output = Folder(location)
    warnings = list(_finish_or_withdraw(CommitLog(output)))
    names = set(part_names(output))
    commits, published = CommitLog(output), read_runs(output, names)
    base = _newest_sound(commits, published)
    runs = in_sequence(run for run in published.values() if not (base and base.includes(run)))
    if not (base or runs):
        raise DataError(
            f"{output} has no sound ledger and no published run. Check --output, or restore a backup."
        )

    faults = {run.run_id: _fault(run, commits) for run in runs}
    gaps = [f"The run {run_id!r} is incomplete: {fault}." for run_id, fault in faults.items() if fault]
    gaps += _missing_runs(commits, base, runs)
    _require_none(gaps, allow_missing)

    known = base.products if base else {}
    if base and base.format == 1:
        known = products_of(in_sequence(filter(base.includes, published.values())))
    steps, products = _steps(
        [run for run in runs if not faults[run.run_id] or _is_readable(run)], known, published
    )
    name = f"{commits.next_number:08d}-{uuid.uuid4().hex[:12]}.state"
    state, strays = replay(base and StoredState.of(commits.folder, base), steps, commits.folder / name)
    if strays:
        gaps.append(f"{strays:,} events are of orders that no run here has issued.")
    try:
        _require_none(gaps, allow_missing)
        commit = _describe(commits, base, runs, name, state, products, names, published)
        if not commits.append(commit):
            raise DataError(f"Another run committed to {output} during the rebuild. Run it again.")
    except DataError:
        state.folder.remove()
        raise
    receipt = commits.receipt()
    commits.write_receipt(commit, unsent=bool(receipt.get("unsent")) and receipt["run_id"] == commit.run_id)
    return Rebuilt(base and base.run_id, [step.run.run_id for step in steps], [*warnings, *gaps])


def _finish_or_withdraw(commits: CommitLog) -> Iterator[str]:
    commit = next(commits.newest_first(), None)
    if not (commit and commit.number > commits.last_published and is_unpublished(commits, commit)):
        return
    folder = commits.output / folder_name(commit.run_id)
    if not publish(commits, commit):
        commits.write_receipt(commit, unsent=True)
        yield f"The run {commit.run_id!r} had been cut short, and is now published. Send its orders."
    elif (commits.folder / f"{commit.work}/run").has(MANIFEST) and not folder.has(MANIFEST):
        # Its manifest never appeared, so nothing of it was sent.
        for name in (*TABLES, REPORT):
            (folder / name).remove()
        commits.withdraw(commit)
        yield f"The run {commit.run_id!r} was never published, and its orders are withdrawn. Run it again."
    else:
        yield (
            f"Files of the run {commit.run_id!r} are lost. Its orders may have been sent, so they stay booked, "
            "and are retried if nobody answers."
        )


def _newest_sound(commits: CommitLog, published: dict[str, PublishedRun]) -> Commit | None:
    for commit in commits.newest_first():
        run, state = published.get(folder_name(commit.run_id)), StoredState.of(commits.folder, commit)
        if not (state and state.fault(run and run.manifest)):
            return commits.with_runs_on_date(commit)
    return None


def _fault(run: PublishedRun, commits: CommitLog) -> str | None:
    """By its manifest and, if the ledger still has them, by its digests."""
    if fault := run.fault():
        return fault
    own = (
        c for c in commits.newest_first() if c.work and (c.run_id, c.run_number) == (run.run_id, run.number)
    )
    files = commit.run_files if (commit := next(own, None)) else {}
    needed = {name: digest for name, digest in files.items() if name.startswith(("plans/", "ledger/"))}
    if changed := needed.items() - run.folder.digests(filter(run.folder.has, needed)).items():
        return f"{min(changed)[0]} does not match its digest"
    if not _is_readable(run):
        return "its rows cannot be read"
    amounts = (
        amount for batch in read_batches(run.folder / "ledger") for amount in batch["amount"].to_pylist()
    )
    return (
        None
        if to_micros(sum(amounts)) == run.spend("ledger_change")
        else "ledger/ does not sum as its manifest says"
    )


def _is_readable(run: PublishedRun) -> bool:
    try:
        sum(len(batch) for table in ("plans", "ledger") for batch in read_batches(run.folder / table))
    except UNREADABLE:
        return False
    return True


def _missing_runs(commits: CommitLog, base: Commit | None, runs: list[PublishedRun]) -> Iterator[str]:
    """By the commits that name them, and else by the gaps in the runs' numbers."""
    found = {run.run_id for run in runs} | ({base.run_id} if base else set())
    later = (commit for commit in commits.newest_first() if commit.number > (base.number if base else 0))
    named = {commit.run_number: commit.run_id for commit in later if commit.work}
    if receipt := commits.receipt():
        named |= (
            {receipt["run_number"]: receipt["run_id"]}
            if commits.last_published > (base.number if base else 0)
            else {}
        )
    yield from (f"The run {named[n]!r} is missing." for n in sorted(named) if named[n] not in found)

    previous: int | None = base.run_number if base else 0
    for run in runs:
        if run.number and previous is not None and set(range(previous + 1, run.number)) - set(named):
            yield f"Of the runs before {run.run_id!r}, {run.number - previous - 1:,} are missing."
        previous = run.number


def _require_none(gaps: list[str], allowed: bool) -> None:
    if gaps and not allowed:
        advice = (
            "Restore those folders, or a later backup of _ledger/, and run this again. --allow-missing-runs goes on "
            "without them; what they ordered may then be ordered again."
        )
        raise DataError("\n".join([*gaps[:10], advice]))


def _steps(
    runs: list[PublishedRun], products: Catalog, published: dict[str, PublishedRun]
) -> tuple[list[Step], Catalog]:
    """A run that has lost its manifest is taken to have had the config of the latest one before it."""
    intact = [run for run in in_sequence(published.values()) if run.manifest]
    steps = []
    for run in runs:
        nearest = (
            run if run.manifest else next((r for r in reversed(intact) if r.run_date <= run.run_date), None)
        )
        config = (
            nearest.manifest["config"] if nearest else {"id": True, "products": {}, "orders": vars(Orders())}
        )
        if config["id"]:
            # Format 1 followed no renaming.
            known = {} if run.manifest.get("format") == 1 else products
            changes = ProductChanges.between(known, catalog_of(config))
            products = changes.catalog if known else products | changes.catalog
            steps.append(Step(run, config, changes))
    return steps, products


def _describe(
    commits: CommitLog,
    base: Commit | None,
    runs: list[PublishedRun],
    name: str,
    state: StoredState,
    products: Catalog,
    names: set[str],
    published: dict[str, PublishedRun],
) -> Commit:
    run_id, run_date, rows, spend, spent, on_date = "", "", 0, 0, 0, []
    if base:
        run_id, run_date, rows, spend = base.run_id, base.run_date, base.rows, base.spend
        spent, on_date = base.spent_on_date, base.runs_on_date
    for run in runs:
        if run.run_date > run_date:
            run_date, spent, on_date = run.run_date, 0, []
        run_id, rows = run.run_id, run.manifest["rows"]["incoming"] if run.manifest else 0
        spend = run.spend() if run.manifest else _issued(run)
        spent, on_date = max(spent, run.spend("earlier_on_this_date")) + spend, [*on_date, run_id]
    counted = (base.run_number if base else 0) + len(runs)
    return Commit(
        number=commits.next_number,
        run_id=run_id,
        run_date=run_date,
        run_number=max([counted, *(run.number or 0 for run in runs)]),
        rows=rows,
        spend=spend,
        spent_on_date=spent,
        runs_on_date=on_date,
        work=None,
        run_files={},
        state=name,
        state_files=state.files,
        products=products,
        runs_digest=digest_of(sorted(published)),
        other_names=sorted(names - set(published)),
    )


def _issued(run: PublishedRun) -> int:
    batches = read_batches(run.folder / "ledger") if _is_readable(run) else ()
    return sum(
        to_micros(row["amount"]) for batch in batches for row in batch.to_pylist() if row["event"] == "issued"
    )
