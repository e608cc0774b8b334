"""The checks that a rating plan, as it was read, gives past records the premiums that its owner means.

A report is a product (paid data), and a no-hit is a report that came back with no data.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cate_spark.arrays import Floats
from cate_spark.config.operations import Gates
from cate_spark.data.encoder import EncodedBatch, Encoder
from cate_spark.data.history import History
from cate_spark.errors import ConfigError, DataError, listing
from cate_spark.report.formats import percent
from cate_spark.targets.rating_plan.premiums import Rater
from cate_spark.training.bin_checks import OR_PROVE_IT, check_unit, check_values_are_covered, scored_columns

_LEAST_AMOUNT = (
    20  # a factor whose every level is above this holds amounts or percentages, and not relativities
)


def check_rating_plan(history: History, encoder: Encoder, gates: Gates) -> list[str]:
    """Raises, with advice, if the plan does not fit the history or the config. Otherwise returns any warnings."""
    rater, (batch, row_errors) = Rater.of(encoder), history.encode(encoder)[:2]
    columns = scored_columns(history, encoder, batch)
    for column in columns:
        check_values_are_covered(column, gates)
    # Past premiums can be compared only where the same reports stood behind them.
    is_full = ~row_errors.refused & batch.held[encoder.needed].all(axis=0)
    notes = _compare_with_column(
        history, np.where(is_full, rater.premiums(batch, batch.held), np.nan), batch, gates
    )
    if notes is None:
        _check_not_percentages(rater, [column.name for column in columns])
        for column in columns:
            check_unit(column)
    _check_cutoffs_are_reached(history, rater)
    return [*(notes or ()), *_no_hits_without_level(history, rater, batch)]


def _compare_with_column(
    history: History, ours: Floats, batch: EncodedBatch, gates: Gates
) -> list[str] | None:
    """Refuses a plan that `score_column` contradicts. Returns any warning, or None if there is nothing to compare."""
    if (theirs := batch.supplied_score) is None or not (compared := ~np.isnan(ours - theirs)).any():
        return None
    # The column may be rounded to whole units, or round half a cent the other way.
    differ = np.abs(ours - theirs) > (0.015 if (theirs[compared] % 1).any() else 0.505)
    if not differ.any():
        return []
    found = (
        f"The rating plan does not reproduce {history.spec.score_column!r} for {differ.sum():,} of "
        f"{compared.sum():,} rows."
    )
    if differ.sum() <= gates.max_reject_share * compared.sum():
        return [f"{found} The plan's premium counts for those."]
    pairs = (
        f"{own:.2f} for {other:.2f}" for own, other in zip(ours[differ][:3], theirs[differ][:3], strict=True)
    )
    low, high = np.quantile(theirs[differ] / ours[differ], [0.1, 0.9])
    advice = "Check the relativities, the ends of the ranges, incumbent.min_premium, and that no factor is left out."
    if high - low < 0.002 * high:
        advice = (
            f"The column is {(low + high) / 2:.4g} times the plan's premium, so check incumbent.base_rate."
        )
    raise DataError(f"{found} It gives {', '.join(pairs)}. {advice}")


def _check_not_percentages(rater: Rater, names: list[str]) -> None:
    """Refuses a plan in which two terms are large. One factor may hold the rates, if the base rate is 1."""
    large = [name for name, least in zip(names, rater.cheapest, strict=True) if least > _LEAST_AMOUNT]
    if len(large) + (rater.base_rate > _LEAST_AMOUNT) > 1:
        raise DataError(
            f"Every relativity of {listing(large)} in the rating plan is above {_LEAST_AMOUNT}, so they look like "
            "percentages or amounts. Write 1.25 for a surcharge of 25%, and set `decimal` if the file has decimal "
            f"commas. {OR_PROVE_IT}"
        )


def _check_cutoffs_are_reached(history: History, rater: Rater) -> None:
    """Refuses a cut-off that lies outside the premiums that the plan can give."""
    least, most = max(rater.base_rate * rater.cheapest.prod(), rater.min_premium), rater.highest_premium
    cutoffs = history.spec.bands.cutoffs if history.spec.bands else ()
    if outside := [cutoff for cutoff in cutoffs if not least < cutoff <= most]:
        raise ConfigError(
            f"bands.cutoffs: they cut the premium, and the rating plan can only give {least:,.2f} to {most:,.2f}, all "
            f"on one side of {outside[0]:g}. Correct the cut-off, or incumbent.base_rate."
        )


def _no_hits_without_level(history: History, rater: Rater, batch: EncodedBatch) -> Iterator[str]:
    """Yields a warning for each report whose no-hits the plan cannot rate."""
    for index, product in enumerate(history.spec.products):
        lacking = rater.columns[(rater.products == index) & np.isnan(rater.missing)]
        if len(lacking) and (share := batch.without_data[index].mean()):
            yield (
                f"{product.name!r} had no data for {percent(share)} of the history, and the rating plan has no level "
                f"`missing` for {listing(batch.columns[column].name for column in lacking)}. Such records are left "
                "out of training, and get no premium once the report is ordered. Add that level."
            )
