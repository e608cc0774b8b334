"""The product as it is installed and started. Every server here listens on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tarfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pandas as pd
import pyspark
import pytest

ROOT = Path(__file__).parents[2]
SPARK_BIN = Path(pyspark.__file__).parent / "bin"
PRODUCT = ("cate_spark", "conf", "jobs", "pyproject.toml", "setup.py", "spark-submit.sh")


def environment(**variables):
    """As in a new shell: nothing that the suite's own session set."""
    kept = {k: v for k, v in os.environ.items() if "SPARK" not in k and k != "PYTHONPATH"}
    return kept | {name: str(value) for name, value in variables.items()}


def run(*command, cwd, expect=0, **variables):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment(**variables), capture_output=True, text=True
    )
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def jvm_noise(done):
    """Anything on standard error but our own timed progress lines and messages."""
    return [line for line in done.stderr.splitlines() if not line.startswith(("[ ", "Error: ", "Warning: "))]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy with a space in its path, whose .venv is this interpreter."""
    folder = tmp_path_factory.mktemp("a") / "my clone"
    folder.mkdir()
    for name in PRODUCT:
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, folder / name)
    python = folder / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    shutil.copy(ROOT / "conf/requirements.lock", folder / ".venv")
    return folder


def test_the_launcher_runs_real_spark_submit_quietly_from_another_folder(checkout, tmp_path):
    (tmp_path / "données.yaml").write_text("label: y\nobserved: [a]\ncosts: {b: 1}\n")
    words = "--master", "local[1]", "check", "--config", "données.yaml", "--history", "absent.csv"
    done = run(checkout / "spark-submit.sh", *words, cwd=tmp_path, expect=3, LC_ALL="C")
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["ok", "ok", "failed"]
    assert "absent.csv" in done.stderr
    assert jvm_noise(done) == []
    assert [path.name for path in tmp_path.iterdir()] == ["données.yaml"]


def test_with_no_java_the_entry_point_says_how_to_get_it(checkout, tmp_path):
    done = run(sys.executable, checkout / "jobs/cate.py", "check", cwd=tmp_path, expect=1, JAVA_HOME=tmp_path)
    assert "It needs Java 17" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.platform
def test_our_defaults_yield_to_spark_defaults(checkout, tmp_path):
    ours = {"spark.sql.shuffle.partitions": "3", "spark.sql.execution.arrow.maxRecordsPerBatch": "77"}
    ours |= {"spark.driver.memory": "1g", "spark.master": "local[1]", "spark.app.name": "mine"}
    (tmp_path / "spark-defaults.conf").write_text("".join(f"{key} {value}\n" for key, value in ours.items()))
    program = f"""
from cate_spark.spark.session import spark_session
with spark_session() as spark:
    print(*map(spark.conf.get, {[*ours, "spark.driver.host"]}))
    assert spark._jvm.Runtime.getRuntime().maxMemory() <= 2**30
"""
    done = run(sys.executable, "-c", program, cwd=checkout, SPARK_CONF_DIR=tmp_path)
    assert (done.stdout.split(), done.stderr) == ([*ours.values(), "127.0.0.1"], "")


@pytest.mark.platform
def test_a_callers_session_works_with_the_package_only_on_the_drivers_path(checkout, tmp_path):
    program = f"""
import sys
sys.path.insert(0, {str(checkout)!r})
from pyspark.sql import SparkSession
from cate_spark.cli import main
spark = SparkSession.builder.master("local[1]").getOrCreate()
settings = spark.sql("SET").collect()
assert main(["check"]) == main(["check"]) == 0
assert spark.sql("SET").collect() == settings
"""
    python = new_environment(tmp_path / "venv") / "python"
    done = run(python, "-c", program, cwd=tmp_path, PYSPARK_PYTHON=python, SPARK_LOCAL_IP="127.0.0.1")
    assert done.stdout.count("ok      executors") == 2


@pytest.mark.platform
def test_check_names_a_library_that_the_executors_lack(checkout, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", "bare", cwd=tmp_path)
    variables = {"PYSPARK_PYTHON": tmp_path / "bare/bin/python", "PYSPARK_DRIVER_PYTHON": sys.executable}
    submit = SPARK_BIN / "spark-submit", "--master", "local[1]", checkout / "jobs/cate.py", "check"
    done = run(*submit, cwd=tmp_path, expect=2, SPARK_HOME=SPARK_BIN.parent, **variables)
    assert "The executors cannot run cate_spark: No module named 'numpy'" in done.stdout


def new_environment(folder, requirement=None):
    """It borrows this interpreter's libraries, which saves installing them again. Returns its bin folder."""
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder.parent)
    [packages] = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if requirement:
        run(
            folder / "bin/python",
            "-m",
            "pip",
            "install",
            "--ignore-installed",
            "--no-deps",
            requirement,
            cwd=folder,
        )
    return folder / "bin"


