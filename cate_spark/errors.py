"""The errors that a user can act on, and two helpers for their messages.

Each message names its cause and the fix, and the command line shows it without a stack trace.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from itertools import islice


class CateError(ValueError):
    """The base class of the package's errors. `exit_code` is the command line's exit status for the error."""

    exit_code = 1


class ConfigError(CateError):
    """Bad usage or config."""

    exit_code = 2


class DataError(CateError):
    """Data or a stored model was refused, or a data-quality check failed."""

    exit_code = 3


class NoFilesError(DataError):
    """A table's location holds no file with data."""


class BudgetError(DataError):
    """No acceptable purchase policy fits within the budgets."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest known name, to append to a message, or "" if none is close."""
    spellings = {candidate.casefold(): candidate for candidate in known}
    closest = difflib.get_close_matches(name.casefold(), spellings, n=1)
    return f" Did you mean {spellings[closest[0]]!r}?" if closest else ""


def listing(values: Iterable[object], most: int = 10) -> str:
    """Returns the first `most` values, quoted and separated by commas, and then "..." if there are more."""
    shown = [repr(value) for value in islice(values, most + 1)]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")
