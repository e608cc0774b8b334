"""The checks of the `check` subcommand, on the config, model, executors, input tables and output storage.

They run the code that `train` and `score` run, and keep none of its results. The history is the table that `train`
learns from, and the incoming table is what the nightly `score` reads. The ledger records the orders sent to vendors.
"""

from __future__ import annotations

import logging
import uuid
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyspark.sql import SparkSession

from cate_spark.config.mapping import to_mapping
from cate_spark.config.spec import Spec
from cate_spark.config_file.config import Config
from cate_spark.config_file.schema import Paths
from cate_spark.data.encoder import Encoder
from cate_spark.errors import CateError, ConfigError, DataError
from cate_spark.evaluation.rules import read_under_rules
from cate_spark.ledger.ledger import Ledger
from cate_spark.ledger.products import ProductChanges, catalog_of
from cate_spark.model.model import Model
from cate_spark.nightly.answer_tables import (
    AnswerSources,
    AnswerTables,
    locations_with_files,
    product_numbers,
)
from cate_spark.nightly.config_checks import check_merging, check_operations, require_ledger
from cate_spark.nightly.platform import Platform
from cate_spark.nightly.publishing import check_targets
from cate_spark.nightly.receipts import StoredBuckets, probe_file
from cate_spark.policy.overrides import OverrideList
from cate_spark.policy.rules import numbered_rules
from cate_spark.registry.store import ModelStore
from cate_spark.requirements import version_faults
from cate_spark.spark.batches import named_cells, unwrap_worker_errors
from cate_spark.spark.compatibility import driver_versions, executor_versions, first_cause
from cate_spark.spark.frames import read_incoming
from cate_spark.spark.tables import Source, open_table
from cate_spark.storage.folder import Folder
from cate_spark.training.trainer import trainer_for

_MOUNTS = Path("/proc/self/mounts")
_SAMPLE_ROWS = 10_000  # how many rows are checked, of the incoming table and of each vendor table

log = logging.getLogger(__name__)


