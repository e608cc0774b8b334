"""The verb that drafts a config. It starts Spark only for a catalog table."""

from __future__ import annotations

import logging
from typing import Annotated

import pyarrow as pa
from typer import Argument, Option

from cate_spark.cli.console import progress
from cate_spark.cli.options import ConfigFile, Overrides, Verbose, configure, spark_work
from cate_spark.config.drafting import draft_config, to_yaml
from cate_spark.io.readers.tables import column_names, open_parts, read_head
from cate_spark.spec.operations import TextFormat

_MOST_ROWS, _MOST_CELLS = 100_000, 10_000_000

log = logging.getLogger(__name__)


def init(
    data: Annotated[str, Argument(help="Labelled records: a file, folder or glob, or table:catalog.name.")],
    label: Annotated[str, Option("--label", metavar="COLUMN", help="The outcome to predict.")],
    prices: Annotated[
        str | None,
        Option("--prices", metavar="FILE", help="A price list, with headings such as column and price."),
    ] = None,
    config: ConfigFile = None,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Print a commented draft config for a table. Of --config and --set, it reads encoding and decimal."""
    text = configure(config, overrides).operations.text
    is_catalog = data.startswith("table:")
    head, is_whole = _catalog_head(data, text, verbose) if is_catalog else _file_head(data, text, label)
    with progress():
        log.info("Drafting from %s rows", f"{len(head):,}")
        draft = draft_config(head, data, label, prices, text, is_whole)
        for warning in draft.warnings:
            log.warning("%s", warning)
    print(to_yaml(draft), end="")


def _file_head(location: str, text: TextFormat, label: str) -> tuple[pa.Table, bool]:
    rows = _rows_to_read(len(column_names(open_parts(location, [label], text))))
    head = read_head(location, text, rows, [label], skip_ragged=True)
    return head, len(head) < rows


def _catalog_head(location: str, text: TextFormat, verbose: bool) -> tuple[pa.Table, bool]:
    from cate_spark.spark.tables import open_table

    with spark_work(verbose) as spark:
        source = open_table(spark, location, (), text)
        table, rows = source.read(source.columns), _rows_to_read(len(source.columns))
        head = table.with_frame(table.frame.limit(rows)).collect().select(range(len(table.names)))
    return head.rename_columns(table.names), len(head) < rows


def _rows_to_read(columns: int) -> int:
    return min(_MOST_ROWS, _MOST_CELLS // max(columns, 1))
