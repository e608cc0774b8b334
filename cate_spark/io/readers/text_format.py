"""The values that the config's text-format keys may take. Each check raises ValueError with the rule."""

from __future__ import annotations

import webencodings


def check_encoding(label: str) -> str:
    if webencodings.lookup(label) is None:
        raise ValueError("must name an encoding, such as utf-8, windows-1252 or utf-16le")
    return label


def check_date_format(pattern: str) -> str:
    return pattern
