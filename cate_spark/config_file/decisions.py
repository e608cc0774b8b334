"""The checks of the keys that shape decisions, and the reading of an incumbent's points table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from cate_spark.config.money import format_money
from cate_spark.config.names import name_key
from cate_spark.config.operations import TextFormat
from cate_spark.config.spec import Bands, Incumbent, Reasons, Spec
from cate_spark.config_file.schema import SpecSettings
from cate_spark.data.prices import Prices
from cate_spark.errors import ConfigError, did_you_mean, listing
from cate_spark.model.target import target_for
from cate_spark.readers.points_table import read_points_table


def to_bands(settings: SpecSettings) -> Bands | None:
    if not settings.bands:
        return None
    labels, cutoffs = tuple(settings.bands.labels), tuple(settings.bands.cutoffs)
    if len(set(map(name_key, labels))) < len(labels):
        raise ConfigError(f"bands.labels: each must differ from the others (they are {listing(labels, 20)}).")
    if len(cutoffs) != len(labels) - 1:
        raise ConfigError(
            f"bands: there is one cut-off between each two labels, so {len(labels)} labels need {len(labels) - 1} "
            f"(there are {len(cutoffs)})."
        )
    if any(lower >= upper for lower, upper in pairwise(cutoffs)):
        raise ConfigError(
            f"bands.cutoffs: must rise (they are {listing(cutoffs, 20)}). List the labels from the lowest score up."
        )
    bands = Bands(labels, cutoffs)
    return _with_best(bands, settings.bands.best) if settings.bands.best else bands


def _with_best(bands: Bands, name: str) -> Bands:
    [best], first, last = band_labels("bands.best", [name], bands), bands.labels[0], bands.labels[-1]
    if best not in (first, last):
        raise ConfigError(f"bands.best: must be the first label or the last, {first!r} or {last!r}.")
    if bands.best_by_name not in (None, best):
        raise ConfigError(
            f"bands.best: is {best!r}, but the names of the bands say that {bands.best_by_name!r} is the best. "
            "Correct one or the other."
        )
    return replace(bands, best=best)


def to_incumbent(settings: SpecSettings, bands: Bands | None) -> Incumbent | None:
    if not settings.incumbent:
        return None
    given = settings.incumbent.given()
    if bands and isinstance(by_band := given.get("max_disagreement"), dict):
        labels = band_labels("incumbent.max_disagreement", list(by_band), bands)
        given["max_disagreement"] = dict.fromkeys(bands.labels, 0.0) | dict(
            zip(labels, by_band.values(), strict=True)
        )
    return Incumbent(**given)


def to_reasons(settings: SpecSettings, bands: Bands | None) -> Reasons | None:
    if not (given := settings.reasons):
        return None
    return Reasons(
        **given.given("top", "codes"), decisions=band_labels("reasons.for", given.decisions, bands)
    )


def band_labels(key: str, names: Sequence[str], bands: Bands | None) -> tuple[str, ...]:
    labels = {name_key(label): label for label in bands.labels} if bands else {}
    for name in names:
        if name_key(name) not in labels:
            hint = (
                did_you_mean(name, labels.values()) if bands else " Add `bands`, which names the decisions."
            )
            raise ConfigError(f"{key}: {name!r} is not one of bands.labels.{hint}")
    return tuple(labels[name_key(name)] for name in names)


def check_decisions(spec: Spec) -> None:
    target_for(spec).check_spec()
    prices = Prices.of(spec)
    if prices.reserved and not prices.allows(()):
        names = listing(spec.products[product].name for product in sorted(prices.reserved))
        raise ConfigError(
            f"budget: the per-record limits leave no room for the products that have required_for ({names}, "
            f"for {format_money(prices.cost(prices.reserved))}). Raise budget.per_record or budget.max_products."
        )


def check_direction(spec: Spec) -> None:
    """Refuses an incumbent whose reasons or reports would have to guess whether a high score is good."""
    if not (spec.incumbent and spec.bands) or spec.best_band:
        return
    for key in ("reasons", "audit_only", "label"):
        if getattr(spec, key):
            first, last = spec.bands.labels[0], spec.bands.labels[-1]
            raise ConfigError(
                f"bands.best: is needed with `{key}`, because the names of the bands do not show whether a high score "
                f"is good. Add `best: {first}` or `best: {last}` under `bands`."
            )


def with_points_table(spec: Spec, text: TextFormat) -> Spec:
    if not (spec.incumbent and spec.incumbent.scorecard):
        return spec
    points = read_points_table(spec.incumbent.scorecard, text, spec.special_values)
    return replace(spec, incumbent=replace(spec.incumbent, points=points))