class Preflight:
    """One run of the checks, which collects a line to print for each and the errors of those that failed.

    Each `_check_*` method returns a sentence on what it found, or raises _CheckWarning to warn, or a CateError to fail.
    """

    def __init__(self, config: Config, paths: Paths) -> None:
        self.lines: list[str] = []  # for each check: ok, warning or failed, its subject, and what it found
        self.errors: list[CateError] = []
        self._config, self._paths, self._operations = config, paths, config.operations
        self._spec: Spec | None = None
        self._model: Model | None = None
        self._encoder: Encoder | None = None  # the model's, or else one fitted on the history

    def check_settings(self) -> bool:
        """Runs the checks that need no Spark. Returns False if the model or the config is too faulty to go on."""
        config, paths = self._config, self._paths
        if paths.model and not self._run("model", self._check_model, paths.model):
            if not config.is_partial:
                self._run("config", self._check_config)
            return False
        is_wanted = config.document or config.overrides or paths.history or paths.incoming or self._model
        if is_wanted and not self._run("config", self._check_config):
            return False
        if self._spec and self._model and paths.model:
            self._run("agreement", self._check_agreement, paths.model)
        return True

    def check_on(self, spark: SparkSession) -> None:
        """Runs the checks that need Spark: of the executors, and then of each path that was given."""
        paths = self._paths
        if not self._run("executors", self._check_executor_versions, spark):
            return
        if paths.history:
            self._run("history", self._check_history, self._spec, spark, paths.history)
        if paths.incoming:
            self._run("incoming", self._check_incoming, self._spec, spark, paths.incoming)
        if paths.vendor_files and self._encoder:
            self._run("vendors", self._check_vendor_files, self._encoder, spark)
        if paths.output:
            self._run("output", _probe_output, spark, paths.output)
        if self._operations.publish:
            self._run("publish", self._check_publish_tables, spark)

    def _run(self, subject: str, check: Callable[..., str], *arguments: Any) -> bool:
        """Runs one check and records its line. Returns False if it failed."""
        log.info("Checking the %s", subject)
        try:
            with unwrap_worker_errors():
                verdict, detail = "ok", check(*arguments)
        except _CheckWarning as doubt:
            verdict, detail = "warning", str(doubt)
        except CateError as error:
            verdict, detail = "failed", str(error).splitlines()[0]
            self.errors.append(error)
        self.lines.append(f"{verdict:<8}{subject:<11}{detail}")
        return verdict != "failed"

    def _check_model(self, location: str) -> str:
        """Checks that the live version loads. Given a history, the folder must be writable, and may be empty."""
        store = ModelStore(location)
        if self._paths.history:
            store.folder.require_writable()
            if not store.live_version():
                return f"{store.folder} is writable, and has no live version yet"
        version = store.open()
        self._model = version.bundle().model
        self._encoder = self._model.encoder
        return f"version {version.name} is live and intact"

    def _check_config(self) -> str:
        """Checks and keeps the model settings (the spec). Returns a sentence that counts their columns and products."""
        stored = self._model.spec if self._model else None
        spec = self._config.training_spec(stored) if self._paths.history else self._config.spec(stored)
        self._spec = spec
        if spec.other_columns_price is not None:
            return f"observed columns: {len(spec.observed)}; every other column has a price"
        if not stored:  # with a stored model, `_check_agreement` checks these settings
            self._operations = self._config.operations_for(spec)
            check_operations(spec, self._operations)
        return f"observed columns: {len(spec.observed)}; products: {len(spec.products)}"

    def _check_agreement(self, location: str) -> str:
        """Checks that `score` would accept this config and model, given the latest run in the output folder."""
        ledger = Ledger(self._paths.output) if self._paths.output else None
        previous_controls = ledger.latest_controls() if ledger else None
        deployment = self._config.deploy(ModelStore(location), None, previous_controls)
        self._operations = deployment.operations
        check_operations(deployment.model.spec, self._operations)
        require_ledger(deployment.model.spec, self._operations, is_first_night=not (ledger and ledger.head))
        if deployment.warnings:
            raise _CheckWarning(" ".join(deployment.warnings))
        return "the config is the model's own"

    def _check_executor_versions(self, spark: SparkSession) -> str:
        ours, theirs = driver_versions(), executor_versions(spark)
        if faults := sorted({fault for found in theirs for fault in version_faults(found)}):
            raise ConfigError(f"On the executors, {' '.join(faults)}")
        unlike = {(name, found[name]) for found in theirs for name in ours if found[name] != ours[name]}
        if unlike:
            pairs = (f"{name} is {version} there and {ours[name]} here" for name, version in sorted(unlike))
            raise _CheckWarning(f"{'; '.join(pairs)}. Ship one environment: see docs/guides/deploy.md.")
        return f"Spark {spark.version}, " + ", ".join(f"{name} {version}" for name, version in ours.items())

    def _check_history(self, spec: Spec, spark: SparkSession, location: str) -> str:
        """Checks that `train` could learn from the history. Returns a sentence that counts its usable rows."""
        source = self._open(spark, location, spec)
        spec = spec.resolve(source.columns)
        history = read_under_rules(source, spec, self._config.operations_after(self._model, spec).controls)
        trainer = trainer_for(spec)
        encoder = trainer.fit_encoder(history)
        self._encoder = self._encoder or encoder
        caveats = trainer.check_history(history, encoder, self._operations.gates)
        rows = round(history.class_weights[history.labels].sum())
        left_out = history.unlabelled + sum(history.unreadable.values())
        kind = f"labelled rows in {len(history.classes)} classes" if len(history.classes) > 1 else "rows"
        found = f"{rows:,} {kind}; {left_out:,} left out"
        if caveats:
            raise _CheckWarning(" ".join([f"{found}.", *caveats]))
        return found

    def _check_incoming(self, configured: Spec, spark: SparkSession, location: str) -> str:
        """Checks the first incoming rows. Returns a sentence on how many of them `score` would reject."""
        spec = self._encoder.spec if self._encoder else configured
        rules = numbered_rules(self._operations.rules, spec)
        unused, categories = (self._encoder.unused, self._encoder.categories) if self._encoder else ((), ())
        source = self._open(spark, location, spec)
        OverrideList(spec, self._operations.overrides, source.columns).require_columns()
        table = read_incoming(source, spec, rules, "check", unused, categories)
        sample = table.with_frame(table.frame.limit(_SAMPLE_ROWS)).collect()
        if not len(sample):
            raise _CheckWarning(f"{location} has the right columns, and no rows")
        causes = self._reject_causes(sample.combine_chunks().to_batches()[0], table.names)
        max_share = self._operations.gates.max_reject_share
        verdict = f"{causes.total():,} of the first {len(sample):,} rows of {location} would be rejected"
        if causes.total() / len(sample) > max_share:
            commonest = "".join(f"\n  {cause} ({count:,})" for cause, count in causes.most_common(3))
            raise DataError(f"{verdict}, and gates.max_reject_share is {max_share:g}.{commonest}")
        return verdict if self._encoder else f"{verdict}; give --model or --history to check values too"

    def _check_vendor_files(self, encoder: Encoder, spark: SparkSession) -> str:
        check_merging(encoder.spec, "A vendor file")
        product_numbers(self._paths.vendor_locations, encoder.spec)
        present = locations_with_files(self._paths.vendor_locations)
        if not present:
            raise _CheckWarning("no file matches paths.vendor_files yet")
        catalog = catalog_of(to_mapping(encoder.spec))
        head = Ledger(self._paths.output).head if self._paths.output else None
        changes = ProductChanges.between(
            head.products if head else {}, catalog, head.run_date if head else ""
        )
        sources = AnswerSources((), present)
        answers = AnswerTables.open(
            Platform.of(spark), sources, encoder, self._operations.text, changes, {}, 0
        )
        faults = [
            fault
            for each in answers.tables
            for rows in each.table.head(each.selection, _SAMPLE_ROWS)
            for fault in each.reader.read(rows)["fault"].to_pylist()
        ]
        if unreadable := list(filter(None, faults)):
            raise _CheckWarning(
                f"{len(unreadable):,} of the first {len(faults):,} rows cannot be read, such as {unreadable[0]}"
            )
        return f"the first {len(faults):,} rows can be read"

    def _check_publish_tables(self, spark: SparkSession) -> str:
        check_targets(spark, self._operations.publish)
        return f"{', '.join(self._operations.publish.values())} can take a run's rows, or be made"

    def _reject_causes(self, sample: pa.RecordBatch, names: tuple[str, ...]) -> Counter[str]:
        """Returns how many of the sample's rows would be rejected, by cause."""
        causes = Counter(sample["problem"].drop_null().to_pylist())
        if self._encoder:
            readable = sample.filter(sample["problem"].is_null())
            _, row_errors = self._encoder.encode(named_cells(readable, names))
            causes.update(f"{column}: {cause}" for column, cause in row_errors.reasons.values())
        return causes

    def _open(self, spark: SparkSession, location: str, spec: Spec) -> Source:
        return open_table(spark, location, spec.named_columns, self._operations.text)


