"""The flags that several subcommands share, and the helpers that give a subcommand its config, paths and Spark."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Annotated

from typer import Option

from cate_spark.cli.console import progress
from cate_spark.config_file.config import Config, load_config
from cate_spark.errors import ConfigError
from cate_spark.storage.filesystems import using_spark_filesystems

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem
    from pyspark.sql import SparkSession

_TABLE = "a Parquet or text file, folder or glob, or table:catalog.name."

ConfigFile = Annotated[str | None, Option("--config", metavar="FILE", help="The YAML config.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Overrides one config key. May be repeated.")
]
HistoryTable = Annotated[str | None, Option("--history", metavar="TABLE", help=f"Labelled records: {_TABLE}")]
IncomingTable = Annotated[
    str | None, Option("--incoming", metavar="TABLE", help=f"Tonight's records: {_TABLE}")
]
ModelFolder = Annotated[str | None, Option("--model", metavar="DIR", help="The folder of model versions.")]
ModelVersion = Annotated[
    str | None,
    Option("--model-version", metavar="VERSION", help="A stored version, in place of the live one."),
]
OutputFolder = Annotated[str | None, Option("--output", metavar="DIR", help="Where the results go.")]
RunsFolder = Annotated[
    str | None,
    Option("--runs", metavar="DIR", help="The folder that `score` writes to; by default paths.output."),
]
Verbose = Annotated[bool, Option("--verbose", help="Show Spark's own log.")]


def read_config(file: str | None, overrides: list[str] | None) -> Config:
    """Returns the config that --config and --set give. Either may be absent."""
    return load_config(file, overrides or ())


def required_path(config: Config, name: str, flag: str | None) -> str:
    """Returns the flag's value, or else `paths.<name>` from the config. Raises ConfigError if neither is set."""
    configured = getattr(config.paths, name)
    if not (flag or configured):
        raise ConfigError(f"Give --{name}, or set paths.{name} in the config.")
    return flag or configured


def runs_path(config: Config, flag: str | None) -> str:
    """Returns the value of --runs, or else `paths.output` from the config. Raises ConfigError if neither is set."""
    if not (location := flag or config.paths.output):
        raise ConfigError("Give --runs, or set paths.output in the config.")
    return location


@contextmanager
def spark_on_demand(verbose: bool) -> Iterator[None]:
    """Within the block, starts Spark when a storage URL is first opened, so that Spark's Hadoop client can read it.

    The session stays open until the block ends, for the subcommand's other work.
    """

    @cache
    def filesystem(scheme: str, authority: str) -> AbstractFileSystem | None:
        from cate_spark.spark.hadoop import hadoop_filesystem
        from cate_spark.spark.session import NoJavaError, active_session, spark_session

        try:
            spark = active_session() or sessions.enter_context(spark_session(verbose))
        except NoJavaError:
            return None
        return hadoop_filesystem(spark, scheme, authority)

    with ExitStack() as sessions, using_spark_filesystems(filesystem):
        yield


@contextmanager
def spark_work(verbose: bool) -> Iterator[SparkSession]:
    """Yields a Spark session, and shows the progress of the work that is done with it."""
    # Imported late, like all that needs Spark or scikit-learn, so that `--help` and `inspect` are quick.
    from cate_spark.spark.session import spark_session

    with progress(), spark_session(verbose) as spark:
        yield spark
