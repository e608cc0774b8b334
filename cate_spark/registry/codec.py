"""The stored format of a model: its dataclasses as JSON and plain arrays, and the migrations of older formats.

Decoding builds only the types in `_TYPES`, and runs no stored code. Stored files are never rewritten: migrations run on
reading. A migration `_x_from_n` takes the fields of an x in format n, with any nested objects already migrated, and
returns them in format n + 1. A new field that has a default needs no migration.
"""

from __future__ import annotations

import dataclasses
import io
import json
import zipfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from cate_spark.config import operations, scorecard, sections, spec
from cate_spark.data.claims import ClaimTotals
from cate_spark.data.column import EMPTY, FREE, Column
from cate_spark.data.counts import Counts
from cate_spark.data.design_matrix import DesignMatrix
from cate_spark.data.encoder import Encoder
from cate_spark.data.label import Classes
from cate_spark.data.sample import FEWEST_NO_HITS
from cate_spark.model import card, scorers
from cate_spark.model.clustering import Clustering
from cate_spark.model.experience import Experience, ExperienceRow
from cate_spark.model.leakage import GroupLeakage, Leakage, ProductLeakage
from cate_spark.model.model import Model
from cate_spark.model.target import target_classes
from cate_spark.model.trees.forest import Forest
from cate_spark.policy import policy
from cate_spark.policy.segments import Segments
from cate_spark.storage.formats import FORMAT, migrate

Fields = dict[str, Any]

# These names and their classes' fields are the stored format: renaming either needs a migration.
_TYPES: dict[str, Any] = {
    "model": Model,
    "spec": spec.Spec,
    "product": sections.Product,
    "price_by": sections.PriceBy,
    "budget": sections.Budget,
    "decision": sections.Decision,
    "pricing": sections.Pricing,
    "bands": sections.Bands,
    "incumbent": sections.Incumbent,
    "default": sections.Default,
    "scorecard": scorecard.Scorecard,
    "variable": scorecard.Variable,
    "bin": scorecard.Bin,
    "reasons": sections.Reasons,
    "method": sections.Method,
    "controls": operations.Controls,
    "orders": operations.Orders,
    "rule": operations.Rule,
    "override": operations.Override,
    "encoder": Encoder,
    "column": Column,
    "classes": Classes,
    "claim_totals": ClaimTotals,
    "design": DesignMatrix,
    "clustering": Clustering,
    "policy": policy.Policy,
    "plan": policy.Plan,
    "node": policy.Node,
    "segments": Segments,
    "branch": policy.Branch,
    "choice": policy.Choice,
    "pick": policy.Pick,
    "classifier": scorers.Classifier,
    "basket_calibration": scorers.BasketCalibration,
    "linear": scorers.LinearScorer,
    "paired": scorers.PairedScorer,
    "kernel": scorers.KernelScorer,
    "forest": Forest,
    "card": card.ModelCard,
    "override_figures": card.OverrideFigures,
    "rows": card.Rows,
    "trait": card.Trait,
    "cluster": card.ClusterProfile,
    "quality": card.Quality,
    "calibration": card.CalibrationBin,
    "certificate": card.Certificate,
    "agreement": card.Agreement,
    "group_agreement": card.GroupAgreement,
    "leakage": Leakage,
    "product_leakage": ProductLeakage,
    "group_leakage": GroupLeakage,
    "input": card.Input,
    "reference": card.Reference,
    "past_purchases": card.PastPurchases,
    "audit": card.Audit,
    "audit_group": card.AuditGroup,
    "treatment": card.Treatment,
    "estimate": card.Estimate,
    "experience": Experience,
    "experience_row": ExperienceRow,
    "groundwork": card.ReplanCache,
    "counts": Counts,
}
_TYPES |= {name: kind for target in target_classes().values() for name, kind in target.stored_types.items()}
_NAMES = {kind: name for name, kind in _TYPES.items()}


