"""The checks that can refuse a nightly run, the warnings that it gives, and its measures of drift.

Before scoring, the checks ask whether the model can run under tonight's config. After it, and before anything is
published, the gates read the run's statistics for rejected rows, missing data and dead feeds (columns gone empty or
rescaled). Drift is how tonight's records differ from the training history, in each column's values and in each
product's rate of no-hits (purchases for which the vendor had no data). A baseline is a histogram of every column, over
the whole history or over the records for which the model would buy data. A FREE column is one that needs no purchase.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.config.money import UNIT, format_money
from cate_spark.config.names import name_key
from cate_spark.config.operations import Gates, Operations
from cate_spark.config.spec import EXPLORED, KEPT_COLUMNS, RUN_COLUMNS, Spec
from cate_spark.data.column import EMPTY, FREE, Column, products_of
from cate_spark.data.prices import Prices
from cate_spark.data.privacy import without_cell_text
from cate_spark.errors import ConfigError, DataError, listing
from cate_spark.ledger.answers import RESULTS
from cate_spark.ledger.commits import Commit
from cate_spark.model.card import ModelCard
from cate_spark.model.model import Model
from cate_spark.model.target import target_for
from cate_spark.nightly.scale import scale_factor, sizes_by_column
from cate_spark.nightly.stats import RunStats

FEWEST_FOR_DRIFT = 100
_MIXING_STEPS = 30
_NO_HIT_MARGIN = 0.05  # by which a no-hit rate must differ from history's, beyond sampling error
_STANDARD_ERRORS = 4
_MOST_PER_RECORD = 4 * 10**12 * UNIT
_FEWEST_RECORDS = 20  # a column or a product needs this many records to be judged
_BY_CHANCE = 1e-6
_MANY_RESPELLED = 10

log = logging.getLogger(__name__)


def require_exact_bills(spec: Spec) -> None:
    """Raises DataError if one record's bill could overflow the 64 bits in which it is summed."""
    total = sum(max(product.prices) for product in spec.orderable) + sum(spec.fees.values())
    if total >= _MOST_PER_RECORD:
        raise DataError(
            f"The model's prices and fees add up to {format_money(total)}, and must stay below "
            f"{format_money(_MOST_PER_RECORD)}. State them in a larger unit, and run `replan`."
        )


def check_operations(spec: Spec, operations: Operations) -> None:
    """Raises ConfigError if `explore`, `carry_open` or `keep_records` is set and cannot be used with this model."""
    prices, everything = Prices.of(spec), range(len(spec.products))
    if operations.explore and operations.explore.share and not prices.allows(everything):
        raise ConfigError(
            f"explore: an explored record buys every product, for {format_money(prices.cost(everything))}, "
            "and the model's per-record limits do not allow that. Raise or remove budget.per_record and "
            "budget.max_products, and run `replan`. Use budget.average to hold the spend down."
        )
    if operations.orders.carry_open:
        check_merging(spec, "orders.carry_open")
    if operations.keep_records and not spec.id:
        raise ConfigError("keep_records needs a model with an `id`, by which outcomes can later be joined.")
    taken = {name_key(spec.id_column)} & {EXPLORED} if operations.explore else set()
    if operations.keep_records:
        kept = {*spec.named_columns} - {spec.random_sample}
        taken = set(map(name_key, kept)) & {*KEPT_COLUMNS, *RUN_COLUMNS}
    if taken:
        raise ConfigError(
            f"The column {min(taken)!r} has the name of one that explore or keep_records adds. Rename it."
        )


def check_merging(spec: Spec, what: str) -> None:
    """Raises ConfigError if the model cannot merge a record's data from several sources, as feature `what` needs."""
    if not spec.id:
        raise ConfigError(
            f"{what} needs a model with an `id`, by which a record is followed from night to night."
        )
    statuses = spec.marker_columns("status")
    if taken := [each.name for number, each in enumerate(spec.orderable) if number not in statuses]:
        raise ConfigError(
            f"{what} needs the name '{taken[0]}_status', which an input has. Rename the product."
        )


