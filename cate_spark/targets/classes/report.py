"""The text and the charts that describe a model that predicts classes, and the verdict of its evaluation.

The verdict compares the policy (which paid data products to buy for whom) with buying nothing, buying everything, and
buying one fixed basket (set of products) for all records. No sentence claims more than its 95% interval shows.
Decision loss is the money lost to wrong decisions. Exposure is the amount at stake, such as a loan's size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from cate_spark.config.money import UNIT
from cate_spark.evaluation.results import Comparison, Evaluation, Headline, Sweep
from cate_spark.model.card import CalibrationBin, Estimate
from cate_spark.report import business_case, wording
from cate_spark.report.charts import Chart, Series, calibration_chart, line_chart
from cate_spark.report.description import ModelDescription
from cate_spark.report.formats import count, listed, money, number, percent, price, score
from cate_spark.report.presenter import Presenter, TextTable
from cate_spark.report.steps import StepRule

if TYPE_CHECKING:  # `inspect` need not load what evaluates
    from cate_spark.targets.classes.evaluation import ClassesFindings

_NAMES = {
    "policy": "the policy",
    "fixed": "one fixed basket",
    "nothing": "buying nothing",
    "everything": "buying everything",
}
_SWEEPS = {
    "none": "At the configured budgets",
    "average": "As the average budget rises",
    "per_record": "As the budget per record rises",
    "max_products": "As more products are allowed",
}
_TITLES = {
    "decision_loss": "Decision loss per record (lower is better)",
    "log_loss": "Log loss (lower is better)",
    "auc_roc": "AUC (higher is better)",
    "spend": "Spend per record",
    "products": "Products bought per record",
}
_COLOURS = 8
_EXTREMES = {"observed": "ink", "everything": "idle"}
_OVERSPEND = 1.05  # test spend above this multiple of `budget.average` is pointed out
_PARAMETERS = {
    "psi": "ψ, penalty on weak selectors",
    "tau": "τ, weight of strong vetoes",
    "theta": "θ, score to be kept",
}
_SMALL = 230, 180  # a chart's size, in pixels


class ClassesPresenter(Presenter["ClassesFindings"]):
    """The writer of a classifier's reports, on its spend and accuracy compared with buying nothing or everything."""

    score_name, score_plural, effect_unit = "probability", "probabilities", "log odds"
    spend_caveat = ", which is the more cautious of two estimates"

    def format_score(self, value: float) -> str:
        return percent(value)

    def headline(self) -> str:
        spend, everything = (self.model.quality[name].spend for name in ("policy", "everything"))
        if not self.model.bought:
            return "Buys nothing, and decides on the observed columns alone"
        return f"Spends {money(spend)} a record, against {price(everything)} to buy everything"

    def summary(self) -> dict[str, str]:
        """Returns the lines that `train` prints, by heading: rows, purchases, spend and out-of-fold quality."""
        model = self.model
        policy, everything = model.quality["policy"], model.quality["everything"]
        comparison = "{policy} out of fold; {nothing} with nothing bought, {everything} with everything"
        lines = {
            "Rows": self._row_counts_phrase(),
            "Clusters": str(len(model.clusters)),
            "Buys": wording.purchases(model),
            "Spend": f"{money(policy.spend)} a record, against {price(everything.spend)} for everything",
            "AUC": comparison.format_map({name: score(each.auc) for name, each in model.quality.items()}),
        }
        if policy.ks is not None:
            lines["Gini and KS"] = f"{score(policy.gini)} and {score(policy.ks)}"
        if model.decision:
            losses = {name: money(each.decision_loss) for name, each in model.quality.items()}
            if policy.loss_error is not None:
                losses["policy"] += f" ± {money(policy.loss_error, policy.decision_loss)}"
            lines["Decision loss"] = comparison.format_map(losses)
        return lines | wording.exploring(model)

    def method(self) -> dict[str, str]:
        """Returns the lines on how the model was set up, by heading: label, algorithms, budget and cut-offs."""
        model = self.model
        return {
            "Label": self.class_mix(model.classes),
            "Rows": self._row_counts_phrase(),
            "Method": f"{model.selector} selector, {model.classifier} classifier, fill: {model.fill}",
            "Budget": wording.limits(model),
            "Decision": _decision_costs(model),
        } | ({"Bands": self.bands()} if model.bands else {})

    def sampling(self) -> str:
        """Returns a paragraph on which rows of the history were used for what."""
        rows = self.model.rows
        limit = "The model knows only records like those that have an outcome in this history."
        if rows.sampled >= rows.counted:
            return (
                f"No sampling was needed: everything was fitted on all {count(rows.counted, 'row')}. {limit}"
            )
        return (
            f"Of {count(rows.counted, 'row')}, a stratified sample of {rows.sampled:,} (sample_rows) was used for "
            "the bins, the clusters, the classifier, any comparison of baskets and the out-of-fold figures. Cluster "
            f"sizes and information gains count every row, unless rows have weights or lack products. {limit}"
        )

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
        found = evaluation.findings
        sweeps: list[Sweep] = [*dict.fromkeys(s for each in found.summaries for s in each.curves)] or ["none"]
        return {
            "found": found,
            "headline": found.headline,
            "answer": answer(found.headline),
            "explanation": explanation(found.headline),
            "warnings": list(overspend_warnings(evaluation)),
            "sweeps": {_SWEEPS[sweep]: _loss_and_auc_charts(evaluation, sweep) for sweep in sweeps},
            "calibration": _calibration_chart(found.calibration),
        }

    def evaluation_summary(self, evaluation: Evaluation[ClassesFindings]) -> Iterator[str | TextTable]:
        """Yields the tables and the paragraphs that `evaluate` prints."""
        headline = evaluation.findings.headline
        yield _scores_by_method_table(evaluation.findings)
        yield TextTable(business_case.table(evaluation.case, headline))
        yield f"{answer(headline)}."
        yield from explanation(headline)
        yield from business_case.sentences(evaluation.case, headline)
        yield from wording.impact(evaluation.audits)
        yield from (f"Warning: {warning}" for warning in overspend_warnings(evaluation))

    def _row_counts_phrase(self) -> str:
        return ", ".join(f"{counted:,} {kind}" for kind, counted in vars(self.model.rows).items() if counted)