def encode(value: Any) -> tuple[bytes, bytes]:
    """Returns a value as a JSON document, and the .npz file of the arrays that the document refers to."""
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
    """Returns the value that `encode` stored, migrated from `stored_format` to the current format."""
    return _from_json(json.loads(document), np.load(io.BytesIO(arrays), allow_pickle=False), stored_format)


def _to_json(value: Any, arrays: list[np.ndarray]) -> Any:
    """Returns the value in JSON's types. Each array is appended to `arrays`, and stands as its index there."""
    if type(value) in _NAMES:
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        return {"type": _NAMES[type(value)]} | {name: _to_json(own, arrays) for name, own in fields.items()}
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"type": "array", "index": len(arrays) - 1}
    if isinstance(value, dict):
        return {"type": "map", "items": {key: _to_json(inner, arrays) for key, inner in value.items()}}
    if isinstance(value, tuple | list):
        return [_to_json(inner, arrays) for inner in value]
    return value.item() if isinstance(value, np.generic) else value


def _from_json(value: Any, arrays: Any, stored_format: int) -> Any:
    """Returns the value that `_to_json` encoded, migrated to the current format. Lists come back as tuples."""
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
    return _TYPES[kind](**migrate(fields, stored_format, _MIGRATIONS.get(kind, {})))


def _replan_cache_from_1(fields: Fields) -> Fields:
    """Renames `validation_tables` to `prediction_tables`, and "surprise:" in its keys to "log_loss:"."""
    tables = fields.pop("validation_tables")
    renamed = {key.replace("surprise:", "log_loss:"): table for key, table in tables.items()}
    return fields | {"prediction_tables": renamed}


def _model_from_1(fields: Fields) -> Fields:
    """Adds each product's no-hit rate (share of orders that found nothing): the lowest missing rate of its columns."""
    encoder, bins, start = fields["encoder"], fields["history_bins"], 0
    rates = np.ones(len(encoder.spec.products) + 1)
    for column in encoder.columns:
        own, start = bins[start : start + column.coarse_bins], start + column.coarse_bins
        rate = own[EMPTY] / own.sum() if own[EMPTY] >= FEWEST_NO_HITS else 0
        rates[column.product] = min(rates[column.product], rate)
    return fields | {"no_hit_rates": rates[:FREE]}


def _replan_cache_from_2(fields: Fields) -> Fields:
    """Clears the sample's hash, so `replan` retrains. Format 2 may name rare categories, which must not be stored."""
    return fields | {"sample_digest": ""}


def _agreement_from_2(fields: Fields) -> Fields:
    """Adds the share of records wrongly given each decision. In format 2, every record had the same weight."""
    decisions = np.array(fields["decisions"])
    wrong = decisions.sum(axis=0) - decisions.diagonal()
    records = max(decisions.sum() + fields["incomplete"], 1)
    return fields | {"wrongly_given": tuple((wrong / records).tolist())}


def _encoder_from_2(fields: Fields) -> Fields:
    """Goes on reading the values beside a `no_hit` status, since the model learnt from them."""
    return fields | {"reads_no_hits": True}


def _spec_from_2(fields: Fields) -> Fields:
    """Sets which score band is best, if the names do not tell: the first or last, whichever gets no reason codes."""
    bands, reasons = fields.get("bands"), fields.get("reasons")
    if not (bands and reasons) or bands.best_by_name:
        return fields
    ends = [label for label in (bands.labels[0], bands.labels[-1]) if label not in reasons.decisions]
    return fields | {"bands": replace(bands, best=ends[0])} if len(ends) == 1 else fields


# By the stored name of the type, and then by the format that is migrated from.
_MIGRATIONS: dict[str, dict[int, Callable[[Fields], Fields]]] = {
    "groundwork": {1: _replan_cache_from_1, 2: _replan_cache_from_2},
    "model": {1: _model_from_1},
    "agreement": {2: _agreement_from_2},
    "spec": {2: _spec_from_2},
    "encoder": {2: _encoder_from_2},
}