def require_ledger(spec: Spec, operations: Operations, is_first_night: bool) -> None:
    """Raises ConfigError if a model with no id column has run before, as it would order for the same records again."""
    if not (spec.id or is_first_night) and operations.orders.ledger:
        raise ConfigError(
            "This output folder has an earlier run, and the model has no `id`, so whatever that run ordered would be "
            "ordered again. Set `id` in the config and run `replan`. If every night brings only new records, set "
            "`orders.ledger: false`."
        )


def enforce_gates(stats: RunStats, model: Model, gates: Gates, card: ModelCard) -> None:
    """Raises DataError, with every reason, if the night's statistics fail a gate."""
    failures = [*_row_failures(stats, gates), *_missing_data(stats, gates), *_vendor_failures(stats, gates)]
    if gates.dead_feeds == "fail":
        failures += _dead_feeds(stats, model, card)
    if failures:
        raise DataError("\n".join([*failures, "Nothing was ordered or published."]))


def check_respelled_ids(stats: RunStats, allowed: bool) -> Iterator[str]:
    """Raises DataError if many new ids look like respellings of known ids (7 for 007). Yields a warning if few do."""
    if not (alike := dict(sorted(stats.respelled.keys()))):
        return
    examples = ", ".join(f"{new!r} for {old!r}" for new, old in list(alike.items())[:3])
    found = (
        f"{len(alike):,} of {len(stats.new_keys):,} new ids that were checked look like another spelling of an "
        "id in the ledger"
    )
    sampled = len(stats.new_keys)
    estimate = len(alike) * max(1, stats.rows["first_orders"] / sampled)
    if not allowed and len(alike) > 1 and estimate >= min(_MANY_RESPELLED, sampled / 2):
        raise DataError(
            f"{found}: {examples}. Their data would be bought again, so nothing was ordered or published. "
            "Export the ids as on earlier nights, or give --allow-similar-ids if these really are other records."
        )
    log.warning("Ids that look respelled: %s.", examples)  # the manifest and the page hold no ids
    yield f"{found}. They were scored as other records."


def warnings(
    stats: RunStats, model: Model, card: ModelCard, gates: Gates, previous: Commit | None
) -> Iterator[str]:
    """Yields the warnings on a night that has passed its gates. `previous` describes the last published run."""
    yield from _dead_feeds(stats, model, card)
    yield from drift_warnings(stats, model, card, gates)

    rows, spend = stats.rows["accepted"] + stats.rows["rejected"], stats.spend.total()
    yield from _vendor_row_warnings(stats)
    if unmatched := stats.rows["unmatched_responses"]:
        yield f"{unmatched:,} responses match no order in the ledger, and were passed over."
    if not stats.incoming:
        yield "The incoming table is empty."
    elif previous and previous.rows and abs(stats.incoming / previous.rows - 1) > gates.max_change:
        yield f"The volume is {stats.incoming:,} rows, against {previous.rows:,} in the run before."
    if rows >= FEWEST_FOR_DRIFT and spend / rows > (1 + gates.max_change) * model.policy.spend:
        expected = format_money(model.policy.spend)
        yield f"The spend is {format_money(spend / rows)} a record, and the model expects {expected}."
    elif previous and previous.spend and spend > (1 + gates.max_change) * previous.spend:
        yield f"The spend is {format_money(spend)}, against {format_money(previous.spend)} in the run before."


def _row_failures(stats: RunStats, gates: Gates) -> Iterator[str]:
    """Yields the lines of a message if too many rows were rejected."""
    rejected = stats.rows["rejected"]
    rows = rejected + stats.rows["accepted"]
    if rejected and rejected / rows > gates.max_reject_share:
        yield (
            f"{rejected:,} of {rows:,} rows ({rejected / rows:.1%}) were rejected, and gates.max_reject_share "
            f"is {gates.max_reject_share:g}. Correct the data, or raise the gate. Most often:"
        )
        for (column, cause), count in stats.rejected_values.most_common(3):
            yield f"  {column}: {cause} ({count:,})" if column else f"  {cause} ({count:,})"


