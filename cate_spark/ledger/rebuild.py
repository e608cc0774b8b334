"""The `rebuild` command's repair of a damaged or lost ledger, which is the record of every order for data.

Each nightly run commits a state (the table of all orders) and publishes its output. The repair takes the newest intact
state, if any, and replays the later runs. A gap is a missing or damaged run, whose orders might be placed again.

A run's `plans/` table gives its orders, and its `ledger/` table their events, such as answers and expiries. The replay
spreads those rows over local files in buckets, which are ranges of the hash of a record's key (its id as text), and
applies each bucket's runs in turn. Carried records are undecided ones that a run keeps for the next night.
"""

from __future__ import annotations

import hashlib
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints
from cate_spark.config.money import UNIT, from_money_array, to_micros
from cate_spark.config.operations import Orders
from cate_spark.data.cell_tables import flat
from cate_spark.data.ids import hash_buckets, id_keys, key_hashes
from cate_spark.data.prices import NO_FEE
from cate_spark.errors import DataError
from cate_spark.ledger.commits import Commit, CommitLog, Digests, digest_of, finish_commits
from cate_spark.ledger.ledger import (
    commit_fault,
    folder_name,
    is_unpublished,
    products_after,
    publish,
    with_open_records,
)
from cate_spark.ledger.order_ids import find_ids, from_hex, ids_to_arrow, ids_to_numpy
from cate_spark.ledger.orders import (
    COMPARED,
    EVENTS,
    NONE,
    Answers,
    OrderRequests,
    apply_answers,
    book,
    day_number,
    issue,
    take_or_zero,
)
from cate_spark.ledger.products import Catalog, ProductChanges, catalog_of
from cate_spark.ledger.runs import (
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
from cate_spark.ledger.state import (
    OPEN,
    STATE,
    STATE_SCHEMA,
    OrderNames,
    in_order_of_issue,
    numbered,
    read_orders,
    state_rows,
)
from cate_spark.ledger.stored_state import StoredState, bucket_file_name
from cate_spark.storage.blobs import Blob, from_stream, scatter, to_stream, unpack
from cate_spark.storage.folder import Folder
from cate_spark.storage.writers import ParquetEncoder

_ROWS_PER_BUCKET = 500_000
_UNKNOWN_CONFIG = {"id": True, "products": {}, "orders": vars(Orders())}

Events = Mapping[int, pa.Table]  # rows of `ledger/`, by the index of their run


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
    name = f"{commits.next_number:08d}-{uuid.uuid4().hex[:12]}.state"
    start = StoredState.of(commits.folder, base) if base else None
    state, unmatched = replay(start, steps, commits.folder / name)
    if unmatched:
        gaps.append(f"{unmatched:,} events are of orders that no run here has issued.")
    try:
        _require_no_gaps(gaps, allow_missing)
        commit = history.with_unpublished_parts(history.new_commit(name, state.files, products), warnings)
        if not commits.append(commit):
            raise DataError(f"Another run committed to {output} during the rebuild. Run it again.")
    except DataError:
        state.folder.remove()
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
                steps.append(ReplayedRun(run, config, changes))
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
        ).after_runs(base, (run.manifest for run in self.runs if run.manifest))

    def with_unpublished_parts(self, commit: Commit, warnings: list[str]) -> Commit:
        """Returns the commit with the list of vendor files read, and the last run's carried records if intact."""
        last_run = self._published.get(folder_name(commit.run_id))
        if newest := next(self.commits.newest_first(), None):
            commit = replace(commit, vendor_files=newest.vendor_files)
            carried = StoredState.open_records(self.commits.folder, newest)
            is_same_run = (newest.run_id, newest.run_number) == (commit.run_id, commit.run_number)
            if carried and is_same_run and not carried.fault(None):
                return with_open_records(commit, newest)
        if (newest and newest.open) or (last_run and last_run.manifest.get("rows", {}).get(OPEN)):
            warnings.append(
                "The carried records are lost, as no run publishes their cells. Send the open applications again, "
                "with their vendor files. Nothing will be ordered twice."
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
        for name in (*TABLES, REPORT):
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


@dataclass(frozen=True)
class ReplayedRun:
    """A published run, with the config that it ran under and the changes of products that it brought."""

    run: PublishedRun
    config: Mapping[str, Any]
    changes: ProductChanges

    @property
    def day(self) -> int:  # the run's date, in days since 1970
        return day_number(date.fromisoformat(self.run.run_date))


def replay(state: StoredState | None, runs: Sequence[ReplayedRun], target: Folder) -> tuple[StoredState, int]:
    """Writes the state after these runs to `target`. Returns it, and the number of events that match no order."""
    rows = sum(map(len, state.tables())) if state else 0
    rows += sum(len(batch) for each in runs for batch in read_batches(each.run.folder / "ledger"))
    with TemporaryDirectory() as scratch:
        buckets = [Path(scratch, str(number)) for number in range(rows // _ROWS_PER_BUCKET + 1)]
        for bucket in buckets:
            bucket.mkdir()
        for number, blob in enumerate(_blobs(state, runs, len(buckets))):
            (buckets[blob.bucket] / f"{number:09d}-{blob.label}").write_bytes(to_stream(unpack([blob])[0]))
        stored, unmatched = _write_state(buckets, runs, {}, target)
        if unmatched and len(buckets) > 1:
            # An event can be in the wrong bucket: if its record was not in that night's input, its id may not have
            # fitted the type of that night's id column.
            stored, unmatched = _write_state(buckets, runs, unmatched, target)
    return stored, sum(map(len, unmatched.values()))


def _blobs(state: StoredState | None, runs: Sequence[ReplayedRun], buckets: int) -> Iterator[Blob]:
    """Yields the rows of the state, and each run's events and orders, cut up by bucket and labelled."""

    def spread(label: str, tables: Iterator[pa.Table]) -> Iterator[Blob]:
        keyed = ((table, key_hashes(flat(table["key"]).fill_null(""))) for table in tables)
        return scatter(label, ((table, hash_buckets(hashes, buckets)) for table, hashes in keyed))

    def published(table: Folder, wanted: pc.Expression, columns: list[str]) -> Iterator[pa.Table]:
        for batch in read_batches(table):
            rows = pa.Table.from_batches([batch]).filter(wanted)
            ids = {"key": id_keys(flat(rows[0])), "order_id": from_hex(flat(rows["order_id"]))}
            yield pa.table(ids | {name: rows[name] for name in columns})

    yield from spread(STATE, state.tables()) if state else ()
    for number, folder in enumerate(each.run.folder for each in runs):
        events = published(folder / "ledger", pc.field("event") != "issued", ["event"])
        yield from spread(f"events{number}", events)
        columns = ["product", "cost", "basis", "attempt"]
        orders = published(folder / "plans", pc.field("action") == "order", columns)
        yield from spread(f"orders{number}", orders)


def _write_state(
    buckets: Sequence[Path], runs: Sequence[ReplayedRun], extra: Events, target: Folder
) -> tuple[StoredState, Events]:
    """Replays every bucket, trying the `extra` events in each. Returns the state, and the events with no order."""
    files, unmatched, matched = {}, defaultdict(list), defaultdict[int, list[bytes]](list)
    for number, bucket in enumerate(buckets):
        tables = _read_tables_by_label(bucket)
        orders = _BucketOrders(tables)
        for index, run in enumerate(runs):
            orders.rename(run.changes)
            # As in the original run, events are applied before new orders are issued.
            if events := tables.get(f"events{index}"):
                unmatched[index].append(events.filter(~orders.settle(events, run.day)))
            if events := extra.get(index):
                matched[index] += flat(events["order_id"]).filter(orders.settle(events, run.day)).to_pylist()
            if plans := tables.get(f"orders{index}"):
                orders.issue(plans, run)
        name, content = bucket_file_name(number, len(buckets)), orders.to_parquet_bytes()
        target.write(name, content)
        files[name] = hashlib.sha256(content).hexdigest()
    left = {}
    for index, tables_of_run in unmatched.items():
        rows = pa.concat_tables(tables_of_run)
        left[index] = rows.filter(~pc.field("order_id").isin(pa.array(matched[index], rows["order_id"].type)))
    return StoredState(target, files), {index: rows for index, rows in left.items() if rows}


def _read_tables_by_label(folder: Path) -> dict[str, pa.Table]:
    tables = defaultdict(list)
    for file in sorted(folder.iterdir()):
        tables[file.name.partition("-")[2]].append(from_stream(file.read_bytes()))
    return {label: pa.concat_tables(own) for label, own in tables.items()}


class _BucketOrders:
    """The orders of one bucket's records, as the runs are replayed one after another."""

    def __init__(self, tables: Mapping[str, pa.Table]) -> None:
        state = tables.get(STATE, STATE_SCHEMA.empty_table())
        keys = [flat(table["key"]) for table in (state, *tables.values())]
        self._keys = pa.concat_arrays(keys).drop_null().unique()
        orders, self._names = read_orders(state, self._record_indices(state), OrderNames(), {}, {})
        self._orders = orders.take(in_order_of_issue(orders)).without_retried_attempts()

    def rename(self, changes: ProductChanges) -> None:
        products, fees = changes.renamed, changes.renamed_fees
        if products or fees:
            rows = state_rows(self._orders, self._names, self._keys)
            self._orders, self._names = read_orders(rows, self._orders.record, OrderNames(), products, fees)

    def settle(self, events: pa.Table, today: int) -> Flags:
        """Applies a run's events, and returns which of them are of a known order."""
        orders = find_ids(flat(events["order_id"]), ids_to_arrow(self._orders.order_id))
        codes, is_known = pc.index_in(events["event"], pa.array(EVENTS)).to_numpy(), orders != NONE
        answered = apply_answers(self._orders, Answers.undated(orders[is_known], codes[is_known]), today)
        self._orders, _ = book(self._orders, answered)
        return is_known

    def issue(self, plans: pa.Table, run: ReplayedRun) -> None:
        """Adds a run's orders, with the ids and attempts that it published."""
        plans = plans.take(np.argsort(self._record_indices(plans), kind="stable"))
        record, table, config = self._record_indices(plans), self._orders, run.config
        product, products = numbered(plans["product"], self._names.products, {})
        listings = [config["products"].get(name, {}) for name in products]
        fee_names = pa.chunked_array([[each.get("fee") for each in listings]], pa.string())
        fee_of, fees = numbered(fee_names, self._names.fees, {})
        self._names = OrderNames(products, fees)

        latest = table.latest((len(products), len(self._keys)))[product, record]
        ids = ids_to_numpy(flat(plans["order_id"]))
        is_new = (latest == NONE) | (take_or_zero(table.order_id, latest) != ids)
        in_period = table.in_review_period(run.day, config["orders"]["review_days"])
        cost, fee = from_money_array(flat(plans["cost"])), fee_of[product]
        fee_prices = np.array([*(to_micros(config.get("fees", {}).get(name, 0)) for name in fees), 0])
        price = np.maximum(cost - fee_prices[fee] * self._brings_fee_due(record, fee, in_period), 0)
        no_hit_prices = np.array([to_micros(each.get("no_hit_price", -1)) for each in listings])[product]
        basis = flat(plans["basis"]).to_numpy(zero_copy_only=False)
        explored, share = self._exploration(record, basis == "explore", in_period, config)
        wanted = OrderRequests(
            record,
            product,
            is_order=np.ones(len(record), bool),
            is_new=is_new,
            uses_round=(basis == "policy") & (is_new | ~take_or_zero(in_period, latest)),
            price=price,
            cost=cost,
            fee=fee,
            no_hit_discount=np.where(no_hit_prices < 0, 0, np.maximum(price - no_hit_prices, 0)),
            explored=explored,
            explore_share=share,
        )
        issued = issue(table, wanted, latest, ids[is_new], run.day, config["orders"]["review_days"])
        issued = replace(issued, attempt=plans["attempt"].to_numpy())
        self._orders = (table + issued).without_retried_attempts()

    def to_parquet_bytes(self) -> bytes:
        rows = state_rows(self._orders, self._names, self._keys)
        encoder = ParquetEncoder(rows.schema, is_published=False)
        encoder.add(rows)
        return encoder.finish().to_pybytes()

    def _record_indices(self, rows: pa.Table) -> Ints:
        return pc.index_in(flat(rows["key"]), self._keys).to_numpy().astype(np.intp)

    def _brings_fee_due(self, record: Ints, fee: Ints, in_period: Flags) -> Flags:
        """Returns whether each new order is its record's first to incur a shared fee that is not yet paid."""
        live = self._orders.take(in_period & self._orders.is_live)
        cases = record << 20 | (fee + 1)
        is_first = np.zeros(len(record), bool)
        is_first[np.unique(cases, return_index=True)[1]] = True
        return is_first & (fee != NO_FEE) & ~np.isin(cases, live.record << 20 | (live.fee + 1))

    def _exploration(
        self, record: Ints, explores: Flags, in_period: Flags, config: Mapping[str, Any]
    ) -> tuple[Ints, Ints]:
        """Returns each order's flag for a record drawn at random to buy everything, and that chance in millionths."""
        current = self._orders.take(in_period)
        explored = np.zeros(len(self._keys), bool)
        explored[record[explores]] = explored[current.record[current.explored > 0]] = True
        tonights_share = config["explore"]["share"] if config.get("explore") else 0
        share = np.full(len(self._keys), round(UNIT * tonights_share))
        share[current.record] = current.explore_share  # a record's draw lasts for its review period
        # With the user's own scorecard (`incumbent`), these records test the model's bound on disagreeing with it, and
        # each may count only once. Published runs do not say which have counted, so all are marked as used (COMPARED).
        return explored[record] * (COMPARED if config.get("incumbent") else 1), share[record]
