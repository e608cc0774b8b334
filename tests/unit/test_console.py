"""Nothing that a user's text holds can act on the terminal."""

import json
import logging

import pytest
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from cate_spark.cli import main
from cate_spark.cli.console import complain, printable, progress, say

HOSTILE = "a\x1b]0;title\x07\x1b[2J\x9b1m\u202eé"
SPELT = r"a\u001b]0;title\u0007\u001b[2J\u009b1m\u202eé"


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_messages_logs_and_tables_spell_out_control_characters(terminal, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    table = Table(HOSTILE, "next")
    table.add_row(HOSTILE, "x")
    say(HOSTILE, table, Padding(Text(HOSTILE)))
    complain(HOSTILE)
    with progress():
        logging.getLogger("cate_spark").warning("%s", HOSTILE)
        logging.getLogger("cate_spark").info("%s", HOSTILE)
    out, err = capsys.readouterr()
    assert out.count(SPELT) == 3
    assert err.count(SPELT) >= 2
    assert [code for code in ("\x1b]0", "\x07", "\x1b[2J", "\x9b", "\u202e") if code in out + err] == []


def test_a_table_stays_aligned(capsys):
    table = Table("name", "next")
    table.add_row(HOSTILE, "x")
    say(table)
    assert len(set(map(len, capsys.readouterr().out.splitlines()))) == 1


def test_printable_json_means_the_same():
    assert json.loads(printable(json.dumps([HOSTILE], ensure_ascii=False, indent=2))) == [HOSTILE]


def test_a_verbs_error_keeps_a_name_as_text(tmp_path, capsys):
    assert main(["inspect", "--model", tmp_path / "m\x1b[2J"]) in (2, 3)
    printed = capsys.readouterr().err
    assert r"m\u001b[2J" in printed
    assert "\x1b" not in printed
