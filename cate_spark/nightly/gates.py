"""The gates, which can refuse a nightly run once it is scored and before anything is published, and its warnings.

They read the run's statistics for rejected rows, missing data, respelled ids and dead feeds (columns that have gone
empty or changed their unit).
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from cate_spark.config.money import format_money
from cate_spark.config.operations import Gates
from cate_spark.data.column import EMPTY
from cate_spark.data.privacy import without_cell_text
from cate_spark.errors import DataError, listing
from cate_spark.ledger.commits import Commit
from cate_spark.ledger.products import ProductChanges
from cate_spark.model.card import ModelCard
from cate_spark.model.model import Model
from cate_spark.nightly.drift import FEWEST_FOR_DRIFT, bin_spans, changes_of_scale, drift_warnings
from cate_spark.nightly.stats import RunStats
from cate_spark.nightly.vendor_feeds import stats_by_file, with_sums

_FEWEST_RECORDS = 20  # a column or a product needs this many records to be judged
_BY_CHANCE = 1e-6
_MANY_RESPELLED = 10
_MOST_FILES_NAMED = 5
_HANDFUL = 5  # no gate trips on so few records, unless it is set to zero

VendorFileNames = Mapping[int, tuple[str, str]]  # each file's product and name, by its number

log = logging.getLogger(__name__)


def enforce_gates(
    stats: RunStats, model: Model, gates: Gates, card: ModelCard, files: VendorFileNames
) -> None:
    """Raises DataError, with every reason, if the night's statistics fail a gate."""
    failures = [
        *_row_failures(stats, gates),
        *_missing_data(stats, gates),
        *_returned_without_data(stats, gates),
    ]
    failures += _vendor_failures(stats, gates, files)
    if gates.dead_feeds == "fail":
        failures += _dead_feeds_in(stats, model, card, files)
    if failures:
        raise DataError("\n".join([*failures, "Nothing was ordered or published."]))


def _passes(count: int, among: int, most_share: float) -> bool:
    """Returns whether so many faulty records pass a gate that allows this share of them."""
    return count <= (_HANDFUL if most_share else 0) or count / max(among, count) <= most_share


def require_no_abandoned_orders(stats: RunStats, changes: ProductChanges, dropped: Collection[str]) -> None:
    """Raises DataError if a product with open orders has gone from the model, and may only have been renamed."""
    for old in sorted(stats.abandoned.keys() - set(dropped)):
        raise DataError(
            f"{old!r} has {stats.abandoned[old]:,} open orders, and this version has no product with its name or with "
            f"any of its columns. If it is now called {listing(changes.vanished[old])}, that data would be bought "
            "again, so nothing was ordered or published. Keep the product's name while its columns are renamed, or "
            "score with the earlier version until those orders close. If it is another product, give "
            f"--drop-product {old}."
        )


@dataclass(frozen=True)
class RespelledIds:
    """The ids, among a sample of some that the ledger does not know, that look like ids which it does (7 for 007)."""

    pairs: Mapping[str, str]  # the known id, by the unknown one
    sampled: int
    total: int  # how many ids the sample stands for
    source: str  # what the ids are, such as "new ids"

    def check(self, allowed: bool) -> Iterator[str]:
        """Raises DataError if there are many, and yields a warning if there are few."""
        if not self.pairs:
            return
        examples = ", ".join(f"{new!r} for {old!r}" for new, old in sorted(self.pairs.items())[:3])
        found = (
            f"{len(self.pairs):,} of {self.sampled:,} {self.source} that were checked look like another spelling of an "
            "id in the ledger"
        )
        estimate = len(self.pairs) * max(1, self.total / self.sampled)
        if not allowed and len(self.pairs) > 1 and estimate >= min(_MANY_RESPELLED, self.sampled / 2):
            raise DataError(
                f"{found}: {examples}. Their data would be bought again, so nothing was ordered or published. "
                "Export the ids as on earlier nights, or give --allow-similar-ids if these really are other records."
            )
        log.warning("Ids that look respelled: %s.", examples)  # the manifest and the page hold no ids
        yield f"{found}. They were taken for other records."