PRESENTER = ClassesPresenter


def answer(headline: Headline) -> str:
    """Returns the verdict as a heading, such as "One fixed basket does as well as the policy"."""
    in_money, fixed = headline.measure == "decision_loss", headline.fixed
    if headline.unclear == ("everything", "nothing"):
        return "Inconclusive: nothing was found worth buying, but the test is too small to be sure"
    if headline.unclear:
        own, rival = (_NAMES[name] for name in headline.unclear)
        return f"Inconclusive: the test cannot tell whether {own} beats {rival}"
    if headline.verdict == "buy_nothing":
        return "Nothing is worth buying"
    if headline.verdict == "everything":
        return "Buying everything beats buying nothing, but the policy does not"
    if headline.verdict == "fixed_basket":
        if (fixed.saving if in_money else fixed.loss_saved).high < 0:
            return f"One fixed basket {'does' if in_money else 'predicts'} better than the policy"
        return "One fixed basket does as well as the policy"
    for name, each in (("buying everything", headline.everything), ("the best fixed basket", fixed)):
        if each.saving.low > 0:
            caveat = ", but predicts less well" if not in_money and each.loss_saved.high < 0 else ""
            return f"The policy saves {money(each.saving.value)} a record against {name}{caveat}"
    spend = money(headline.policy.spend.value)
    return f"The policy predicts better than a fixed basket, for {spend} a record"


def explanation(headline: Headline) -> list[str]:
    """Returns a few paragraphs that support the verdict, with the uncertainty of each figure."""
    basket = f"the best fixed basket ({listed(headline.fixed_basket, 4) or 'nothing'})"
    names = _NAMES | {"fixed": basket}
    comparisons = {
        ("policy", "everything"): headline.everything,
        ("policy", "fixed"): headline.fixed,
        ("policy", "nothing"): headline.nothing,
        ("fixed", "nothing"): headline.fixed_over_nothing,
        ("everything", "nothing"): headline.everything_over_nothing,
    }

    def against(own: str, rival: str) -> str:
        return f"Against {names[rival]}, {names[own]} {_differences(comparisons[own, rival], headline)}."

    counted = " That counts both the data and the wrong decisions." * (headline.measure == "decision_loss")
    if headline.unclear:
        pairs = dict.fromkeys([headline.unclear, ("policy", "nothing"), ("policy", "everything")])
        first, *others = (against(*pair) for pair in pairs)
        return [first + counted, _records_needed_advice(headline), " ".join(others)]
    if headline.verdict == "policy":
        return [against("policy", "everything") + counted, against("policy", "fixed")]
    if headline.verdict == "fixed_basket":
        has_edge = headline.fixed.saving.low > 0  # the policy is cheaper, but predicts less well
        advice = "" if has_edge else " On this evidence, it is enough to buy the same for everyone."
        return [against("policy", "fixed") + counted + advice, against("policy", "everything")]
    buys = headline.policy.spend.value > headline.nothing.rival.spend.value
    hint = " Check whether the budgets leave room for what helps." * (headline.verdict == "everything")
    return [
        f"Neither the policy nor one fixed basket gains enough over buying nothing to matter.{hint}",
        against("everything", "nothing") + counted,
        against("policy", "nothing") if buys else "The policy chooses to buy nothing.",
    ]


def _records_needed_advice(headline: Headline) -> str:
    if headline.records_needed is None:
        return "The difference is so borderline that no likely number of test records would tell."
    return (
        f"If the estimate holds, about {headline.records_needed:,} test records would tell; this test had "
        f"{headline.records:,}. Give more history, or test more of it with --splits or sample_rows."
    )


