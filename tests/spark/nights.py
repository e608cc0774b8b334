"""A model folder and an output folder, driven through the command line."""

import json
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import count
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from cate_spark.registry.store import ModelStore

FIRST_DAY = date(2025, 3, 1)
_numbers = count()


def day(number):
    return FIRST_DAY + timedelta(number)


def save(table, folder):
    path = folder / f"table-{next(_numbers)}.parquet"
    pq.write_table(
        table if isinstance(table, pa.Table) else pa.Table.from_pandas(table, preserve_index=False), path
    )
    return path


def store(bundle, folder):
    models = ModelStore(folder)
    models.promote(models.save(bundle).name)
    return folder


def settings(overrides):
    return [word for override in overrides for word in ("--set", override)]


@dataclass
class Run:
    folder: Path
    printed: str

    def __getattr__(self, table):
        return pd.read_parquet(self.folder / table)

    @property
    def manifest(self):
        return json.loads((self.folder / "manifest.json").read_text())

    @property
    def orders(self):
        return self.plans.query("action == 'order'")


@dataclass
class Nights:
    cate: object
    model: Path
    folder: Path
    way: str = ""

    @property
    def output(self):
        return self.folder / "out put [1]"

    def score(self, incoming, *overrides, on=0, run_id=None, responses=None, flags=(), expect=0):
        run_id = run_id or f"run-{next(_numbers)}"
        argv = ["--incoming", self._path(incoming), "--model", f"{self.way}{self.model}"]
        argv += ["--output", f"{self.way}{self.output}"]
        argv += ["--run-id", run_id, "--run-date", day(on), *settings(overrides), *flags]
        if responses is not None:
            argv += ["--responses", self._path(responses)]
        printed = self.cate("score", *argv, expect=expect)
        return Run(self.output / ("_trial" if "--dry-run" in flags else "") / run_id, printed)

    def _path(self, table):
        if isinstance(table, str):
            return table
        return f"{self.way}{table if isinstance(table, Path) else save(table, self.folder)}"
