"""One thing that a history can or cannot tell."""

from __future__ import annotations

from typing import NamedTuple


class Finding(NamedTuple):
    text: str  # with the way out
    misleads: bool = False  # whether a model trained on it would be wrong, and not only limited
