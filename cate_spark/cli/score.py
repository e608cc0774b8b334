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
    """The nightly job: choose which data to buy for each record, and predict from the data that it has."""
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
    """Rebuild the ledger of orders from the runs' own files, after it was damaged, lost or restored from backup."""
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
