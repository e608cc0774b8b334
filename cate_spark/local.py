"""`load` and `LocalModel`, which plan purchases and predict for frames, files and single records, with no JVM.

A product is paid data, such as a bureau pull. The model's rules say when each may or must be bought, and apply as in
the nightly `score` command. Unlike `score`, a call keeps no ledger of orders, so it knows nothing of earlier calls.
"""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from cate_spark.arrays import Ints
from cate_spark.config.names import match_names, require_names
from cate_spark.config.operations import Operations
from cate_spark.data.cells import is_missing_word
from cate_spark.data.column import OTHER, Column
from cate_spark.data.encoder import RowErrors
from cate_spark.data.ids import id_keys, reject_bad_ids
from cate_spark.errors import ConfigError, DataError
from cate_spark.ledger.cap import Limits, queue_of
from cate_spark.ledger.without_ledger import ModelWithRules
from cate_spark.model.columns import prediction_columns
from cate_spark.model.model import Decisions, Model
from cate_spark.online.decider import Decider
from cate_spark.online.result import Result
from cate_spark.readers import dates
from cate_spark.readers.parts import text_roles
from cate_spark.readers.tables import column_names, open_parts, read_whole
from cate_spark.registry.store import ModelStore
from cate_spark.requirements import version_faults
from cate_spark.spark.active_session import through_active_session

Records: TypeAlias = "pd.DataFrame | str | os.PathLike[str]"

_BY_CHANCE = 1e-4  # a category is taken as lost to pandas if its absence is less probable than this


