"""The whole method: base selectors on one sample, their accuracy on a second, the search on a third."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cate_spark.selection.ensemble import search
from cate_spark.selection.ensemble.accuracy import SubsetScorer
from cate_spark.selection.ensemble.base_selectors import BASE_SELECTORS, Subset, top
from cate_spark.selection.ensemble.samples import draw_samples
from cate_spark.selection.ensemble.settings import EnsembleSettings
from cate_spark.selection.ensemble.table import SelectionTable
from cate_spark.selection.ensemble.vote import Parameters, Vote


@dataclass(frozen=True)
class EnsembleOutcome:
    subsets: list[Subset]  # in the order of BASE_SELECTORS
    accuracies: np.ndarray
    all_columns: float
    searched: search.Result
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
) -> search.Result:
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
