"""The verb that finds out by day what would stop a run at night."""

from __future__ import annotations

from cate_spark.cli.console import say
from cate_spark.cli.options import (
    ConfigFile,
    HistoryTable,
    IncomingTable,
    ModelFolder,
    OutputFolder,
    Overrides,
    Verbose,
    configure,
    spark_work,
)


def check(
    history: HistoryTable = None,
    incoming: IncomingTable = None,
    model: ModelFolder = None,
    output: OutputFolder = None,
    config: ConfigFile = None,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Validate the config, data, storage and executors. Leaves nothing behind."""
    from cate_spark.cli.preflight import Preflight

    settings = configure(config, overrides)
    flags = {"history": history, "incoming": incoming, "model": model, "output": output}
    preflight = Preflight(settings, settings.paths.model_copy(update={k: v for k, v in flags.items() if v}))
    try:
        if preflight.check_settings():
            with spark_work(verbose) as spark:
                preflight.check_on(spark)
    finally:
        say(*(f"{finding.verdict:<8}{finding.subject:<11}{finding.detail}" for finding in preflight.findings))
    if errors := preflight.errors:
        raise type(errors[0])("\n".join(map(str, errors)))
