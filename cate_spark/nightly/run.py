"""One night: read, score once into a staged table, pass the gates, fill the cap, publish."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from datetime import date
from typing import Any, Protocol

import pyarrow as pa
from pyspark.sql import SparkSession

from cate_spark.errors import DataError, listing
from cate_spark.io.files import Folder, to_json
from cate_spark.io.formats import FORMAT
from cate_spark.io.locations import TableFile, list_files, require_unchanged
from cate_spark.io.registry.folder import Deployment, ModelStore
from cate_spark.libraries import library_versions
from cate_spark.model.certificate_check import CertificateCheck, failure_notice
from cate_spark.nightly import gates
from cate_spark.nightly.config_check import check_loop, check_merging, require_exact_bills, require_ledger
from cate_spark.nightly.drift import drift
from cate_spark.nightly.inputs import Known, rule_columns, with_known, with_rule_answers
from cate_spark.nightly.manifest import results
from cate_spark.nightly.merging import Merging
from cate_spark.nightly.outputs import Outputs
from cate_spark.nightly.publishing import check_targets, copy_to_catalog, finish_copy
from cate_spark.nightly.responses import RESPONSE_COLUMNS, read_response_tables
from cate_spark.nightly.scoring import Scoring
from cate_spark.nightly.staging import Staged, stage
from cate_spark.nightly.stats import RunStats
from cate_spark.nightly.vendor_files import Locations, VendorFiles, product_numbers, with_files
from cate_spark.nightly.writing import Destination, Writing
from cate_spark.orders.cap import Limits
from cate_spark.orders.commits import FilesRead, finish_commits
from cate_spark.orders.ledger import Ledger, TableFiles
from cate_spark.orders.replay import with_current_keys
from cate_spark.orders.runs import MANIFEST, OPEN, RECORDS, REPORT, TABLES, Manifest, read_manifest
from cate_spark.orders.similar_ids import SimilarIds
from cate_spark.orders.vendor_answers import VendorAnswers
from cate_spark.policy.rules import max_ages, numbered_rules, rule_conditions
from cate_spark.spark.cap import QUEUE, limits_within, queued, with_tie_break_hashes
from cate_spark.spark.catalog import CATALOG_PREFIX, pinned
from cate_spark.spark.incoming import inputs_of, read_incoming
from cate_spark.spark.internals import to_arrow_schema
from cate_spark.spark.tables import Source, Table, fingerprint, open_table
from cate_spark.spec.mapping import to_mapping
from cate_spark.spec.names import name_key
from cate_spark.spec.operations import Operations

log = logging.getLogger(__name__)


class Settings(Protocol):
    """Tonight's config."""

    @property
    def operations(self) -> Operations: ...

    def deploy(
        self, store: ModelStore, name: str | None, night_before: Mapping[str, Any] | None
    ) -> Deployment: ...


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
    allow_future_date: bool = False
    allow_similar_ids: bool = False
    vendor_files: Locations = ()
    is_dated_by_clock: bool = False  # whether the user gave neither a run id nor a date


@dataclass(frozen=True)
class Outcome:
    folder: Folder
    manifest: Manifest
    repeated: bool = False


