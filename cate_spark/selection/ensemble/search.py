"""The two searches for ψ, τ and θ.

The weighted vote: featScore, accScore and the penalties.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from cate_spark.selection.ensemble.base_selectors import Subset


class Parameters(NamedTuple):
    psi: float = 1.0  # divides the say of a selector that does worse than all columns
    tau: float = 1.0  # multiplies the objections of one that does better
    theta: float = 0.0  # the overall score that a column must exceed


def feat_scores(subset: Subset, width: int) -> np.ndarray:
    size = len(subset.columns)
    scores = np.full(width, -1 / size)
    scores[list(subset.columns)] = np.arange(size, 0, -1) / size if subset.ranked else 1 / size
    return scores


def acc_scores(accuracies: np.ndarray) -> np.ndarray:
    """Selectors that tie share the better rank."""
    return rankdata(accuracies, method="max") / len(accuracies)


class Vote:
    def __init__(
        self, subsets: Sequence[Subset], accuracies: np.ndarray, all_columns: float, width: int
    ) -> None:
        self._feat_scores = np.array([feat_scores(subset, width) for subset in subsets])
        self._acc_scores = acc_scores(accuracies)
        self._worse = accuracies < all_columns
        self._objections = (accuracies > all_columns)[:, None] & (self._feat_scores < 0)
        self._nominated = (self._feat_scores > 0).any(axis=0)

    def scores(self, parameters: Parameters) -> np.ndarray:
        """Each column's overall score, rounded so that equal sums compare equal."""
        say = np.where(self._worse, self._acc_scores / parameters.psi, self._acc_scores)
        opinions = np.where(self._objections, self._feat_scores * parameters.tau, self._feat_scores)
        return (say @ opinions).round(12)

    def kept(self, parameters: Parameters) -> tuple[int, ...]:
        """A column that no selector chose is never kept, however low θ falls."""
        return tuple(np.flatnonzero(self._nominated & (self.scores(parameters) > parameters.theta)).tolist())


PSI_RANGE = (1.0, 10.0)
TAU_RANGE = (1.0, 25.0)
CROSSOVER = 0.6
MUTATION = 0.1
GREEDY_GRIDS = {
    "theta": (0.0, 0.2, 0.4, 0.6, 0.8, 1.0),
    "tau": (1.0, 2.0, 4.0, 6.0, 8.0, 10.0),
    "psi": (1.0, 1.1, 1.2, 1.3, 1.4, 1.5),
}


class Trial(NamedTuple):
    parameters: Parameters
    fitness: float
    size: float  # columns kept, averaged over the draws


class Generation(NamedTuple):
    best: float
    mean: float


class SearchResult(NamedTuple):
    best: Trial
    effects: dict[str, list[Trial]]  # the trials along each parameter's grid, in the last pass
    generations: list[Generation]


Evaluate = Callable[[Sequence[Parameters]], list[Trial]]
Thresholds = Callable[[Parameters], np.ndarray]  # under this ψ and τ, the θ that keep 1, 2, 3 ... columns


def fittest(trials: Sequence[Trial]) -> Trial:
    """A tie goes to the smaller subset, then to the earlier trial."""
    return max(trials, key=lambda trial: (trial.fitness, -trial.size))


def greedy(evaluate: Evaluate) -> SearchResult:
    return SearchResult(*_parameter_wise(evaluate, Parameters(), GREEDY_GRIDS), generations=[])


def _parameter_wise(
    evaluate: Evaluate, start: Parameters, grids: Mapping[str, Sequence[float]]
) -> tuple[Trial, dict[str, list[Trial]]]:
    """One pass that settles each parameter in turn. Returns the winner, and the trials along each grid."""
    [best] = evaluate([start])
    effects = {}
    for name, grid in grids.items():
        values = sorted({*grid, getattr(best.parameters, name)})
        effects[name] = evaluate([best.parameters._replace(**{name: value}) for value in values])
        best = fittest([best, *effects[name]])
    return best, effects


def _wide_grids(thresholds: np.ndarray) -> dict[str, Sequence[float]]:
    """Grids over the whole range of the genetic search."""
    sizes = np.geomspace(1, len(thresholds), 12).round().astype(int)
    return {
        "theta": thresholds[sizes - 1].tolist(),
        "tau": (1.0, 2.0, 5.0, 10.0, 25.0),
        "psi": (1.0, 1.5, 2.0, 5.0, 10.0),
    }


def genetic(
    evaluate: Evaluate,
    thresholds: Thresholds,
    start: Parameters,
    population: int,
    generations: int,
    rng: np.random.Generator,
) -> SearchResult:
    """Evolve `start` among random genomes, then vary each parameter of the fittest, which always survives."""

    def mutate(genome: Parameters, rate: float) -> Parameters:
        if rng.random() < rate:
            genome = genome._replace(psi=rng.uniform(*PSI_RANGE))
        if rng.random() < rate:
            genome = genome._replace(tau=rng.uniform(*TAU_RANGE))
        if rng.random() < rate:
            # Log-uniform in the subset's size: most of θ's own range keeps the same few large subsets.
            choices = thresholds(genome)
            genome = genome._replace(theta=float(choices[int((len(choices) + 1) ** rng.random()) - 1]))
        return genome

    history = []
    genomes = [start, *(mutate(start, rate=1) for _ in range(population - 1))]
    for _ in range(generations):
        trials = evaluate(genomes)
        best, fitness = fittest(trials), np.array([trial.fitness for trial in trials])
        history.append(Generation(best.fitness, float(fitness.mean())))
        couples = _roulette(fitness, population - 1, rng)
        children = [_cross(genomes[mother], genomes[father], rng) for mother, father in couples]
        genomes = [best.parameters, *(mutate(child, MUTATION) for child in children)]
    grids = _wide_grids(thresholds(best.parameters))
    return SearchResult(*_parameter_wise(evaluate, best.parameters, grids), history)


def _roulette(fitness: np.ndarray, couples: int, rng: np.random.Generator) -> np.ndarray:
    """Slots grow with the lead over the worst genome: raw accuracies would make an almost even wheel."""
    slots = fitness - fitness.min() + 1e-9
    return rng.choice(len(slots), size=(couples, 2), p=slots / slots.sum())


def _cross(mother: Parameters, father: Parameters, rng: np.random.Generator) -> Parameters:
    if rng.random() >= CROSSOVER:
        return mother
    cut = rng.integers(1, len(mother))
    return Parameters(*mother[:cut], *father[cut:])