def _differences(found: Comparison, headline: Headline) -> str:
    """Returns a phrase such as "saves 1.20 a record", with the change in log loss if the verdict rests on that."""
    saving = _difference(
        found.saving,
        money,
        "saves {} a record",
        "costs {} a record more",
        "costs the same",
        "shows no clear difference in cost: the estimated saving is {} a record",
    )
    if headline.measure == "decision_loss":
        return saving
    loss = _difference(
        found.loss_saved,
        lambda value: score(value, 4),
        "{} lower",
        "{} higher",
        "the same",
        "not clearly different: the estimated fall is {}",
    )
    return f"{saving}, and its log loss is {loss}"


def _difference(
    estimate: Estimate, write: Callable[[float], str], ahead: str, behind: str, tied: str, unclear: str
) -> str:
    """Returns the phrase for an interval that is above zero, below it, exactly zero or across it, with its figures."""
    if estimate.low == estimate.high == 0:
        return tied
    if estimate.high < 0:
        return behind.format(write(-estimate.value)) + interval_phrase(estimate, write, -1)
    phrase = ahead if estimate.low > 0 else unclear
    return phrase.format(write(estimate.value)) + interval_phrase(estimate, write)


def interval_phrase(estimate: Estimate, write: Callable[[float], str], sign: int = 1) -> str:
    """Returns a phrase such as " (95% interval 1.20 to 1.45)", or nothing if its two ends read the same."""
    low, high = map(write, sorted([sign * estimate.low, sign * estimate.high]))
    return f" (95% interval {low} to {high})" if low != high else ""


def overspend_warnings(evaluation: Evaluation[ClassesFindings]) -> Iterator[str]:
    """Yields warnings if test spend is well over `budget.average`, which is enforced only on the training records."""
    spec, spend = evaluation.model.spec, evaluation.findings.headline.policy.spend
    if spec.budget.average is None:
        return
    average = spec.budget.average / UNIT
    limit = f"budget.average of {money(average)}"
    if spend.value > _OVERSPEND * average:
        excess = f"{percent(spend.value / average - 1)} " if average else ""
        yield (
            f"On the test records the policy spends {money(spend.value)} a record"
            f"{interval_phrase(spend, money)}, {excess}above the {limit}. That budget is met on the training "
            "records, before any rules. Lower it, or set budget.per_record or budget.nightly, which are hard "
            "limits."
        )
    if others := [
        f"{summary.method} ({money(summary.mean.spend)})"
        for summary in evaluation.findings.summaries
        if summary.method not in ("observed", "everything", spec.selector.name)
        and summary.mean.spend > _OVERSPEND * average
    ]:
        yield f"Test spend is above the {limit} for {', '.join(others)}."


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


def _scores_by_method_table(found: ClassesFindings) -> TextTable:
    measure = found.headline.measure
    loss = measure.replace("_", " ").capitalize()
    rows = [["Method", "Accuracy", "AUC", loss, "Spend", "Products", "Bill for 90%"]]
    for summary in found.summaries:
        mean, share = summary.mean, summary.bill_share
        figures = [f"{x:,.3f}" for x in (mean.accuracy, mean.auc_roc, getattr(mean, measure), mean.spend)]
        needed = "-" if share is None else f"{share:.1%}"
        rows.append([summary.method, *figures, f"{mean.products:.1f}", needed])
    if not any(summary.curves for summary in found.summaries):  # only a sweep shows the last column
        return TextTable([row[:-1] for row in rows])
    caption = "Bill for 90%: the share of the full bill that keeps 90% of what everything is worth."
    return TextTable(rows, caption)


def _calibration_chart(bins: tuple[CalibrationBin, ...]) -> Chart:
    points = [(each.predicted, each.observed) for each in bins]
    return calibration_chart([Series("This policy", points, "c0")])


def _loss_and_auc_charts(evaluation: Evaluation[ClassesFindings], sweep: Sweep) -> list[Chart]:
    x = "products" if sweep == "max_products" else "spend"
    return [
        line_chart(_series(evaluation, sweep, x, y), _TITLES[x], _TITLES[y], least_span=0.1)
        for y in (evaluation.findings.headline.measure, "auc_roc")
    ]


def _series(evaluation: Evaluation[ClassesFindings], sweep: Sweep, x: str, y: str) -> Iterator[Series]:
    """Yields each method's line. A method tested at only one budget is a dot, and buying everything is a level line."""
    scores = {each.method: each.curves.get(sweep, [each.mean]) for each in evaluation.findings.summaries}
    points = {method: [(getattr(s, x), getattr(s, y)) for s in each] for method, each in scores.items()}
    if "everything" in points and sweep != "none":
        level = points.pop("everything")[0][1]
        widest = max((spend for each in points.values() for spend, _ in each), default=0)
        yield Series("everything", [(0, level), (widest, level)], "guide")
    configured = evaluation.model.spec.selector.name
    rivals = sorted(points.keys() - _EXTREMES, key=lambda name: (name != configured, name))
    styles = {method: f"c{index % _COLOURS}" for index, method in enumerate(rivals)} | _EXTREMES
    for method, each in points.items():
        yield Series(method, sorted(each), styles[method])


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
