"""The verb that repairs a ledger.

The nightly job's verb.
"""

from __future__ import annotations

from collections.abc import Iterator
from datetime import date
from typing import TYPE_CHECKING, Annotated

from typer import Option

from cate_spark.cli.console import say
from cate_spark.cli.options import (
    ConfigFile,
    IncomingTable,
    ModelFolder,
    ModelVersion,
    OutputFolder,
    Overrides,
    Verbose,
    configure,
    path,
    spark_work,
)
from cate_spark.config.money import format_money, to_micros
from cate_spark.errors import ConfigError

if TYPE_CHECKING:
    from cate_spark.nightly.run import NightOutcome

RunId = Annotated[str | None, Option(metavar="ID", help="Names the run's folder. By default, the run date.")]
RunDate = Annotated[str | None, Option(metavar="YYYY-MM-DD", help="By default, today.")]
Responses = Annotated[
    list[str] | None, Option(metavar="TABLE", help="Vendors' answers: order_id and status. May be repeated.")
]
VendorFile = Annotated[
    list[str] | None,
    Option(metavar="PRODUCT=TABLE", help="A vendor's file as it came, with its data. May be repeated."),
]
DryRun = Annotated[bool, Option("--dry-run", help="Book nothing, and write under _trial/.")]
AllowFutureDate = Annotated[
    bool, Option("--allow-future-date", help="Accept a run date over 31 days past today and the last run.")
]
AllowSimilarIds = Annotated[
    bool, Option("--allow-similar-ids", help="New ids that look like the ledger's are other records.")
]


def score(
    incoming: IncomingTable = None,
    model: ModelFolder = None,
    output: OutputFolder = None,
    run_id: RunId = None,
    run_date: RunDate = None,
    responses: Responses = None,
    model_version: ModelVersion = None,
    dry_run: DryRun = False,
    config: ConfigFile = None,
    overrides: Overrides = None,
    verbose: Verbose = False,
    allow_future_date: AllowFutureDate = False,
    allow_similar_ids: AllowSimilarIds = False,
    vendor_file: VendorFile = None,
) -> None:
    """The nightly job: plan what to buy for each record, and predict from what is in hand."""
    from cate_spark.nightly.platform import Platform
    from cate_spark.nightly.run import NightRequest, run_night
    from cate_spark.report.night import night_page

    settings, day = configure(config, overrides), _parse_date(run_date)
    request = NightRequest(
        config=settings,
        incoming=path(settings, "incoming", incoming),
        model=path(settings, "model", model),
        output=path(settings, "output", output),
        run_id=day.isoformat() if run_id is None else run_id,
        run_date=day,
        responses=tuple(responses or settings.paths.responses),
        model_version=model_version,
        dry_run=dry_run,
        allow_future_date=allow_future_date,
        allow_similar_ids=allow_similar_ids,
        vendor_files=list(map(_parse_vendor_file, vendor_file or ())) or settings.paths.vendor_locations,
        is_dated_by_clock=run_id is None and run_date is None,
    )
    with spark_work(verbose) as spark:
        outcome = run_night(Platform.of(spark), request, night_page)
    say(*_summary(outcome))


def _parse_vendor_file(text: str) -> tuple[str, str]:
    product, _, location = text.partition("=")
    if not (product.strip() and location):
        raise ConfigError(
            f"--vendor-file {text}: write it as PRODUCT=TABLE, such as bureau=vendor/bureau.csv."
        )
    return product.strip(), location


def _parse_date(text: str | None) -> date:
    try:
        return date.today() if text is None else date.fromisoformat(text)
    except ValueError:
        raise ConfigError(f"--run-date {text}: write it as YYYY-MM-DD, such as 2025-01-31.") from None


def _summary(outcome: NightOutcome) -> Iterator[str]:
    manifest = outcome.manifest
    if outcome.repeated:
        yield f"The run {manifest['run_id']!r} is already committed, so nothing was written: {outcome.folder}"
        return

    def counted(counts: dict[str, int]) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none"

    spend = manifest["spend"]
    cap = f", under a cap of {format_money(to_micros(spend['cap']))}" if spend["cap"] else ""
    trial = " (a dry run: nothing is booked)" if manifest["dry_run"] else ""
    yield f"Run {manifest['run_id']}, with version {manifest['model_version']}{trial}"
    yield f"  Records  {counted(manifest['statuses'] | {'rejected': manifest['rows']['rejects']})}"
    if "open" in (rows := manifest["rows"]):
        yield f"  Carried  {rows['carried']:,} from earlier nights; {rows['open']:,} stay open"
    for product, results in manifest.get("vendor_rows", {}).items():
        yield f"  Vendor   {product}: {counted(results)}"
    if "decisions" in manifest:
        yield f"  Final    {counted(manifest['decisions'])}"
    yield f"  Plans    {counted({'ordered' if a == 'order' else a: n for a, n in manifest['actions'].items()})}"
    yield f"  Bill     {format_money(to_micros(spend['total']))}{cap}"
    if explore := manifest.get("explore"):
        bill = format_money(to_micros(explore["spend"]))
        yield f"  Explored {explore['records']:,} records, whose orders are {bill} of the bill"
    if manifest["new_ledger"]:
        yield "  Ledger   new: this output folder had no earlier run, so nothing counts as ordered before"
    yield f"  Files    {outcome.folder}"
    yield from (f"Warning: {warning}" for warning in manifest["warnings"])


AllowMissingRuns = Annotated[
    bool, Option("--allow-missing-runs", help="Go on without lost runs. Their orders may be placed again.")
]


def rebuild(
    output: OutputFolder = None,
    allow_missing_runs: AllowMissingRuns = False,
    config: ConfigFile = None,
    overrides: Overrides = None,
) -> None:
    """Repair a damaged, lost or restored ledger from the published runs."""
    from cate_spark.ledger.rebuild import rebuild_ledger

    location = path(configure(config, overrides), "output", output)
    rebuilt = rebuild_ledger(location, allow_missing_runs)
    say(
        f"Rebuilt the ledger in {location}",
        f"  Began with     {f'the state after the run {rebuilt.start!r}' if rebuilt.start else 'no orders'}",
        f"  Runs replayed  {len(rebuilt.replayed):,}",
        *(f"Warning: {warning}" for warning in rebuilt.warnings),
    )