def warnings(
    stats: RunStats,
    model: Model,
    card: ModelCard,
    gates: Gates,
    previous: Commit | None,
    files: VendorFileNames,
) -> Iterator[str]:
    """Yields the warnings on a night that has passed its gates. `previous` describes the last published run."""
    yield from _dead_feeds_in(stats, model, card, files)
    yield from _undecided_warnings(stats)
    yield from drift_warnings(stats, model, card, gates)

    rows, spend = stats.rows["accepted"] + stats.rows["rejected"], stats.spend.total()
    yield from _vendor_row_warnings(stats)
    if (rejected := stats.rows["rejected"]) > gates.max_reject_share * rows:
        yield f"{rejected:,} of {rows:,} rows were rejected, which is too few to stop the run. See rejects/."
    if unmatched := stats.rows["unmatched_responses"]:
        yield f"{unmatched:,} responses match no order in the ledger, and were passed over."
    if not stats.incoming:
        yield "The incoming table is empty."
    elif previous and previous.rows and abs(stats.incoming / previous.rows - 1) > gates.max_change:
        yield f"The volume is {stats.incoming:,} rows, against {previous.rows:,} in the run before."
    planned = spend - stats.explore["spend"]  # the model's expected spend leaves exploring out
    if rows >= FEWEST_FOR_DRIFT and planned / rows > (1 + gates.max_change) * model.policy.spend:
        expected = format_money(model.policy.spend)
        yield f"The spend is {format_money(planned / rows)} a record, and the model expects {expected}."
    elif previous and previous.spend:
        # Carried records' later rounds join the bill over the first nights, until it reaches what the model expects.
        usual = max(previous.spend, previous.rows * model.policy.spend * bool(stats.rows["carried"]))
        if spend > (1 + gates.max_change) * usual:
            yield f"The spend is {format_money(spend)}, against {format_money(previous.spend)} in the run before."


def _row_failures(stats: RunStats, gates: Gates) -> Iterator[str]:
    """Yields the lines of a message if too many rows were rejected."""
    rejected = stats.rows["rejected"]
    rows = rejected + stats.rows["accepted"]
    if not _passes(rejected, rows, gates.max_reject_share):
        yield (
            f"{rejected:,} of {rows:,} rows ({rejected / rows:.1%}) were rejected, and gates.max_reject_share "
            f"is {gates.max_reject_share:g}. Correct the data, or raise the gate. Most often:"
        )
        for (column, cause), count in stats.rejected_values.most_common(3):
            yield f"  {column}: {cause} ({count:,})" if column else f"  {cause} ({count:,})"


def _new_vendor_files(stats: RunStats, files: VendorFileNames) -> Iterator[tuple[str, RunStats]]:
    return with_sums((*files[number], own) for number, own in stats_by_file(stats.vendor_files).items())


def _vendor_failures(stats: RunStats, gates: Gates, files: VendorFileNames) -> Iterator[str]:
    """Yields a message for each of the first few new vendor files that have too many unreadable rows."""
    messages = (
        f"{count:,} of {rows:,} rows in {where} cannot be read, and gates.max_reject_share is "
        f"{gates.max_reject_share:g}. Correct them, or raise the gate. Most often: "
        f"{_top_faults_text(own.vendor_faults)}."
        for where, own in _new_vendor_files(stats, files)
        if not _passes(
            count := own.rows["rejected"], rows := count + own.rows["accepted"], gates.max_reject_share
        )
    )
    return islice(messages, _MOST_FILES_NAMED)


def _undecided_warnings(stats: RunStats) -> Iterator[str]:
    """Yields a warning for each cause that keeps records from a result until the user sends something."""
    if stats.unknown:
        yield (
            f"Up to {max(stats.unknown.values()):,} records lack {listing(sorted(stats.unknown))}, which nothing asked "
            "for when they or their data came. They get no result that needs it until it comes, in the incoming table "
            "or in a vendor's file."
        )
    if changed := stats.rows["changed_without_data"]:
        yield (
            f"{changed:,} final records came again with other values, and without their vendors' data, so they are "
            "incomplete. Send them with their vendor files. With keep_records, they would be scored from records/."
        )
    if uncorrected := stats.rows["uncorrected"]:
        yield (
            f"{uncorrected:,} incoming rows have a vendor's values that differ from its correction, so those "
            "values were not used. Correct them in the incoming table too or, if they are right, give them as a "
            "`--correction`."
        )
    if left := stats.rows["to_send_again"]:
        yield (
            f"{left:,} corrected records could not be scored again, as no run has kept their values. Send them again, "
            "with the correction and their other vendor files. They have the event `corrected` in ledger/."
        )


