"""A portfolio in a scratch folder, and the verbs run on it as a user would."""

from __future__ import annotations

import contextlib
import io
import json
import shutil
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import partial
from pathlib import Path

from pyspark.sql import SparkSession

from benchmarks.portfolio import Portfolio
from benchmarks.timing import Prepared
from cate_spark.cli import main as cate
from cate_spark.model.model import Model
from cate_spark.registry.store import ModelStore

SMALL_HISTORY = 100_000  # fills the default sample, so the trees are as large as on any longer one
_FIRST_INCOMING_ID = 10**11


@dataclass(frozen=True)
class Bench:
    spark: SparkSession
    folder: Path
    portfolio: Portfolio
    model_name: str = "model"
    output_name: str = "runs"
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

    def restore(self, saved: Path, name: str) -> None:
        shutil.copytree(saved, self.emptied(name))

    def location(self, path: Path) -> str:
        return f"{self.root}{path}"

    def run_folder(self, night: int) -> Path:
        return self.folder / self.output_name / str(run_date(night))

    def night(self, incoming: Path, number: int = 1, *flags: object) -> Path:
        """Night 1 starts a new ledger. Returns the run's folder."""
        if number == 1:
            self.emptied(self.output_name)
        self.verb(*self.score_arguments(incoming, number), *flags)
        return self.run_folder(number)

    def score_arguments(self, incoming: Path, night: int) -> list[object]:
        source, output = self.location(incoming), self.location(self.folder / self.output_name)
        return ["score", "--incoming", source, "--output", output, "--run-date", run_date(night)]

    def first_night(self, incoming: Path, *flags: object) -> Prepared:
        """Returns night 1 as a side of a race, in which the earlier output is deleted off the clock."""
        return Prepared(partial(self.emptied, self.output_name), partial(self.night, incoming, 1, *flags))

    def copy(self, source: Path) -> Prepared:
        """Returns Spark's Parquet copy of a table as a side of a race."""
        target = self.location(self.folder / "copy")
        return Prepared(
            partial(self.emptied, "copy"),
            lambda: self.spark.read.parquet(self.location(source)).write.parquet(target),
        )

    def jobs_so_far(self) -> int:
        return 1 + max(self.spark.sparkContext.statusTracker().getJobIdsForGroup(), default=-1)

    def command_line(self, *argv: object) -> list[str]:
        """Writes the config, and returns the arguments with the flags that name it and the model."""
        config = self.folder / "config.yaml"
        config.write_text(json.dumps(self.portfolio.config() | self.keys))
        return [*map(str, argv), "--config", str(config), "--model", str(self.folder / self.model_name)]

    def verb(self, *argv: object) -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
            code = cate(self.command_line(*argv))
        if code:
            raise SystemExit(errors.getvalue())


def run_date(night: int) -> date:
    return date(2025, 1, 1) + timedelta(night - 1)