class _CheckWarning(Exception):
    """Raised by a check that passes with a warning."""


def _probe_output(spark: SparkSession, location: str) -> str:
    """Checks that `score` could write and commit a run here, and that the ledger is intact. Returns what it found."""
    output = Folder(location)
    output.require_writable()
    ledger = Ledger(location)
    ledger.verify()
    probe = _nearest_existing(output) / f"_check-{uuid.uuid4().hex}"
    try:
        _require_shared(spark, probe / "table", output)
        _require_exclusive_create(probe, output)
    finally:
        probe.remove()
    if output.is_local and _is_fuse_mount(Path(output.url.removeprefix("file://")).resolve()):
        raise _CheckWarning(
            f"{output} is on a FUSE mount, whose cached listings may let runs on two machines both commit. Give the "
            "store's URL, or run nights on one machine only."
        )
    reached = f"; its ledger has reached {ledger.head.run_date}" if ledger.head else ""
    return f"{output} is shared with the executors, and has exclusive create{reached}"


def _is_fuse_mount(path: Path) -> bool:
    """Returns whether Linux says that the path is on a file system in user space, as a mounted object store is."""
    lines = _MOUNTS.read_text(errors="replace").splitlines() if _MOUNTS.exists() else []
    kinds = {Path(point.replace("\\040", " ")): kind for _, point, kind, *_ in map(str.split, lines)}
    kind = next((kinds[folder] for folder in (path, *path.parents) if folder in kinds), "")
    return kind.partition(".")[0] == "fuse"


def _nearest_existing(folder: Folder) -> Folder:
    """Returns the folder if it exists or is remote, or else its nearest existing parent, so as not to create it."""
    if not folder.url.startswith("file://"):
        return folder
    path = Path(folder.url.removeprefix("file://"))
    return Folder(next(filter(Path.exists, [path, *path.parents])))


def _require_shared(spark: SparkSession, folder: Folder, output: Folder) -> None:
    """Raises ConfigError unless the executors can store a file that reads back exactly, as `score` needs."""
    runner = Platform.of(spark).runner(output, needs_spark=True)
    blobs = runner.shuffle([], 1, probe_file)
    try:
        StoredBuckets.store(runner, blobs, 1, folder)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"The executors cannot write to {output}: {first_cause(error)}") from None


def _require_exclusive_create(probe: Folder, output: Folder) -> None:
    """Raises ConfigError unless creating a file fails when the file already exists."""
    try:
        is_exclusive = probe.create("commit", b"first") and not probe.create("commit", b"second")
    except (OSError, ValueError, NotImplementedError):
        is_exclusive = False
    if not is_exclusive:
        raise ConfigError(
            f"{output} lacks exclusive create, on which a run's commit rests. Choose other storage: see "
            "docs/guides/deploy.md."
        )
