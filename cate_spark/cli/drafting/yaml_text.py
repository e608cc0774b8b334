"""Names, amounts, lists and comments as the YAML of a draft config writes them. A user's name stays text."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Iterable

from cate_spark.config.money import format_money

_WIDTH = 110  # of the YAML's lines
_PLAIN = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")  # a name that YAML needs no quotes for
_KEYWORDS = {"true", "false", "null", "yes", "no", "y", "n", "on", "off"}  # in YAML 1.1 or 1.2


def wrapped_list(key: str, names: Iterable[str]) -> str:
    """Returns `key: [a, b, ...]`, on as many lines as it needs."""
    lines = [f"{key}: ["]
    for name in map(quoted, names):
        if len(lines[-1]) + len(name) >= _WIDTH:
            lines.append("  ")
        lines[-1] += f"{name}, "
    return "\n".join(map(str.rstrip, lines)).removesuffix(",") + "]"


def quoted(name: str) -> str:
    """Returns the name as YAML, in quotes wherever a parser could read it as anything but that text."""
    if _PLAIN.fullmatch(name) and name.lower() not in _KEYWORDS and not name.startswith("_"):
        return name
    return _as_printable(json.dumps(name, ensure_ascii=False))


def sql_name(name: str) -> str:
    """Returns a column's name as a condition must write it."""
    return name if name.isascii() and name.isidentifier() else "`{}`".format(name.replace("`", "``"))


def money_text(millionths: int) -> str:
    return format_money(millionths).replace(",", "")


def comment(text: str) -> str:
    lines = textwrap.wrap(_as_printable(text), _WIDTH - 4, break_long_words=False, break_on_hyphens=False)
    return "# " + "\n#   ".join(lines)


def _as_printable(text: str) -> str:
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
