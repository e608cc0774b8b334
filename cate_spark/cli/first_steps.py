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
from cate_spark.cli.drafting.target import (
    CountsDraft,
    IncumbentDraft,
    RatingPlanDraft,
    TargetDraft,
    read_scorecard,
)
from cate_spark.config.names import name_keys
from cate_spark.config.operations import TextFormat
from cate_spark.config.sections import Incumbent
from cate_spark.errors import CateError, ConfigError, listing
from cate_spark.readers.points_table import POINTS_TABLE, RATING_PLAN, TableKind
from cate_spark.readers.tables import column_names, open_parts, read_head, repeated_names

_MOST_ROWS, _MOST_CELLS = 100_000, 10_000_000  # limits on how much of a table `init` reads
_DATA_HELP = "Past records: a file, folder or glob, or table:catalog.name. Or a points table or rating plan."
_REPEATED = "Columns with a repeated name are left out: {}. Give each a name of its own to use it."

log = logging.getLogger(__name__)


def demo(
    output: Annotated[str, Option(metavar="DIR", help="Where the files go.")] = "cate-demo",
    verbose: options.Verbose = False,
    insurer: Annotated[
        bool, Option("--insurer", help="Show an insurer that keeps its rating plan, in place of a lender.")
    ] = False,
    full: Annotated[
        bool,
        Option("--full", help="Add the lender's longer tour: CATE, monitoring, retraining and a scorecard."),
    ] = False,
    export: Annotated[
        bool, Option("--export", help="Train nothing, and write the CSV files that the tutorial starts from.")
    ] = False,
) -> None:
    """Train on a made-up portfolio, run the nightly job on it, and show the saving on data.

    It overwrites nothing: if the folder is in use, the files go to a new folder inside it.
    """
    from cate_spark.cli.demo import run_demo, run_insurer_demo, write_export

    if full and (insurer or export):
        raise ConfigError("--full is the lender's longer tour. Give it without --insurer and --export.")
    if export:
        write_export(output, insurer)
    elif insurer:
        run_insurer_demo(output, verbose)
    else:
        run_demo(output, verbose, full)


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
    rating_plan: Annotated[
        str | None, Option(metavar="FILE", help="Your rating plan's relativities, to keep its premiums.")
    ] = None,
    base_rate: Annotated[
        float | None, Option(metavar="AMOUNT", min=0, help="The premium that those relativities multiply.")
    ] = None,
) -> None:
    """Print a commented draft config for a table. --config and --set only say how to read text files.

    Give --label for a model of your own, --scorecard or --score-column with each --cutoff to keep your decisions, or
    --rating-plan to keep your premiums. The draft runs as it is, but its guesses need your eye, so read the warnings at
    its top.
    \f
    It reads the first 100,000 rows, or 10 million cells, and starts Spark only for a `table:`. With no export at hand,
    give the points table or the rating plan in its place. For a file that needs them, `--set` `encoding`, `decimal`,
    `date_format` or `escape`, which apply to the price list too and go into the draft. Without a price list, the first
    third of the columns, at most ten, are observed, and the others get a placeholder price.

    It guesses these:

    - `id`, from values that all differ, under a name such as `loan_id`.
    - `label.positive`: the 1 of 0 and 1, or a word such as `bad` or `yes`, or else the rarer value.
    - `label.kind: count`, from whole numbers that thin out or a name such as `claims`, and with it `time_on_risk` and
      `amount`. Any other column that only records with claims have is left out.
    - `categorical`, from whole numbers under a name that ends in a word such as `code`, `type` or `zip`.
    - `special_values`, from a few negatives among positive quantities, nines such as 999, or a repeated number far
      outside the rest.
    - `audit_only`, from names such as sex, age or nationality. Move age to `observed` if you may use it. A likely
      proxy, by a name such as postcode or a Cramér's V of 0.5, stays an input with a warning.
    - `blank: no_hit`, for a product that is wholly empty for many records unlike the rest. Change it to `not_bought`
      where that is the truth.
    - The order of `bands`, from the label. Without one, points count as good, and a score from 0 to 1 as risk.
    - A leak: one column with a held-out AUC of 0.93, or of 0.8 and far ahead of the others. It is left out, unless it
      has a price and an AUC below 0.995.

    It also leaves out constant columns, repeated names, row numbers, other identifiers, free text, dates with no price,
    and columns with many unreadable cells. The draft ends with commented examples of costs, budgets, rules, overrides,
    reasons and exploring.
    """
    text = options.read_config(config, overrides).operations.text
    if not (label or scorecard or score_column or rating_plan):
        scorecard, rating_plan = (None, data) if _kind_of_table(data, text).multiplies else (data, None)
    target = TargetDraft()
    if rating_plan and scorecard:
        raise ConfigError(
            "--scorecard adds points, and --rating-plan multiplies relativities. Give one of them."
        )
    if rating_plan:
        plan = Incumbent(score_column=score_column, rating_plan=rating_plan, base_rate=base_rate)
        target = RatingPlanDraft(plan, cutoffs or ())
    elif base_rate:
        raise ConfigError("--base-rate belongs to a rating plan. Give its --rating-plan too.")
    elif scorecard or score_column:
        target = IncumbentDraft(Incumbent(scorecard, score_column), cutoffs or ())
    elif cutoffs:
        raise ConfigError(
            "--cutoff belongs to a model that you keep. Give its --scorecard or --score-column too."
        )
    repeated: list[str] = []
    if data in (scorecard, rating_plan):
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
        if label and not (scorecard or score_column or rating_plan):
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
    """Validate the config, data, storage and executors. Leaves nothing behind.

    It looks at whatever is given, by flag or under `paths`, and prints one line for each check. It exits 2 or 3 if one
    fails, as the verb itself would.
    \f
    - `model`: the live version is intact. With a history, the folder must be writable, and may be empty.
    - `config`: every key is valid, and every rule names a product.
    - `agreement`: `score` would accept this config with this model.
    - `executors`: they import cate_spark and its libraries. Versions unlike the driver's give a warning.
    - `history`: it has every column, and its training sample is readable and would not mislead.
    - `incoming`: it has every needed column, the rules are valid on it, and its first 10,000 rows pass the reject gate.
    - `vendors`: the files under `paths.vendor_files` can be read.
    - `output`: what an executor stores there reads back exactly, the ledger is readable, and a commit can be exclusive.
    - `publish`: each catalog table can take a run's rows, or be made.
    """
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


def _kind_of_table(location: str, text: TextFormat) -> TableKind:
    """Returns whether the file is a points table or a rating plan. The error for any other names the flags to use."""
    try:
        expected = [name for kind in (POINTS_TABLE, RATING_PLAN) for names in kind.headings for name in names]
        headings = name_keys(column_names(open_parts(location, expected, text)))
        is_plan = headings.isdisjoint(POINTS_TABLE.headings[-1]) and not headings.isdisjoint(
            RATING_PLAN.headings[-1]
        )
        read_scorecard(location, text, [], kind := RATING_PLAN if is_plan else POINTS_TABLE)
        return kind
    except CateError as error:
        raise ConfigError(
            f"For past records, give --label COLUMN; or, to keep your own model, --scorecard FILE or --score-column "
            f"COLUMN; or --rating-plan FILE. Without any of them, {location} must be a points table or a rating plan. "
            f"{error}"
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
