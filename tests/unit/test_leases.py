"""Work that several processes may try at once is done once, even if its first holder dies."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cate_spark.storage import leases
from cate_spark.storage.folder import Folder


@pytest.fixture(autouse=True)
def quick_leases(monkeypatch):
    monkeypatch.setattr(leases, "RENEWAL_SECONDS", 0.05)


def test_racing_processes_do_the_work_once_however_long_it_takes(tmp_path):
    done = []

    def work():
        time.sleep(1.2)  # longer than an unrenewed lease lasts
        done.append(True)

    def publish(_):
        leases.do_once(Folder(tmp_path), "plans", work)
        return len(done)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(publish, range(4))) == [1] * 4


def test_work_that_failed_or_whose_holder_died_is_taken_over(tmp_path):
    folder, done = Folder(tmp_path), []
    with pytest.raises(ZeroDivisionError):
        leases.do_once(folder, "plans", lambda: 1 / 0)
    assert (folder / "plans.leases").create("1", b"a process that was killed")
    for _ in range(2):
        leases.do_once(folder, "plans", lambda: done.append(True))
    assert done == [True]
    assert folder.names() == ["plans.done"]
