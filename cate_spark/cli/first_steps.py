"""The subcommands that come before a first `train`: `demo`, `init`, which suggests a config, and `check`.

Their work is in demo.py, drafting/ and preflight.py. A points table is a scorecard's bins and their points.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Annotated

import pyarrow as pa
from typer import Argument, Option

from cate_spark.cli import options
from cate_spark.cli.console import progress, say
from cate_spark.cli.drafting.draft import draft_config, to_yaml
from cate_spark.cli.drafting.target import CountsDraft, IncumbentDraft, TargetDraft, read_scorecard
from cate_spark.config.operations import TextFormat
from cate_spark.config.spec import Incumbent
from cate_spark.errors import CateError, ConfigError, listing
from cate_spark.readers.tables import column_names, open_parts, read_head, repeated_names

_MOST_ROWS, _MOST_CELLS = 100_000, 10_000_000  # limits on how much of a table `init` reads
_DATA_HELP = "Past records: a file, folder or glob, or table:catalog.name. Or a scorecard's points table."
_REPEATED = "Columns with a repeated name are left out: {}. Give each a name of its own to use it."

log = logging.getLogger(__name__)


def demo(
    output: Annotated[str, Option(metavar="DIR", help="Where the files go.")] = "cate-demo",
    verbose: options.Verbose = False,
) -> None:
    """Train on a made-up credit portfolio, run the nightly job on it, and show the saving on data."""
    from cate_spark.cli.demo import run_demo

    run_demo(output, verbose)


def init(
    data: Annotated[str, Argument(help=_DATA_HELP)],
    label: Annotated[str | None, Option(metavar="COLUMN", help="The outcome to predict.")] = None,
    prices: Annotated[
        str | None, Option(metavar="FILE", help="A price list, with headings such as column and price.")
    ] = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
    verbose: options.Verbose = False,
    scorecard: Annotated[
        str | None, Option(metavar="FILE", help="Your own scorecard's points table, to keep its decisions.")
    ] = None,
    score_column: Annotated[
        str | None, Option(metavar="COLUMN", help="Your own model's past scores, to keep its decisions.")
    ] = None,
    cutoffs: Annotated[
        list[float] | None,
        Option("--cutoff", metavar="SCORE", help="A cut-off of your own model. May be repeated."),
    ] = None,
) -> None:
    """Print a commented draft config for a table. --config and --set only say how to read text files."""
    text = options.read_config(config, overrides).operations.text
    if not (label or scorecard or score_column):
        _require_points_table(data, text)
        scorecard = data
    target = TargetDraft()
    if scorecard or score_column:
        target = IncumbentDraft(Incumbent(scorecard, score_column), cutoffs or ())
    elif cutoffs:
        raise ConfigError(
            "--cutoff belongs to a model that you keep. Give its --scorecard or --score-column too."
        )
    repeated: list[str] = []
    if data == scorecard:
        head, is_whole = pa.table({}), True
    elif data.startswith("table:"):
        head, is_whole = _catalog_head(data, text, verbose)
    else:
        named = list(filter(None, [label, score_column]))
        parts = open_parts(data, named, text)
        rows, repeated = _row_limit_for_width(len(column_names(parts))), repeated_names(parts)
        with progress():
            head = read_head(data, text, rows, named, skip_ragged=True)
        is_whole = len(head) < rows
    with progress():
        log.info("Drafting from %s rows", f"{len(head):,}")
        warnings = [_REPEATED.format(listing(repeated))] if repeated else []
        for warning in warnings:  # logged before drafting, since they may explain why it fails
            log.warning("%s", warning)
        if label and not (scorecard or score_column):
            target = CountsDraft.if_suited(head, label) or target
        draft = draft_config(head, data, label, prices, text, is_whole, target)
        for warning in draft.warnings:
            log.warning("%s", warning)
    print(to_yaml(replace(draft, warnings=(*warnings, *draft.warnings))), end="")


def check(
    history: options.HistoryTable = None,
    incoming: options.IncomingTable = None,
    model: options.ModelFolder = None,
    output: options.OutputFolder = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
    verbose: options.Verbose = False,
) -> None:
    """Validate the config, data, storage and executors. Leaves nothing behind."""
    from cate_spark.cli.preflight import Preflight

    settings = options.read_config(config, overrides)
    flags = {"history": history, "incoming": incoming, "model": model, "output": output}
    preflight = Preflight(settings, settings.paths.model_copy(update={k: v for k, v in flags.items() if v}))
    try:
        if preflight.check_settings():
            with options.spark_work(verbose) as spark:
                preflight.check_on(spark)
    finally:
        say(*preflight.lines)
    if errors := preflight.errors:
        raise type(errors[0])("\n".join(map(str, errors)))


def _require_points_table(location: str, text: TextFormat) -> None:
    """Raises ConfigError, naming the flags that past records need, unless the file is a scorecard's points table."""
    try:
        read_scorecard(location, text, [])
    except CateError as error:
        raise ConfigError(
            f"For past records, give --label COLUMN; or, to keep your own model, --scorecard FILE or --score-column "
            f"COLUMN. Without any of them, {location} must be a points table. {error}"
        ) from None


def _catalog_head(location: str, text: TextFormat, verbose: bool) -> tuple[pa.Table, bool]:
    """Returns a catalog table's first rows, and whether they are all of it. Unlike a file, it needs Spark."""
    from cate_spark.spark.tables import open_table

    with options.spark_work(verbose) as spark:
        source = open_table(spark, location, (), text)
        table, rows = source.read(source.columns), _row_limit_for_width(len(source.columns))
        head = table.with_frame(table.frame.limit(rows)).collect().select(range(len(table.names)))
    return head.rename_columns(table.names), len(head) < rows


def _row_limit_for_width(columns: int) -> int:
    return min(_MOST_ROWS, _MOST_CELLS // max(columns, 1))
