"""A stored model on pandas frames, with no JVM, ledger or rules."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from cate_spark.features.encoder import EMPTY_ID, REPEATED_ID, Encoded, RowErrors
from cate_spark.io.registry.folder import ModelStore
from cate_spark.model import Model
from cate_spark.model.decide import decide
from cate_spark.model.results import plan_columns, prediction_columns
from cate_spark.spec.names import match_names, require_names


def load(model_dir: object, version: str | None = None) -> LocalModel:
    """The live version of a model folder, or the one named."""
    stored = ModelStore(model_dir).open(version)
    return LocalModel(stored.model(), stored.name)


@dataclass(frozen=True, repr=False)
class LocalModel:
    """Rows that `score` would reject are left out with a warning, and `rejects` lists them.

    If the model has no id column, the frame's index is given back as `record_id`.
    """

    _model: Model
    version: str

    def __repr__(self) -> str:
        return f"LocalModel(version={self.version!r})"

    def plan(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The columns of `plans/`: a row for each product that a record wants and does not hold."""
        ids, batch = self._accept(frame)
        decisions = decide(self._model, batch)
        plans = self._table(ids.iloc[decisions.lines.record], plan_columns(self._model, decisions))
        return plans.assign(order_id=None, attempt=np.int32(1), model_version=self.version)

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The columns of `predictions/`: a row for each record, from the data that it holds."""
        ids, batch = self._accept(frame)
        columns = prediction_columns(self._model, decide(self._model, batch))
        return self._table(ids, columns).assign(model_version=self.version).set_axis(ids.index)

    def rejects(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The rows that `plan` and `predict` leave out, with the column and the cause."""
        ids, _, row_errors = self._read(frame)
        records = sorted(row_errors.reasons)
        reasons = pd.DataFrame(
            [row_errors.reasons[record] for record in records], columns=["column", "cause"]
        )
        return self._table(ids.iloc[records], {}).join(reasons)

    def _accept(self, frame: pd.DataFrame) -> tuple[pd.Series, Encoded]:
        ids, batch, row_errors = self._read(frame)
        if not row_errors.reasons:
            return ids, batch
        column, cause = next(iter(row_errors.reasons.values()))
        message = (
            f"Left out {len(row_errors.reasons):,} of {len(frame):,} rows; see rejects(). {column}: {cause}"
        )
        warnings.warn(message, stacklevel=3)
        accepted = np.flatnonzero(~row_errors.refused)
        return ids.iloc[accepted], batch.take(accepted)

    def _read(self, frame: pd.DataFrame) -> tuple[pd.Series, Encoded, RowErrors]:
        if not isinstance(frame, pd.DataFrame):
            raise TypeError(f"Expected a pandas DataFrame, not {type(frame).__name__}.")
        spec, encoder = self._model.spec, self._model.encoder
        frame = frame.rename(columns=str)
        if spec.id and spec.id == frame.index.name and spec.id not in frame:
            frame = frame.assign(**{spec.id: frame.index})
        found = require_names(filter(None, [spec.id, *spec.free_columns]), frame.columns, "The frame")
        found |= match_names([*spec.priced_columns, *encoder.status_columns.values()], frame.columns)
        batch, row_errors = encoder.encode(
            {name: _to_arrow(frame[spelling]) for name, spelling in found.items()}
        )
        if not spec.id:
            return frame.index.to_series(), batch, row_errors
        ids = frame[found[spec.id]]
        keys = ids.astype(str).str.strip()
        row_errors.add((ids.isna() | (keys == "")).to_numpy(bool), spec.id, EMPTY_ID)
        row_errors.add(keys.duplicated(keep=False).to_numpy(), spec.id, REPEATED_ID)
        return ids, batch, row_errors

    def _table(self, ids: pd.Series, columns: dict[str, pa.Array]) -> pd.DataFrame:
        table = pd.DataFrame({name: column.to_pandas() for name, column in columns.items()})
        table.insert(0, self._model.spec.id_column, ids.reset_index(drop=True))
        return table


def _to_arrow(column: pd.Series) -> pa.Array:
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        # An object column that mixes numbers and text reads as a CSV file's would.
        return pa.array(column.astype("string"), from_pandas=True)