def load(
    model_dir: object,
    version: str | None = None,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> LocalModel:
    """Returns a stored model version as a `LocalModel`, which scores records in this process.

    Parameters
    ----------
    model_dir : str or path
        The folder, or its URL, that `train` wrote.
    version : str, optional
        The name of a stored version. The default is the live version, which is the one last promoted.
    config : dict, str or path, optional
        A config, or its file. Its `rules`, `overrides` and `budget.nightly` are laid over those that the version
        stores, and its `explore` applies to `decide`. Its `encoding`, `decimal`, `date_format` and `escape` say how
        files are read, and `date_format` applies to the text of a frame or a record too.

    Raises
    ------
    DataError
        If the folder has no such version, or it is damaged.
    ConfigError
        If `config` is not valid, or has settings for decisions or orders that conflict with the version's.
    """
    if faults := list(version_faults()):
        raise ConfigError("\n".join(faults))
    with through_active_session():
        if config is None:
            stored = ModelStore(model_dir).open(version)
            model = stored.model()
            return LocalModel(model, stored.name, Operations(**vars(model.controls)))
        from cate_spark.config_file.config import Config, load_config

        settings = Config(config) if isinstance(config, Mapping) else load_config(os.fspath(config))
        deployment = settings.deploy(ModelStore(model_dir), version)
    for warning in deployment.warnings:
        warnings.warn(warning, stacklevel=2)
    return LocalModel(deployment.model, deployment.version.name, deployment.operations)


@dataclass(frozen=True, eq=False)
class _DecidedRecords:
    """The records of one call, and the model's decisions on them."""

    ids: pd.Series
    row_errors: RowErrors
    model: ModelWithRules
    decisions: Decisions  # of the rows that were not rejected


@dataclass(frozen=True, repr=False)
class LocalModel:
    """A model that plans and predicts without Spark. Get one from `load`, or from `CateModel.to_local`.

    Rows that `score` would reject are left out with a warning, and `rejects` lists them. If the model has no id
    column, the frame's index, or the row's number in the files, is given back as `record_id`.

    Give a file by its path, so that it is read as `score` reads it. A frame is refused if `pandas.read_csv` seems
    to have turned a category such as `None` into NaN, or `042` into 42.

    Attributes
    ----------
    version : str
        The name of the model's version.
    """

    _model: Model
    version: str
    _operations: Operations

    def __repr__(self) -> str:
        return f"LocalModel(version={self.version!r})"

    def decide(self, record: Mapping[str, Any], unavailable: Collection[str] = ()) -> Result:
        """Returns what to buy for one record now or, if nothing, its result. Threads may call it at the same time.

        It keeps no state. Add each answer to the record, with its `<product>_status`, and ask again until there are no
        `orders`. The rules, overrides, per-record limits, backups and `explore` apply, but `budget.nightly` does not.

        Parameters
        ----------
        record : mapping
            The `observed` (free) columns, any that the rules and overrides read, and the answers so far.
        unavailable : list of str, optional
            The products whose vendors cannot be reached for this record. Their backups are ordered in their place.

        Raises
        ------
        DataError
            If a field is absent or cannot be read. The message names it.
        """
        if isinstance(record, pd.Series):
            record = record.to_dict()
        if not isinstance(record, Mapping):
            raise TypeError(
                f"Expected one record as a dict, not {type(record).__name__}. For a table, use `plan`."
            )
        return self._decider.decide(record, [unavailable] if isinstance(unavailable, str) else unavailable)

    def __getstate__(self) -> dict[str, Any]:
        """Returns the fields without the decider, which holds functions that cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name != "_decider"}

    @cached_property
    def _decider(self) -> Decider:
        return Decider(self._model, self._operations, self.version)

    def plan(self, frame: Records) -> pd.DataFrame:
        """Returns a row for each product that a record should get and still lacks, as `score` writes to `plans/`.

        The orders of one call cost no more than `budget.nightly`.

        Parameters
        ----------
        frame : DataFrame, str or path
            The records, or a file, folder or glob of them. They need the id and the `observed` (free) columns.
        """
        records = self._decide_accepted(frame)
        decisions, deferred = records.decisions, np.zeros(len(records.ids), bool)
        if (cap := self._operations.nightly_cap) is not None:
            queue = queue_of(decisions, id_keys(pa.array(records.ids.astype("string[python]"))).fill_null(""))
            deferred = Limits.of_queue(cap, queue).defers(queue)
        columns = records.model.plan_columns(decisions, deferred)
        plans = self._frame_with_ids(records.ids.iloc[decisions.lines.record], columns)
        return plans.assign(model_version=self.version)

    def predict(self, frame: Records) -> pd.DataFrame:
        """Returns a prediction for each accepted record, from the data that it has so far. `frame` is as for `plan`.

        The result has the columns of the `predictions/` table of `score`, and the frame's index.
        """
        records = self._decide_accepted(frame)
        table = self._frame_with_ids(records.ids, prediction_columns(self._model, records.decisions))
        return table.assign(model_version=self.version).set_axis(records.ids.index)

    def rejects(self, frame: Records) -> pd.DataFrame:
        """Returns the id, the `column` at fault and the `cause` for each row that `plan` and `predict` leave out."""
        records = self._decide_all(frame)
        refused = dict(sorted(records.row_errors.reasons.items()))
        reasons = pd.DataFrame(list(refused.values()), columns=["column", "cause"])
        return self._frame_with_ids(records.ids.iloc[list(refused)], {}).join(reasons)

    def _decide_accepted(self, frame: Records) -> _DecidedRecords:
        """Returns the decisions with only the accepted rows' ids, and warns if any row was rejected."""
        records = self._decide_all(frame)
        if not (reasons := records.row_errors.reasons):
            return records
        column, cause = next(iter(reasons.values()))
        example = f"{column}: {cause}" if column else cause
        message = f"Left out {len(reasons):,} of {len(records.ids):,} rows; see rejects(). {example}"
        warnings.warn(message, stacklevel=3)
        return replace(records, ids=records.ids[~records.row_errors.refused])

    def _decide_all(self, frame: Records) -> _DecidedRecords:
        """Returns the decisions on a frame or on files, with the ids of all rows, rejected or not."""
        if isinstance(frame, pd.DataFrame):
            _require_unconverted(self._model, frame.rename(columns=str))
            return self._decide(frame, RowErrors(len(frame)), self._operations.text.date_format)
        if isinstance(frame, str | os.PathLike):
            with through_active_session():
                return self._decide(*self._read_files(os.fspath(frame)), date_format=None)
        raise TypeError(f"Expected a pandas DataFrame or a path, not {type(frame).__name__}.")

    def _read_files(self, location: str) -> tuple[pd.DataFrame, RowErrors]:
        """Returns the columns that the model and its rules need, and errors for rows such as a sheet's totals."""
        spec, encoder = self._model.spec, self._model.encoder
        parts = open_parts(location, spec.named_columns, self._operations.text)
        present, ids = column_names(parts), [spec.id] if spec.id else []
        found = require_names([*ids, *spec.free_columns], present, location)
        found |= ModelWithRules(self._model, self._operations, present).inputs
        names = list({spelling: name for name, spelling in found.items()}.values())
        roles = text_roles([*spec.categories, *encoder.categories], spec.exact_text)
        roles.update(dict.fromkeys(ids, "id"))
        read_roles = {own: roles[name] for name, own in match_names(roles, names).items()}
        table, problems = read_whole(parts, names, read_roles)
        row_errors = RowErrors(len(table))
        row_errors.add(problems.is_valid().to_numpy(), None, "")
        row_errors.reasons.update({row: (None, problems[row].as_py()) for row in row_errors.reasons})
        return table.to_pandas(integer_object_nulls=True), row_errors

    def _decide(self, frame: pd.DataFrame, row_errors: RowErrors, date_format: str | None) -> _DecidedRecords:
        """Returns the model's decisions on a frame. Rows that must be rejected are added to `row_errors`."""
        spec, frame = self._model.spec, frame.rename(columns=str)
        if spec.id and spec.id == frame.index.name and spec.id not in frame:
            frame = frame.assign(**{spec.id: frame.index})
        found = require_names(filter(None, [spec.id, *spec.free_columns]), frame.columns, "The frame")
        model = ModelWithRules(self._model, self._operations, list(frame.columns))
        cells = {name: _to_arrow(frame[spelling]) for name, spelling in model.inputs.items()}
        for name, column in cells.items():
            if date_format and name not in spec.exact_text and "string" in str(column.type):
                cells[name] = dates.from_format(column.cast(pa.string()), date_format)
        ids = frame[found[spec.id]] if spec.id else frame.index.to_series()
        if spec.id:
            reject_bad_ids(pa.array(ids.astype("string[python]")), spec.id, row_errors)
        return _DecidedRecords(ids, row_errors, model, model.decide(cells, row_errors))

    def _frame_with_ids(self, ids: pd.Series, columns: dict[str, pa.Array]) -> pd.DataFrame:
        table = pd.DataFrame({name: column.to_pandas() for name, column in columns.items()})
        table.insert(0, self._model.spec.id_column, ids.reset_index(drop=True))
        return table


def _require_unconverted(model: Model, frame: pd.DataFrame) -> None:
    """Raises DataError if `pandas.read_csv` has turned a category such as None into blanks, or 042 into 42."""
    found, start = match_names(model.encoder.categories, frame.columns), 0
    for column in model.encoder.columns:
        counts = model.history_bins[start : start + column.coarse_bins]
        start += column.coarse_bins
        if column.name in found and (lost := _lost_levels(column, counts, frame[found[column.name]])):
            raise DataError(
                f"The column {column.name!r} seems to have lost its level {lost[0]!r}, as happens in "
                "pandas.read_csv. Give the file's path instead, or read it with dtype=str and keep_default_na=False."
            )


def _lost_levels(column: Column, counts: Ints, cells: pd.Series) -> list[str]:
    """Returns the categories that pandas seems to have converted. `counts` has the number of training rows per bin."""
    if not (filled := cells.count()):
        return []
    if column.exact and cells.dtype.kind in "iuf":
        return [level for level in column.levels if re.fullmatch(r"0\d+|\d+\.\d*0", level)]
    shares = zip(column.levels, counts[OTHER + 1 :] / max(counts.sum(), 1), strict=False)
    due = [level for level, share in shares if is_missing_word(level) and (1 - share) ** filled < _BY_CHANCE]
    if due and filled < len(cells) and not cells.astype(str)[cells.notna()].map(is_missing_word).any():
        return due
    return []


def _to_arrow(column: pd.Series) -> pa.Array:
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        # An object column that mixes numbers and text is read as text, as it would be from a CSV file.
        return pa.array(column.astype("string"), from_pandas=True)
