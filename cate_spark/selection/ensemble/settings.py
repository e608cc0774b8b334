"""The two presets: what the authors published, and defaults that are lighter and select better."""

from __future__ import annotations

from dataclasses import dataclass, replace
from numbers import Integral

from cate_spark.errors import ConfigError, listing
from cate_spark.selection.ensemble.accuracy import LIGHT_PANEL, PUBLISHED_PANEL, Panel


@dataclass(frozen=True)
class EnsembleSettings:
    panel: Panel
    population: int
    generations: int
    most_draws: int  # of the three samples; a small table needs several before its fitness is steady
    most_rows_per_class: int | None  # in one draw
    balanced: bool  # OneR weighs the classes equally; else a rare class ties every column
    refit: bool  # the base selectors run again whenever a sample has served, and so end on all rows
    search: str = "genetic"  # or "greedy", the parameter-wise pass alone
    subset_size: int | None = None  # the base selectors' cut-off; None is twice the root of the table's width


PRESETS = {
    "default": EnsembleSettings(
        LIGHT_PANEL,
        population=20,
        generations=8,
        most_draws=6,
        most_rows_per_class=3000,
        balanced=True,
        refit=True,
    ),
    "published": EnsembleSettings(
        PUBLISHED_PANEL,
        population=50,
        generations=25,
        most_draws=1,
        most_rows_per_class=None,
        balanced=False,
        refit=False,
    ),
}
SEARCHES = ("genetic", "greedy")


def settings_for(preset: str, search: str, subset_size: int | None) -> EnsembleSettings:
    for name, value, known in (("preset", preset, tuple(PRESETS)), ("search", search, SEARCHES)):
        if value not in known:
            raise ConfigError(f"The ensemble has no {name} {value!r}. Choose one of {listing(known)}.")
    if subset_size is not None and not (isinstance(subset_size, Integral) and subset_size >= 1):
        raise ConfigError(
            f"The ensemble's subset_size must be a whole number from 1 up, not {subset_size!r}."
        )
    return replace(PRESETS[preset], search=search, subset_size=subset_size)
