"""A stored model on pandas frames and on files, with no JVM, ledger or rules."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from cate_spark.features.encoder import Encoded, RowErrors
from cate_spark.features.ids import reject_bad_ids
from cate_spark.io.readers import dates
from cate_spark.io.readers.parts import text_roles
from cate_spark.io.readers.tables import column_names, open_parts, read_whole
from cate_spark.io.registry.folder import ModelStore
from cate_spark.model import Model
from cate_spark.model.decide import decide
from cate_spark.model.results import plan_columns, prediction_columns
from cate_spark.spark.active import through_active_session
from cate_spark.spec.names import match_names, require_names
from cate_spark.spec.operations import TextFormat

Records: TypeAlias = "pd.DataFrame | str | os.PathLike[str]"


def load(
    model_dir: object,
    version: str | None = None,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> LocalModel:
    """Open a stored model, to score records in this process.

    Parameters
    ----------
    model_dir : str or path
        The folder, or its URL, that `train` wrote.
    version : str, optional
        The name of a stored version. Left out, the live one.
    config : dict, str or path, optional
        A config, or its file. Only `encoding`, `decimal`, `date_format` and `escape` are used: they say how
        files are read, and `date_format` applies to a frame's text too.

    Returns
    -------
    LocalModel

    Raises
    ------
    DataError
        If the folder has no such version, or it is damaged.
    ConfigError
        If `config` is not valid.
    """
    with through_active_session():
        stored = ModelStore(model_dir).open(version)
    if config is None:
        return LocalModel(stored.model(), stored.name)
    from cate_spark.config import Config, load_config  # slow to import, and scoring needs none of it

    with through_active_session():
        settings = Config(config) if isinstance(config, Mapping) else load_config(os.fspath(config))
    return LocalModel(stored.model(), stored.name, settings.operations.text)


@dataclass(frozen=True, repr=False)
class LocalModel:
    """A model that plans and predicts without Spark. Get one from `load`, or from `CateModel.to_local`.

    Rows that `score` would reject are left out with a warning, and `rejects` lists them. If the model has no id
    column, the frame's index, or the row's number in the files, is given back as `record_id`.

    Give a file by its path, so that it is read as `score` reads it. By default, `pandas.read_csv` turns the
    levels `None` and `NA` into blanks, and `042` into 42.

    Attributes
    ----------
    version : str
        The name of the model's version.
    """

    _model: Model
    version: str
    _text: TextFormat = field(default_factory=TextFormat)

    def __repr__(self) -> str:
        return f"LocalModel(version={self.version!r})"

    def plan(self, frame: Records) -> pd.DataFrame:
        """Say what to buy for each record.

        Parameters
        ----------
        frame : DataFrame, str or path
            The records, or a file, folder or glob of them. They need the id and the observed columns.

        Returns
        -------
        DataFrame
            The columns of `plans/`: a row for each product that a record wants and does not hold.
        """
        ids, batch = self._accept(frame)
        decisions = decide(self._model, batch)
        plans = self._table(ids.iloc[decisions.lines.record], plan_columns(self._model, decisions))
        return plans.assign(order_id=None, attempt=np.int32(1), model_version=self.version)

    def predict(self, frame: Records) -> pd.DataFrame:
        """Score each record from the data that it holds.

        Parameters
        ----------
        frame : DataFrame, str or path
            The records, or a file, folder or glob of them. They need the id and the observed columns.

        Returns
        -------
        DataFrame
            The columns of `predictions/`: a row for each accepted record, under the frame's index.
        """
        ids, batch = self._accept(frame)
        columns = prediction_columns(self._model, decide(self._model, batch))
        return self._table(ids, columns).assign(model_version=self.version).set_axis(ids.index)

    def rejects(self, frame: Records) -> pd.DataFrame:
        """List the rows that `plan` and `predict` leave out.

        Parameters
        ----------
        frame : DataFrame, str or path
            The records, or a file, folder or glob of them. They need the id and the observed columns.

        Returns
        -------
        DataFrame
            Each such row's id, with the `column` at fault and the `cause`.
        """
        ids, _, row_errors = self._read(frame)
        records = sorted(row_errors.reasons)
        reasons = pd.DataFrame(
            [row_errors.reasons[record] for record in records], columns=["column", "cause"]
        )
        return self._table(ids.iloc[records], {}).join(reasons)

    def _accept(self, frame: Records) -> tuple[pd.Series, Encoded]:
        ids, batch, row_errors = self._read(frame)
        if not row_errors.reasons:
            return ids, batch
        column, cause = next(iter(row_errors.reasons.values()))
        message = f"Left out {len(row_errors.reasons):,} of {len(ids):,} rows; see rejects(). " + (
            f"{column}: {cause}" if column else cause
        )
        warnings.warn(message, stacklevel=3)
        accepted = np.flatnonzero(~row_errors.refused)
        return ids.iloc[accepted], batch.take(accepted)

    def _read(self, frame: Records) -> tuple[pd.Series, Encoded, RowErrors]:
        if isinstance(frame, pd.DataFrame):
            return self._encode(frame, RowErrors(len(frame)), self._text.date_format)
        if isinstance(frame, str | os.PathLike):
            with through_active_session():
                return self._encode(*self._read_files(os.fspath(frame)), date_format=None)
        raise TypeError(f"Expected a pandas DataFrame or a path, not {type(frame).__name__}.")

    def _read_files(self, location: str) -> tuple[pd.DataFrame, RowErrors]:
        """The columns that the model needs, and the rows that are no records, such as a totals line."""
        spec, encoder = self._model.spec, self._model.encoder
        parts = open_parts(location, spec.named_columns, self._text)
        present, ids = column_names(parts), [spec.id] if spec.id else []
        found = require_names([*ids, *spec.free_columns], present, location)
        found |= match_names(spec.optional_columns, present)
        roles = text_roles([*spec.categories, *encoder.categories], spec.exact_text)
        roles.update(dict.fromkeys(ids, "id"))
        table, problems = read_whole(parts, list(found), roles)
        row_errors = RowErrors(len(table))
        row_errors.add(problems.is_valid().to_numpy(), None, "")
        row_errors.reasons.update({row: (None, problems[row].as_py()) for row in row_errors.reasons})
        return table.to_pandas(integer_object_nulls=True), row_errors

    def _encode(
        self, frame: pd.DataFrame, row_errors: RowErrors, date_format: str | None
    ) -> tuple[pd.Series, Encoded, RowErrors]:
        spec, encoder = self._model.spec, self._model.encoder
        frame = frame.rename(columns=str)
        if spec.id and spec.id == frame.index.name and spec.id not in frame:
            frame = frame.assign(**{spec.id: frame.index})
        found = require_names(filter(None, [spec.id, *spec.free_columns]), frame.columns, "The frame")
        found |= match_names(spec.optional_columns, frame.columns)
        cells = {name: _to_arrow(frame[spelling]) for name, spelling in found.items()}
        for name, column in cells.items():
            if date_format and name not in spec.exact_text and "string" in str(column.type):
                cells[name] = dates.from_format(column.cast(pa.string()), date_format)
        batch, _ = encoder.encode(cells, row_errors=row_errors)
        if not spec.id:
            return frame.index.to_series(), batch, row_errors
        ids = frame[found[spec.id]]
        reject_bad_ids(pa.array(ids.astype("string[python]")), spec.id, row_errors)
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
