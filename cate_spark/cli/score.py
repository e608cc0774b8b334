"""The subcommands `score`, which is the nightly job, and `rebuild`, which repairs the ledger (its log of orders)."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import date
from typing import TYPE_CHECKING, Annotated

from typer import Option

from cate_spark.cli import options
from cate_spark.cli.console import say
from cate_spark.errors import ConfigError
from cate_spark.report.formats import price

if TYPE_CHECKING:
    from cate_spark.nightly.run import NightOutcome


def score(
    incoming: options.IncomingTable = None,
    model: options.ModelFolder = None,
    output: options.OutputFolder = None,
    run_id: Annotated[
        str | None, Option(metavar="ID", help="Names the run's folder. By default, the run date.")
    ] = None,
    run_date: Annotated[str | None, Option(metavar="YYYY-MM-DD", help="By default, today.")] = None,
    responses: Annotated[
        list[str] | None,
        Option(metavar="TABLE", help="Vendors' answers: order_id and status. May be repeated."),
    ] = None,
    model_version: options.ModelVersion = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Record no orders; write under _trial/.")] = False,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
    verbose: options.Verbose = False,
    allow_future_date: Annotated[
        bool,
        Option("--allow-future-date", help="Accept a run date over 31 days past today and the last run."),
    ] = False,
    allow_similar_ids: Annotated[
        bool, Option("--allow-similar-ids", help="Treat ids that resemble earlier ones as new records.")
    ] = False,
    vendor_file: Annotated[
        list[str] | None,
        Option(metavar="PRODUCT=TABLE", help="A file of purchased data from a vendor. May be repeated."),
    ] = None,
    correction: Annotated[
        list[str] | None,
        Option(
            metavar="PRODUCT=TABLE",
            help="A vendor's file that replaces earlier answers, at no charge. May be repeated.",
        ),
    ] = None,
    drop_product: Annotated[
        list[str] | None,
        Option(
            metavar="PRODUCT", help="Give up the open orders of a product that the version no longer has."
        ),
    ] = None,
) -> None:
    """The nightly job: choose which data to buy for each record, and predict from the data that it has.

    A run either commits whole or books nothing, so running the same command again is always safe.
    \f
    Runs:

    - Several runs may share a date, and then share its cap. A date before the ledger's latest exits 3, so give a missed
      night today's date, or look back with `--dry-run`, which takes any date.
    - Repeating a committed run id exits 0 and writes nothing. If its input has changed, or its folder has lost a file,
      it exits 3: give the new input a new run id. A run id may have 200 characters, once escaped.
    - A job with neither `--run-id` nor `--run-date` is yesterday's run again, if that committed the same input less
      than six hours ago.
    - Of two runs at once, the first to commit wins, and the other exits 3. So does a run whose input changes while it
      reads.
    - A run that was killed after its commit is published by its rerun or by any later run, whose `warnings` then say to
      send that night's orders too.
    - Before any order, it checks the ledger's files against their digests, and that no published run is ahead of the
      ledger. If not, it exits 3 and asks for `rebuild`.

    An input's digest, which the manifest holds, covers every byte of up to 256 MiB of files, or of 256 KiB at a URL.
    Beyond that it covers each file's size, and a Parquet file's footer or every byte of any other. For a `table:` it
    covers every cell. Copying or touching a file keeps the digest, and editing, adding, renaming or removing one
    changes it.

    An export can respell ids, whose data would then be bought again. So a sample of 1,000 new ids is compared with the
    ledger's absent ones, for a difference in leading zeros, letter case, punctuation, added letters or the rounding of
    a long number. The night exits 3 if two or more are alike and they stand for ten records or half of the new ids, and
    otherwise warns. Ids that were hashed or renumbered cannot be recognised.

    The ledger knows a product by its columns. A renamed product keeps its orders. After a split or a merger, an old
    order keeps the products that now have its columns from being ordered. A column that a product or a rule gains later
    is unknown, and not empty, for records and answers that came before it: the product is `missing`, or the record
    `incomplete`, until it is sent again with that column. If a product with open orders goes and a new one with as many
    columns comes, the night exits 3 unless you give `--drop-product`, so rename a product or its columns, but not both
    at once.

    The manifest counts each row of a vendor's file under one result:

    - `answered`: it is the first answer to its order. Of one night's rows a hit comes first, and then the first file by
      name.
    - `late`: it is that, after the order expired or failed. The money is booked again.
    - `failed`: it is an error of the current attempt, so the order is retried.
    - `repeated`: it says what is known, or is old. It supplies the same values again.
    - `conflicting`: it differs from the answer that stands, or is a second hit among a product and its backups, which
      is still billed. Its values are not used.
    - `corrected`: it is of a `--correction`, and replaces the answer that stands.
    - `unknown`: it matches no order of that product.
    - `unreadable`: it is ragged, or has a bad status, date or number. The order stays open.

    An old row closes no newer order. A row with only the id is old if its file, unchanged, was read before that order
    was issued, if its `as_of` is stale or no later than the earlier answer's, or if it has no `as_of` and repeats that
    answer under the same file name. An error with no `attempt` is old by the same signs, in responses too. The ledger
    remembers a file for a year.

    No order leaves the ledger during its review period. A failed one leaves 365 days after its last attempt, and an
    answered one 365 days after its data went stale, or never if it has no `max_age_days`.
    """
    from cate_spark.nightly.platform import Platform
    from cate_spark.nightly.request import NightRequest
    from cate_spark.nightly.run import run_night
    from cate_spark.report.night import night_page

    settings, day = options.read_config(config, overrides), _parse_date_or_today(run_date)
    request = NightRequest(
        config=settings,
        incoming=options.required_path(settings, "incoming", incoming),
        model=options.required_path(settings, "model", model),
        output=options.required_path(settings, "output", output),
        run_id=day.isoformat() if run_id is None else run_id,
        run_date=day,
        responses=tuple(responses or settings.paths.responses),
        model_version=model_version,
        dry_run=dry_run,
        allow_future_date=allow_future_date,
        allow_similar_ids=allow_similar_ids,
        vendor_files=[_parse_vendor_file("--vendor-file", each) for each in vendor_file or ()]
        or settings.paths.vendor_locations,
        corrections=[_parse_vendor_file("--correction", each) for each in correction or ()],
        dropped_products=tuple(drop_product or ()),
        is_dated_by_clock=run_id is None and run_date is None,
    )
    with options.spark_work(verbose) as spark:
        outcome = run_night(Platform.of(spark), request, night_page)
    say(*_summary(outcome))


def rebuild(
    output: options.OutputFolder = None,
    allow_missing_runs: Annotated[
        bool,
        Option("--allow-missing-runs", help="Go on without lost runs. Their orders may be placed again."),
    ] = False,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
) -> None:
    """Rebuild the ledger of orders from the runs' own files, after it was damaged, lost or restored from backup.

    Stop the scheduler, run this, and repeat the night that was refused. Do not start a new --output, which would order
    again all that is pending. It needs no Spark and no model, changes no published run, and is safe on a sound ledger.
    \f
    It starts from the newest state that matches its digests, or from nothing, and applies the changes that each later
    run keeps in its `_state/`. So it needs the latest run's folder if only the latest state is damaged, the folders
    since the backup if one was restored, and every run's folder if `_ledger/` is gone. It exits 3 and names any that is
    missing. A run that was killed while publishing, and whose partial folder was deleted, is withdrawn: run it again.

    A run from before release 3, or one without its `_state/`, is replayed from its `plans/` and `ledger/`, and its data
    then counts as no older than the night of its answer. Only the latest run has the carried records, so without it
    they must be sent again.

    After a run that was dated years ahead, the ledger refuses every earlier date. If none of its orders were sent, move
    its folder out of `--output`, and move out of `_ledger/` every name that starts with the highest number. Then run
    `rebuild`, and send any carried records again.
    """
    from cate_spark.ledger.rebuild import rebuild_ledger

    location = options.required_path(options.read_config(config, overrides), "output", output)
    rebuilt = rebuild_ledger(location, allow_missing_runs)
    say(
        f"Rebuilt the ledger in {location}",
        f"  Began with     {f'the state after the run {rebuilt.start!r}' if rebuilt.start else 'no orders'}",
        f"  Runs replayed  {len(rebuilt.replayed):,}",
        *(f"Warning: {warning}" for warning in rebuilt.warnings),
    )


def _parse_vendor_file(flag: str, text: str) -> tuple[str, str]:
    product, _, location = text.partition("=")
    if not (product.strip() and location):
        raise ConfigError(f"{flag} {text}: write it as PRODUCT=TABLE, such as bureau=vendor/bureau.csv.")
    return product.strip(), location


def _parse_date_or_today(text: str | None) -> date:
    try:
        return date.today() if text is None else date.fromisoformat(text)
    except ValueError:
        raise ConfigError(f"--run-date {text}: write it as YYYY-MM-DD, such as 2025-01-31.") from None


def _summary(outcome: NightOutcome) -> Iterator[str]:
    """Yields the lines that `score` prints about a run, from its manifest (the run's stored summary)."""
    manifest = outcome.manifest
    if outcome.repeated:
        yield f"The run {manifest['run_id']!r} is already committed, so nothing was written: {outcome.folder}"
        return

    spend = manifest["spend"]
    cap = f", under a cap of {price(spend['cap'])}" if spend["cap"] else ""
    trial = " (a dry run: nothing is booked)" if manifest["dry_run"] else ""
    yield f"Run {manifest['run_id']}, with version {manifest['model_version']}{trial}"
    yield f"  Records  {_counts_as_text(manifest['statuses'] | {'rejected': manifest['rows']['rejects']})}"
    if "open" in (rows := manifest["rows"]):
        yield f"  Carried  {rows['carried']:,} from earlier nights; {rows['open']:,} stay open"
    if "kept" in rows:
        yield f"  Kept     {rows['kept']:,} final records came again unchanged, and keep their results"
    if "returned" in rows:
        yield f"  Returned {rows['returned']:,} earlier customers are new applications, and may buy again"
    if corrections := manifest.get("corrections"):
        again, left = corrections["scored_again"], corrections["to_send_again"]
        yield f"  Corrected {corrections['records']:,} records: {again:,} scored again, and {left:,} to send again"
    for product, results in manifest.get("vendor_rows", {}).items():
        yield f"  Vendor   {product}: {_counts_as_text(results)}"
    if "decisions" in manifest:
        yield f"  Final    {_counts_as_text(manifest['decisions'])}"
    actions = {"ordered" if name == "order" else name: count for name, count in manifest["actions"].items()}
    yield f"  Plans    {_counts_as_text(actions)}"
    yield f"  Bill     {price(spend['total'])}{cap}"
    if explore := manifest.get("explore"):
        bill = price(explore["spend"])
        yield f"  Explored {explore['records']:,} records, whose orders are {bill} of the bill"
    if manifest["new_ledger"]:
        yield "  Ledger   new: this output folder had no earlier run, so nothing counts as ordered before"
    yield f"  Files    {outcome.folder}"
    yield from (f"Warning: {warning}" for warning in manifest["warnings"])


def _counts_as_text(counts: dict[str, int]) -> str:
    """Returns text such as "1,200 final, 3 rejected", without the zero counts, or "none"."""
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none"
