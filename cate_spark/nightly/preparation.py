"""A nightly run up to its commit: open the inputs, score, pass the gates, apply the cap, and write the manifest.

The manifest is the run's JSON summary. The ledger records every order for data, so that nothing is bought twice. The
gates are checks that can refuse a night, and the cap limits its spend. A certificate is a limit on how often a model's
decisions differ from those of the user's scorecard. Each night tests whether it still holds.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from datetime import date
from typing import Any

from cate_spark.config.mapping import to_mapping
from cate_spark.ledger.blanks import BlankNoHits, misfits
from cate_spark.ledger.commits import Digests
from cate_spark.ledger.ledger import Ledger, PreparedRun
from cate_spark.ledger.orders import day_number
from cate_spark.ledger.runs import (
    CARRIED_FOLDER,
    MANIFEST,
    RECORDS,
    REPORT,
    RULES,
    STATE_FOLDER,
    TABLES,
    Manifest,
)
from cate_spark.ledger.state import COPIED, OPEN, REMOVED, STATE
from cate_spark.libraries import library_versions
from cate_spark.model.certificate_check import CertificateCheck, failure_notice
from cate_spark.model.target import target_for
from cate_spark.nightly import gates
from cate_spark.nightly.answer_tables import (
    AnswerSources,
    AnswerTables,
    locations_with_files,
    product_numbers,
)
from cate_spark.nightly.bucket_work import BucketWorker
from cate_spark.nightly.config_checks import (
    check_merging,
    check_operations,
    require_exact_bills,
    require_ledger,
)
from cate_spark.nightly.drift import drift, no_hit_rates
from cate_spark.nightly.incoming import IncomingLayout, NightColumns
from cate_spark.nightly.manifest import results
from cate_spark.nightly.merging import CellMerger
from cate_spark.nightly.outputs import ABSENT, AWAITED, LEDGER_TABLES, RunTables
from cate_spark.nightly.partitioning import LedgerFiles
from cate_spark.nightly.platform import Platform
from cate_spark.nightly.recall import Recall, WantedRecord
from cate_spark.nightly.receipts import COPY, StoredBuckets
from cate_spark.nightly.request import NightRequest, fingerprints
from cate_spark.nightly.scoring import NightInputs, NightScorer
from cate_spark.nightly.step import RecordStep
from cate_spark.policy.rules import numbered_rules
from cate_spark.registry.store import ModelStore
from cate_spark.storage.folder import Folder, to_json
from cate_spark.storage.formats import FORMAT

Renderer = Callable[[Manifest], str]  # turns a run's manifest into its HTML report

log = logging.getLogger(__name__)


class NightPreparer:
    """The work of one night. Creating it loads the model, and checks it against the config and the ledger."""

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
        if files := [*request.vendor_files, *request.corrections]:
            check_merging(spec, "A vendor file")
            product_numbers(files, spec)

    def prepare(self, work: Folder, page: Renderer) -> PreparedRun:
        """Scores the night, writes its files to `work/run` and the ledger's folders, and returns what to commit."""
        inputs, scratch = self._open_inputs(), work / "scratch"
        folders = self._folders_by_table(work / "run", inputs)
        with ExitStack() as watches:
            for table in inputs.tables:
                is_watched = table is inputs.incoming and self._model.spec.id
                watches.enter_context(table.unchanged([self._model.spec.id_column] if is_watched else []))
            identities = fingerprints(self._platform, self._request)
            scorer = NightScorer(self._platform, inputs, scratch)
            searched = (ABSENT, AWAITED) if inputs.answers.have_record_ids else (ABSENT,)
            worker = self._build_worker(inputs, (*folders, *searched, *[OPEN] * self._carries))
            stored, check = self._score_through_gates(scorer, worker, inputs.answers.vendor_file_names)
            if (cap := self._operations.nightly_cap) is not None:
                log.info("Filling the cap")
                stored = scorer.fill_cap(stored, worker, max(0, cap - self._spent_earlier))
        files = stored.move_to(folders)
        scratch.remove()

        manifest = self._manifest(stored, check, identities, inputs.answers.vendor_file_names)
        (work / "run").write(REPORT, page(manifest))
        (work / "run").write(MANIFEST, to_json(manifest))

        def digests(*tables: str) -> Digests:
            return {name: digest for table in tables for name, digest in files.get(table, {}).items()}

        in_run = {
            table: str(folders[table]).rpartition("/")[2] for table in folders.keys() - {*LEDGER_TABLES, OPEN}
        }
        return PreparedRun(
            manifest,
            {
                f"{in_run[table]}/{name}": digest
                for table in sorted(in_run)
                for name, digest in files[table].items()
            },
            digests(*LEDGER_TABLES),
            digests(OPEN) if OPEN in folders else None,
            self._changes.catalog,
            inputs.answers.files_read(sorted(stored.stats.files_with_errors), self._today),
        )

    def _folders_by_table(self, run: Folder, inputs: NightInputs) -> dict[str, Folder]:
        """Returns the folder for each table that tonight stores."""
        conditions, folders = inputs.columns.conditions, {name: run / name for name in TABLES}
        if self._operations.keep_records:
            folders[RECORDS] = run / RECORDS
        if conditions.own or conditions.by_spark or conditions.overrides:
            folders[RULES] = run / RULES
        if self._model.spec.id and not self._request.dry_run:
            folders |= dict.fromkeys(LEDGER_TABLES, self._ledger.next_state)
            folders |= dict.fromkeys((REMOVED, *(COPY + each for each in COPIED)), run / STATE_FOLDER)
            folders[COPY + OPEN] = run / CARRIED_FOLDER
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
        # After vendors' files, a night may need a closed record's kept cells, or all the cells of a corrected answer.
        has_read_files = bool(head and head.has_read_vendor_files)
        merges = self._carries or has_read_files or bool(request.vendor_files or request.corrections)
        columns = NightColumns.of(incoming, encoder, self._operations, merges)
        layout = IncomingLayout(columns.selection, incoming.file_names, encoder.spec.id, request.run_id)
        sources = AnswerSources(request.responses, vendor_files, request.corrections)
        earlier = head.vendor_files if head else {}
        answers = AnswerTables.open(
            self._platform, sources, encoder, text, self._changes, earlier, self._today
        )
        output = str(self._ledger.output)
        ledger_files = {name: LedgerFiles.of(name, each, output) for name, each in self._stored.items()}
        orders_per_record = self._model.policy.spend / max(self._model.prices.price.mean(), 1)
        return NightInputs(incoming, columns, layout, answers, ledger_files, max(orders_per_record, 1))

    def _build_worker(self, inputs: NightInputs, tables: tuple[str, ...]) -> BucketWorker:
        model, request, columns, head = self._model, self._request, inputs.columns, self._ledger.head
        unflagged = tuple(head.open_columns) if head else ()
        step = RecordStep(
            model,
            self._today,
            day_number(date.fromisoformat(head.run_date)) if head else self._today,
            self._operations,
            self._rules,
            columns.conditions,
            self._changes,
            CellMerger(model.encoder, columns.merged, self._changes, unflagged) if columns.merged else None,
            has_responses=bool(request.responses),
            blanks=BlankNoHits(self._products_with_blank_no_hits(inputs)),
            erasures=self._ledger.erasures_on(request.run_date.isoformat()),
        )
        id_column, version = model.spec.id_column, self._version.name
        run_tables = RunTables(tables, id_column, request.run_id, request.run_date, version)
        return BucketWorker(inputs.layout, step, run_tables, has_ledger=STATE in self._stored)

    def _products_with_blank_no_hits(self, inputs: NightInputs) -> list[int]:
        """Returns the products that had no-hits in the history, and have no status, response or file to tell of one."""
        spec, request = self._model.spec, self._request
        if request.responses or STATE not in self._stored:
            return []
        told = set(product_numbers(request.vendor_files, spec).values())
        told |= {
            p for p, name in spec.marker_columns("status").items() if name in inputs.layout.selection.types
        }
        return [
            product for product, rate in enumerate(self._model.no_hit_rates) if rate and product not in told
        ]

    def _score_through_gates(
        self, scorer: NightScorer, worker: BucketWorker, files: gates.VendorFileNames
    ) -> tuple[StoredBuckets, CertificateCheck]:
        """Returns the scored files and the certificate's test. Raises if a gate refuses the night.

        Some things show only once every record is scored. The night is then scored again in the light of them.
        """
        log.info("Scoring %s with version %s", self._request.incoming, self._version.name)
        stored, model, card, step = scorer.score(worker), self._model, self._version.card(), worker.step
        gates.require_no_abandoned_orders(stored.stats, self._changes, self._request.dropped_products)
        self._check_respelled_ids(scorer, stored)

        usual = {product: max(no_hit_rates(model, card, product)) for product in step.blanks.products}
        late = misfits(stored.stats.blanks, usual)
        wanted = [WantedRecord(*each) for each in stored.stats.wanted] if step.merger else []
        recall = Recall.of(wanted, self._ledger.runs()) if wanted else None
        if recall and recall.files:
            log.info("Reading the kept values of closed records: %s", f"{len(wanted):,}")
            scorer.recall(recall)
        if late or (recall and recall.files):
            step = replace(step, blanks=replace(step.blanks, excepts=late))
            stored = scorer.score(replace(worker, step=step))

        stats = stored.stats
        gates.enforce_gates(stats, model, self._operations.gates, card, files)
        check = target_for(model.spec).check_certificate(
            self._check, stats.rows["compared"], stats.comparison
        )
        # Once the certificate fails, no decision may rest on a score that is estimated from partial data.
        if check.failed and not model.certificate_failed:
            log.info("The certificate has failed, so scoring again without estimates")
            self._model = replace(model, certificate_failed=True)
            stored = scorer.score(replace(worker, step=replace(step, model=self._model)))
        return stored, check

    def _check_respelled_ids(self, scorer: NightScorer, stored: StoredBuckets) -> None:
        """Raises DataError if the incoming table or a vendor's file spells many of the ledger's ids in another way."""
        stats = stored.stats
        for keys, table, total, source in (
            (stats.new_keys, ABSENT, stats.rows["first_orders"], "new ids"),
            (
                stats.unmatched_keys,
                AWAITED,
                stats.rows["unmatched_keys"],
                "unmatched ids in vendors' files",
            ),
        ):
            found = gates.RespelledIds(scorer.respelled_ids(stored, keys, table), len(keys), total, source)
            self._warnings += found.check(self._request.allow_similar_ids)

    def _manifest(
        self,
        stored: StoredBuckets,
        check: CertificateCheck,
        identities: dict[str, Any],
        files: gates.VendorFileNames,
    ) -> Manifest:
        stats = stored.stats
        model, operations, request, card = self._model, self._operations, self._request, self._version.card()
        notices = [failure_notice(self._version.name, check)] if model.certificate_failed else []
        warnings = gates.warnings(stats, model, card, operations.gates, self._ledger.head, files)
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
            "buckets": len(stored.baskets),
            "inputs": identities,
            "config": to_mapping(model.spec, operations),
            "libraries": library_versions(),
        }
