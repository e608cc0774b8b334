"""The log of an evaluation's progress, with an estimate of the time that is left."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

log = logging.getLogger(__name__)


class Progress:
    """A timer of the steps that every split takes. Once each has been timed, it knows what share is done."""

    def __init__(
        self, splits: int, steps: Sequence[str], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._splits, self._steps, self._clock = splits, steps, clock
        self._started, self._lock = clock(), threading.Lock()
        self._done: Counter[str] = Counter()
        self._seconds = dict.fromkeys(steps, 0.0)
        self._cancelled = False

    @contextmanager
    def step(self, split: int, name: str) -> Iterator[None]:
        """Logs and times one step of a split. Raises InterruptedError if the evaluation has been cancelled."""
        if self._cancelled:
            raise InterruptedError
        log.info("Split %d of %d: %s%s", split + 1, self._splits, name, self._time_left())
        started = self._clock()
        yield
        with self._lock:
            self._done[name] += 1
            self._seconds[name] += self._clock() - started

    def cancel(self) -> None:
        """Ends the splits on other threads, at their next step."""
        self._cancelled = True

    def _time_left(self) -> str:
        with self._lock:
            means = {name: self._seconds[name] / count for name, count in self._done.items()}
            done = sum(self._seconds.values())
        if not done:
            return ""
        usual = sum(means.values()) / len(means)  # stands in for the steps that no split has finished
        whole = self._splits * sum(means.get(name, usual) for name in self._steps)
        seconds = round((self._clock() - self._started) * (whole / done - 1))
        return f" (about {math.ceil(seconds / 60)} min left)" if seconds > 60 else " (under a minute left)"
