"""A weighted vote of several feature selectors on the columns, and greedy and genetic searches for its parameters.

A column's overall score is the sum, over the selectors, of featScore (how highly the selector ranks the column) times
accScore (how accurate it is), as in Gangavarapu and Patil (2019). The columns that score above a threshold are kept.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np
from scipy.stats import rankdata

from cate_spark.selection.ensemble.base_selectors import ColumnSubset

_PSI_RANGE = (1.0, 10.0)
_TAU_RANGE = (1.0, 25.0)
_CROSSOVER = 0.6  # the chance for each child
_MUTATION = 0.1  # the chance for each parameter
_GREEDY_GRIDS = {
    "theta": (0.0, 0.2, 0.4, 0.6, 0.8, 1.0),
    "tau": (1.0, 2.0, 4.0, 6.0, 8.0, 10.0),
    "psi": (1.0, 1.1, 1.2, 1.3, 1.4, 1.5),
}


class VoteParameters(NamedTuple):
    """The vote's parameters ψ, τ and θ. The genetic search calls one setting of them a genome."""

    psi: float = 1.0  # divides a selector's accScore if its subset does worse than using every column
    tau: float = 1.0  # multiplies a selector's negative featScores if its subset beats using every column
    theta: float = 0.0  # the overall score that a column must exceed


class Vote:
    """The selectors' vote on `width` columns. It takes each subset's accuracy, and the accuracy with `all_columns`."""

    def __init__(
        self, subsets: Sequence[ColumnSubset], accuracies: np.ndarray, all_columns: float, width: int
    ) -> None:
        self._feat_scores = np.array([feat_scores(subset, width) for subset in subsets])
        self._acc_scores = acc_scores(accuracies)
        self._worse = accuracies < all_columns
        self._objections = (accuracies > all_columns)[:, None] & (self._feat_scores < 0)
        self._nominated = (self._feat_scores > 0).any(axis=0)

    def scores(self, parameters: VoteParameters) -> np.ndarray:
        """Returns each column's overall score, rounded so that equal sums compare equal."""
        weights = np.where(self._worse, self._acc_scores / parameters.psi, self._acc_scores)
        opinions = np.where(self._objections, self._feat_scores * parameters.tau, self._feat_scores)
        return (weights @ opinions).round(12)

    def kept(self, parameters: VoteParameters) -> tuple[int, ...]:
        """Returns the columns that score above θ, but never one that no selector chose."""
        return tuple(np.flatnonzero(self._nominated & (self.scores(parameters) > parameters.theta)).tolist())


def feat_scores(subset: ColumnSubset, width: int) -> np.ndarray:
    """Returns one selector's featScore for every column: up to 1 by rank if it was chosen, and negative if not."""
    size = len(subset.columns)
    scores = np.full(width, -1 / size)
    scores[list(subset.columns)] = np.arange(size, 0, -1) / size if subset.ranked else 1 / size
    return scores


def acc_scores(accuracies: np.ndarray) -> np.ndarray:
    """Returns each selector's accScore, its rank by accuracy: 1/n for the worst, 1 for the best. Ties round up."""
    return rankdata(accuracies, method="max") / len(accuracies)


class Trial(NamedTuple):
    """One setting of the parameters, with the held-out score (the fitness) of the columns that it keeps."""

    parameters: VoteParameters
    fitness: float
    size: float  # columns kept, averaged over the random splits of the rows


class Generation(TypedDict):
    """The best and the mean fitness in one generation of the genetic search."""

    best: float
    mean: float


class SearchResult(NamedTuple):
    """The fittest trial of a search, and the data for the reports' charts of that search."""

    best: Trial
    effects: dict[str, list[Trial]]  # the trials along each parameter's grid, in the last pass
    generations: list[Generation]


Evaluate = Callable[[Sequence[VoteParameters]], list[Trial]]
Thresholds = Callable[[VoteParameters], np.ndarray]  # given ψ and τ, each θ that keeps 1, 2, 3... columns


def greedy(
    evaluate: Evaluate, start: VoteParameters, grids: Mapping[str, Sequence[float]] = _GREEDY_GRIDS
) -> SearchResult:
    """Returns the result of one pass of coordinate search, which sets each parameter to the best value on its grid."""
    [best] = evaluate([start])
    effects = {}
    for name, grid in grids.items():
        values = sorted({*grid, getattr(best.parameters, name)})
        effects[name] = evaluate([best.parameters._replace(**{name: value}) for value in values])
        best = _fittest([best, *effects[name]])
    return SearchResult(best, effects, generations=[])


def genetic(
    evaluate: Evaluate,
    thresholds: Thresholds,
    start: VoteParameters,
    population: int,
    generations: int,
    rng: np.random.Generator,
) -> SearchResult:
    """Evolves a population of `start` and random genomes, and returns the result of a greedy pass from the fittest."""

    def mutate(genome: VoteParameters, rate: float) -> VoteParameters:
        if rng.random() < rate:
            genome = genome._replace(psi=rng.uniform(*_PSI_RANGE))
        if rng.random() < rate:
            genome = genome._replace(tau=rng.uniform(*_TAU_RANGE))
        if rng.random() < rate:
            # The number of columns kept is drawn log-uniformly. A uniform θ would mostly give a few large subsets.
            choices = thresholds(genome)
            genome = genome._replace(theta=float(choices[int((len(choices) + 1) ** rng.random()) - 1]))
        return genome

    history = []
    genomes = [start, *(mutate(start, rate=1) for _ in range(population - 1))]
    for _ in range(generations):
        trials = evaluate(genomes)
        best, fitness = _fittest(trials), np.array([trial.fitness for trial in trials])
        history.append(Generation(best=best.fitness, mean=float(fitness.mean())))
        couples = _roulette(fitness, population - 1, rng)
        children = [_child_of(genomes[mother], genomes[father], rng) for mother, father in couples]
        genomes = [best.parameters, *(mutate(child, _MUTATION) for child in children)]  # the best survives
    grids = _wide_grids(thresholds(best.parameters))
    return greedy(evaluate, best.parameters, grids)._replace(generations=history)


def _fittest(trials: Sequence[Trial]) -> Trial:
    """Returns the fittest trial. A tie goes to the smaller subset, and then to the earlier trial."""
    return max(trials, key=lambda trial: (trial.fitness, -trial.size))


def _wide_grids(thresholds: np.ndarray) -> dict[str, Sequence[float]]:
    """Returns grids that span the whole range of the genetic search."""
    sizes = np.geomspace(1, len(thresholds), 12).round().astype(int)
    return {
        "theta": thresholds[sizes - 1].tolist(),
        "tau": (1.0, 2.0, 5.0, 10.0, 25.0),
        "psi": (1.0, 1.5, 2.0, 5.0, 10.0),
    }


def _roulette(fitness: np.ndarray, couples: int, rng: np.random.Generator) -> np.ndarray:
    """Returns [couple, 2] parent indices, drawn by fitness above the worst, since raw accuracies are nearly equal."""
    slots = fitness - fitness.min() + 1e-9
    return rng.choice(len(slots), size=(couples, 2), p=slots / slots.sum())


def _child_of(mother: VoteParameters, father: VoteParameters, rng: np.random.Generator) -> VoteParameters:
    if rng.random() >= _CROSSOVER:
        return mother
    cut = rng.integers(1, len(mother))
    return VoteParameters(*mother[:cut], *father[cut:])
