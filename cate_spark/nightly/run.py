"""The nightly job, in order: finish what an earlier run left, prepare the night, commit it, and publish it.

A night is one run, and its manifest is its JSON summary. The ledger records every order for data, so that nothing is
bought twice. A certificate is a limit on how often a model's decisions differ from those of the user's scorecard.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from cate_spark.errors import DataError
from cate_spark.ledger.commits import finish_commits
from cate_spark.ledger.ledger import Ledger
from cate_spark.ledger.runs import (
    MANIFEST,
    Manifest,
    read_manifest,
)
from cate_spark.model.certificate_check import CertificateCheck, failure_notice
from cate_spark.nightly.platform import Platform
from cate_spark.nightly.preparation import NightPreparer, Renderer
from cate_spark.nightly.publishing import check_targets, copy_to_catalog, finish_copy
from cate_spark.nightly.request import NightRequest, at_snapshots, has_same_inputs
from cate_spark.registry.store import ModelStore
from cate_spark.storage.folder import Folder


@dataclass(frozen=True)
class NightOutcome:
    folder: Folder
    manifest: Manifest
    repeated: bool = False  # whether the run had been committed before, so that nothing was scored


def run_night(platform: Platform, request: NightRequest, page: Renderer) -> NightOutcome:
    """Scores and commits a night unless it is committed already, and returns its folder and manifest."""
    if not request.dry_run:
        finish_commits(Folder(request.output))
    ledger, request = Ledger(request.output), at_snapshots(platform, request)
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
        if not (retried or has_same_inputs(platform, request, earlier)):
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
        manifest = NightPreparer(platform, request, ledger).prepare(work, page).manifest
        folder.remove()
        (work / "run").move_to(folder, sorted((work / "run").names(), key=MANIFEST.__eq__))
    finally:
        work.remove()
    return NightOutcome(folder, manifest)


def _score_and_commit(platform: Platform, request: NightRequest, ledger: Ledger, page: Renderer) -> Manifest:
    try:
        run = NightPreparer(platform, request, ledger).prepare(ledger.work, page)
        ledger.commit(run)
    except BaseException:
        ledger.abandon()
        raise
    return run.manifest


def _retried_run(platform: Platform, request: NightRequest, ledger: Ledger) -> str | None:
    """Returns the id of the run that this one repeats, if any. A retry after midnight must not get a second cap."""
    run_id = ledger.run_before_midnight(request.run_date) if request.is_dated_by_clock else None
    earlier = read_manifest(ledger.run_folder(run_id)) if run_id else None
    return run_id if earlier and has_same_inputs(platform, request, earlier) else None


def _mark_failed_certificate(model_folder: str, manifest: Manifest) -> None:
    """Records a failed certificate in the model's folder, so that `load` and other output folders know of it too."""
    check, version = CertificateCheck.stored(manifest.get("certificate")), manifest["model_version"]
    if check.failed:
        ModelStore(model_folder).mark_certificate_failed(version, failure_notice(version, check))
