"""What a policy for ordering reports does to a rating plan's premiums, measured on records that did not shape it.

The full premium is the plan's with every report that a record may have. A premium is mis-rated by its distance from
that, in either direction. Leakage is the mis-rated share of the full premium. Money is in currency units, per record.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# What kept a policy from ordering still less: the premium that would be missed, the ceiling on leakage, or too few
# records to certify on. With "budget", the average budget forced it to order less than would pay.
Limit = Literal["money", "ceiling", "records", "budget"]
ERROR_EDGES = (0.02, 0.05, 0.1, 0.2, 0.4)  # of the histogram, as shares of a record's full premium


@dataclass(frozen=True)
class ProductLeakage:
    """What one report costs and finds, and what is missed for want of it, as means over all records."""

    name: str
    share: float  # of the records, for which it is ordered
    spend: float  # without any shared fee
    found: float  # how far it moved the premiums of the records that ordered it
    missed: float  # how far it would have moved those of the others


@dataclass(frozen=True)
class GroupLeakage:
    """The figures of some records, such as those that ordered the same reports."""

    name: str
    records: int
    spend: float
    premium: float  # the full premium
    undercharged: float
    overcharged: float

    @property
    def leakage(self) -> float:
        """The mis-rated share of the full premium. Overcharges add to it."""
        return (self.undercharged + self.overcharged) / self.premium if self.premium else 0.0


@dataclass(frozen=True)
class Leakage:
    """A policy's bill, and the premium that it mis-rates."""

    overall: GroupLeakage
    full_bill: float  # of every report that the plan reads
    missed: float  # the mis-rated premium times `conversion`
    incomplete: float  # the share of the records that got no premium
    exact: float  # the share of the records whose premium is the full one
    too_low: tuple[float, ...]  # the shares of the records that are undercharged, in the bins of ERROR_EDGES
    too_high: tuple[float, ...]
    by_product: tuple[ProductLeakage, ...]
    by_basket: tuple[GroupLeakage, ...]
    by_group: dict[str, tuple[GroupLeakage, ...]]  # by `audit_only` column
    stopped_by: Limit

    @property
    def net_saving(self) -> float:
        """The fall in the bill, less the premium that is missed."""
        return self.full_bill - self.overall.spend - self.missed
