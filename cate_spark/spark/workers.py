"""Refusals that are raised inside Spark's workers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from cate_spark import errors

# The message runs to a blank line, or to where the JVM's part of the trace begins.
_REFUSAL = re.compile(
    r"^\s*cate_spark\.errors\.(CateError|ConfigError|DataError): (.*?)(?=\n\s*\n|\n\s+at |\s*\Z)", re.S | re.M
)
_UNREADABLE_FILE = re.compile(
    r"(?:Encountered error while reading file|Could not read footer for file:?) (\S+?)\.?\s"
)


@contextmanager
def unwrap_worker_errors() -> Iterator[None]:
    """On the driver, turns a worker's long trace back into the refusal that caused it."""
    try:
        yield
    except errors.CateError:
        raise
    except Exception as error:
        trace = str(error)
        if refusals := _REFUSAL.findall(trace):
            kind, message = refusals[-1]
            raise getattr(errors, kind)(message) from None
        if unreadable := _UNREADABLE_FILE.search(trace):
            raise errors.DataError(
                f"Spark could not read {unreadable[1]}. It is damaged, or it changed during the run."
            ) from error
        raise
