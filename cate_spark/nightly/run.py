"""One night: read, score once into a staged table, pass the gates, fill the cap, publish."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Any, Protocol

import pyarrow as pa
from pyspark.sql import SparkSession

from cate_spark.errors import DataError
from cate_spark.io.files import Folder, to_json
from cate_spark.io.registry.folder import ModelStore
from cate_spark.libraries import library_versions
from cate_spark.model import Model
from cate_spark.nightly import gates
from cate_spark.nightly.cap import limits_within, with_tie_break_hashes
from cate_spark.nightly.config_check import differences, rules_by_product
from cate_spark.nightly.inputs import RESPONSE_COLUMNS, with_orders
from cate_spark.nightly.manifest import results
from cate_spark.nightly.outputs import TABLES, Outputs
from cate_spark.nightly.scoring import Scoring
from cate_spark.nightly.staging import Staged, stage
from cate_spark.nightly.stats import RunStats
from cate_spark.nightly.writing import write_tables
from cate_spark.orders.cap import Limits
from cate_spark.orders.ledger import FORMAT, MANIFEST, Ledger
from cate_spark.orders.state import STATE
from cate_spark.spark.batches import read_parquet
from cate_spark.spark.incoming import read_incoming
from cate_spark.spark.internals import from_arrow_schema, to_arrow_type
from cate_spark.spark.tables import Source, fingerprint, open_table
from cate_spark.spec import Spec
from cate_spark.spec.mapping import to_mapping
from cate_spark.spec.operations import Operations, Rule

Manifest = dict[str, Any]

log = logging.getLogger(__name__)


class Settings(Protocol):
    """Tonight's config."""

    @property
    def operations(self) -> Operations: ...

    def spec(self, stored: Spec | None = None) -> Spec: ...


@dataclass(frozen=True)
class Request:
    config: Settings
    incoming: str
    model: str
    output: str
    run_id: str
    run_date: date
    responses: tuple[str, ...] = ()
    model_version: str | None = None
    dry_run: bool = False


@dataclass(frozen=True)
class Outcome:
    folder: Folder
    manifest: Manifest
    repeated: bool = False


def run_night(spark: SparkSession, request: Request, page: Callable[[Manifest], str]) -> Outcome:
    ledger = Ledger(request.output)
    folder = ledger.run_folder(request.run_id, trial=request.dry_run)
    if request.dry_run:
        work = ledger.trial_work
        try:
            manifest = _Night(spark, request, ledger).prepare(work, None, page)
            folder.remove()
            (work / "run").move_to(folder, last=MANIFEST)
        finally:
            work.remove()
        return Outcome(folder, manifest)

    if interrupted := ledger.finish_interrupted():
        log.warning("The run %r was cut short after its commit, and has now been published.", interrupted)
    if earlier := ledger.manifest(request.run_id):
        _require_same_inputs(spark, request, earlier)
        return Outcome(folder, earlier, repeated=True)
    if ledger.head and request.run_date.isoformat() < ledger.head.run_date:
        raise DataError(
            f"The ledger in {ledger.output} has reached {ledger.head.run_date}, so it cannot book "
            f"{request.run_date}. Use a later --run-date, or --dry-run."
        )
    try:
        night = _Night(spark, request, ledger)
        manifest = night.prepare(ledger.work, ledger.next_state if night.model.spec.id else None, page)
        rows, spend = manifest["rows"]["incoming"], night.stats.spend.total()
        ledger.commit(request.run_id, request.run_date.isoformat(), rows, spend, bool(night.model.spec.id))
    except BaseException:
        ledger.abandon()
        raise
    return Outcome(folder, manifest)


