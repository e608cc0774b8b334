"""The columns that scoring reads from incoming records, and those that it writes to `predictions` and `plans`.

`predictions` has a row per record, and `plans` a row per product (set of paid columns) still to be bought for a record.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints, distinct_columns
from cate_spark.config.money import to_money_array
from cate_spark.config.names import match_names
from cate_spark.config.operations import Rule
from cate_spark.config.spec import Spec
from cate_spark.model.model import STATUSES, Decisions, Model
from cate_spark.model.reasons import reason_columns
from cate_spark.model.target import target_for
from cate_spark.policy.objectives import NO_DECISION
from cate_spark.policy.overrides import BY_MODEL, BY_OVERRIDE
from cate_spark.policy.record_state import ACTIONS
from cate_spark.policy.routing import BASES
from cate_spark.policy.rules import dated_columns
from cate_spark.readers.file_table import ColumnRequest
from cate_spark.readers.parts import text_roles

# The output columns that share a table with the id column, which therefore cannot have one of these names.
RESERVED_NAMES = frozenset(
    """cluster product rank cost action basis order_id attempt probability probabilities prediction status
    products_used source_file column cause event amount run_id run_date model_version""".split()  # noqa: SIM905
)
DECISION_COLUMNS = frozenset({"decision", "decided_by", "incumbent_score"})  # reserved if cut-offs are set
COUNT_COLUMNS = frozenset({"expected_frequency", "pure_premium"})  # reserved if the label is a count
PLAN_COLUMNS = frozenset({"premium", "decided_by"})  # reserved with a rating plan
PRODUCTS_HIT = "products_hit"


def scoring_columns(spec: Spec, rules: Mapping[int, Rule]) -> list[str]:
    """Returns the columns that scoring reads besides the id, including dates that the products' order `rules` need."""
    return [*spec.free_columns, *spec.optional_columns, *dated_columns(spec, rules)]


def incoming_request(
    columns: Sequence[str],
    spec: Spec,
    rules: Mapping[int, Rule],
    unused: Collection[str],
    categories: Collection[str],
    extra: Collection[str],
) -> ColumnRequest:
    """Returns the request for the columns to read from a table that has these `columns`, with the id last.

    Paid columns that the model leaves `unused` only show whether their product was bought. So a product's unused
    columns are read as one flag (whether any has a value), or not at all if the table has a status column for it.
    """
    statuses, ids = spec.marker_columns("status"), [spec.id] if spec.id else []
    present = match_names(statuses.values(), columns)
    without_status = (each for p, each in enumerate(spec.products) if statuses.get(p) not in present)
    pools = [[name for name in product.columns if name in unused] for product in without_status]
    names = dict.fromkeys(
        [*(n for n in scoring_columns(spec, rules) if n not in unused), *chain(*pools), *extra]
    )
    roles = text_roles([*spec.categories, *categories], spec.exact_text, ids)
    return ColumnRequest([*names, *ids], roles, pools)


def reserved_names(spec: Spec) -> frozenset[str]:
    """Returns the names of the output columns under this config, which the id column may not have."""
    with_reasons = (*spec.reasons.columns, PRODUCTS_HIT) if spec.reasons else ()
    of_insurers = COUNT_COLUMNS if spec.has_counts else PLAN_COLUMNS if spec.has_rating_plan else ()
    return RESERVED_NAMES.union(DECISION_COLUMNS if spec.bands else (), with_reasons, of_insurers)


def prediction_columns(model: Model, decisions: Decisions) -> dict[str, pa.Array]:
    """Returns the columns of `predictions/`, with text as plain strings."""
    return {name: decoded(column) for name, column in coded_prediction_columns(model, decisions).items()}


def coded_prediction_columns(model: Model, decisions: Decisions) -> dict[str, pa.Array]:
    """Returns the columns of `predictions/`, with most of the text as dictionary arrays."""
    columns = {
        "cluster": pa.array(decisions.cluster, pa.int32()),
        "probability": pa.nulls(len(decisions.status), pa.float64()),
        "prediction": pa.nulls(len(decisions.status), pa.int32()),
        "status": coded(decisions.status.astype(np.int8), STATUSES),
        "products_used": joined_names(_product_names(model), decisions.answered),
    }
    decision, labels = decisions.final_decisions(model.spec)
    if labels:
        columns["decision"] = coded(pa.array(decision.astype(np.int32), mask=decision == NO_DECISION), labels)
    columns |= target_for(model.spec).prediction_columns(model, decisions)
    if decisions.overrides:
        by_model = columns.get("decided_by", pc.if_else(decisions.is_by_model, BY_MODEL, None))
        columns["decided_by"] = pc.if_else(
            decisions.is_overridden, BY_OVERRIDE, decoded(by_model)
        ).dictionary_encode()
    columns |= reason_columns(model, decisions)
    if model.spec.reasons:
        batch, count = decisions.batch, len(decisions.answered)
        empty = (batch.answered_no_hit | batch.without_data[model.spec.primary_of])[:count]
        columns[PRODUCTS_HIT] = joined_names(_product_names(model), decisions.answered & ~empty)
    return columns


def plan_columns(model: Model, decisions: Decisions) -> dict[str, pa.Array]:
    """Returns the columns of `plans/`, with a row for each product that a record needs and has not yet received."""
    lines = decisions.lines
    return {
        "cluster": pa.array(decisions.cluster[lines.record], pa.int32()),
        "product": _product_names(model).take(lines.product),
        "rank": pa.array(lines.rank, pa.int32()),
        "cost": to_money_array(lines.cost),
        "action": pa.array(ACTIONS).take(lines.standing),
        "basis": pa.array(BASES).take(lines.basis),
    }


def coded(codes: Ints | pa.Array, names: Sequence[str] | pa.Array) -> pa.DictionaryArray:
    """Returns the names that these codes stand for, as a dictionary array, which is far quicker to write."""
    return pa.DictionaryArray.from_arrays(codes, pa.array(names, pa.string()), safe=False)


def decoded(column: pa.Array) -> pa.Array:
    """Returns a dictionary array as plain values, and any other array as it is."""
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def nest(items: pa.Array, sizes: Ints) -> pa.ListArray:
    """Returns consecutive items as lists of these sizes."""
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(sizes)).astype(np.int32), items)


def _product_names(model: Model) -> pa.Array:
    return pa.array([product.name for product in model.spec.orderable])


def joined_names(names: pa.Array, held: Flags) -> pa.Array:
    """Returns each record's products as one CSV line, like `bureau,income`. `held` is a [product, record] mask."""
    quoted = pc.replace_substring_regex(pc.replace_substring(names, '"', '""'), "(?s)^(.*)$", '"\\1"')
    names = pc.if_else(pc.match_substring_regex(names, '[,"]'), quoted, names)
    # Few combinations of products occur, so the text for each is built once.
    patterns, pattern_of = distinct_columns(held)
    spelled = pc.binary_join(nest(names.take(np.nonzero(patterns)[1]), patterns.sum(axis=1)), ",")
    return coded(pattern_of, spelled)
