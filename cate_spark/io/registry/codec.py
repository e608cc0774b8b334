"""Dataclasses as JSON and plain arrays. Only the types named here can come out of a file, and no code."""

from __future__ import annotations

import dataclasses
import io
import json
import zipfile
from typing import Any

import numpy as np

from cate_spark import policy, spec
from cate_spark.features.column import Column
from cate_spark.features.counts import Counts
from cate_spark.features.design_matrix import DesignMatrix
from cate_spark.features.encoder import Encoder
from cate_spark.features.label import Classes
from cate_spark.io.formats import FORMAT, migrate
from cate_spark.io.registry.migrations import MIGRATIONS
from cate_spark.model import Model, audit, card, score_estimator, scorers
from cate_spark.model.clustering import Clustering
from cate_spark.model.trees.forest import Forest
from cate_spark.spec import operations, scorecard

# These names and their classes' fields are the stored format: renaming either needs a migration.
_TYPES: dict[str, Any] = {
    "model": Model,
    "spec": spec.Spec,
    "product": spec.Product,
    "price_by": spec.PriceBy,
    "budget": spec.Budget,
    "decision": spec.Decision,
    "bands": spec.Bands,
    "incumbent": spec.Incumbent,
    "scorecard": scorecard.Scorecard,
    "variable": scorecard.Variable,
    "bin": scorecard.Bin,
    "reasons": spec.Reasons,
    "method": spec.Method,
    "controls": operations.Controls,
    "orders": operations.Orders,
    "rule": operations.Rule,
    "encoder": Encoder,
    "column": Column,
    "classes": Classes,
    "design": DesignMatrix,
    "clustering": Clustering,
    "policy": policy.Policy,
    "plan": policy.Plan,
    "node": policy.Node,
    "branch": policy.Branch,
    "choice": policy.Choice,
    "pick": policy.Pick,
    "classifier": scorers.Classifier,
    "basket_calibration": scorers.BasketCalibration,
    "linear": scorers.Linear,
    "kernel": scorers.Kernel,
    "forest": Forest,
    "score_estimator": score_estimator.ScoreEstimator,
    "score_bounds": score_estimator.ScoreBounds,
    "regression": score_estimator.Regression,
    "card": card.ModelCard,
    "rows": card.Rows,
    "trait": card.Trait,
    "cluster": card.ClusterProfile,
    "quality": card.Quality,
    "calibration": card.CalibrationBin,
    "certificate": card.Certificate,
    "agreement": card.Agreement,
    "group_agreement": card.GroupAgreement,
    "input": card.Input,
    "reference": card.Reference,
    "past_purchases": card.PastPurchases,
    "audit": audit.Audit,
    "audit_group": audit.Group,
    "treatment": audit.Treatment,
    "estimate": audit.Estimate,
    "groundwork": card.ReplanCache,
    "counts": Counts,
}
_NAMES = {kind: name for name, kind in _TYPES.items()}


def encode(value: Any) -> tuple[bytes, bytes]:
    """A JSON document, and the .npz of the arrays that it refers to."""
    arrays: list[np.ndarray] = []
    document = json.dumps(_to_json(value, arrays), ensure_ascii=False, separators=(",", ":"))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for index, array in enumerate(arrays):
            member = io.BytesIO()
            np.save(member, array, allow_pickle=False)
            # Unlike np.savez, this leaves out the time, so that equal models are equal bytes.
            archive.writestr(zipfile.ZipInfo(f"{index}.npy"), member.getvalue(), zipfile.ZIP_DEFLATED, 1)
    return document.encode(), buffer.getvalue()


def decode(document: bytes, arrays: bytes, stored_format: int = FORMAT) -> Any:
    return _from_json(json.loads(document), np.load(io.BytesIO(arrays), allow_pickle=False), stored_format)


def _to_json(value: Any, arrays: list[np.ndarray]) -> Any:
    if type(value) in _NAMES:
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        return {"type": _NAMES[type(value)]} | {
            name: _to_json(getattr(value, name), arrays) for name in fields
        }
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"type": "array", "index": len(arrays) - 1}
    if isinstance(value, dict):
        return {"type": "map", "items": {key: _to_json(inner, arrays) for key, inner in value.items()}}
    if isinstance(value, tuple | list):
        return [_to_json(inner, arrays) for inner in value]
    return value.item() if isinstance(value, np.generic) else value


def _from_json(value: Any, arrays: Any, stored_format: int) -> Any:
    if isinstance(value, list):
        return tuple(_from_json(inner, arrays, stored_format) for inner in value)
    if not isinstance(value, dict):
        return value
    kind = value.pop("type")
    if kind == "array":
        return arrays[str(value["index"])]
    if kind == "map":
        return {key: _from_json(inner, arrays, stored_format) for key, inner in value["items"].items()}
    fields = {name: _from_json(inner, arrays, stored_format) for name, inner in value.items()}
    return _TYPES[kind](**migrate(fields, stored_format, MIGRATIONS.get(kind, {})))
