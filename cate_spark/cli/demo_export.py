"""The files that `demo --export` writes: what a made-up lender or insurer has before it uses cate_spark.

The tutorial starts from them. A script among them plays the vendors, so that a reader can reach a second night.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import pyarrow as pa
from ruamel.yaml import YAML

from cate_spark.cli import demo_insurer, demo_portfolio
from cate_spark.config.money import format_money
from cate_spark.config.spec import Spec
from cate_spark.config_file.config import Config
from cate_spark.storage.writers import csv_text

_HISTORY_ROWS, _NIGHT_ROWS = 10_000, 1_000

CONTENTS = {
    "history.csv": "Past records, with every product",
    "prices.csv": "What each product costs",
    "points.csv": "The approved scorecard",
    "relativities.csv": "The filed rating plan",
    "monday.csv": "A day's new records, with the free columns alone",
    "tuesday.csv": "The next day's",
    "outcomes.csv": "Which of those later defaulted",
    "vendors": "What each vendor knows of them",
    "answer_orders.py": "A script that plays the vendors",
}

_ANSWER_ORDERS = """\
# Plays the vendors for one night's orders. Usage: python answer_orders.py runs/DATE
import sys
from pathlib import Path

import pandas as pd

run = Path(sys.argv[1])
orders = pd.read_parquet(run / "plans").query("action == 'order'")
Path("answers").mkdir(exist_ok=True)
for vendor in sorted(Path("vendors").glob("*.csv")):
    own = orders[orders["product"] == vendor.stem]
    answers = own[["order_id", "{id}"]].merge(pd.read_csv(vendor, dtype=str), on="{id}")
    answers.to_csv(f"answers/{{vendor.stem}}-{{run.name}}.csv", index=False)
"""


def lender_files() -> dict[str, str]:
    """Returns the text of each of the lender's files, by its name."""
    spec = _spec(demo_portfolio.CONFIG)
    files, new = _common_files(spec, demo_portfolio.credit_portfolio, unknown=["segment"])
    outcomes = _csv(new.select([spec.id_column, spec.label]))
    return files | {"points.csv": demo_portfolio.points_table(), "outcomes.csv": outcomes}


def insurer_files() -> dict[str, str]:
    """Returns the text of each of the insurer's files, by its name."""
    files, _ = _common_files(_spec(demo_insurer.config("relativities.csv")), demo_insurer.quotes)
    return files | {"relativities.csv": demo_insurer.RATING_PLAN}


def _common_files(
    spec: Spec, generate: Callable[[int, int, int], pa.Table], unknown: Sequence[str] = ()
) -> tuple[dict[str, str], pa.Table]:
    """Returns the files that both kinds of user have, and the two days' new records with every column."""
    new = generate(2 * _NIGHT_ROWS, 1, _HISTORY_ROWS + 1)
    arriving = new.select([spec.id_column, *spec.free_columns, *spec.audit_only])
    files = {
        "history.csv": _csv(generate(_HISTORY_ROWS, 0, 1).drop_columns(list(unknown))),
        "prices.csv": _price_list(spec),
        "monday.csv": _csv(arriving[:_NIGHT_ROWS]),
        "tuesday.csv": _csv(arriving[_NIGHT_ROWS:]),
        "answer_orders.py": _ANSWER_ORDERS.format(id=spec.id_column),
    }
    for product in spec.products:
        files[f"vendors/{product.name}.csv"] = _csv(new.select([spec.id_column, *product.columns]))
    return files, new


def _price_list(spec: Spec) -> str:
    fees: dict[str | None, str] = {name: format_money(fee) for name, fee in spec.fees.items()}
    rows = [
        {"product": each.name, "columns": ", ".join(each.columns), "price": format_money(each.price)}
        | ({"group": each.fee, "fee": fees.get(each.fee)} if fees else {})
        for each in spec.products
    ]
    return csv_text(rows)


def _spec(config: str) -> Spec:
    return Config(YAML(typ="safe").load(config)).spec()


def _csv(table: pa.Table) -> str:
    return table.to_pandas(integer_object_nulls=True).to_csv(index=False)
