"""Wall time and peak memory, printed as they are measured."""

from __future__ import annotations

import contextlib
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

import psutil

Work = Callable[[], object]


def timed(label: str, work: Work) -> float:
    return race({label: work}, laps=1)[0]


def race(sides: dict[str, Work], laps: int = 3) -> list[float]:
    """Each side's median seconds. The sides take turns, so that the machine's moods touch all alike."""
    seconds: dict[str, list[float]] = {label: [] for label in sides}
    peaks: dict[str, Counter[str]] = {label: Counter() for label in sides}
    for _ in range(laps):
        for label, work in sides.items():
            with _watching(peaks[label]):
                start = time.perf_counter()
                work()
                seconds[label].append(time.perf_counter() - start)
    for label, times in seconds.items():
        memory = ", ".join(f"{name} {peak / 1e6:,.0f} MB" for name, peak in sorted(peaks[label].items()))
        spread = f"({min(times):.2f} to {max(times):.2f})" if laps > 1 else ""
        print(f"  {label:<40}{statistics.median(times):8.2f} s {spread:<19} {memory}", flush=True)
    return [statistics.median(times) for times in seconds.values()]


def ratio(label: str, value: float) -> None:
    print(f"{label}: {value:.3g}", flush=True)


def require(agreed: object, what: str) -> None:
    if not agreed:
        raise SystemExit(f"The sides disagree on {what}, so their times mean nothing.")


@contextlib.contextmanager
def _watching(peaks: Counter[str]) -> Iterator[None]:
    """Keeps the largest resident memory of the Python driver, the JVM and any one Python worker."""
    driver, done = psutil.Process(), threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            for process in (driver, *driver.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    role = "driver" if process is driver else "JVM" if process.name() == "java" else "worker"
                    peaks[role] = max(peaks[role], process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
