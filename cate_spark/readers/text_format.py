"""The checks of the config keys `encoding` and `date_format`, and the look-up of an encoding by its name."""

from __future__ import annotations

import codecs
import re
from datetime import datetime, timezone

import webencodings

from cate_spark.readers.dates import to_strptime


def find_encoding(label: str) -> webencodings.Encoding:
    """Returns the encoding that has this name on the web or in Python. Raises LookupError if none has."""
    if encoding := webencodings.lookup(label):
        return encoding
    "".encode(label)  # refuses codecs that are not of text, such as base64
    codec = codecs.lookup(label)
    return webencodings.lookup(codec.name.removesuffix("-sig")) or webencodings.Encoding(codec.name, codec)


def check_encoding(label: str) -> str:
    """Returns the label if it names an encoding, and otherwise raises a ValueError that says what is required."""
    try:
        find_encoding(label)
    except (LookupError, ValueError):
        raise ValueError("must name an encoding, such as utf-8, windows-1252 or utf-16le") from None
    return label


def check_date_format(date_format: str) -> str:
    """Returns the format if dates can be read by it, and otherwise raises a ValueError that says what is required."""
    pattern, example = to_strptime(date_format), datetime(2024, 11, 30, tzinfo=timezone.utc)
    try:
        read = datetime.strptime(example.strftime(pattern), pattern)
    except (ValueError, re.error):
        read = datetime.min
    unknown_letters = re.search("[a-su-y]", re.sub("%.", "", pattern)) and "%" not in date_format
    unknown_directive = re.search("%[^YyfjzaAbBpZdmHIMS]", pattern)
    if unknown_letters or unknown_directive or (read.year, read.month) != (2024, 11):
        raise ValueError("must show where the year, month and day stand, as in DD/MM/YYYY or %d/%m/%Y")
    return date_format