def run_night(spark: SparkSession, request: Request, page: Callable[[Manifest], str]) -> Outcome:
    if not request.dry_run:
        finish_commits(Folder(request.output))
    ledger, request = Ledger(request.output), _at_snapshots(spark, request)
    if request.dry_run:
        folder, work = ledger.run_folder(request.run_id, trial=True), ledger.trial_work
        try:
            manifest, _ = _Night(spark, request, ledger).prepare(work, page)
            folder.remove()
            (work / "run").move_to(folder, sorted((work / "run").names(), key=MANIFEST.__eq__))
        finally:
            work.remove()
        return Outcome(folder, manifest)

    ledger.finish_interrupted(request.run_id)
    if retried := _retried_run(spark, request, ledger):
        request = replace(request, run_id=retried)
        ledger.finish_interrupted(retried)
    folder, targets = ledger.run_folder(request.run_id), request.config.operations.publish
    check_targets(spark, targets)
    if earlier := ledger.manifest(request.run_id):
        if not (retried or _has_same_inputs(spark, request, earlier)):
            raise DataError(
                f"The run {request.run_id!r} is already committed, from other input than this. It is never "
                "overwritten: give the new input a new --run-id."
            )
        _mark_failed_certificate(request.model, earlier)
        copy_to_catalog(spark, folder, earlier, targets)
        return Outcome(folder, earlier, repeated=True)
    ledger.require_date(request.run_date, request.allow_future_date)
    if targets and ledger.head:
        finish_copy(spark, ledger.run_folder(ledger.head.run_id), targets)
    try:
        night = _Night(spark, request, ledger)
        manifest, files = night.prepare(ledger.work, page)
        ledger.commit(manifest, files, night.changes.catalog, night.merged_columns, night.files_read)
    except BaseException:
        ledger.abandon()
        raise
    _mark_failed_certificate(request.model, manifest)
    copy_to_catalog(spark, folder, manifest, targets)
    return Outcome(folder, manifest)


