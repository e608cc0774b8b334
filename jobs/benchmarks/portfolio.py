"""Two tables of generated accounts, a wide one and a narrow one, each with its config."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from joblib import Parallel, delayed

from cate_spark.arrays import sigmoid

FREE_COLUMNS, SEGMENTS, SIGNALS = 6, 4, 3
_CELLS_PER_FILE = 15_000_000
_MONTHS = 6
_MONTHLY_PRICES = {"status": (2.0, 1.5), "bill": (0.8, 1.2), "payment": (0.8, 1.2)}  # recent, and earlier
_STATUS_EDGES = (-1.1, -0.45, 1.0, 1.2, 2.2, 2.6, 2.9, 3.0, 3.1, 3.6)  # cut a standard normal into -2 to 8


class Portfolio(ABC):
    """Its records have an `id`, the label `defaulted`, and `width` other columns."""

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    @abstractmethod
    def signals(self) -> set[str]:
        """Returns the priced columns that say something about the outcome."""

    @abstractmethod
    def config(self) -> dict[str, object]: ...

    @abstractmethod
    def records(self, rows: int, first_id: int, holding: float = 1.0) -> pa.Table:
        """`holding` of the records hold every product, and the others none."""

    def incumbent(self, points_file: Path) -> dict[str, object]:
        """Writes a points table with eight bins of every column, and returns the keys that keep it."""
        no_inputs = ["id", "defaulted", *cast(list[str], self.config().get("audit_only", []))]
        records, rows = self.records(10_000, 0).drop_columns(no_inputs), []
        for name in records.column_names:
            edges = [-np.inf, *np.unique(np.quantile(records[name], np.arange(1, 8) / 8)), np.inf]
            step = 8 if name in self.signals else 1
            rows += [
                f'{name},"[{low},{high})",{step * (3.5 - n)}' for n, (low, high) in enumerate(pairwise(edges))
            ]
        points_file.write_text("\n".join(["variable,bin,points", *rows]))
        bands = {"labels": ["decline", "approve"], "cutoffs": [-50]}
        return {"incumbent": {"scorecard": str(points_file)}, "bands": bands, "rounds": 3, "budget": None}

    def write(self, folder: Path, rows: int, first_id: int = 0, holding: float = 1.0) -> Path:
        size = _CELLS_PER_FILE // self.width

        def write_file(start: int) -> None:
            table = self.records(min(size, rows - start), first_id + start, holding)
            pq.write_table(table, folder / f"{start:012d}.parquet")

        folder.mkdir()
        Parallel(n_jobs=-1, prefer="threads")(delayed(write_file)(start) for start in range(0, rows, size))
        return folder


@dataclass(frozen=True)
class Wide(Portfolio):
    """Accounts have string ids, amounts and counts.

    Each segment's outcome follows three priced columns of its own. The others are noise.
    """

    products: int = 18
    priced_columns: int = 54
    largest_segment: float = 0.4

    @property
    def width(self) -> int:
        return FREE_COLUMNS + self.priced_columns

    @property
    def signals(self) -> set[str]:
        return {f"paid{index}" for index in range(SEGMENTS * SIGNALS)}

    def config(self) -> dict[str, object]:
        columns = [f"paid{index}" for index in range(self.priced_columns)]
        return {
            "id": "id",
            "label": "defaulted",
            "observed": [f"free{index}" for index in range(FREE_COLUMNS)],
            "products": {
                f"product{index}": {
                    "price": 0.5 + index % 5 * 0.45,
                    "columns": columns[index :: self.products],
                }
                for index in range(self.products)
            },
            "budget": {"per_record": 6},
            "decision": {"false_negative": 300, "false_positive": 60},
        }

    def records(self, rows: int, first_id: int, holding: float = 1.0) -> pa.Table:
        rng = np.random.default_rng(first_id)
        others = (1 - self.largest_segment) / (SEGMENTS - 1)
        segment = rng.choice(SEGMENTS, rows, p=[self.largest_segment, *[others] * (SEGMENTS - 1)])
        free = 0.15 * rng.standard_normal((FREE_COLUMNS, rows)) + (
            segment == np.arange(FREE_COLUMNS)[:, None] % SEGMENTS
        )
        paid = rng.standard_normal((self.priced_columns, rows))
        own = [paid[SIGNALS * segment + index, np.arange(rows)] for index in range(SIGNALS)]
        risk = -2.6 + 0.3 * segment + 1.2 * own[0] + 0.8 * own[1] + 0.5 * own[2]
        empty = rng.random(rows) >= holding

        def realistic(values: np.ndarray, index: int) -> np.ndarray:
            return np.exp(7 + values).round(2) if index % 3 else np.exp(2 + values / 2).astype(np.int32)

        numbers = pc.utf8_lpad(pa.array(np.arange(first_id, first_id + rows)).cast(pa.string()), 12, "0")
        return pa.table(
            {
                "id": pc.binary_join_element_wise("ACC", numbers, "-"),
                **{f"free{index}": realistic(values, index) for index, values in enumerate(free)},
                **{f"paid{i}": pa.array(realistic(values, i), mask=empty) for i, values in enumerate(paid)},
                "defaulted": rng.random(rows) < sigmoid(risk),
            }
        )


class Narrow(Portfolio):
    """Card accounts have whole-number ids, five facts about the holder, and six months of history.

    A month has a repayment status, a bill and a payment, and month 0 is the latest. The outcome follows the
    holder's hidden strain, which recent statuses show best, and the share of the limit that is in use.
    """

    @property
    def width(self) -> int:
        return 5 + 3 * _MONTHS

    @property
    def signals(self) -> set[str]:
        return {f"{kind}{month}" for kind in _MONTHLY_PRICES for month in range(_MONTHS)}

    def config(self) -> dict[str, object]:
        products = {}
        for kind, (recent_price, earlier_price) in _MONTHLY_PRICES.items():
            columns, recent = [f"{kind}{month}" for month in range(_MONTHS)], 1 if kind == "status" else 2
            products[f"recent_{kind}"] = {"price": recent_price, "columns": columns[:recent]}
            products[f"earlier_{kind}"] = {"price": earlier_price, "columns": columns[recent:]}
        return {
            "id": "id",
            "label": "defaulted",
            "observed": ["credit_limit", "education"],
            "audit_only": ["sex", "marriage", "age"],
            "products": products,
            "decision": {"false_negative": 300, "false_positive": 100},
        }

    def records(self, rows: int, first_id: int, holding: float = 1.0) -> pa.Table:
        rng, months = np.random.default_rng(first_id), (_MONTHS, rows)
        wealth, use, strain = rng.standard_normal((3, rows))
        strain = 0.95 * strain - 0.3 * wealth
        limit = np.exp(11.7 + 0.85 * wealth).round(-4).clip(10_000, 800_000)

        blur = np.linspace(0.45, 0.9, _MONTHS)[:, None]
        lateness = (strain + blur * rng.standard_normal(months)) / np.hypot(1, blur)
        status = np.searchsorted(_STATUS_EDGES, lateness) - 2
        used = sigmoid(2 * use - 0.7 * wealth - 1 + 0.5 * rng.standard_normal(months))
        bill = (limit * used).round() * rng.choice([1, 0, -1], months, p=[0.88, 0.1, 0.02])
        payment = np.exp(7.9 + 0.5 * wealth + 0.4 * use + rng.standard_normal(months))
        payment = np.where(rng.random(months) < 0.4, payment.round(-3), payment.round())
        payment *= rng.random(months) > sigmoid(0.7 * strain - 1.8)
        risk = -1.9 + 0.4 * strain + 1.6 * (status[0] > 0) + 0.7 * (status[1] > 0) + 0.4 * use
        empty = rng.random(rows) >= holding

        return pa.table(
            {
                "id": np.arange(first_id, first_id + rows),
                "credit_limit": limit,
                "education": rng.choice(7, rows, p=[0.005, 0.35, 0.46, 0.16, 0.01, 0.01, 0.005]),
                "sex": rng.choice([1, 2], rows, p=[0.4, 0.6]),
                "marriage": rng.choice(4, rows, p=[0.005, 0.45, 0.53, 0.015]),
                "age": (21 + rng.gamma(2.5, 6, rows)).clip(max=79).astype(np.int64),
                **{
                    f"{kind}{month}": pa.array(values[month], mask=empty)
                    for kind, values in {"status": status, "bill": bill, "payment": payment}.items()
                    for month in range(_MONTHS)
                },
                "defaulted": rng.random(rows) < sigmoid(risk),
            }
        )
