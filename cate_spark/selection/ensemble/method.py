"""The ensemble feature selection of Gangavarapu and Patil (2019): `run_ensemble`, its two presets, and its results.

A draw assigns the rows to three disjoint samples. Five base selectors (filters) choose columns on the first, and their
subsets are scored on the second. The selectors then vote on the columns. The vote's parameters ψ, τ and θ (see
`EnsembleFindings`) are tuned for fitness: the held-out score of the winning columns on the third sample.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import NamedTuple, TypedDict

import numpy as np

from cate_spark.errors import ConfigError, listing
from cate_spark.selection.ensemble import search
from cate_spark.selection.ensemble.accuracy import (
    LIGHT_PANEL,
    PUBLISHED_PANEL,
    ClassifierPanel,
    SubsetScorer,
    stratified_parts,
)
from cate_spark.selection.ensemble.base_selectors import BASE_SELECTORS, ColumnSubset, SelectionTable, top
from cate_spark.selection.ensemble.search import Vote, VoteParameters

_SEARCHES = ("genetic", "greedy")
_STEADY_ROWS = 2000  # a fitness measured on this many rows needs no further draw


@dataclass(frozen=True)
class EnsembleSettings:
    """The settings of a run. The preset `published` follows the paper, and `default` is faster and selects better."""

    panel: ClassifierPanel  # the classifiers that score a subset of columns
    population: int  # of the genetic search
    generations: int
    most_draws: int  # a small table needs several draws before its fitness is steady
    most_rows_per_class: int | None  # in one draw
    balanced: bool  # whether the OneR selector weighs classes equally; if not, a rare class ties all columns
    refit: bool  # rerun the base selectors on the first two samples for tuning, and on all rows at the end
    search: str = "genetic"  # or "greedy", which only tunes one parameter at a time
    subset_size: int | None = None  # the most columns per base selector; None is 2 * sqrt(columns)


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


def settings_for(preset: str, search: str, subset_size: int | None) -> EnsembleSettings:
    """Returns a preset with this search and subset size. Raises ConfigError if any of them is invalid."""
    for name, value, known in (("preset", preset, tuple(PRESETS)), ("search", search, _SEARCHES)):
        if value not in known:
            raise ConfigError(f"The ensemble has no {name} {value!r}. Choose one of {listing(known)}.")
    if subset_size is not None and not (isinstance(subset_size, Integral) and subset_size >= 1):
        raise ConfigError(
            f"The ensemble's subset_size must be a whole number from 1 up, not {subset_size!r}."
        )
    return replace(PRESETS[preset], search=search, subset_size=subset_size)


class _SubsetFindings(TypedDict):
    columns: list[str]  # best first, where the selector ranks
    ranked: bool
    accuracy: float  # on the second sample


class _Effect(TypedDict):
    value: float  # of the parameter that is varied
    fitness: float
    size: float  # columns kept, averaged over the draws of the samples


class EnsembleFindings(TypedDict):
    """What a run found, by column name and in plain JSON types, for users and the report."""

    metric: str  # the unit of every accuracy and fitness here: "auc" or "accuracy"
    base_selectors: dict[str, _SubsetFindings]  # information_gain, pearson, mrmr, one_r, cfs
    all_columns_accuracy: float  # on the second sample
    psi: float  # divides the weight of a selector that does worse than all columns together
    tau: float  # multiplies the votes against columns by a selector that does better
    theta: float  # the overall score that a column must exceed
    fitness: float  # on the third sample; the search maximised it, so it is optimistic
    effects: dict[str, list[_Effect]]  # "theta", "tau" and "psi", each varied alone, by rising value
    generations: list[search.Generation]  # empty after a greedy search
    scores: dict[str, float]  # the overall score of each column that some selector chose, best first
    kept: list[str]  # best first


class EnsembleOutcome(NamedTuple):
    scores: np.ndarray  # each column's overall score in the vote
    kept: tuple[int, ...]  # the positions of the selected columns, best first
    findings: EnsembleFindings


def run_ensemble(
    values: np.ndarray,
    names: Sequence[str],
    labels: np.ndarray,
    settings: EnsembleSettings,
    seed: int,
    free: np.ndarray | None = None,
    n_jobs: int | None = None,
) -> EnsembleOutcome:
    """Returns the columns selected from `values`. Labels count from 0. Each subset is scored with the `free` data."""
    rng = np.random.default_rng(seed)
    width = values.shape[1]
    numbers = settings.panel.scale(values)
    free_numbers = settings.panel.scale(free) if free is not None and free.size else numbers[:, :0]
    draws = draw_samples(labels, settings.most_draws, settings.most_rows_per_class, rng)

    def scorer(splits: Sequence[tuple[np.ndarray, np.ndarray]]) -> SubsetScorer:
        return SubsetScorer(settings.panel, numbers, free_numbers, labels, splits, seed, n_jobs)

    def select_on(rows: np.ndarray | slice) -> list[ColumnSubset]:
        table = SelectionTable(values[rows], labels[rows], settings.balanced)
        size = settings.subset_size or math.ceil(2 * math.sqrt(width))
        return [select(table, size) for select in BASE_SELECTORS.values()]

    selections = [select_on(draw.selection) for draw in draws]
    on_second = scorer([(draw.selection, draw.scoring) for draw in draws])
    by_selector = [[each.columns for each in subsets] for subsets in zip(*selections, strict=True)]
    accuracies = on_second.scores(by_selector)
    all_columns = float(on_second.scores([[range(width)] * len(draws)])[0])

    splits = [(np.concatenate([draw.selection, draw.scoring]), draw.fitness) for draw in draws]
    if settings.refit:
        selections = [select_on(earlier) for earlier, _ in splits]
    votes = [Vote(subsets, accuracies, all_columns, width) for subsets in selections]
    best, effects, generations = _search(votes, scorer(splits), settings, rng)

    # More rows shift the scores but not the best size much, so the final vote keeps the size that θ gave.
    subsets = select_on(slice(None)) if settings.refit else selections[0]
    scores = Vote(subsets, accuracies, all_columns, width).scores(best.parameters)
    nominated = {column for subset in subsets for column in subset.columns}
    by_score = sorted(nominated, key=lambda column: (-scores[column], column))
    kept = top(scores, min(max(math.ceil(best.size), 1), len(nominated)))

    findings = EnsembleFindings(
        metric=settings.panel.metric.__name__,
        base_selectors={
            name: {"columns": [names[each] for each in columns], "ranked": ranked, "accuracy": float(score)}
            for name, (columns, ranked), score in zip(BASE_SELECTORS, subsets, accuracies, strict=True)
        },
        all_columns_accuracy=all_columns,
        psi=best.parameters.psi,
        tau=best.parameters.tau,
        theta=best.parameters.theta,
        fitness=best.fitness,
        effects={
            name: [_Effect(value=getattr(t.parameters, name), fitness=t.fitness, size=t.size) for t in trials]
            for name, trials in effects.items()
        },
        generations=generations,
        scores={names[column]: float(scores[column]) for column in by_score},
        kept=[names[column] for column in kept],
    )
    return EnsembleOutcome(scores, kept, findings)


def _search(
    votes: Sequence[Vote], scorer: SubsetScorer, settings: EnsembleSettings, rng: np.random.Generator
) -> search.SearchResult:
    """Returns the result of tuning ψ, τ and θ so that the votes, one for each draw, keep the fittest columns."""

    def evaluate(genomes: Sequence[VoteParameters]) -> list[search.Trial]:
        kept = [[vote.kept(genome) for vote in votes] for genome in genomes]
        sizes = [float(np.mean([len(subset) for subset in each])) for each in kept]
        return list(map(search.Trial, genomes, scorer.scores(kept).tolist(), sizes))

    def thresholds(parameters: VoteParameters) -> np.ndarray:
        ranked = np.mean([np.sort(vote.scores(parameters)) for vote in votes], axis=0)
        return np.unique(ranked)[::-1] - 1e-9

    greedy = search.greedy(evaluate, VoteParameters())
    if settings.search == "greedy":
        return greedy
    return search.genetic(
        evaluate, thresholds, greedy.best.parameters, settings.population, settings.generations, rng
    )


def can_be_sampled(labels: np.ndarray) -> bool:
    """Returns whether each of three samples would hold two classes."""
    return int(np.count_nonzero(np.bincount(labels) >= 3)) >= 2


class _Samples(NamedTuple):
    """The row numbers of one draw's three samples."""

    selection: np.ndarray  # S1 runs the base selectors
    scoring: np.ndarray  # S2 ranks their subsets
    fitness: np.ndarray  # S3 judges the vote


def draw_samples(
    labels: np.ndarray, most_draws: int, most_rows_per_class: int | None, rng: np.random.Generator
) -> list[_Samples]:
    """Returns enough draws to keep the fitness's noise low. Each three-way split gives three, by rotating its parts."""
    draws: list[_Samples] = []
    while len(draws) < most_draws:
        a, b, c = stratified_parts(labels, 3, rng, most_rows_per_class)
        draws += [_Samples(a, b, c), _Samples(b, c, a), _Samples(c, a, b)]
    rarest = np.bincount(labels).min()
    balanced_rows = 2 * rarest / 3  # the noise of a fitness comes from its rarest class
    return draws[: min(most_draws, math.ceil(_STEADY_ROWS / balanced_rows))]
