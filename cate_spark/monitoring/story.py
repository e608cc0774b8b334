"""One record's story, as `explain` tells it from the nightly runs: its orders for data, their answers, and its results.

It reads only the files of the record's bucket (a range of the hash of the ids), in this process and without Spark.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cate_spark.arrays import Ints
from cate_spark.config.spec import KEPT_COLUMNS, RUN_COLUMNS
from cate_spark.data.cell_tables import cells_of, flat
from cate_spark.data.encoder import Cells
from cate_spark.data.ids import id_keys, ids_from_keys, key_hashes
from cate_spark.errors import CateError, DataError
from cate_spark.ledger.runs import CARRIED_FOLDER, RECORDS, RULES, UNREADABLE, PublishedRun
from cate_spark.model.target import ScoreParts, target_for
from cate_spark.policy.overrides import BY_OVERRIDE
from cate_spark.registry.store import ModelStore
from cate_spark.storage.locations import TableFile, map_in_threads

Row = dict[str, Any]

_RUN_NAMES = ("run_id", "run_date")


@dataclass(frozen=True)
class RuleResult:
    """What one of the config's conditions gave for the record."""

    product: str
    kind: str  # "eligible" or "required"
    condition: str
    is_met: bool


@dataclass(frozen=True)
class Night:
    """What one run did with the record."""

    run_id: str
    run_date: str
    model_version: str
    answers: list[Row] = field(
        default_factory=list
    )  # its rows of `ledger/`, but for the orders that it issued
    rules: list[RuleResult] = field(default_factory=list)
    rule_values: Row = field(
        default_factory=dict
    )  # the cells that the rules read, if the run kept its records
    override: Row | None = None  # the config's override that was true for it
    plans: list[Row] = field(default_factory=list)  # its rows of `plans/`, each with a sentence on `why`
    rejections: list[Row] = field(default_factory=list)
    result: Row | None = None  # its row of `predictions/`
    bands: Row | None = None  # the config's labels and cut-offs, by which a score became a decision
    values: Row | None = None  # its cells, if the run kept them
    score_parts: ScoreParts | None = None  # what each of those added to its score


@dataclass(frozen=True)
class Story:
    """All that the runs in one folder know of a record."""

    id: str
    nights: list[Night]  # oldest first, and only those that have any row of it
    bill: Decimal  # what is owed for its orders
    notes: list[str]


def read_story(id_: str, runs: Sequence[PublishedRun], store: ModelStore | None) -> Story:
    """Returns the story of the record with this id. Raises DataError if no run has it."""
    key = id_keys(pa.array([id_], pa.string())).drop_null()
    runs = [run for run in runs if run.manifest["config"]["id"]] if len(key) else []
    notes, nights, bill, open_orders = list[str](), list[Night](), Decimal(0), set[str]()
    for run, night in zip(
        runs, map_in_threads(lambda run: _night(key, run, store, notes), runs), strict=True
    ):
        # Only an order that is unanswered can have an event, unless it is corrected.
        has_answers = any(
            event["count"] for name, event in run.manifest["events"].items() if name != "issued"
        )
        is_first = not nights and (night.result or night.rejections)  # its orders may be in an archived run
        if has_answers and (open_orders or is_first or (nights and "corrections" in run.manifest)):
            events = _as_rows(_rows_of(key, run, "ledger"))
            night = replace(night, answers=[event for event in events if event["event"] != "issued"])
        open_orders -= {
            answer["order_id"] for answer in night.answers if answer["event"] in ("hit", "no_hit")
        }
        open_orders |= {
            plan["order_id"] for plan in night.plans if plan["order_id"] and plan["action"] != "missing"
        }
        bill += sum(answer["amount"] for answer in night.answers)
        bill += sum(plan["cost"] for plan in night.plans if plan["action"] == "order")
        if night.result or night.rejections or night.answers:
            nights.append(night)
    if not nights:
        raise DataError(
            f"No run has a record with the id {id_!r}. Spell it as the incoming table did, leading zeros included. "
            "It may also have been erased, or its runs archived."
        )
    if not any(night.values for night in nights) and any(night.result for night in nights):
        notes.append(
            "No run kept this record's values, so they and their parts of the score are not shown. Set `keep_records`."
        )
    return Story(key[0].as_py(), nights, bill, sorted(set(notes)))


def _night(key: pa.Array, run: PublishedRun, store: ModelStore | None, notes: list[str]) -> Night:
    """Returns what a run did with the record, but for its answers. It adds to `notes` what it cannot show."""
    night = Night(run.run_id, run.run_date, run.manifest["model_version"])
    if not (scored := _rows_of(key, run, "predictions")):
        return replace(night, rejections=_as_rows(_rows_of(key, run, "rejects")))
    config, [result] = run.manifest["config"], _as_rows(scored)
    result["model_version"] = scored["model_version"][0].as_py()
    [seen] = _as_rows(_rows_of(key, run, RULES)) or [{}]
    rules = [
        RuleResult(product, kind, condition, seen.pop(f"{product}_{kind}"))
        for product in config["products"]
        for kind in ("eligible", "required")
        if f"{product}_{kind}" in seen and (condition := _condition(config, product, kind))
    ]
    plans = _as_rows(_rows_of(key, run, "plans"))
    plans = [
        plan | {"why": _why(plan, config, rules)} for plan in sorted(plans, key=lambda plan: plan["rank"])
    ]
    number = seen.pop(BY_OVERRIDE, None) if config.get("overrides") else None
    override = config["overrides"][number - 1] if number else None
    night = replace(night, rules=rules, override=override, rule_values=seen, plans=plans, result=result)
    night = replace(night, bands=config.get("bands"))
    if not (cells := _kept_cells(key, run)):
        return night
    night = replace(night, values={name: own[0].as_py() for name, own in cells.items()})
    if not store:
        notes.append("Give --model to see what each variable added to the score.")
        return night
    try:
        model = store.open(night.model_version).model()
    except CateError as error:
        notes.append(f"The parts of the score under version {night.model_version} are not shown. {error}")
        return night
    nulls = {column.name: pa.nulls(1, pa.string()) for column in model.encoder.columns}
    if not (parts := target_for(model.spec).score_parts(model, nulls | dict(cells))):
        notes.append(f"Version {night.model_version} cannot split its score by variable.")
    return replace(night, score_parts=parts)


