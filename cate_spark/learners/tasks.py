"""The map by which training runs independent pieces of work, such as folds: on threads, or as tasks on a cluster.

A piece draws only on its own random numbers and uses one thread, so no result depends on where it runs. Its function,
its item and its result must all survive pickling.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Generic, Protocol

from cate_spark.data.history import Item, Result


class TaskMap(Protocol):
    def __call__(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Returns the result of `work` on each item, in the items' order."""


def in_turn(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Returns the results of `work` on the items, computed one after another."""
    with quiet_and_repeatable():
        return list(map(work, items))


def on_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Returns the results of `work` on the items, computed on this machine's cores."""
    with quiet_and_repeatable(), ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(work, items))


class Memo(Generic[Result]):
    """A function that keeps its results. Unlike one from `functools.cache`, it can be sent to an executor."""

    def __init__(self, compute: Callable[..., Result]) -> None:
        self._compute = compute
        self._results: dict[tuple[Hashable, ...], Result] = {}

    def __call__(self, *arguments: Hashable) -> Result:
        if arguments not in self._results:
            self._results[arguments] = self._compute(*arguments)
        return self._results[arguments]


@contextmanager
def quiet_and_repeatable() -> Iterator[None]:
    """Limits numerical libraries to one thread, and silences scikit-learn's convergence warnings.

    Both settings are global, so whoever fits on several threads must hold this context around them all.
    """
    # Loading a model imports this module, and must not need these libraries.
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits

    # Sums that are split among threads round differently.
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield
