"""The nightly job, in order: open the ledger and the inputs, score, pass the gates, apply the cap, and commit.

A night is one run, and its manifest is its JSON summary. The ledger records every order for data, so that nothing is
bought twice. The gates are checks that can refuse a night, and the cap limits its spend. A certificate is a limit on
how often a model's decisions differ from those of the user's scorecard. Each night tests whether it still holds.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from datetime import date
from typing import Any, Protocol

from cate_spark.config.mapping import to_mapping
from cate_spark.config.operations import Operations
from cate_spark.errors import DataError
from cate_spark.ledger.commits import finish_commits
from cate_spark.ledger.ledger import Ledger, PreparedRun
from cate_spark.ledger.orders import day_number
from cate_spark.ledger.runs import MANIFEST, RECORDS, REPORT, TABLES, Manifest, read_manifest
from cate_spark.ledger.state import OPEN, STATE
from cate_spark.libraries import library_versions
from cate_spark.model.certificate_check import CertificateCheck, failure_notice
from cate_spark.nightly import gates
from cate_spark.nightly.answer_tables import (
    AnswerTables,
    VendorLocations,
    locations_with_files,
    product_numbers,
)
from cate_spark.nightly.bucket_work import BucketWorker
from cate_spark.nightly.gates import (
    check_merging,
    check_operations,
    drift,
    require_exact_bills,
    require_ledger,
)
from cate_spark.nightly.incoming import IncomingLayout, NightColumns
from cate_spark.nightly.manifest import results
from cate_spark.nightly.merging import CellMerger
from cate_spark.nightly.outputs import ABSENT, RunTables
from cate_spark.nightly.partitioning import LedgerFiles
from cate_spark.nightly.platform import Platform
from cate_spark.nightly.publishing import check_targets, copy_to_catalog, finish_copy
from cate_spark.nightly.receipts import StoredBuckets
from cate_spark.nightly.scoring import NightInputs, NightScorer
from cate_spark.nightly.stats import RunStats
from cate_spark.nightly.step import RecordStep
from cate_spark.policy.rules import numbered_rules
from cate_spark.registry.store import Deployment, ModelStore
from cate_spark.storage.folder import Folder, to_json
from cate_spark.storage.formats import FORMAT

Renderer = Callable[[Manifest], str]  # turns a run's manifest into its HTML report

log = logging.getLogger(__name__)


class NightSettings(Protocol):
    """Tonight's config. `deploy` returns a stored version of the model with this config applied to it."""

    @property
    def operations(self) -> Operations: ...

    def deploy(
        self, store: ModelStore, name: str | None, night_before: Mapping[str, Any] | None
    ) -> Deployment: ...


@dataclass(frozen=True)
class NightRequest:
    """The arguments of the `score` command. `incoming`, `model` and `output` are locations."""

    config: NightSettings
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
    vendor_files: VendorLocations = ()
    is_dated_by_clock: bool = False  # whether the user gave neither a run id nor a date


@dataclass(frozen=True)
class NightOutcome:
    folder: Folder
    manifest: Manifest
    repeated: bool = False  # whether the run had been committed before, so that nothing was scored


def run_night(platform: Platform, request: NightRequest, page: Renderer) -> NightOutcome:
    """Scores and commits a night unless it is committed already, and returns its folder and manifest."""
    if not request.dry_run:
        finish_commits(Folder(request.output))
    ledger, request = Ledger(request.output), _at_snapshots(platform, request)
    if request.dry_run:
        return _dry_run(platform, request, ledger, page)

    ledger.finish_interrupted(request.run_id)
    if retried := _retried_run(platform, request, ledger):
        request = replace(request, run_id=retried)
        ledger.finish_interrupted(retried)
    spark, targets = platform.spark, request.config.operations.publish
    folder = ledger.run_folder(request.run_id)
    if spark:
        check_targets(spark, targets)
    if earlier := ledger.manifest(request.run_id):
        if not (retried or _has_same_inputs(platform, request, earlier)):
            raise DataError(
                f"The run {request.run_id!r} is already committed, from other input than this. It is never "
                "overwritten: give the new input a new --run-id."
            )
    else:
        ledger.require_date(request.run_date, request.allow_future_date)
        if spark and targets and ledger.head:
            finish_copy(spark, ledger.run_folder(ledger.head.run_id), targets)
    manifest = earlier or _score_and_commit(platform, request, ledger, page)
    _mark_failed_certificate(request.model, manifest)
    if spark:
        copy_to_catalog(spark, folder, manifest, targets)
    return NightOutcome(folder, manifest, repeated=bool(earlier))


def _dry_run(platform: Platform, request: NightRequest, ledger: Ledger, page: Renderer) -> NightOutcome:
    """Scores the night into a trial folder without committing it, and returns that folder and the manifest."""
    folder, work = ledger.run_folder(request.run_id, trial=True), ledger.trial_work
    try:
        manifest = _Night(platform, request, ledger).prepare(work, page).manifest
        folder.remove()
        (work / "run").move_to(folder, sorted((work / "run").names(), key=MANIFEST.__eq__))
    finally:
        work.remove()
    return NightOutcome(folder, manifest)


def _score_and_commit(platform: Platform, request: NightRequest, ledger: Ledger, page: Renderer) -> Manifest:
    try:
        run = _Night(platform, request, ledger).prepare(ledger.work, page)
        ledger.commit(run)
    except BaseException:
        ledger.abandon()
        raise
    return run.manifest


class _Night:
    """The scoring of one night. Creating it loads the model, and checks it against the config and the ledger."""

    def __init__(self, platform: Platform, request: NightRequest, ledger: Ledger) -> None:
        self._platform, self._request, self._ledger = platform, request, ledger
        self._today = day_number(request.run_date)
        store = ModelStore(request.model)
        deployment = request.config.deploy(store, request.model_version, ledger.latest_controls())
        self._version, self._model = deployment.version, deployment.model
        self._operations = deployment.operations
        certificates = ledger.head.certificates if ledger.head else {}
        self._check = CertificateCheck.stored(certificates.get(self._version.name))
        if self._check.failed:
            self._model = replace(self._model, certificate_failed=True)
        spec = self._model.spec
        require_exact_bills(spec)
        check_operations(spec, self._operations)
        require_ledger(spec, self._operations, is_first_night=not ledger.head)
        self._rules = numbered_rules(self._operations.rules, spec)
        for folder in (ledger.output, ledger.trial_work if request.dry_run else ledger.work):
            folder.require_writable()
        # A model with no id column has no use for the ledger's files, and leaves them for the next run.
        stored = {STATE: ledger.verify(check_digests=not spec.id), OPEN: ledger.open_records}
        self._stored = {name: each for name, each in stored.items() if each and spec.id}
        self._spent_earlier = ledger.spent_on(request.run_date.isoformat())
        self._changes = ledger.product_changes(to_mapping(spec))
        self._warnings = [*deployment.warnings, *ledger.warnings(request.run_id), *self._changes.warnings()]
        self._carries = self._operations.orders.carry_open or OPEN in self._stored
        if request.vendor_files:
            check_merging(spec, "A vendor file")
            product_numbers(request.vendor_files, spec)

    def prepare(self, work: Folder, page: Renderer) -> PreparedRun:
        """Scores the night, writes its files to `work/run` and the ledger's folders, and returns what to commit."""
        folders, scratch = self._folders_by_table(work), work / "scratch"
        inputs = self._open_inputs()
        with ExitStack() as watches:
            for table in inputs.tables:
                is_watched = table is inputs.incoming and self._model.spec.id
                watches.enter_context(table.unchanged([self._model.spec.id_column] if is_watched else []))
            fingerprints = _fingerprints(self._platform, self._request)
            scorer = NightScorer(self._platform, inputs, scratch)
            worker = self._build_worker(inputs, (*folders, ABSENT))
            stored, check = self._score_through_gates(scorer, worker)
            if (cap := self._operations.nightly_cap) is not None:
                log.info("Filling the cap")
                stored = scorer.fill_cap(stored, worker, max(0, cap - self._spent_earlier))
        stats = stored.stats
        stats.respelled.update(scorer.respelled_ids(stored))
        self._warnings += gates.check_respelled_ids(stats, self._request.allow_similar_ids)
        files = stored.move_to(folders)
        scratch.remove()

        manifest = self._manifest(stats, check, fingerprints)
        (work / "run").write(REPORT, page(manifest))
        (work / "run").write(MANIFEST, to_json(manifest))
        files_read = inputs.answers.files_read(sorted(stats.files_with_errors), self._today)
        return PreparedRun(manifest, files, self._changes.catalog, inputs.columns.merged or (), files_read)

    def _folders_by_table(self, work: Folder) -> dict[str, Folder]:
        names = (*TABLES, RECORDS) if self._operations.keep_records else TABLES
        folders = {name: work / "run" / name for name in names}
        if self._model.spec.id and not self._request.dry_run:
            folders[STATE] = self._ledger.next_state
            if self._carries:
                folders[OPEN] = self._ledger.next_open
        return folders

    def _open_inputs(self) -> NightInputs:
        request, head = self._request, self._ledger.head
        encoder, text = self._model.encoder, self._operations.text
        vendor_files = locations_with_files(request.vendor_files)
        self._warnings += [
            f"No file matches {location}, the vendor files of {product!r}."
            for product, location in request.vendor_files
            if (product, location) not in vendor_files
        ]
        incoming = self._platform.open_table(request.incoming, encoder.spec.named_columns, text)
        merges = self._carries or bool(request.vendor_files)
        columns = NightColumns.of(incoming, encoder, self._rules, self._operations.keep_records, merges)
        if head and OPEN in self._stored:
            self._warnings += columns.uncarried_warnings(encoder.spec, head.open_columns)
        layout = IncomingLayout(columns.selection, incoming.file_names, encoder.spec.id, request.run_id)
        earlier = head.vendor_files if head else {}
        answers = AnswerTables.open(
            self._platform, request.responses, vendor_files, encoder, text, earlier, self._today
        )
        output = str(self._ledger.output)
        ledger_files = {name: LedgerFiles.of(name, each, output) for name, each in self._stored.items()}
        orders_per_record = self._model.policy.spend / max(self._model.prices.price.mean(), 1)
        return NightInputs(incoming, columns, layout, answers, ledger_files, max(orders_per_record, 1))

    def _build_worker(self, inputs: NightInputs, tables: tuple[str, ...]) -> BucketWorker:
        model, request, columns = self._model, self._request, inputs.columns
        merger = CellMerger(model.encoder, columns.merged, self._changes.renamed) if columns.merged else None
        step = RecordStep(
            model,
            self._today,
            self._operations,
            self._rules,
            columns.conditions,
            self._changes,
            merger,
            has_responses=bool(request.responses),
        )
        id_column, version = model.spec.id_column, self._version.name
        run_tables = RunTables(tables, id_column, request.run_id, request.run_date, version)
        return BucketWorker(inputs.layout, step, run_tables, self._carries, has_ledger=STATE in self._stored)

    def _score_through_gates(
        self, scorer: NightScorer, worker: BucketWorker
    ) -> tuple[StoredBuckets, CertificateCheck]:
        """Returns the scored files and the certificate's test. Raises if a gate refuses the night."""
        log.info("Scoring %s with version %s", self._request.incoming, self._version.name)
        stored, model = scorer.score(worker), self._model
        stats = stored.stats
        gates.enforce_gates(stats, model, self._operations.gates, self._version.card())
        check = self._check.after_night(model.spec.bounds, stats.rows["compared"], stats.wrongly_given)
        # Once the certificate fails, no decision may rest on a score that is estimated from partial data.
        if check.failed and not model.certificate_failed:
            log.info("The certificate has failed, so scoring again without estimates")
            self._model = replace(model, certificate_failed=True)
            stored = scorer.score(replace(worker, step=replace(worker.step, model=self._model)))
        return stored, check

    def _manifest(self, stats: RunStats, check: CertificateCheck, fingerprints: dict[str, Any]) -> Manifest:
        model, operations, request, card = self._model, self._operations, self._request, self._version.card()
        notices = [failure_notice(self._version.name, check)] if model.certificate_failed else []
        warnings = gates.warnings(stats, model, card, operations.gates, self._ledger.head)
        return {
            "format": FORMAT,
            "run_id": request.run_id,
            "run_date": request.run_date.isoformat(),
            "run_number": None if request.dry_run else self._ledger.run_number,
            "dry_run": request.dry_run,
            "model_version": self._version.name,
            "new_ledger": bool(model.spec.id) and not self._ledger.head,
            "warnings": [*notices, *self._warnings, *warnings],
            **results(stats, model, operations, self._spent_earlier),
            **({"certificate": asdict(check)} if check.records else {}),
            "drift": {name: round(index, 4) for name, index in drift(stats, model, card).items()},
            "inputs": fingerprints,
            "config": to_mapping(model.spec, operations),
            "libraries": library_versions(),
        }


def _at_snapshots(platform: Platform, request: NightRequest) -> NightRequest:
    """Returns the request with each catalog table pinned to its current snapshot."""
    return replace(
        request,
        incoming=platform.pinned(request.incoming),
        responses=tuple(map(platform.pinned, request.responses)),
        vendor_files=[(product, platform.pinned(location)) for product, location in request.vendor_files],
    )


def _fingerprints(platform: Platform, request: NightRequest) -> dict[str, Any]:
    """Returns the manifest's `inputs`, which identify the content of every table that the night reads."""
    vendor_files = [
        {"product": product} | platform.fingerprint(location)
        for product, location in locations_with_files(request.vendor_files)
    ]
    return {
        "incoming": platform.fingerprint(request.incoming),
        "responses": list(map(platform.fingerprint, request.responses)),
        **({"vendor_files": vendor_files} if vendor_files else {}),
    }


def _has_same_inputs(platform: Platform, request: NightRequest, earlier: Manifest) -> bool:
    def digests(inputs: dict[str, Any]) -> tuple[str, list[str]]:
        answers = [*inputs["responses"], *inputs.get("vendor_files", ())]
        return inputs["incoming"]["digest"], sorted(each["digest"] for each in answers)

    return digests(_fingerprints(platform, request)) == digests(earlier["inputs"])


def _retried_run(platform: Platform, request: NightRequest, ledger: Ledger) -> str | None:
    """Returns the id of the run that this one repeats, if any. A retry after midnight must not get a second cap."""
    run_id = ledger.run_before_midnight(request.run_date) if request.is_dated_by_clock else None
    earlier = read_manifest(ledger.run_folder(run_id)) if run_id else None
    return run_id if earlier and _has_same_inputs(platform, request, earlier) else None


def _mark_failed_certificate(model_folder: str, manifest: Manifest) -> None:
    """Records a failed certificate in the model's folder, so that `load` and other output folders know of it too."""
    check, version = CertificateCheck.stored(manifest.get("certificate")), manifest["model_version"]
    if check.failed:
        ModelStore(model_folder).mark_certificate_failed(version, failure_notice(version, check))
