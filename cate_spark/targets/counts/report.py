"""The text and the charts that describe a model of claim counts, and its evaluation.

A frequency is claims per unit of time on risk. The policy is the model's rule for which products (paid data) to buy.
The pricing loss is the profit that is lost on wrong prices, compared with buying everything.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from cate_spark.evaluation.results import Evaluation, MethodSummary
from cate_spark.model.experience import Experience
from cate_spark.report import wording
from cate_spark.report.formats import (
    TextTable,
    count,
    frequency,
    money,
    number,
    percent,
    score,
    stated_percent,
)
from cate_spark.report.outcomes import OutcomePresenter
from cate_spark.report.plan_descriptions import ClusterDescription
from cate_spark.report.steps import StepRule

if TYPE_CHECKING:  # `inspect` need not load what evaluates
    from cate_spark.targets.counts.evaluation import CountsFindings


class CountsPresenter(OutcomePresenter["CountsFindings"]):
    """The writer of the reports on a model of claim counts, in an actuary's terms."""

    score_name, score_plural, effect_unit = "frequency", "frequencies", "log of the frequency"
    ranking = "gini"

    def format_score(self, value: float) -> str:
        return frequency(value)

    def summary(self) -> dict[str, str]:
        """Returns the lines that `train` prints, by heading: rows, purchases, spend and out-of-fold quality."""
        model, experience = self.model, self.card.experience
        assert experience
        lines = self.purchase_lines() | {
            "Gini": self.comparison({name: score(each.gini) for name, each in model.quality.items()}),
            "Deviance": self.comparison(
                {name: score(each.deviance, 4) for name, each in model.quality.items()}
            ),
            "Actual/expected": _ratio_phrase(experience),
        }
        if model.pricing:
            lines["Net saving"] = self.net_saving()
        return lines | wording.exploring(model)

    def method(self) -> dict[str, str]:
        """Returns the lines on how the model was set up, by heading: label, amounts, algorithms, budget and pricing."""
        model = self.model
        assert model.claims
        learner = "Poisson GLM" if model.classifier == "logistic" else f"Poisson {model.classifier}"
        lines = {
            "Label": f"{self.prediction()}; {frequency(model.claims.frequency)} in the history",
            "Mean claim": self._mean_claim(),
            "Rows": self.row_counts(),
            "Method": f"{model.selector} selector, {learner}",
            "Budget": wording.limits(model),
            "Pricing": self._pricing_terms(),
            "Bands": self.bands() if model.bands else "",
        }
        return {heading: text for heading, text in lines.items() if text}

    def prediction(self) -> str:
        """Returns what is predicted, such as "claims per unit of years"."""
        assert self.model.claims
        time = self.model.claims.time_on_risk
        return f"{self.model.label} per " + (f"unit of {time}" if time else "record")

    def net_saving(self) -> str:
        """Returns what the policy saves against buying nothing, after its bill, with the standard error."""
        policy, nothing = self.model.quality["policy"], self.model.quality["nothing"]
        saving = (nothing.decision_loss or 0) - (policy.decision_loss or 0) - policy.spend
        return f"{money(saving)} ± {money(policy.loss_error, saving)} a record, against buying nothing"

    def pricing_caveat(self) -> str:
        """Returns the sentences that say what the pricing loss is, and what it is not."""
        return (
            "The pricing loss is the profit lost on wrong prices, compared with buying everything: the difference in "
            "deviance, times the conversion, half the price elasticity and the mean claim. It ranks purchases, and is "
            "no forecast of profit."
        )

    def class_mix(self, classes: dict[str, int]) -> str:
        """Returns the share of the records in the higher of the two classes, as in "7.2% with a claim"."""
        name, size = [*classes.items()][-1]
        return f"{percent(size / max(sum(classes.values()), 1))} with {name}"

    def cluster_outcomes(self, cluster: ClusterDescription) -> str:
        """Returns the cluster's frequency, as a phrase."""
        return f"a frequency of {frequency(cluster.frequency)}"

    def how_to_read_steps(self) -> str:
        """Returns a paragraph on how to read the policy's numbered buying steps."""
        pricing = self.model.pricing
        saved = "pricing loss" if pricing else "deviance"
        each = (
            "that becomes a policy" if pricing and isinstance(pricing["conversion"], str) else "that makes it"
        )
        return (
            f"Start at step 1. The frequency is that of {self.prediction()}, given what is in hand. Where a step says "
            "to decide, buying stops and the model gives the frequency. "
            f"The gain is the {saved} that a purchase is expected to save, for each record {each}."
        )

    def format_gain(self, rule: StepRule) -> str:
        """Returns the loss that a step's purchase is expected to save, as text in money or in deviance."""
        return money(rule.gain, beside=rule.cost) if self.model.pricing else score(rule.gain, 4)

    def reasons(self) -> str:
        """Returns a paragraph on which records get reason codes, and on whom they are compared with."""
        if self.model.bands or not self.model.reasons:
            return super().reasons()
        return (
            f"Every final record gets up to {count(self.model.reasons.top, 'reason')}: the columns that raise its "
            "frequency most, compared with the history's average record. Data that was not bought is never a reason."
        )

    def method_figures(self, summary: MethodSummary) -> dict[str, str]:
        """Returns a method's figures for the terminal, by heading."""
        mean = summary.mean
        figures = {
            "Gini": score(mean.gini),
            "Deviance": score(mean.deviance, 4),
            "A/E": score(mean.actual_over_expected),
        }
        return figures | ({"Pricing loss": score(mean.pricing_loss)} if self.model.pricing else {})

    def card_context(self) -> dict[str, Any]:
        """Returns the values for the template card.html."""
        return {"experience": self.card.experience}

    def evaluation_summary(self, evaluation: Evaluation[CountsFindings]) -> Iterator[str | TextTable]:
        """Yields the tables and the paragraphs that `evaluate` prints."""
        yield from super().evaluation_summary(evaluation)
        yield f"The policy's claims, actual over expected, are {_ratio_phrase(evaluation.findings.experience)}."
        if self.model.pricing:
            yield self.pricing_caveat()

    def _mean_claim(self) -> str:
        claims = self.model.claims
        if not (claims and claims.mean_amount):
            return ""
        mean = f"{money(claims.mean_amount)}, from {claims.amount}"
        if not claims.amount_cap:
            return mean
        return (
            f"{mean}, capped at {number(claims.amount_cap)} a claim. The pure premium leaves out the "
            f"{percent(claims.share_over_cap)} of the cost that lies above the cap"
        )

    def _pricing_terms(self) -> str:
        if not ((pricing := self.model.pricing) and (claims := self.model.claims)):
            return ""
        share = pricing["conversion"]
        conversion = (
            f"conversion by {share}" if isinstance(share, str) else f"{stated_percent(share)} convert"
        )
        term = f"; a policy runs for {number(claims.term)} of {claims.time_on_risk}" * (claims.term != 1)
        return f"a price elasticity of {number(pricing['price_elasticity'])}; {conversion}{term}"


PRESENTER = CountsPresenter


def _ratio_phrase(experience: Experience) -> str:
    low, high = map(score, experience.overall.interval)
    return f"{score(experience.overall.ratio)} (95% interval {low} to {high})"
