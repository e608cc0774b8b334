"""How a night is run. A model version stores the Controls, and each run reads the other settings afresh."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True)
class TextFormat:
    encoding: str = "utf-8"
    decimal: str | None = None
    date_format: str | None = None
    escape: str | None = None


@dataclass(frozen=True)
class Orders:
    review_days: int = 30
    pending_days: int = 7
    retries: int = 2
    carry_open: bool = False
    ledger: bool = True  # false lets a model with no id go on without one


@dataclass(frozen=True)
class Rule:
    eligible: str | None = None
    required: str | None = None
    max_age_days: int | None = None
    available: bool = True


@dataclass(frozen=True)
class Gates:
    max_reject_share: float = 0.01
    max_missing_share: float = 0.2
    dead_feeds: Literal["fail", "warn"] = "fail"
    max_drift: float = 0.25
    max_change: float = 0.5
    selective_history: Literal["fail", "warn"] = "fail"


@dataclass(frozen=True)
class Explore:
    share: float  # of the records, which buy everything


@dataclass(frozen=True)
class Controls:
    """The settings that limit what may be ordered. A version stores them, so that no config can leave them out."""

    nightly_cap: int | None = None
    orders: Orders = Orders()
    rules: dict[str, Rule] = field(default_factory=dict)  # by product


@dataclass(frozen=True)
class Operations(Controls):
    """All the settings of one run."""

    text: TextFormat = TextFormat()
    gates: Gates = Gates()
    explore: Explore | None = None
    keep_records: bool = False
    publish: dict[str, str] = field(default_factory=dict)  # a catalog name, by the run's table

    @property
    def controls(self) -> Controls:
        """The part that a version stores. An outage is tonight's alone, so `available` is left out."""
        rules = {name: replace(rule, available=True) for name, rule in self.rules.items()}
        return Controls(
            self.nightly_cap, self.orders, {n: rule for n, rule in rules.items() if rule != Rule()}
        )