class _Night:
    def __init__(self, spark: SparkSession, request: Request, ledger: Ledger) -> None:
        self._spark, self._request, self._ledger = spark, request, ledger
        self._version = ModelStore(request.model).open(request.model_version)
        self.model: Model = self._version.model()
        self.stats = RunStats()
        self._operations: Operations = request.config.operations
        configured = request.config.spec(self.model.spec)
        self._warnings = differences(configured, self.model.spec)
        self._rules: dict[int, Rule] = rules_by_product(self._operations.rules, configured, self.model.spec)
        ledger.output.require_writable()

    def prepare(self, work: Folder, next_state: Folder | None, page: Callable[[Manifest], str]) -> Manifest:
        """Leaves the run's files in `work/run`, and the records' orders in `next_state`."""
        request, model, operations = self._request, self.model, self._operations
        sources = _open_inputs(self._spark, request, model.spec.named_columns)
        inputs = _fingerprints(self._spark, request)
        staged, schema = self._score(sources, work / "staged")
        gates.enforce_gates(self.stats, model, operations.gates)

        log.info("Writing plans and predictions")
        spent_earlier = self._ledger.spent_on(request.run_date.isoformat())
        folders = {name: work / "run" / name for name in TABLES} | (
            {"state": next_state} if next_state else {}
        )
        outputs = Outputs(model.spec.id_column, request.run_id, request.run_date, self._version.name)
        self.stats.add(write_tables(staged, schema, outputs, self._limits(staged, spent_earlier), folders))

        card = self._version.card()
        self._warnings += gates.warnings(self.stats, model, card, operations.gates, self._ledger.head)
        manifest = {
            "format": FORMAT,
            "run_id": request.run_id,
            "run_date": request.run_date.isoformat(),
            "dry_run": request.dry_run,
            "model_version": self._version.name,
            "warnings": self._warnings,
            **results(self.stats, model, operations.nightly_cap, spent_earlier),
            "drift": {name: round(index, 4) for name, index in gates.drift(self.stats, model, card).items()},
            "inputs": inputs,
            "config": to_mapping(model.spec, operations),
            "libraries": library_versions(),
        }
        (work / "run").write("report.html", page(manifest))
        (work / "run").write(MANIFEST, to_json(manifest))
        return manifest

    def _score(self, sources: list[Source], folder: Folder) -> tuple[Staged, pa.Schema]:
        spark, request, spec = self._spark, self._request, self.model.spec
        log.info("Checking the ids of %s", request.incoming)
        encoder = self.model.encoder
        incoming = read_incoming(
            sources[0], spec, self._rules, request.run_id, encoder.unused, encoder.categories
        )
        state = self._ledger.state if spec.id else None
        order_lists = read_parquet(spark, state.url, from_arrow_schema(STATE)) if state else None
        records, unmatched = with_orders(incoming, order_lists, sources[1:])
        if unmatched:
            self._warnings.append(
                f"{unmatched:,} responses match no order in the ledger, and were passed over."
            )

        log.info("Scoring with version %s", self._version.name)
        today = (request.run_date - date(1970, 1, 1)).days
        scoring = Scoring(self.model, incoming.names, today, self._operations.orders, self._rules)
        staged, self.stats = stage(with_tie_break_hashes(records), scoring.stage, folder)
        return staged, scoring.schema(to_arrow_type(records.frame.schema["id"].dataType))

    def _limits(self, staged: Staged, spent_earlier: int) -> Limits:
        if (cap := self._operations.nightly_cap) is None:
            return Limits({})
        return limits_within(max(0, cap - spent_earlier), staged, self.stats.baskets)


def _open_inputs(spark: SparkSession, request: Request, columns: tuple[str, ...]) -> list[Source]:
    """The incoming table, then the responses."""
    text = request.config.operations.text
    responses = (open_table(spark, location, RESPONSE_COLUMNS, text) for location in request.responses)
    return [open_table(spark, request.incoming, columns, text), *responses]


def _fingerprints(spark: SparkSession, request: Request) -> dict[str, Any]:
    return {
        "incoming": fingerprint(spark, request.incoming),
        "responses": [fingerprint(spark, location) for location in request.responses],
    }


def _require_same_inputs(spark: SparkSession, request: Request, earlier: Manifest) -> None:
    def digests(inputs: dict[str, Any]) -> tuple[str, list[str]]:
        return inputs["incoming"]["digest"], sorted(response["digest"] for response in inputs["responses"])

    if digests(_fingerprints(spark, request)) != digests(earlier["inputs"]):
        raise DataError(
            f"The run {request.run_id!r} is already committed, from other input than this. It is never "
            "overwritten: give the new input a new --run-id."
        )