def _vendor_failures(stats: RunStats, gates: Gates) -> Iterator[str]:
    """Yields a message for each product whose vendor files have too many unreadable rows."""
    for (product, result), count in stats.vendor_rows.items():
        rows = sum(stats.vendor_rows[product, each] for each in RESULTS)
        if result == "unreadable" and count / rows > gates.max_reject_share:
            yield (
                f"{count:,} of {rows:,} rows in the vendor files of {product!r} cannot be read, and "
                f"gates.max_reject_share is {gates.max_reject_share:g}. Correct them, or raise the gate. "
                f"Most often: {_top_faults_text(stats.vendor_faults)}."
            )


def _vendor_row_warnings(stats: RunStats) -> Iterator[str]:
    faults: Counter[str] = Counter()
    for fault, count in stats.vendor_faults.items():
        faults[without_cell_text(fault)] += count
    consequences = {
        "conflicting": "differ from an earlier answer, which stands",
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
    missing = {product: count for (product, action), count in stats.lines.items() if action == "missing"}
    total = sum(missing.values())
    overall = total / max(total + stats.hits.total(), 1)
    shares = {product: count / (count + stats.hits[product]) for product, count in missing.items()}
    worst = max([overall, *(shares[product] for product in missing if missing[product] >= _FEWEST_RECORDS)])
    if worst > gates.max_missing_share:
        worst_first = sorted(shares, key=shares.__getitem__)[::-1]
        products = ", ".join(f"{name!r} ({shares[name]:.0%})" for name in worst_first[:5])
        yield (
            f"Data that was bought is missing from the incoming table, for {total:,} orders: {products}. "
            f"Mend the join or the vendor file that supplies it, or raise gates.max_missing_share "
            f"(now {gates.max_missing_share:g}) to score without it. It will not be bought again."
        )


def _dead_feeds(stats: RunStats, model: Model, card: ModelCard) -> Iterator[str]:
    """Yields a message for the columns that are improbably empty tonight, and one for each that changed its unit."""
    dead = []
    for column, span in bin_spans(model):
        bins, holders = model.history_bins[span], stats.holders[column.name]
        is_empty = holders >= _FEWEST_RECORDS and not stats.filled[column.name]
        if is_empty and (bins[EMPTY] / bins.sum()) ** holders < _BY_CHANCE:
            dead.append(column.name)
    if dead:
        yield (
            f"Dead feed: {listing(dead)} had values in the history, and tonight none at all. "
            "Mend the feed; gates.dead_feeds=warn scores without it."
        )
    for name, factor in changes_of_scale(stats, model, card).items():
        times = float(f"{max(factor, 1 / factor):.2g}")
        yield (
            f"Dead feed: {name!r} has changed its scale. Tonight's values are about {times:,g} times as "
            f"{'large' if factor > 1 else 'small'} as the history's. Send them in the history's unit, or train on "
            "history in the new one; gates.dead_feeds=warn scores them as they are."
        )


def drift_warnings(stats: RunStats, model: Model, card: ModelCard, gates: Gates) -> Iterator[str]:
    """Yields a warning for the columns that have drifted, and one for each product with an unusual no-hit rate."""
    if drifted := [name for name, index in drift(stats, model, card).items() if index > gates.max_drift]:
        yield f"Drift from the history is above a PSI of {gates.max_drift:g} in {listing(drifted)}."
    for product in products_of(model.encoder.columns):
        name, usual = model.spec.products[product].name, model.no_hit_rates[product]
        no_hits, holders = stats.no_hits[name], stats.answered[name]
        if no_hits and not usual:
            outcome = target_for(model.spec).unfamiliar_no_hit_notice
            yield f"{name!r} has no-hits tonight ({no_hits:,} of {holders:,}), and too few in history. {outcome}"
        elif holders >= FEWEST_FOR_DRIFT:
            rate, rates = no_hits / holders, _no_hit_rates(model, card, product)
            nearest = float(np.clip(rate, min(rates), max(rates)))
            standard_error = np.sqrt(nearest * (1 - nearest) / holders)
            if abs(rate - nearest) > _NO_HIT_MARGIN + _STANDARD_ERRORS * standard_error:
                yield f"The no-hit rate of {name!r} is {rate:.1%}, against {nearest:.1%} in the history."


def drift(stats: RunStats, model: Model, card: ModelCard) -> dict[str, float]:
    """Returns each column's population stability index (PSI) among the records that have its data, highest first.

    Records that buy a product, or that return on a later night with bought data, are not a random sample of history.
    So tonight is compared with the closest mixture of the baselines. A column with too few records is left out.
    """
    tonight, indices = _tonights_histogram(stats, model), {}
    baselines = _baselines(model, card)
    for column, span in bin_spans(model):
        counts, usual = tonight[span], baselines[:, span].astype(float)
        if column.product != FREE:
            counts[EMPTY] = max(0, counts[EMPTY] - stats.no_hits[model.spec.products[column.product].name])
            usual[:, EMPTY] -= _no_hits(model, baselines, column.product)
        elif not stats.hits.total():  # no record has returned with bought data
            usual = usual[:1]
        if counts.sum() >= FEWEST_FOR_DRIFT and len(usual := usual[usual.any(axis=1)]):
            indices[column.name] = min(_psi(counts, each) for each in (*usual, _closest_mix(counts, usual)))
    return dict(sorted(indices.items(), key=lambda item: -item[1]))


def changes_of_scale(stats: RunStats, model: Model, card: ModelCard) -> dict[str, float]:
    """Returns the columns that have changed their unit, each with the factor from history's values to tonight's."""
    sizes, tonight, factors = sizes_by_column(stats.sizes), _tonights_histogram(stats, model), {}
    baselines = _baselines(model, card)
    for place, (column, span) in enumerate(bin_spans(model)):
        is_cross_section = column.product == FREE and not stats.answered.total()
        usual = baselines[:1, span] if is_cross_section else baselines[:, span]
        if place in sizes and (factor := scale_factor(column, sizes[place], tonight[span], usual)):
            factors[column.name] = factor
    return factors


def bin_spans(model: Model) -> Iterator[tuple[Column, slice]]:
    """Yields each column with the slice that its bins take up in a histogram of all columns."""
    start = 0
    for column in model.encoder.columns:
        yield column, slice(start, start + column.coarse_bins)
        start += column.coarse_bins


def _psi(counts: Floats, baseline: Floats) -> float:
    """Returns the PSI less what sampling alone would give. It is finite even with empty bins."""
    used = (counts + baseline) > 0
    shares, expected = ((bins[used] + 0.5) / (bins[used] + 0.5).sum() for bins in (counts, baseline))
    by_chance = (used.sum() - 1) * (1 / counts.sum() + 1 / baseline.sum())
    return max(0.0, float(((shares - expected) * np.log(shares / expected)).sum() - by_chance))


def _tonights_histogram(stats: RunStats, model: Model) -> Floats:
    return np.array([stats.bins[index] for index in range(len(model.history_bins))], float)


def _baselines(model: Model, card: ModelCard) -> Ints:
    """Returns [baseline, bin] counts: history, each column's buyers, and each buying round's records and buyers."""
    return np.array([model.history_bins, card.buyer_bins, *card.night_bins])


def _no_hits(model: Model, baselines: Ints, product: int) -> Ints:
    """Returns the product's no-hits in each baseline, counted as the empty cells of its least empty column."""
    spans = (span for column, span in bin_spans(model) if column.product == product)
    return np.min([baselines[:, span][:, EMPTY] for span in spans], axis=0)


def _no_hit_rates(model: Model, card: ModelCard, product: int) -> list[float]:
    """Returns the product's no-hit rate in the history, and then in each of the other baselines that has its data."""
    baselines = _baselines(model, card)[1:]
    span = next(span for column, span in bin_spans(model) if column.product == product)
    holders = baselines[:, span].sum(axis=1)
    rates = _no_hits(model, baselines, product)[holders > 0] / holders[holders > 0]
    return [float(model.no_hit_rates[product]), *rates.tolist()]


def _closest_mix(counts: Floats, baselines: Floats) -> Floats:
    """Returns the mixture of baselines that best fits the counts (by EM), scaled to the baselines' mean total."""
    shares = (baselines + 0.5) / (baselines + 0.5).sum(axis=1, keepdims=True)
    weights = np.full(len(shares), 1 / len(shares))
    for _ in range(_MIXING_STEPS):
        weights *= shares @ (counts / (weights @ shares)) / counts.sum()
    sizes = baselines.sum(axis=1)
    return (weights / sizes) @ baselines * (weights @ sizes)
