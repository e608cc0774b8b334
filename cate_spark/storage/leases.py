"""Doing a piece of work once, though several processes may try at the same time and any of them may be killed.

A process takes a lease by creating the next numbered file, and renews it while it works. Another process waits until
the work is marked as done, or until the lease has been given up or has gone unrenewed for a while.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from threading import Event, Thread

from cate_spark.storage import consensus
from cate_spark.storage.folder import Folder

RENEWAL_SECONDS = 2.0
_MISSED_RENEWALS = 15  # after which the holder of a lease is taken for dead
_GIVEN_UP = b"given up"


def do_once(folder: Folder, task: str, work: Callable[[], None]) -> None:
    """Does the work unless it has been done under this name. It must be safe to repeat after it was cut short."""
    done, leases = f"{task}.done", folder / f"{task}.leases"

    def work_and_mark() -> None:
        work()
        folder.write(done, b"")

    for number in count():
        if folder.has(done):
            return
        consensus.finish_all(leases)
        if not leases.create(str(number), uuid.uuid4().bytes):
            _wait_while_held(leases, f"{number}.renewal", lambda: folder.has(done))
        elif not folder.has(done):
            _work_under_lease(leases, f"{number}.renewal", work_and_mark)
            leases.remove()


def _work_under_lease(leases: Folder, renewal: str, work: Callable[[], None]) -> None:
    has_ended = Event()

    def renew() -> None:
        while not has_ended.wait(RENEWAL_SECONDS):
            with suppress(OSError):
                leases.write(renewal, uuid.uuid4().bytes)

    (renewing := Thread(target=renew, daemon=True)).start()
    try:
        work()
    finally:
        has_ended.set()
        renewing.join()
        with suppress(OSError):
            leases.write(renewal, _GIVEN_UP)


def _wait_while_held(leases: Folder, renewal: str, is_done: Callable[[], bool]) -> None:
    last, missed = b"", 0
    while missed < _MISSED_RENEWALS and not is_done():
        content = b""
        with suppress(FileNotFoundError):
            content = leases.read(renewal)
        if content == _GIVEN_UP:
            return
        last, missed = content, missed + 1 if content == last else 0
        time.sleep(RENEWAL_SECONDS)
