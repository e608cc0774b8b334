"""What `LocalModel.decide` returns for one record."""

from __future__ import annotations

from decimal import Decimal
from types import SimpleNamespace
from typing import Any, NamedTuple


class Order(NamedTuple):
    """A product to buy now."""

    product: str
    cost: Decimal  # its price, with any shared fee that this order is the first to incur
    basis: str  # why it is wanted: policy, required or explore


class Result(SimpleNamespace):
    """One record's orders and result. Every column of the `predictions` table is an attribute too, such as `decision`.

    Attributes
    ----------
    orders : list of Order
        The products to buy now, the most useful first. Each has `product`, `cost` and `basis`.
    status : {"provisional", "final", "incomplete"}
        It is provisional while there are orders, and incomplete if data that the record needs cannot be had.
    blocked : dict
        The products that the record wants and cannot have, each as "ineligible" or "unavailable".
    """

    orders: list[Order]
    status: str
    blocked: dict[str, str]

    def to_dict(self) -> dict[str, Any]:
        """Returns the attributes as a dict, in which each order is a dict too."""
        return vars(self) | {"orders": [order._asdict() for order in self.orders]}
