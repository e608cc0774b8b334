"""The base class for report text that differs by target: classes, counts, or matching a scorecard's decisions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Generic

from cate_spark.evaluation.results import Evaluation, Findings
from cate_spark.model.card import ModelCard
from cate_spark.model.model import Model
from cate_spark.model.target import target_module
from cate_spark.report import wording
from cate_spark.report.description import ModelDescription, describe
from cate_spark.report.formats import TextTable, bands, count
from cate_spark.report.plan_descriptions import ClusterDescription
from cate_spark.report.steps import StepRule


@dataclass(frozen=True)
class Presenter(ABC, Generic[Findings]):
    """The writer of the text on one model and its evaluation, for the terminal and for the HTML pages.

    The target's package also has `templates/card.html` and `templates/findings.html`. They fill the blocks of the
    shared `model.html` and `evaluation.html`, and know this object as `words`.
    """

    model: ModelDescription
    card: ModelCard

    score_name: ClassVar[str]  # what a record's score is called: "score" or "probability"
    score_plural: ClassVar[str]
    effect_unit: ClassVar[str]  # the unit of an input's importance: "points" or "log odds"
    spend_caveat: ClassVar[str]  # a clause on why the spend of the buying steps can differ from the card's

    @abstractmethod
    def format_score(self, value: float) -> str:
        """Returns a score or a cut-off as text."""

    @abstractmethod
    def headline(self) -> str:
        """Returns the heading of the model card (an HTML report), which says what the model spends or saves on data."""

    @abstractmethod
    def summary(self) -> dict[str, str]:
        """Returns the summary that `train` prints, as {heading: text}."""

    @abstractmethod
    def method(self) -> dict[str, str]:
        """Returns what was predicted and within which budget, as {heading: text}."""

    @abstractmethod
    def sampling(self) -> str:
        """Returns a paragraph on which rows of the training data were used for what."""

    @abstractmethod
    def class_mix(self, classes: dict[str, int]) -> str:
        """Returns these counts of records by class as a phrase of shares, such as "decline 30.0%, approve 70.0%"."""

    @abstractmethod
    def how_to_read_steps(self) -> str:
        """Returns a paragraph on how to read the numbered steps that say which data to buy for a record."""

    @abstractmethod
    def format_gain(self, rule: StepRule) -> str:
        """Returns, as text, the loss that a purchase should avoid, in the unit that `how_to_read_steps` names."""

    def cluster_outcomes(self, cluster: ClusterDescription) -> str:
        """Returns a phrase on the outcomes in one cluster, which by default is its mix of classes."""
        return self.class_mix(cluster.classes)

    def card_context(self) -> dict[str, Any]:
        """Returns the values that the target's `card.html` needs."""
        return {}

    @abstractmethod
    def findings_context(self, evaluation: Evaluation[Findings]) -> dict[str, Any]:
        """Returns the values that the target's `findings.html` needs."""

    @abstractmethod
    def evaluation_summary(self, evaluation: Evaluation[Findings]) -> Iterator[str | TextTable]:
        """Yields the tables and the paragraphs that `evaluate` prints."""

    def settings(self) -> dict[str, str]:
        """Returns when, on what data and with which settings the model was trained, as {heading: text}."""
        trained = self.model.created.replace("T", " ").replace("+00:00", " UTC")
        return {"Trained": trained, "History": self.model.history} | self.method()

    def bands(self) -> str:
        """Returns the score range of each decision."""
        assert self.model.bands
        return bands(self.model.bands, self.format_score)

    def reasons(self) -> str:
        """Returns a paragraph on which decisions get reason codes, and on the reference group for them."""
        assert self.model.reasons
        given = self.model.reasons
        low, high = map(self.format_score, given.reference_scores)
        return (
            f"A final {' or '.join(wording.decision(name, self.model) for name in given.decisions)} gets up to "
            f"{count(given.top, 'reason')}: the columns that count most against the record, compared with applicants "
            f"who only just passed. Those applicants are {count(given.reference_records, 'record')} of the history, "
            f"with {self.score_plural} from {low} to {high}. A no-hit that counts against the record gives one reason "
            "for its whole product. Data that was not bought is never a reason."
        )


def presenter_for(model: Model, card: ModelCard) -> Presenter[Any]:
    """Returns the model's presenter, an instance of the subclass for its target."""
    return target_module(model.spec, "report").PRESENTER(describe(model, card), card)
