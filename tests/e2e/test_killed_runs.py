"""Real processes and real signals. Each run starts a JVM, so these are slow."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from cate_spark.nightly.platform import MIN_BUCKETS_KEY
from tests.conftest import ROOT
from tests.spark.nights import Nights, Run, day, save, store
from tests.spark.test_ledger import FREE, tables
from tests.support import PLANTED, bundle_of, planted, state_of

pytestmark = pytest.mark.platform

# Each stage of `score`, known by what it has put on the disk.
STAGES = [
    "_ledger/*.work/scratch/0/_temporary",
    "_ledger/*.work/scratch/1/part-*",
    "_ledger/*.work/run/plans",
    "_ledger/*.work/run/report.html",
    "_ledger/*.json",
]


@pytest.fixture
def night(cate, tmp_path):
    model = store(bundle_of(state_of(planted(2000), PLANTED)), tmp_path / "model")
    incoming = save(planted(20_000, seed=1)[FREE], tmp_path)
    cap = "budget.nightly=15000"
    clean = Nights(cate, model, tmp_path / "clean").score(incoming, cap, run_id="night")

    def start(output, run_id="night", submit=""):
        argv = [
            "--incoming",
            incoming,
            "--model",
            model,
            "--output",
            output,
            "--run-id",
            run_id,
            "--run-date",
            day(0),
        ]
        environment = os.environ | {
            "PYSPARK_SUBMIT_ARGS": f"{submit} --conf {MIN_BUCKETS_KEY}=4 pyspark-shell"
        }
        command = [sys.executable, "-m", "cate_spark", "score", "--set", cap, *map(str, argv)]
        return subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)

    return start, tables(clean)


def command_of(process):
    """Hadoop starts commands such as chmod, which may end at any moment."""
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def wait_for(process, output, pattern):
    while not any(output.glob(pattern)):
        assert process.poll() is None, f"the run ended before {pattern} was seen"
        time.sleep(0.001)


def test_after_kill_9_at_each_stage_the_rerun_equals_a_clean_run(night, tmp_path):
    start, clean = night
    output = tmp_path / "killed"
    for stage in STAGES:
        process = start(output)
        wait_for(process, output, stage)
        os.killpg(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
    assert start(output).wait() == 0
    assert tables(Run(output / "night", "")) == clean


def test_a_lost_executor_changes_nothing(night, tmp_path):
    start, clean = night
    output = tmp_path / "cluster"
    process = start(output, submit="--master local-cluster[2,1,1024]")
    wait_for(process, output, STAGES[0])
    children = psutil.Process(process.pid).children(recursive=True)
    executors = [child for child in children if "CoarseGrainedExecutorBackend" in command_of(child)]
    max(
        executors, key=lambda executor: sum(c.create_time() for c in executor.children(recursive=True))
    ).kill()
    assert process.wait() == 0
    assert tables(Run(output / "night", "")) == clean


def test_of_two_processes_at_once_one_is_refused(night, tmp_path):
    start, _ = night
    output = tmp_path / "rivals"
    slow = start(output, "slow")
    wait_for(slow, output, STAGES[0])
    slow.send_signal(signal.SIGSTOP)
    assert start(output, "quick").wait() == 0
    slow.send_signal(signal.SIGCONT)
    assert slow.wait() == 3
    assert sorted(path.name for path in output.iterdir()) == ["_ledger", "quick"]
