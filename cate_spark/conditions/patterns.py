"""The patterns of LIKE, RLIKE and `to_date`, as regular expressions for Python."""

from __future__ import annotations

import re

from cate_spark.conditions.terms import NeedsSparkError

# The pieces of a regular expression that mean the same to Java and to Python, but for `.` and `$`.
_ESCAPE = r"\\[dDsSwWtnr]|\\[^0-9A-Za-z]"
_SHARED_PIECE = re.compile(
    rf"{_ESCAPE}|\[\^?(?!\^)(?:{_ESCAPE}|(?!&&|--|\|\||~~)[^\[\]\\])+\]|\((?:\?[:=!]|(?!\?))"
    r"|(?:[*+?]|\{[0-9]+(?:,[0-9]*)?\})\??(?![*+?{])|[^\\\[({*+?]"
)
_LINE_ENDS = "\n\r\x85\u2028\u2029"
_AS_IN_JAVA = {".": f"[^{_LINE_ENDS}]", "$": f"(?=(?:\r\n|(?<!\r)\n|[{_LINE_ENDS[1:]}])?\\Z)"}
_DATE_PARTS = ("y", "M", "d", "H", "m", "s")


def like_regex(pattern: str, escape: str) -> re.Pattern[str]:
    pieces = []
    for piece in re.findall(f"{re.escape(escape)}.?|.", pattern, re.S):
        if piece[0] != escape:
            pieces.append({"%": ".*", "_": "."}.get(piece) or re.escape(piece))
        elif piece[1:] in ("%", "_", escape):
            pieces.append(re.escape(piece[1]))
        else:
            raise NeedsSparkError(f"the LIKE pattern {pattern!r}")
    return re.compile("".join(pieces), re.S)


def java_regex(pattern: str) -> re.Pattern[str]:
    body = pattern.removeprefix("(?i)")
    pieces = _SHARED_PIECE.findall(body)
    refusal = NeedsSparkError(f"RLIKE with the pattern {pattern!r}")
    if "".join(pieces) != body:
        raise refusal
    flags = re.ASCII if body == pattern else re.ASCII | re.IGNORECASE
    try:
        return re.compile("".join(_AS_IN_JAVA.get(piece, piece) for piece in pieces), flags)
    except re.error:
        raise refusal from None


def date_regex(date_format: str) -> tuple[str, str]:
    """Returns a regular expression for dates in this format, and a replacement that puts the year first.

    Both are for Java, whose `$1` is Python's `\\1`. The format may have only numbers, such as `dd/MM/yyyy`.
    """
    pieces = re.findall(r"yyyy|MM?|dd?|HH?|mm|ss|'T'|[-/.: ]", date_format)
    parts = [piece[0] for piece in pieces if piece[0] in _DATE_PARTS]
    if "".join(pieces) != date_format or sorted(parts) != sorted(_DATE_PARTS[: max(len(parts), 1)]):
        raise NeedsSparkError(f"the date format {date_format!r}")
    digits = "([0-9]{2})" if re.search("yM|My|Md|dM|dy|yd", date_format) else "([0-9]{1,2})"
    shapes = {"y": "([0-9]{4})", **dict.fromkeys(_DATE_PARTS[1:], digits), "'": "T"}
    regex = "".join(shapes.get(piece[0], f"[{piece}]") for piece in pieces)
    defaults = zip(_DATE_PARTS, "011000", strict=True)
    groups = [f"${parts.index(part) + 1}" if part in parts else default for part, default in defaults]
    return f"^{regex}$", "{}-{}-{} {}:{}:{}".format(*groups)
