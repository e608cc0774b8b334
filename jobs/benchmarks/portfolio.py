"""Generated accounts: amounts, counts and string ids."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from joblib import Parallel, delayed

from cate_spark.arrays import sigmoid

FREE_COLUMNS, SEGMENTS, SIGNALS = 6, 4, 3
_CELLS_PER_FILE = 15_000_000


@dataclass(frozen=True)
class Portfolio:
    """Each segment's outcome follows three priced columns of its own. The others are noise."""

    products: int = 18
    priced_columns: int = 54
    largest_segment: float = 0.4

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

    def incumbent(self, points_file: Path) -> dict[str, object]:
        """Writes a points table with eight bins of every column, and returns the keys that keep it."""
        records, rows = self.records(10_000, 0).drop_columns(["id", "defaulted"]), []
        for name in records.column_names:
            edges = [-np.inf, *np.unique(np.quantile(records[name], np.arange(1, 8) / 8)), np.inf]
            step = 8 if name in self.signals else 1
            rows += [
                f'{name},"[{low},{high})",{step * (3.5 - n)}' for n, (low, high) in enumerate(pairwise(edges))
            ]
        points_file.write_text("\n".join(["variable,bin,points", *rows]))
        bands = {"labels": ["decline", "approve"], "cutoffs": [-50]}
        return {"incumbent": {"scorecard": str(points_file)}, "bands": bands, "rounds": 3, "budget": None}

    @property
    def signals(self) -> set[str]:
        return {f"paid{index}" for index in range(SEGMENTS * SIGNALS)}

    def records(self, rows: int, first_id: int, holding: float = 1.0) -> pa.Table:
        """`holding` of the records hold every product, and the others none."""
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

    def write(self, folder: Path, rows: int, first_id: int = 0, holding: float = 1.0) -> Path:
        size = _CELLS_PER_FILE // (FREE_COLUMNS + self.priced_columns)

        def write_file(start: int) -> None:
            table = self.records(min(size, rows - start), first_id + start, holding)
            pq.write_table(table, folder / f"{start:012d}.parquet")

        folder.mkdir()
        Parallel(n_jobs=-1, prefer="threads")(delayed(write_file)(start) for start in range(0, rows, size))
        return folder
