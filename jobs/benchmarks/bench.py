"""A portfolio in a scratch folder, and the verbs run on it as a user would."""

from __future__ import annotations

import contextlib
import io
import json
import shutil
from dataclasses import dataclass, field
from datetime import date, timedelta
from pathlib import Path

from pyspark.sql import SparkSession

from benchmarks.portfolio import Portfolio
from cate_spark.cli import main as cate
from cate_spark.io.registry.folder import ModelStore
from cate_spark.model import Model

SMALL_HISTORY = 100_000  # fills the default sample, so the trees are as large as on any longer one
_FIRST_INCOMING_ID = 10**11


@dataclass(frozen=True)
class Bench:
    spark: SparkSession
    folder: Path
    portfolio: Portfolio
    model_name: str = "model"
    keys: dict[str, object] = field(default_factory=dict)  # on top of the portfolio's config
    root: str = ""  # put before the paths of a night's tables

    def history(self, rows: int) -> Path:
        folder = self.folder / f"history-{rows}"
        return folder if folder.exists() else self.portfolio.write(folder, rows)

    def incoming(self, rows: int) -> Path:
        """Half of these records hold nothing, and the others everything."""
        folder = self.folder / f"incoming-{rows}"
        return folder if folder.exists() else self.portfolio.write(folder, rows, _FIRST_INCOMING_ID, 0.5)

    def model(self) -> Model:
        """The live one. It is trained, on the defaults, if there is none."""
        if not (self.folder / self.model_name).exists():
            self.verb("train", "--history", self.history(SMALL_HISTORY))
        return ModelStore(str(self.folder / self.model_name)).open().model()

    def emptied(self, name: str) -> Path:
        if (self.folder / name).exists():
            shutil.rmtree(self.folder / name)
        return self.folder / name

    def night(self, incoming: Path, number: int = 1) -> Path:
        """Night 1 starts a new ledger. Returns the run's folder."""
        runs = self.emptied("runs") if number == 1 else self.folder / "runs"
        places = "--incoming", f"{self.root}{incoming}", "--output", f"{self.root}{runs}"
        self.verb("score", *places, "--run-date", run_date(number))
        return runs / str(run_date(number))

    def jobs_so_far(self) -> int:
        return 1 + max(self.spark.sparkContext.statusTracker().getJobIdsForGroup(), default=-1)

    def verb(self, *argv: object) -> None:
        config = self.folder / "config.yaml"
        config.write_text(json.dumps(self.portfolio.config() | self.keys))
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
            code = cate([*argv, "--config", config, "--model", self.folder / self.model_name])
        if code:
            raise SystemExit(errors.getvalue())


def run_date(night: int) -> date:
    return date(2025, 1, 1) + timedelta(night - 1)
