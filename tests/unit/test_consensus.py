"""An exclusive create from plain writes and listings, under every kind of bad timing."""

import random
import threading
import uuid
from contextlib import suppress

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from cate_spark.errors import ConfigError
from cate_spark.storage import consensus
from cate_spark.storage.folder import Folder


class Killed(BaseException):
    pass


class Turns:
    """Lets one thread at a time make one call to the store, in a seeded order, and kills some on the way."""

    def __init__(self, seed):
        self.rng, self.turn, self.done = random.Random(seed), {}, threading.Semaphore(0)

    def before_call(self):
        if turn := self.turn.get(threading.current_thread()):
            self.done.release()
            turn.acquire()
            if self.rng.random() < 0.01:
                raise Killed

    def run(self, jobs):
        def body(job):
            with suppress(Killed):
                job()
            del self.turn[threading.current_thread()]
            self.done.release()

        for job in jobs:
            thread = threading.Thread(target=body, args=[job])
            self.turn[thread] = threading.Semaphore(0)
            thread.start()
            self.done.acquire()
        while self.turn:
            thread = self.rng.choice(list(self.turn))
            for _ in range(self.rng.choice([1, 1, 2, 5, 20])):
                if thread in self.turn:
                    self.turn[thread].release()
                    self.done.acquire()


def test_of_any_rivals_at_most_one_wins_and_the_dead_block_nobody(monkeypatch):
    def in_turn(operation):
        return lambda *arguments: (turns.before_call(), operation(*arguments))[1]

    for name in ("has", "names", "read", "write", "remove"):
        monkeypatch.setattr(Folder, name, in_turn(getattr(Folder, name)))
    winners = set()
    for seed in range(300):
        turns, folder, won = Turns(seed), Folder(f"memory://{uuid.uuid4().hex}"), {}

        def writer(data, folder=folder, won=won):
            return lambda: won.update({data: folder.create("commit", data)})

        turns.run([*map(writer, (b"a", b"b", b"c")), lambda folder=folder: consensus.finish_all(folder)])
        writer(b"late")()
        consensus.finish_all(folder)
        assert won == {data: data == folder.read("commit") for data in won}
        winners.add(folder.read("commit"))
        folder.remove()
    assert winners >= {b"a", b"b", b"c"}


def test_a_store_that_lists_late_is_refused(monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "ls", lambda *_, **__: [])
    with pytest.raises(ConfigError, match="two runs could both commit"):
        Folder("memory://late/runs").require_writable()
