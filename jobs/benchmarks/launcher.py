"""A small night as a whole process, beside the smallest PySpark job that reads and writes the same file."""

from __future__ import annotations

import os
import subprocess
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.timing import Prepared, race, ratio

_PROJECT = Path(__file__).resolve().parents[2]
_FIND_PYSPARK = (
    "from importlib.util import find_spec; print(*find_spec('pyspark').submodule_search_locations)"
)


def launcher(bench: Bench, rows: int) -> None:
    """`./spark-submit.sh score` with orders pending, beside a submitted script that copies the same file."""
    bench.model()
    incoming, saved, copied = bench.incoming(rows), bench.emptied("first-night"), bench.folder / "copy"

    def score(night: int) -> None:
        _run(_PROJECT / "spark-submit.sh", *bench.command_line(*bench.score_arguments(incoming, night)))

    output = bench.emptied(bench.output_name)
    score(1)  # On its first use, the launcher also installs .venv.
    output.rename(saved)
    python = _PROJECT / ".venv" / "bin" / "python"
    spark_home = _run(python, "-c", _FIND_PYSPARK)

    def copy() -> None:
        submit, script = Path(spark_home, "bin", "spark-submit"), Path(__file__).with_name("parquet_copy.py")
        _run(submit, script, incoming, copied, SPARK_HOME=spark_home, PYSPARK_PYTHON=str(python))

    night, bare = race(
        {
            "launched score, every order pending": Prepared(
                partial(bench.restore, saved, bench.output_name), partial(score, 2)
            ),
            "launched Parquet copy": Prepared(partial(bench.emptied, copied.name), copy),
        }
    )
    ratio("launched score / launched copy", night / bare)


def _run(*command: str | Path, **variables: str) -> str:
    """Returns what the command printed. Every command gets the launcher's driver memory and Spark settings."""
    defaults = {"SPARK_DRIVER_MEMORY": "4g", "SPARK_CONF_DIR": str(_PROJECT / "conf")}
    # Without these two, the launcher chooses the PySpark and the Python of its own .venv.
    inherited = {
        key: value for key, value in os.environ.items() if key not in ("SPARK_HOME", "PYSPARK_PYTHON")
    }
    process = subprocess.run(command, env=defaults | inherited | variables, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(process.stdout + process.stderr)
    return process.stdout.strip()
