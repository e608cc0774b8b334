"""The verb that drafts a config. It starts Spark only for a catalog table."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Annotated

import pyarrow as pa
from typer import Argument, Option

from cate_spark.cli.console import progress
from cate_spark.cli.drafting.draft import draft_config
from cate_spark.cli.drafting.draft_yaml import to_yaml
from cate_spark.cli.drafting.incumbent import Given, read_variables
from cate_spark.cli.options import ConfigFile, Overrides, Verbose, configure, spark_work
from cate_spark.config.operations import TextFormat
from cate_spark.errors import CateError, ConfigError, listing
from cate_spark.readers.tables import column_names, open_parts, read_head, repeated_names

_MOST_ROWS, _MOST_CELLS = 100_000, 10_000_000
_REPEATED = "Columns with a repeated name are left out: {}. Give each a name of its own to use it."

log = logging.getLogger(__name__)


def init(
    data: Annotated[
        str,
        Argument(
            help="Past records: a file, folder or glob, or table:catalog.name. Or else just a points table."
        ),
    ],
    label: Annotated[str | None, Option("--label", metavar="COLUMN", help="The outcome to predict.")] = None,
    prices: Annotated[
        str | None,
        Option("--prices", metavar="FILE", help="A price list, with headings such as column and price."),
    ] = None,
    config: ConfigFile = None,
    overrides: Overrides = None,
    verbose: Verbose = False,
    scorecard: Annotated[
        str | None, Option("--scorecard", metavar="FILE", help="The points table of a model to keep.")
    ] = None,
    score_column: Annotated[
        str | None, Option("--score-column", metavar="COLUMN", help="The past scores of a model to keep.")
    ] = None,
    cutoffs: Annotated[
        list[float] | None,
        Option("--cutoff", metavar="SCORE", help="A cut-off of that model. May be repeated."),
    ] = None,
) -> None:
    """Print a commented draft config for a table. Of --config and --set, it reads the text formats."""
    text = configure(config, overrides).operations.text
    if not (label or scorecard or score_column):
        _require_points_table(scorecard := data, text)
    given = Given(scorecard, score_column, cutoffs or ()) if scorecard or score_column else None
    if cutoffs and not given:
        raise ConfigError(
            "--cutoff belongs to a model that you keep. Give its --scorecard or --score-column too."
        )
    named = list(filter(None, [label, score_column]))
    if data == scorecard:
        head, is_whole, repeated = pa.table({}), True, list[str]()
    elif data.startswith("table:"):
        (head, is_whole), repeated = _catalog_head(data, text, verbose), []
    else:
        parts = open_parts(data, named, text)
        rows, repeated = _rows_to_read(len(column_names(parts))), repeated_names(parts)
        with progress():
            head = read_head(data, text, rows, named, skip_ragged=True)
        is_whole = len(head) < rows
    with progress():
        log.info("Drafting from %s rows", f"{len(head):,}")
        warnings = [_REPEATED.format(listing(repeated))] if repeated else []
        for warning in warnings:  # first, as it may explain a refusal
            log.warning("%s", warning)
        draft = draft_config(head, data, label, prices, text, is_whole, given)
        for warning in draft.warnings:
            log.warning("%s", warning)
    print(to_yaml(replace(draft, warnings=(*warnings, *draft.warnings))), end="")


def _require_points_table(location: str, text: TextFormat) -> None:
    try:
        read_variables(location, text, [])
    except CateError as error:
        raise ConfigError(
            f"For past records, give --label COLUMN; or, to keep your own model, --scorecard FILE or --score-column "
            f"COLUMN. Without any of them, {location} must be a points table. {error}"
        ) from None


def _catalog_head(location: str, text: TextFormat, verbose: bool) -> tuple[pa.Table, bool]:
    from cate_spark.spark.tables import open_table

    with spark_work(verbose) as spark:
        source = open_table(spark, location, (), text)
        table, rows = source.read(source.columns), _rows_to_read(len(source.columns))
        head = table.with_frame(table.frame.limit(rows)).collect().select(range(len(table.names)))
    return head.rename_columns(table.names), len(head) < rows


def _rows_to_read(columns: int) -> int:
    return min(_MOST_ROWS, _MOST_CELLS // max(columns, 1))
