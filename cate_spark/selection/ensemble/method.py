"""The whole method: base selectors on one sample, their accuracy on a second, the search on a third.

The two presets: what the authors published, and defaults that are lighter and select better.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from cate_spark.errors import ConfigError, listing
from cate_spark.selection.ensemble import search
from cate_spark.selection.ensemble.accuracy import LIGHT_PANEL, PUBLISHED_PANEL, Panel, SubsetScorer
from cate_spark.selection.ensemble.base_selectors import BASE_SELECTORS, Subset, top
from cate_spark.selection.ensemble.search import Parameters, Vote
from cate_spark.selection.ensemble.table import SelectionTable, draw_samples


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


@dataclass(frozen=True)
class EnsembleOutcome:
    subsets: list[Subset]  # in the order of BASE_SELECTORS
    accuracies: np.ndarray
    all_columns: float
    searched: search.SearchResult
    scores: np.ndarray
    kept: tuple[int, ...]  # best first


def run_ensemble(
    values: np.ndarray,
    labels: np.ndarray,
    settings: EnsembleSettings,
    seed: int,
    free: np.ndarray | None = None,
    n_jobs: int | None = None,
) -> EnsembleOutcome:
    """Choose among the columns of `values`. Labels count from 0, and the classifiers always see `free`."""
    rng = np.random.default_rng(seed)
    width = values.shape[1]
    numbers = settings.panel.scale(values)
    given = settings.panel.scale(free) if free is not None and free.size else numbers[:, :0]
    draws = draw_samples(labels, settings.most_draws, settings.most_rows_per_class, rng)

    def scorer(splits: Sequence[tuple[np.ndarray, np.ndarray]]) -> SubsetScorer:
        return SubsetScorer(settings.panel, numbers, given, labels, splits, seed, n_jobs)

    def select_on(rows: np.ndarray | slice) -> list[Subset]:
        return _base_subsets(values[rows], labels[rows], settings)

    selections = [select_on(draw.selection) for draw in draws]
    on_second = scorer([(draw.selection, draw.scoring) for draw in draws])
    accuracies = on_second.scores(
        [[each.columns for each in subsets] for subsets in zip(*selections, strict=True)]
    )
    all_columns = float(on_second.scores([[range(width)] * len(draws)])[0])

    splits = [(np.concatenate([draw.selection, draw.scoring]), draw.fitness) for draw in draws]
    if settings.refit:
        selections = [select_on(earlier) for earlier, _ in splits]
    votes = [Vote(subsets, accuracies, all_columns, width) for subsets in selections]
    searched = _search(votes, scorer(splits), settings, rng)

    # More rows shift the scores but not the best size much, so the final vote keeps the size that θ gave.
    subsets = select_on(slice(None)) if settings.refit else selections[0]
    scores = Vote(subsets, accuracies, all_columns, width).scores(searched.best.parameters)
    nominated = len({column for subset in subsets for column in subset.columns})
    kept = top(scores, min(max(math.ceil(searched.best.size), 1), nominated))
    return EnsembleOutcome(subsets, accuracies, all_columns, searched, scores, kept)


def _base_subsets(values: np.ndarray, labels: np.ndarray, settings: EnsembleSettings) -> list[Subset]:
    table = SelectionTable(values, labels, settings.balanced)
    size = settings.subset_size or math.ceil(2 * math.sqrt(values.shape[1]))
    return [select(table, size) for select in BASE_SELECTORS.values()]


def _search(
    votes: Sequence[Vote], scorer: SubsetScorer, settings: EnsembleSettings, rng: np.random.Generator
) -> search.SearchResult:
    def evaluate(genomes: Sequence[Parameters]) -> list[search.Trial]:
        kept = [[vote.kept(genome) for vote in votes] for genome in genomes]
        sizes = [float(np.mean([len(subset) for subset in each])) for each in kept]
        return list(map(search.Trial, genomes, scorer.scores(kept).tolist(), sizes))

    def thresholds(parameters: Parameters) -> np.ndarray:
        ranked = np.mean([np.sort(vote.scores(parameters)) for vote in votes], axis=0)
        return np.unique(ranked)[::-1] - 1e-9

    greedy = search.greedy(evaluate)
    if settings.search == "greedy":
        return greedy
    return search.genetic(
        evaluate, thresholds, greedy.best.parameters, settings.population, settings.generations, rng
    )