def demo_plans(*command, cwd, **variables):
    done = run(*command, "demo", "--full", "--output", "out", cwd=cwd, **variables)
    nights = pd.concat(map(pd.read_parquet, sorted(cwd.glob("out/runs/night-*/plans"))))
    assert len(nights) > 1000
    plans = nights.drop(columns="model_version").sort_values(["run_id", "application_id", "rank"])
    return plans.reset_index(drop=True), done


@pytest.fixture(scope="module")
def local_demo(checkout, tmp_path_factory):
    """From a built wheel, in local mode."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--outdir", folder, checkout, cwd=folder)
    [wheel] = folder.glob("*.whl")
    return demo_plans(new_environment(folder / "venv", wheel) / "cate-spark", cwd=folder)


@pytest.mark.platform
def test_a_built_wheel_runs_the_demo_quietly(local_demo):
    _, done = local_demo
    assert "Waterfall" in done.stdout
    assert jvm_noise(done) == []


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def server(*command, log, ready, **variables):
    variables = environment(SPARK_HOME=SPARK_BIN.parent, SPARK_LOCAL_IP="127.0.0.1", **variables)
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)), cwd=log.parent, env=variables, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + 300
        while ready not in log.read_text():
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield
    finally:
        process.terminate()
        process.wait()


@pytest.mark.platform
@pytest.mark.skipif(pyspark.__version__ < "4", reason="training over Connect needs Spark 4")
def test_an_install_from_git_gives_the_same_plans_over_connect(checkout, local_demo, tmp_path):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for words in (["init"], ["add", *PRODUCT], ["commit", "-m", "All"]):
        run(*git, *words, cwd=checkout)
    client = new_environment(tmp_path / "client", f"git+{checkout.as_uri()}") / "cate-spark"
    port = free_port()
    settings = ["connect.grpc.binding.address=127.0.0.1", f"connect.grpc.binding.port={port}"]
    settings += [
        "ui.enabled=false",
        "sql.shuffle.partitions=4",
        "driver.memory=2g",
        "cate_spark.minBuckets=3",
    ]
    with server(
        *(SPARK_BIN / "spark-submit", "--class", "org.apache.spark.sql.connect.service.SparkConnectServer"),
        *(f"--conf=spark.{setting}" for setting in settings),
        log=tmp_path / "connect.log",
        ready="Spark Connect server started",
        PYSPARK_PYTHON=new_environment(tmp_path / "server") / "python",
    ):
        plans, _ = demo_plans(client, cwd=tmp_path, SPARK_REMOTE=f"sc://127.0.0.1:{port}")
    pd.testing.assert_frame_equal(plans, local_demo[0])


@pytest.mark.platform
def test_a_standalone_cluster_with_a_shipped_environment_gives_the_same_plans(checkout, local_demo, tmp_path):
    with tarfile.open(tmp_path / "environment.tar.gz", "w:gz") as archive:
        archive.add(new_environment(tmp_path / "built").parent, ".")
    shutil.rmtree(tmp_path / "built")
    port = free_port()
    url, deploy = f"spark://127.0.0.1:{port}", "org.apache.spark.deploy"
    with ExitStack() as servers:
        master = f"{deploy}.master.Master", "--host", "127.0.0.1", "--port", port, "--webui-port", free_port()
        rest_off = {"SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false"}
        log = tmp_path / "master.log"
        servers.enter_context(server(SPARK_BIN / "spark-class", *master, log=log, ready="ALIVE", **rest_off))
        for name in ("first", "second"):
            worker = f"{deploy}.worker.Worker", "--cores", 1, "--memory", "1g", "--work-dir", tmp_path / name
            worker += "--webui-port", free_port(), url
            log = tmp_path / f"{name}.log"
            servers.enter_context(
                server(SPARK_BIN / "spark-class", *worker, log=log, ready="Successfully registered")
            )
        plans, _ = demo_plans(
            *(checkout / "spark-submit.sh", "--master", url, "--archives", "environment.tar.gz#environment"),
            "--conf=spark.cate_spark.minBuckets=3",
            cwd=tmp_path,
            PYSPARK_PYTHON="./environment/bin/python",
            SPARK_LOCAL_IP="127.0.0.1",
        )
    pd.testing.assert_frame_equal(plans, local_demo[0])
    for name in ("first", "second"):
        assert any("Finished task" in log.read_text() for log in (tmp_path / name).glob("*/*/stderr"))
