"""What a history can and cannot tell, before anything is learnt from it."""

from __future__ import annotations

from collections.abc import Iterable

from cate_spark.errors import DataError
from cate_spark.features.encoder import Encoder
from cate_spark.features.history import History
from cate_spark.spec.operations import Gates
from cate_spark.training.diagnosis.blanks import check_blanks
from cate_spark.training.diagnosis.finding import Finding
from cate_spark.training.diagnosis.outcomes import missing_outcomes
from cate_spark.training.diagnosis.products import missing_products, untested_purchases
from cate_spark.training.diagnosis.rejects import check_rejects

__all__ = ["check_blanks", "check_history", "check_rejects", "untested_purchases"]


def check_history(history: History, encoder: Encoder, gates: Gates) -> list[str]:
    """Refuses a history that would mislead, and otherwise returns its limits, as sentences."""
    check_rejects(history, encoder, gates)
    sample, rows = history.sample(encoder)
    notes = check_blanks(history, sample, rows, sample.labels, gates)
    findings = [*missing_outcomes(history, encoder, sample), *missing_products(history, sample, rows)]
    if gates.selective_history == "fail" and any(finding.misleads for finding in findings):
        raise DataError(_refusal(history.location, findings))
    return [*notes, *(finding.text for finding in findings)]


def _refusal(location: str, findings: Iterable[Finding]) -> str:
    causes = "".join(f"  {finding.text}\n" for finding in findings if finding.misleads)
    return (
        f"{location} is too selective to learn from (gates.selective_history).\n{causes}"
        "To train on it all the same, set gates.selective_history: warn."
    )
