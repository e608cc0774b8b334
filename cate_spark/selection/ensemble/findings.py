"""What a search found, by column name and in plain JSON types, for users and the report."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

from cate_spark.selection.ensemble.base_selectors import BASE_SELECTORS
from cate_spark.selection.ensemble.method import EnsembleOutcome, EnsembleSettings


class BaseSelector(TypedDict):
    columns: list[str]  # best first, where the selector ranks
    ranked: bool
    accuracy: float  # on the second sample


class Effect(TypedDict):
    value: float  # of the parameter that is varied
    fitness: float
    size: float  # columns kept, averaged over the draws of the samples


class GenerationSummary(TypedDict):
    best: float
    mean: float


class Findings(TypedDict):
    metric: str  # the unit of every accuracy and fitness here: "auc" or "accuracy"
    base_selectors: dict[str, BaseSelector]  # information_gain, pearson, mrmr, one_r, cfs
    all_columns_accuracy: float  # on the second sample
    psi: float
    tau: float
    theta: float
    fitness: float  # on the third sample; the search maximised it, so it flatters
    effects: dict[str, list[Effect]]  # "theta", "tau" and "psi", each varied alone, by rising value
    generations: list[GenerationSummary]  # empty after a greedy search
    scores: dict[str, float]  # the overall score of each column that some selector chose, best first
    kept: list[str]  # best first


def describe(outcome: EnsembleOutcome, names: Sequence[str], settings: EnsembleSettings) -> Findings:
    best, effects, generations = outcome.searched
    nominated = {column for subset in outcome.subsets for column in subset.columns}
    by_score = sorted(nominated, key=lambda column: (-outcome.scores[column], column))
    return Findings(
        metric=settings.panel.metric.__name__,
        base_selectors={
            name: BaseSelector(
                columns=[names[column] for column in subset.columns],
                ranked=subset.ranked,
                accuracy=float(accuracy),
            )
            for name, subset, accuracy in zip(
                BASE_SELECTORS, outcome.subsets, outcome.accuracies, strict=True
            )
        },
        all_columns_accuracy=outcome.all_columns,
        psi=best.parameters.psi,
        tau=best.parameters.tau,
        theta=best.parameters.theta,
        fitness=best.fitness,
        effects={
            name: [
                Effect(value=getattr(parameters, name), fitness=fitness, size=size)
                for parameters, fitness, size in trials
            ]
            for name, trials in effects.items()
        },
        generations=[GenerationSummary(best=each.best, mean=each.mean) for each in generations],
        scores={names[column]: float(outcome.scores[column]) for column in by_score},
        kept=[names[column] for column in outcome.kept],
    )
