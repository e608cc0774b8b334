"""The verb that drafts a config. It starts Spark only for a catalog table."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Annotated

import pyarrow as pa
from typer import Argument, Option

from cate_spark.cli.console import progress
from cate_spark.cli.options import ConfigFile, Overrides, Verbose, configure, spark_work
from cate_spark.config.drafting import draft_config, to_yaml
from cate_spark.errors import listing
from cate_spark.io.readers.tables import column_names, open_parts, read_head, repeated_names
from cate_spark.spec.operations import TextFormat

_MOST_ROWS, _MOST_CELLS = 100_000, 10_000_000
_REPEATED = "Columns with a repeated name are left out: {}. Give each a name of its own to use it."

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
    """Print a commented draft config for a table. Of --config and --set, it reads the text formats."""
    text = configure(config, overrides).operations.text
    if data.startswith("table:"):
        (head, is_whole), repeated = _catalog_head(data, text, verbose), []
    else:
        parts = open_parts(data, [label], text)
        rows, repeated = _rows_to_read(len(column_names(parts))), repeated_names(parts)
        with progress():
            head = read_head(data, text, rows, [label], skip_ragged=True)
        is_whole = len(head) < rows
    with progress():
        log.info("Drafting from %s rows", f"{len(head):,}")
        warnings = [_REPEATED.format(listing(repeated))] if repeated else []
        for warning in warnings:  # first, as it may explain a refusal
            log.warning("%s", warning)
        draft = draft_config(head, data, label, prices, text, is_whole)
        for warning in draft.warnings:
            log.warning("%s", warning)
    print(to_yaml(replace(draft, warnings=(*warnings, *draft.warnings))), end="")


def _catalog_head(location: str, text: TextFormat, verbose: bool) -> tuple[pa.Table, bool]:
    from cate_spark.spark.tables import open_table

    with spark_work(verbose) as spark:
        source = open_table(spark, location, (), text)
        table, rows = source.read(source.columns), _rows_to_read(len(source.columns))
        head = table.with_frame(table.frame.limit(rows)).collect().select(range(len(table.names)))
    return head.rename_columns(table.names), len(head) < rows


def _rows_to_read(columns: int) -> int:
    return min(_MOST_ROWS, _MOST_CELLS // max(columns, 1))
