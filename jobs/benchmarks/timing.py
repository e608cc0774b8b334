"""Wall time and peak memory, printed as they are measured."""

from __future__ import annotations

import contextlib
import os
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import psutil

Work = Callable[[], object]


@dataclass(frozen=True)
class Prepared:
    """Before each lap of `work`, a race runs `prepare` with the clock stopped."""

    prepare: Work
    work: Work


def timed(label: str, work: Work | Prepared) -> float:
    return race({label: work}, laps=1)[0]


def untimed(*sides: Work | Prepared) -> None:
    """Runs each side once, so that the JVM and the workers are warm when a race starts."""
    for side in sides:
        _prepare(side)()


def race(sides: Mapping[str, Work | Prepared], laps: int = 3) -> list[float]:
    """Each side's median seconds. The sides take turns, so that the machine's moods touch all alike."""
    seconds: dict[str, list[float]] = {label: [] for label in sides}
    peaks: dict[str, Counter[str]] = {label: Counter() for label in sides}
    processor_seconds = dict.fromkeys(sides, 0.0)
    for _ in range(laps):
        for label, side in sides.items():
            work = _prepare(side)
            with _watching(peaks[label]):
                start, used = time.perf_counter(), _processor_seconds()
                work()
                seconds[label].append(time.perf_counter() - start)
                processor_seconds[label] += _processor_seconds() - used
    for label, times in seconds.items():
        memory = ", ".join(f"{name} {peak / 1e6:,.0f} MB" for name, peak in sorted(peaks[label].items()))
        spread = f"({min(times):.2f} to {max(times):.2f})" if laps > 1 else ""
        busy = f"{processor_seconds[label] / sum(times):.1f} cores busy"
        print(f"  {label:<44}{statistics.median(times):8.2f} s {spread:<19} {busy}, {memory}", flush=True)
    return [statistics.median(times) for times in seconds.values()]


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """Holds this process, the JVM and the workers to one core."""

    def allow(cores: set[int]) -> None:
        for process in _processes():
            with contextlib.suppress(psutil.Error):
                for thread in process.threads():
                    with contextlib.suppress(ProcessLookupError):
                        os.sched_setaffinity(thread.id, cores)

    every_core = os.sched_getaffinity(0)
    allow({min(every_core)})
    try:
        yield
    finally:
        allow(every_core)


def ratio(label: str, value: float) -> None:
    print(f"{label}: {value:.3g}", flush=True)


def require(agreed: object, what: str) -> None:
    if not agreed:
        raise SystemExit(f"The sides disagree on {what}, so their times mean nothing.")


def _prepare(side: Work | Prepared) -> Work:
    """Runs the side's preparation, if it has one, and returns its work."""
    if not isinstance(side, Prepared):
        return side
    side.prepare()
    return side.work


def _processor_seconds() -> float:
    """Of the whole machine, which should be doing nothing else."""
    times = psutil.cpu_times()
    return times.user + times.system


def _processes() -> list[psutil.Process]:
    driver = psutil.Process()
    return [driver, *driver.children(recursive=True)]


@contextlib.contextmanager
def _watching(peaks: Counter[str]) -> Iterator[None]:
    """Keeps the largest resident memory of the Python driver, the JVM and any one Python worker."""
    driver, done = psutil.Process(), threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            for process in _processes():
                with contextlib.suppress(psutil.Error):
                    # A process that the JVM is starting has the JVM's memory, under the name of one of its threads.
                    is_python = process.name().startswith("python")
                    role = "driver" if process == driver else "worker" if is_python else "JVM"
                    peaks[role] = max(peaks[role], process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
