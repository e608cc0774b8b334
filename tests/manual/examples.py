"""Runs the shell blocks of a page of the manual, and compares or rewrites the output that the page shows.

A `text` block straight after an `sh` block is that block's output. A verb runs in this process, so that all of them
share one Spark session, and any other command runs in bash. A `console` block is for commands that are not run.
"""

import io
import os
import re
import shlex
import subprocess
import sys
import textwrap
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

from cate_spark.cli import main
from tests.conftest import ROOT

# Each group of pages runs in order, from one empty folder, since a guide goes on from the tutorial's files.
WALKS = {
    "demo": ["README.md"],
    "lender": ["docs/tutorial.md", "docs/guides/complaints.md", "docs/guides/monitoring.md"],
    "scorecard": ["docs/guides/scorecard.md"],
    "insurer": ["docs/guides/rating-plan.md"],
}
_BLOCK = re.compile(r"^```sh\n(?P<commands>(?s:.*?))^```\n(?:\n```text\n(?P<shown>(?s:.*?))^```\n)?", re.M)
_VERB = re.compile(r"(?:cate-spark|\./spark-submit\.sh) (?P<words>.*?)(?P<rest> [>|] .*)?")
_COMMAND = re.compile(r"^.*<<'END'\n(?s:.*?)^END$|^(?:.*\\\n)*.+$", re.M)
_SKIPPED = ("./spark-submit.sh test", "source .venv/bin/activate")
_WIDTH = 116


class Example(NamedTuple):
    commands: str
    shown: str | None


def examples(page):
    return [Example(**found.groupdict()) for found in _BLOCK.finditer(_text(page))]


def run(commands):
    """Runs the commands in the current folder, which `cd` changes, and returns what they printed."""
    printed = ""
    for command in _COMMAND.findall(commands):
        if command.startswith(_SKIPPED):
            continue
        if command.startswith("cd "):
            os.chdir(shlex.split(command)[1])
        elif verb := _VERB.fullmatch(command.replace("\\\n", " ")):
            with redirect_stdout(io.StringIO()) as output:
                code = main(shlex.split(verb["words"], comments=True))
            assert code == 0, command
            printed += _in_bash(f"cat {verb['rest'] or ''}", output.getvalue())
        else:
            printed += _in_bash(command)
    return _for_a_page(printed)


def shape(output):
    """Returns the words of some output, with every number and every generated name as `0`."""
    output = re.sub(r"\b\d{8}-\d{6}-[0-9a-f]{4}\b|\b[0-9a-f]{32}\b", "0", output)
    return re.sub(r"[-+]?\d+([.,]\d+)*|─+", "0", output).split()


def rewrite(page):
    """Runs the page's commands, and puts what they print in place of the output that it shows."""

    def with_new_output(found):
        printed = run(found["commands"])
        return (
            found[0]
            if found["shown"] is None
            else f"```sh\n{found['commands']}```\n\n```text\n{printed}```\n"
        )

    (ROOT / page).write_text(_BLOCK.sub(with_new_output, _text(page)), encoding="utf-8")


def _text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def _in_bash(command, given=""):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"input": given, "env": os.environ | {"PATH": path}, "encoding": "utf-8"}
    return subprocess.run(["bash", "-ec", command], check=True, stdout=subprocess.PIPE, **options).stdout


def _for_a_page(printed):
    """Returns the output as a narrow terminal would show it, without this machine's paths."""
    lines = [line.rstrip() for line in printed.replace(f"{Path.cwd()}/", "").splitlines()]
    wrapped = (
        textwrap.fill(line, _WIDTH, break_on_hyphens=False) if line[:1] != " " else line for line in lines
    )
    return re.sub(r"\n{3,}", "\n\n", "\n".join(wrapped)).strip("\n") + "\n"
