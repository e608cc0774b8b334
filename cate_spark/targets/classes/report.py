"""The text and the charts that describe a model that predicts classes, and its evaluation.

Decision loss is the money lost to wrong decisions. Exposure is the amount at stake, such as a loan's size.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from cate_spark.evaluation.results import Evaluation, MethodSummary
from cate_spark.model.card import CalibrationBin
from cate_spark.report import wording
from cate_spark.report.charts import Chart, Series, calibration_chart, line_chart
from cate_spark.report.description import ModelDescription
from cate_spark.report.formats import listed, money, number, percent, score
from cate_spark.report.outcomes import OutcomePresenter
from cate_spark.report.steps import StepRule

if TYPE_CHECKING:  # `inspect` need not load what evaluates
    from cate_spark.targets.classes.evaluation import ClassesFindings

_PARAMETERS = {
    "psi": "ψ, penalty on weak selectors",
    "tau": "τ, weight of strong vetoes",
    "theta": "θ, score to be kept",
}
_SMALL = 230, 180  # a chart's size, in pixels


class ClassesPresenter(OutcomePresenter["ClassesFindings"]):
    """The writer of a classifier's reports, on its spend and accuracy compared with buying nothing or everything."""

    score_name, score_plural, effect_unit = "probability", "probabilities", "log odds"
    ranking = "auc_roc"

    def format_score(self, value: float) -> str:
        return percent(value)

    def summary(self) -> dict[str, str]:
        """Returns the lines that `train` prints, by heading: rows, purchases, spend and out-of-fold quality."""
        model = self.model
        policy, aucs = (
            model.quality["policy"],
            {name: score(each.auc) for name, each in model.quality.items()},
        )
        lines = self.purchase_lines() | {"AUC": self.comparison(aucs)}
        if policy.ks is not None:
            lines["Gini and KS"] = f"{score(policy.gini)} and {score(policy.ks)}"
        if model.decision:
            losses = {name: money(each.decision_loss) for name, each in model.quality.items()}
            if policy.loss_error is not None:
                losses["policy"] += f" ± {money(policy.loss_error, policy.decision_loss)}"
            lines["Decision loss"] = self.comparison(losses)
        return lines | wording.exploring(model)

    def method(self) -> dict[str, str]:
        """Returns the lines on how the model was set up, by heading: label, algorithms, budget and cut-offs."""
        model = self.model
        return {
            "Label": self.class_mix(model.classes),
            "Rows": self.row_counts(),
            "Method": f"{model.selector} selector, {model.classifier} classifier, fill: {model.fill}",
            "Budget": wording.limits(model),
            "Decision": _decision_costs(model),
        } | ({"Bands": self.bands()} if model.bands else {})

    def class_mix(self, classes: dict[str, int]) -> str:
        """Returns a phrase on these class counts: "<share> with <outcome>" if binary, else the largest shares."""
        total = max(sum(classes.values()), 1)
        if self.model.positive:
            return f"{percent(classes['1'] / total)} with {wording.outcome(self.model)}"
        commonest = sorted(classes, key=lambda name: -classes[name])
        shares = (f"{name} {percent(classes[name] / total)}" for name in commonest)
        return f"{self.model.label}: {listed(shares, 4)}"

    def how_to_read_steps(self) -> str:
        """Returns a paragraph on how to read the policy's numbered buying steps."""
        model = self.model
        saved = "decision loss" if model.gain_unit == "money" else "log loss, in bits,"
        exposure = model.decision and model.decision["exposure"]
        unit = f"per {_exposure_unit(model):,} of {exposure}" if exposure else "for each record that makes it"
        cutoffs = self.bands() if model.bands else _decision_costs(model)
        return (
            f"Start at step 1. The probability is that of {wording.outcome(model)}, given what is in hand. "
            f"Where a step says to decide, buying stops and the model predicts: {cutoffs}. "
            f"The gain is the {saved} that a purchase is expected to save, {unit}."
        )

    def format_gain(self, rule: StepRule) -> str:
        """Returns the loss that a step's purchase is expected to save, as text in money or in bits."""
        if self.model.gain_unit == "money":
            return money(rule.gain * _exposure_unit(self.model), beside=rule.cost)
        return score(rule.gain, 4)

    def card_context(self) -> dict[str, Any]:
        """Returns the values for the template card.html: the calibration, and the charts of a selector's search."""
        bins = self.card.calibration
        return {"calibration": _calibration_chart(bins), "bins": bins, "search_charts": _search_charts}

    def findings_context(self, evaluation: Evaluation[ClassesFindings]) -> dict[str, Any]:
        """Returns the values for the template findings.html: the verdict in words, warnings and charts."""
        calibration = _calibration_chart(evaluation.findings.calibration)
        return super().findings_context(evaluation) | {"calibration": calibration}

    def method_figures(self, summary: MethodSummary) -> dict[str, str]:
        """Returns a method's figures for the terminal, by heading."""
        mean, in_money = summary.mean, summary.mean.decision_loss is not None
        loss = {"Decision loss": mean.decision_loss} if in_money else {"Log loss": mean.log_loss}
        return {
            title: f"{x:,.3f}"
            for title, x in ({"Accuracy": mean.accuracy, "AUC": mean.auc_roc} | loss).items()
        }


PRESENTER = ClassesPresenter


def _decision_costs(model: ModelDescription) -> str:
    """Returns a phrase on what wrong decisions cost, and on the cut-off that follows."""
    if not (decision := model.decision):
        return "the cut-off is 50%" if model.positive else "the likeliest class is predicted"
    unit = f" per unit of {decision['exposure']}" if decision["exposure"] else ""
    return (
        f"a false negative costs {number(decision['false_negative'])} and a false positive "
        f"{number(decision['false_positive'])}{unit}, so the cut-off is {percent(decision['cutoff'])}"
    )


def _exposure_unit(model: ModelDescription) -> int:
    """Returns the N in "gain per N of exposure": a power of ten that keeps gains readable, or 1 with no exposure."""
    if not (model.decision and model.decision["exposure"]):
        return 1
    both_costs = model.decision["false_negative"] + model.decision["false_positive"]
    return 10 ** max(0, math.ceil(math.log10(100 / both_costs)))


def _calibration_chart(bins: tuple[CalibrationBin, ...]) -> Chart:
    points = [(each.predicted, each.observed) for each in bins]
    return calibration_chart([Series("This policy", points, "c0")])


def _search_charts(findings: dict[str, Any]) -> list[Chart]:
    """Returns charts of the ensemble selector's held-out score by parameter, and by generation in a genetic search."""
    charts = []
    for name, title in _PARAMETERS.items():
        trials = findings["effects"][name]
        effect = Series("Varied alone", [(each["value"], each["fitness"]) for each in trials], "c0")
        chosen = Series("Chosen", [(findings[name], findings["fitness"])], "c1")
        sizes = sorted(round(each["size"]) for each in trials)
        kept = " to ".join(dict.fromkeys(map(str, sizes[:1] + sizes[-1:])))
        charts.append(line_chart([effect, chosen], title, f"Fitness (columns kept: {kept})", _SMALL))
    if generations := list(enumerate(findings["generations"], 1)):
        progress = [
            Series(kind, [(number, each[kind]) for number, each in generations], style)
            for kind, style in (("best", "c0"), ("mean", "guide"))
        ]
        charts.append(line_chart(progress, "Generation", "Best and mean fitness", _SMALL))
    return charts
