"""How far an evaluation has come, and how long the rest will take."""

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
    """Every split takes the same steps. So once each has been timed, the share of the work that is done is known."""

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
