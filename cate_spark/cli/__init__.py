"""The command line: its list of verbs (subcommands), and `main`, which `./spark-submit.sh` and `cate-spark` call."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence

import typer

from cate_spark.cli import compare, evaluate, first_steps, inspect, monitor, records, score, train
from cate_spark.cli.console import complain
from cate_spark.cli.options import spark_on_demand
from cate_spark.errors import CateError

__all__ = ["main"]

_HELP = """Learn which data is worth buying for whom, and plan each night's purchases.

Every verb exits with 0 when it is done, 2 for bad usage or config, 3 for data that it refuses or a check that fails,
and 1 for anything else, such as a lost cluster. Only the last is worth a retry.
"""

# A verb's docstring is its entry in docs/reference/commands.md. `--help` shows the part before any form feed.
_app = typer.Typer(
    help=_HELP,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_VERBS = (
    first_steps.demo,
    first_steps.init,
    first_steps.check,
    train.train,
    train.replan,
    score.score,
    score.rebuild,
    records.explain,
    records.erase,
    train.promote,
    inspect.inspect,
    evaluate.evaluate,
    compare.compare,
    monitor.monitor,
    monitor.collect,
)
for _verb in _VERBS:
    _app.command()(_verb)


def main(argv: Sequence[object] | None = None) -> int:
    """Runs one verb, and returns 0 when done, 2 for bad usage or config, 3 for refused data, 1 for anything else."""
    words = [str(word) for word in (sys.argv[1:] if argv is None else argv)]
    try:
        with spark_on_demand(verbose="--verbose" in words):
            _app(words, prog_name="cate-spark")
    except SystemExit as done:
        return int(done.code or 0)
    except CateError as error:
        complain(f"Error: {error}")
        return error.exit_code
    except Exception:
        traceback.print_exc()
        return 1
    return 0
