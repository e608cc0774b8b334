"""spark-submit.sh, with stand-ins for Python, Java and Spark."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = "bash cat cmp cp dirname flock grep locale mkdir mkfifo mktemp readlink rm sleep touch tty"

PYTHON = """
case "$1 $2" in
  "-m venv") echo venv >>"$CALLS"; mkdir -p "$3/bin"; cp "$0" "$3/bin/python" ;;
  "-m pip") echo pip >>"$CALLS"; sleep "${PIP_SECONDS:-0}"; exit "${PIP_EXIT:-0}" ;;
  "-c import sys"*) exit "${PYTHON_IS_OLD:-0}" ;;
  "-c import lightgbm") exit "${NO_OPENMP:-0}" ;;
  "-c "*) echo "$OWN_SPARK" ;;
  *) printf '%s\\n' python "$PWD" "$@"; exit "${EXIT:-0}" ;;
esac
"""
SPARK_SUBMIT = """
printf '%s\\n' "$0" "$PWD" "$@"
printf '%s\\n' 'WARNING: Using incubator modules: jdk.incubator.vector' "${TROUBLE:-}" >&2
echo "log=${LOG4J_CONFIGURATION_FILE:-}" >"$CALLS.env"
exit "${EXIT:-0}"
"""


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)


class Machine:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "bin"
        self.clone, self.cwd = folder / "my clone", folder / "else where"
        shutil.copytree(ROOT / "conf", self.clone / "conf")
        shutil.copy(ROOT / "spark-submit.sh", self.clone)
        self.cwd.mkdir()
        script(self.bin / "python3", PYTHON)
        script(self.bin / "java", """echo "openjdk version \\"${JAVA:-17.0.2}\\"" >&2""")
        script(folder / "own spark/bin/spark-submit", SPARK_SUBMIT)
        script(folder / "cluster/bin/spark-submit", SPARK_SUBMIT)
        for tool in filter(None, map(shutil.which, TOOLS.split())):
            (self.bin / Path(tool).name).symlink_to(tool)

    def start(self, *words, **variables):
        own = {"PATH": self.bin, "CALLS": self.folder / "calls", "OWN_SPARK": self.folder / "own spark"}
        environment = {name: str(value) for name, value in (own | variables).items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            ["../my clone/spark-submit.sh", *words], cwd=self.cwd, env=environment, **pipes
        )

    def run(self, *words, **variables):
        process = self.start(*words, **variables)
        out, err = process.communicate(timeout=120)
        return process.returncode, out.splitlines(), err

    @property
    def installs(self):
        calls = self.folder / "calls"
        return calls.read_text().split() if calls.exists() else []


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path.resolve())


def test_flags_before_the_verb_go_to_spark_submit_and_the_rest_to_the_job(machine):
    flags = ["--master", "local[2]", "--name", "score", "--supervise", "--conf=a.b=c d"]
    ours = ["train", "--history", "my data/*.csv", "--set", "label=$(x)", "--model", ""]
    code, out, _ = machine.run(*flags, *ours, EXIT=3)
    submit, job = machine.folder / "own spark/bin/spark-submit", machine.clone / "jobs/cate.py"
    driver = f"spark.pyspark.driver.python={machine.clone}/.venv/bin/python"
    assert out == [str(submit), str(machine.cwd), "--conf", driver, *flags, str(job), *ours]
    assert code == 3


def test_a_clusters_own_spark_is_used_and_brings_its_own_java(machine):
    (machine.bin / "java").unlink()
    _, out, _ = machine.run("score", SPARK_HOME=machine.folder / "cluster")
    assert out[0] == str(machine.folder / "cluster/bin/spark-submit")


@pytest.mark.parametrize(
    "words", [["inspect", "--json"], ["promote", "v1"], ["rebuild"], ["train", "--help"], ["-h"], []]
)
def test_what_needs_no_spark_needs_no_java(machine, words):
    (machine.bin / "java").unlink()
    code, out, _ = machine.run(*words, EXIT=2)
    assert (code, out) == (2, ["python", str(machine.cwd), str(machine.clone / "jobs/cate.py"), *words])


def test_the_jvm_is_quiet_unless_asked_and_trouble_still_shows(machine):
    _, _, err = machine.run("train", TROUBLE="Error: Master must be yarn")
    assert "incubator" not in err
    assert "Master must be yarn" in err
    assert "log4j2.properties" in (machine.folder / "calls.env").read_text()
    assert "incubator" in machine.run("train", "--verbose")[2]
    assert "log4j2.properties" not in (machine.folder / "calls.env").read_text()


def test_cluster_mode_names_no_local_python_and_keeps_its_log(machine):
    assert "--conf" not in machine.run("--deploy-mode", "cluster", "score")[1]
    assert (machine.folder / "calls.env").read_text() == "log=\n"


def test_flags_take_any_verb_through_spark_submit(machine):
    assert machine.run("--jars", "s3.jar", "inspect")[1][0].endswith("spark-submit")


def test_it_installs_once_and_again_for_a_new_lock_file(machine):
    machine.run("inspect")
    assert machine.run("inspect")[2] == ""
    assert machine.installs == ["venv", "pip"]
    (machine.clone / "conf/requirements.lock").write_text("numpy==1.26.4\n")
    machine.run("inspect")
    assert machine.installs == ["venv", "pip", "pip"]


def test_a_machine_without_openmp_is_told_what_to_install_and_can_still_score(machine):
    code, _, err = machine.run("score", NO_OPENMP=1)
    assert code == 0
    assert "apt install libgomp1" in err


def test_an_interrupted_install_is_redone_from_nothing(machine):
    code, out, err = machine.run("inspect", PIP_EXIT=1)
    assert (code, out) == (1, [])
    assert "install failed" in err
    (machine.clone / ".venv/half").touch()
    assert machine.run("inspect")[0] == 0
    assert machine.installs == ["venv", "pip", "venv", "pip"]
    assert not (machine.clone / ".venv/half").exists()


@pytest.mark.skipif(not shutil.which("flock"), reason="needs flock")
def test_two_first_runs_at_once_install_once(machine):
    runs = [machine.start("inspect", PIP_SECONDS=0.3) for _ in range(2)]
    assert [run.communicate()[0].split()[0] for run in runs] == ["python", "python"]
    assert machine.installs == ["venv", "pip"]


def test_tests_run_in_the_checkout_with_the_callers_paths(machine):
    (machine.cwd / "test_mine.py").touch()
    _, out, _ = machine.run("test", "-k", "a or b", "tests/unit", "test_mine.py::test_x")
    mine = f"{machine.cwd}/test_mine.py::test_x"
    assert out == ["python", str(machine.clone), "-m", "pytest", "-k", "a or b", "tests/unit", mine]


@pytest.mark.parametrize(
    ("words", "variables", "code", "message"),
    [
        (["demo"], {"JAVA": "1.8.0_402"}, 1, "this is Java 8. Install Java 17"),
        (["demo"], {"JAVA": "11.0.2"}, 1, "this is Java 11. Install Java 17"),
        (["demo"], {"JAVA_HOME": "/no/jdk"}, 1, "none at JAVA_HOME, /no/jdk. Install Java 17"),
        (["demo"], {"PYTHON_IS_OLD": 1}, 1, "Python 3.10 or newer"),
        (["demo"], {"SPARK_HOME": "/no/spark"}, 2, "has no bin/spark-submit"),
        (["--config", "a.yaml", "train"], {}, 2, "--config goes after the verb"),
        (["--master", "yarn"], {}, 2, "The verb is missing"),
    ],
)
def test_refusals_say_what_to_do_and_install_nothing(machine, words, variables, code, message):
    returned, out, err = machine.run(*words, **variables)
    assert (returned, out, machine.installs) == (code, [], [])
    assert message in err


def test_no_java_says_how_to_get_it(machine):
    (machine.bin / "java").unlink()
    code, _, err = machine.run("demo")
    assert code == 1
    assert "none on the PATH. Install Java" in err