def _condition(config: Mapping[str, Any], product: str, kind: str) -> str:
    """Returns a product's condition. A backup source must also meet the `eligible` of what it backs up."""
    own = (config.get("rules") or {}).get(product, {}).get(kind)
    earlier = config["products"][product].get("backs_up")
    inherited = _condition(config, earlier, kind) if earlier and kind == "eligible" else None
    return f"({inherited}) AND ({own})" if inherited and own else inherited or own or ""


def _why(plan: Row, config: Mapping[str, Any], rules: Sequence[RuleResult]) -> str:
    """Returns why the record wanted this product, as a phrase."""
    name = plan["product"]
    if other := config["products"][name].get("backs_up"):
        return f"it is the backup of {other}, which had no data or could not be had"
    if plan["basis"] == "explore":
        return "the record was drawn at random to buy everything"
    if plan["basis"] != "required":
        return "the policy chose from what was known"
    if any(rule.is_met for rule in rules if (rule.product, rule.kind) == (name, "required")):
        return "its `required` rule was met"
    if config.get("overrides") and not config["products"][name].get("required_for"):
        return "an override had to be checked against it"
    return "the decision that the record was heading for requires it"


def _kept_cells(key: pa.Array, run: PublishedRun) -> Cells:
    """Returns the record's cells from the run's `records/`, or from its copy of the carried records."""
    if rows := _rows_of(key, run, RECORDS):
        names = (name for name in rows.column_names if name not in (*KEPT_COLUMNS, *RUN_COLUMNS))
        return {name: flat(rows[name]) for name in names}
    carried = run.folder / CARRIED_FOLDER
    found = filter(None, (_rows_in(key, file) for file in (carried.table_files() if carried.has() else ())))
    return next(map(cells_of, found), {})


def _rows_of(key: pa.Array, run: PublishedRun, table: str) -> pa.Table | None:
    """Returns the record's rows of one of the run's tables, or None if it has none."""
    if not run.manifest["rows"].get(table):
        return None
    try:
        # The copies of a repeated id are rejected in any bucket.
        files = run.files_with(table, None if table == "rejects" else key_hashes(key))
        found = [rows for file in files if (rows := _rows_in(key, file))]
    except UNREADABLE:
        raise run.damage_error(f"{table}/ cannot be read") from None
    if not run.folder.has(table):
        raise run.damage_error(f"{table}/ is gone")
    return pa.concat_tables(found) if found else None


def _rows_in(key: pa.Array, file: TableFile) -> pa.Table | None:
    """Returns the record's rows of a file, whose first column has the ids. Other row groups are not read further."""
    with file.open(read_ahead=False) as stream:
        parquet, found = pq.ParquetFile(stream), []
        first = parquet.schema_arrow.field(0)
        id_ = ids_from_keys(key, first.type) if pa.types.is_integer(first.type) else None
        if id_ is not None and id_keys(id_) != key:  # such as 007, which no integer is
            return None
        for group in range(parquet.num_row_groups):
            known = parquet.metadata.row_group(group).column(0).statistics
            if (
                id_ is not None
                and known
                and known.has_min_max
                and not known.min <= id_[0].as_py() <= known.max
            ):
                continue
            ids = flat(parquet.read_row_group(group, [first.name], use_threads=False)[0])
            is_own = pc.equal(id_keys(ids), key[0]) if id_ is None else pc.equal(ids, id_[0])
            if is_own.true_count:
                rows = np.flatnonzero(is_own.fill_null(False).to_numpy(zero_copy_only=False))
                found.append(_rows_at(stream, parquet, group, rows))
    return pa.concat_tables(found) if found else None


def _rows_at(stream: Any, parquet: pq.ParquetFile, group: int, rows: Ints) -> pa.Table:
    """Returns these rows of a row group, without the columns of their id and their run.

    It decodes no row after the last of them, and no repeated text of any other row.
    """
    schema = pa.schema(each for each in list(parquet.schema_arrow)[1:] if each.name not in _RUN_NAMES)
    chunks = map(parquet.metadata.row_group(group).column, range(parquet.metadata.num_columns))
    coded = [chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page]
    reader = pq.ParquetFile(stream, metadata=parquet.metadata, read_dictionary=coded)
    batches = reader.iter_batches(int(rows[-1]) + 1, [group], schema.names, use_threads=False)
    read = [next(batches)]
    while sum(map(len, read)) <= rows[-1]:
        read.append(next(batches))
    return pa.Table.from_batches(read).take(rows).cast(schema)


def _as_rows(rows: pa.Table | None) -> list[Row]:
    """Returns the rows without the columns that name their run."""
    if not rows:
        return []
    return rows.select([name for name in rows.column_names if name not in RUN_COLUMNS]).to_pylist()
