"""The verb that repairs a ledger."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from cate_spark.cli.console import say
from cate_spark.cli.options import ConfigFile, OutputFolder, Overrides, configure, path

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
    from cate_spark.orders.rebuild import rebuild_ledger

    location = path(configure(config, overrides), "output", output)
    rebuilt = rebuild_ledger(location, allow_missing_runs)
    say(
        f"Rebuilt the ledger in {location}",
        f"  Began with     {f'the state after the run {rebuilt.start!r}' if rebuilt.start else 'no orders'}",
        f"  Runs replayed  {len(rebuilt.replayed):,}",
        *(f"Warning: {warning}" for warning in rebuilt.warnings),
    )