def _vendor_row_warnings(stats: RunStats) -> Iterator[str]:
    faults: Counter[str] = Counter()
    for fault, count in stats.vendor_faults.items():
        faults[without_cell_text(fault)] += count
    consequences = {
        "conflicting": "differ from an earlier answer, which stands unless they are given as a `--correction`",
        "unknown": "match no order of that product, and were passed over",
        "unreadable": f"cannot be read, so their orders stay open ({_top_faults_text(faults)})",
    }
    for (product, result), count in sorted(stats.vendor_rows.items()):
        if result in consequences:
            yield f"{product!r} sent rows that {consequences[result]}: {count:,} in all."


def _top_faults_text(faults: Counter[str]) -> str:
    return "; ".join(fault for fault, _ in faults.most_common(3))


def _missing_data(stats: RunStats, gates: Gates) -> Iterator[str]:
    """Yields a message if too much of the data that was bought is missing from the incoming table."""
    missing, total = stats.missing, stats.missing.total()
    shares = {product: count / (count + stats.hits[product]) for product, count in missing.items()}
    worst = max((shares[product] for product in missing if missing[product] >= _FEWEST_RECORDS), default=0)
    if worst > gates.max_missing_share or not _passes(
        total, total + stats.hits.total(), gates.max_missing_share
    ):
        worst_first = sorted(shares, key=shares.__getitem__)[::-1]
        products = ", ".join(f"{name!r} ({shares[name]:.0%})" for name in worst_first[:5])
        yield (
            f"Data that was bought is missing from the incoming table, for {total:,} orders: {products}. "
            f"Mend the join or the vendor file that supplies it, or raise gates.max_missing_share "
            f"(now {gates.max_missing_share:g}) to score without it. It will not be bought again."
        )


def _returned_without_data(stats: RunStats, gates: Gates) -> Iterator[str]:
    """Yields a message if too many of the night's rows are earlier customers who would buy their data again."""
    if not _passes(returned := stats.rows["returned"], stats.incoming, gates.max_missing_share):
        yield (
            f"{returned:,} of {stats.incoming:,} rows are records that return after a whole review period without the "
            f"data that they bought, and gates.max_missing_share is {gates.max_missing_share:g}. That looks like a "
            "broken join, and their data would be bought again. Mend the join. For a batch of renewals, set "
            "rules.PRODUCT.max_age_days, so that their old data counts as stale."
        )


def _dead_feeds_in(stats: RunStats, model: Model, card: ModelCard, files: VendorFileNames) -> Iterator[str]:
    """Yields the dead feeds of the first few new vendor files that have any, or else those of the whole night."""
    of_files = (
        message
        for where, own in _new_vendor_files(stats, files)
        for message in _dead_feeds(own, model, card, f" in {where}")
    )
    return iter(list(islice(of_files, _MOST_FILES_NAMED)) or _dead_feeds(stats, model, card))


def _dead_feeds(stats: RunStats, model: Model, card: ModelCard, where: str = "") -> Iterator[str]:
    """Yields a message for the columns that are improbably empty tonight, and one for each that changed its unit."""
    dead = []
    for column, span in bin_spans(model):
        bins, holders = model.history_bins[span], stats.holders[column.name]
        is_empty = holders >= _FEWEST_RECORDS and not stats.filled[column.name]
        if is_empty and (bins[EMPTY] / bins.sum()) ** holders < _BY_CHANCE:
            dead.append(column.name)
    if dead:
        yield (
            f"Dead feed{where}: {listing(dead)} had values in the history, and tonight none at all. "
            "Mend the feed; gates.dead_feeds=warn scores without it."
        )
    for name, factor in changes_of_scale(stats, model, card).items():
        times = float(f"{max(factor, 1 / factor):.2g}")
        yield (
            f"Dead feed{where}: {name!r} has changed its scale. Tonight's values are about {times:,g} times as "
            f"{'large' if factor > 1 else 'small'} as the history's. Send them in the history's unit, or train on "
            "history in the new one; gates.dead_feeds=warn scores them as they are."
        )