class _Night:
    def __init__(self, spark: SparkSession, request: Request, ledger: Ledger) -> None:
        self._spark, self._request, self._ledger = spark, request, ledger
        deployment = request.config.deploy(
            ModelStore(request.model), request.model_version, ledger.latest_controls()
        )
        self._version, self._operations = deployment.version, deployment.operations
        self._check = CertificateCheck.stored(
            ledger.head.certificates.get(self._version.name) if ledger.head else None
        )
        self.model = (
            replace(deployment.model, certificate_failed=True) if self._check.failed else deployment.model
        )
        spec, self._warnings = self.model.spec, list(deployment.warnings)
        require_exact_bills(spec)
        check_loop(spec, self._operations)
        require_ledger(spec, self._operations, is_first_night=not ledger.head)
        self._rules = numbered_rules(self._operations.rules, spec)
        for folder in (ledger.output, ledger.trial_work if request.dry_run else ledger.work):
            folder.require_writable()
        self._state, self._spent_earlier = ledger.verify(), ledger.spent_on(request.run_date.isoformat())
        self.changes = ledger.product_changes(to_mapping(spec))
        self._warnings += [*ledger.warnings(request.run_id), *self.changes.warnings()]
        self._open_records = ledger.open_records if spec.id else None
        self._carries = self._operations.orders.carry_open or bool(self._open_records)
        if request.vendor_files:
            check_merging(spec, "A vendor file")
            product_numbers(request.vendor_files, spec)
        self.merged_columns: Sequence[str] = ()
        self.files_read: FilesRead = {}

    def prepare(self, work: Folder, page: Callable[[Manifest], str]) -> tuple[Manifest, TableFiles]:
        """Leaves the run's files in `work/run`, and what the ledger keeps in its next folders."""
        model, operations = self.model, self._operations
        request = replace(self._request, vendor_files=with_files(self._request.vendor_files))
        self._warnings += [
            f"No file matches {location}, the vendor files of {product!r}."
            for product, location in self._request.vendor_files
            if (product, location) not in request.vendor_files
        ]
        with ExitStack() as cleanup:
            # Also after a failure, which a file that changed would explain.
            for location, listed in _list_inputs(request).items():
                cleanup.callback(require_unchanged, location, listed)
            sources = _open_inputs(self._spark, request, model.spec.named_columns)
            cleanup.enter_context(sources[0].unchanged([model.spec.id] if model.spec.id else []))
            inputs = _fingerprints(self._spark, request)
            records, scoring = self._read(request, sources, work)
            staged, stats = self._score(records, scoring, work / "staged", cleanup)
            card = self._version.card()
            gates.enforce_gates(stats, model, operations.gates, card)
            check = self._check.after_night(model.spec.bounds, stats.rows["compared"], stats.wrongly_given)
            if check.failed and not model.certificate_failed:
                log.info("The certificate has failed, so scoring again without estimates")
                (work / "staged").remove()
                scoring = replace(scoring, model=(model := replace(model, certificate_failed=True)))
                staged, stats = self._score(records, scoring, work / "staged", cleanup)
            schema = scoring.schema(to_arrow_schema(records.frame.schema))
            log.info("Writing plans and predictions")
            files = self._write(staged, schema, stats, work)

        if model.certificate_failed:
            self._warnings.insert(0, failure_notice(self._version.name, check))
        self._warnings += gates.check_respelled_ids(stats, request.allow_similar_ids)
        self._warnings += gates.warnings(stats, model, card, operations.gates, self._ledger.head)
        manifest = {
            "format": FORMAT,
            "run_id": request.run_id,
            "run_date": request.run_date.isoformat(),
            "run_number": None if request.dry_run else self._ledger.run_number,
            "dry_run": request.dry_run,
            "model_version": self._version.name,
            "new_ledger": bool(model.spec.id) and not self._ledger.head,
            "warnings": self._warnings,
            **results(stats, model, operations, self._spent_earlier),
            **({"certificate": asdict(check)} if check.records else {}),
            "drift": {name: round(index, 4) for name, index in drift(stats, model, card).items()},
            "inputs": inputs,
            "config": to_mapping(model.spec, operations),
            "libraries": library_versions(),
        }
        (work / "run").write(REPORT, page(manifest))
        (work / "run").write(MANIFEST, to_json(manifest))
        return manifest, files

    def _read(self, request: Request, sources: list[Source], work: Folder) -> tuple[Table, Scoring]:
        """Tonight's records with all that is known of them, and the step that scores them."""
        spec, encoder, operations, rules = self.model.spec, self.model.encoder, self._operations, self._rules
        today, head = (request.run_date - date(1970, 1, 1)).days, self._ledger.head
        # The next model may want the columns that this one passed over.
        unused, extra = ((), spec.audit_only) if operations.keep_records else (encoder.unused, ())
        merging, conditions, in_rules = None, rule_conditions(rules), []
        if self._carries or self._request.vendor_files:
            in_rules = rule_columns(conditions, [spec.id_column, *inputs_of(spec, rules), *extra], sources[0])
            unused, extra = (), (*extra, *(name for name in in_rules if name != spec.id))
            self.merged_columns = tuple(dict.fromkeys([*inputs_of(spec, rules), *extra]))
            merging = Merging(encoder, self.merged_columns, self.changes.renamed)
            self._warn_of_uncarried(
                [*spec.free_columns, *set(in_rules).difference(spec.optional_columns, [spec.id_column])]
            )

        log.info("Checking the ids of %s", request.incoming)
        incoming = read_incoming(
            sources[0], spec, rules, request.run_id, unused, encoder.categories, extra, not merging
        )
        earlier = head.vendor_files if head else {}
        vendors = VendorFiles.read(
            self._spark, request.vendor_files, encoder, operations.text, earlier, today
        )
        responses, responses_read = read_response_tables(sources[1:], earlier, today)
        self.files_read = vendors.files_read | responses_read
        state = with_current_keys(self._state, work / "state") if self._state and spec.id else None
        answers = VendorAnswers(spec, today, max_ages(spec, rules))
        known = Known(state, self._open_records, responses, vendors.rows, answers, self.changes)
        records, unmatched = with_known(incoming, known)
        if unmatched:
            self._warnings.append(
                f"{unmatched:,} responses match no order in the ledger, and were passed over."
            )
        if merging and conditions:
            records = with_rule_answers(records, spec, conditions, in_rules)

        scoring = Scoring(
            self.model,
            incoming.names,
            today,
            operations,
            rules,
            self.changes,
            merging,
            self._carries,
            bool(request.responses),
        )
        return with_tie_break_hashes(records), scoring

    def _score(
        self, records: Table, scoring: Scoring, folder: Folder, cleanup: ExitStack
    ) -> tuple[Staged, RunStats]:
        log.info("Scoring with version %s", self._version.name)
        staged, stats = stage(records, scoring.stage, folder, cleanup)
        stats.rows.update({OPEN: 0} if self._carries else {})
        return staged, stats

    def _write(self, staged: Staged, schema: pa.Schema, stats: RunStats, work: Folder) -> TableFiles:
        request, tables = self._request, (*TABLES, *[RECORDS] * self._operations.keep_records)
        folders = {name: work / "run" / name for name in tables} | self._ledger_folders()
        writing = Writing(
            Outputs(self.model.spec.id_column, request.run_id, request.run_date, self._version.name),
            self._limits(staged, stats),
            SimilarIds(list(stats.new_keys)),
            schema,
            tuple(folders),
        )
        destination = Destination(work / "staged", folders)
        return destination.complete(staged.write(writing, destination, stats), writing.empty_tables())

    def _warn_of_uncarried(self, needed: Sequence[str]) -> None:
        if not (self._open_records and self._ledger.head):
            return
        carried = set(map(name_key, self._ledger.head.open_columns))
        if lacking := sorted(name for name in needed if name_key(name) not in carried):
            self._warnings.append(
                f"The carried records lack {listing(lacking)}, which nothing needed when they arrived. It counts as "
                "empty for them, unless they are sent again."
            )

    def _ledger_folders(self) -> dict[str, Folder]:
        if self._request.dry_run or not self.model.spec.id:
            return {}
        return {"state": self._ledger.next_state} | ({OPEN: self._ledger.next_open} if self._carries else {})

    def _limits(self, staged: Staged, stats: RunStats) -> Limits:
        if (cap := self._operations.nightly_cap) is None:
            return Limits({})
        return limits_within(max(0, cap - self._spent_earlier), staged.map(queued, QUEUE), stats.baskets)


def _at_snapshots(spark: SparkSession, request: Request) -> Request:
    return replace(
        request,
        incoming=pinned(spark, request.incoming),
        responses=tuple(pinned(spark, location) for location in request.responses),
        vendor_files=[(product, pinned(spark, location)) for product, location in request.vendor_files],
    )


def _list_inputs(request: Request) -> dict[str, list[TableFile]]:
    locations = request.incoming, *request.responses, *(location for _, location in request.vendor_files)
    return {
        location: list_files(location) for location in locations if not location.startswith(CATALOG_PREFIX)
    }


def _open_inputs(spark: SparkSession, request: Request, columns: tuple[str, ...]) -> list[Source]:
    """The incoming table, then the responses."""
    text = request.config.operations.text
    responses = (open_table(spark, location, RESPONSE_COLUMNS, text) for location in request.responses)
    return [open_table(spark, request.incoming, columns, text), *responses]


def _fingerprints(spark: SparkSession, request: Request) -> dict[str, Any]:
    vendor_files = [
        {"product": p} | fingerprint(spark, location) for p, location in with_files(request.vendor_files)
    ]
    return {
        "incoming": fingerprint(spark, request.incoming),
        "responses": [fingerprint(spark, location) for location in request.responses],
        **({"vendor_files": vendor_files} if vendor_files else {}),
    }


def _has_same_inputs(spark: SparkSession, request: Request, earlier: Manifest) -> bool:
    def digests(inputs: dict[str, Any]) -> tuple[str, list[str]]:
        return inputs["incoming"]["digest"], sorted(
            each["digest"] for each in (*inputs["responses"], *inputs.get("vendor_files", ()))
        )

    return digests(_fingerprints(spark, request)) == digests(earlier["inputs"])


def _retried_run(spark: SparkSession, request: Request, ledger: Ledger) -> str | None:
    """The id of the run that this one repeats. A job that is retried after midnight must not get a second cap."""
    run_id = ledger.run_before_midnight(request.run_date) if request.is_dated_by_clock else None
    earlier = read_manifest(ledger.run_folder(run_id)) if run_id else None
    return run_id if earlier and _has_same_inputs(spark, request, earlier) else None


def _mark_failed_certificate(model_folder: str, manifest: Manifest) -> None:
    """Tells `load` and other output folders too. This one's ledger remembers the failure in any case."""
    check, version = CertificateCheck.stored(manifest.get("certificate")), manifest["model_version"]
    if check.failed:
        ModelStore(model_folder).mark_certificate_failed(version, failure_notice(version, check))
