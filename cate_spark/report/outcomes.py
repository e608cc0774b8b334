"""The text and the charts that are the same for every model that learns from outcomes, be they classes or counts.

The policy says which products (paid data) to buy for whom. A method is a way of choosing that, and a sweep tests one at
a series of budgets.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

from cate_spark.evaluation.results import (
    Evaluation,
    MethodFindings,
    MethodSummary,
    Sweep,
)
from cate_spark.report import business_case, wording
from cate_spark.report.charts import Chart, Series, line_chart
from cate_spark.report.formats import TextTable, count, money
from cate_spark.report.presenter import Presenter
from cate_spark.report.verdict import answer, explanation, overspend_warnings

Found = TypeVar("Found", bound=MethodFindings)

_SWEEPS = {
    "none": "At the configured budgets",
    "average": "As the average budget rises",
    "per_record": "As the budget per record rises",
    "max_products": "As more products are allowed",
}
_TITLES = {
    "decision_loss": "Decision loss per record (lower is better)",
    "log_loss": "Log loss (lower is better)",
    "pricing_loss": "Pricing loss per record (lower is better)",
    "deviance": "Poisson deviance (lower is better)",
    "gini": "Gini (higher is better)",
    "auc_roc": "AUC (higher is better)",
    "spend": "Spend per record",
    "products": "Products bought per record",
}
_COLOURS = 8
_EXTREMES = {"observed": "ink", "everything": "idle"}


class OutcomePresenter(Presenter[Found], ABC):
    """The base of these writers, whose reports compare the policy with buying nothing or everything."""

    ranking: ClassVar[str]  # the score that says how well the model sorts records, such as "auc_roc"
    spend_caveat = ", which is the more cautious of two estimates"

    @abstractmethod
    def method_figures(self, summary: MethodSummary) -> dict[str, str]:
        """Returns a method's own figures for the terminal, by heading. Its spend is added to them."""

    def headline(self) -> str:
        spend, everything = self.model.spend, self.model.quality["everything"].spend
        if not self.model.bought:
            return "Buys nothing, and decides on the observed columns alone"
        return f"Spends {money(spend)} a record, against {money(everything)} to buy everything"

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

    def purchase_lines(self) -> dict[str, str]:
        """Returns the first lines of the summary, by heading: the rows, the clusters, the purchases and the spend."""
        model, everything = self.model, self.model.quality["everything"]
        return {
            "Rows": self.row_counts(),
            "Clusters": str(len(model.clusters)),
            "Buys": wording.purchases(model),
            "Spend": f"{money(model.spend)} a record, against {money(everything.spend)} for everything",
        }

    def comparison(self, figures: dict[str, str]) -> str:
        """Returns the policy's figure, and then those of buying nothing and everything, as one phrase."""
        return "{policy} out of fold; {nothing} with nothing bought, {everything} with everything".format_map(
            figures
        )

    def row_counts(self) -> str:
        """Returns a phrase such as "9,000 counted, 9,000 sampled, 12 rejected"."""
        return ", ".join(f"{counted:,} {kind}" for kind, counted in vars(self.model.rows).items() if counted)

    def findings_context(self, evaluation: Evaluation[Found]) -> dict[str, Any]:
        """Returns the values for the template verdict.html: the verdict in words, warnings and charts."""
        found = evaluation.findings
        sweeps: list[Sweep] = [*dict.fromkeys(s for each in found.summaries for s in each.curves)] or ["none"]
        return {
            "found": found,
            "headline": found.headline,
            "answer": answer(found.headline),
            "explanation": explanation(found.headline),
            "warnings": list(overspend_warnings(evaluation)),
            "sweeps": {_SWEEPS[sweep]: self._sweep_charts(evaluation, sweep) for sweep in sweeps},
        }

    def evaluation_summary(self, evaluation: Evaluation[Found]) -> Iterator[str | TextTable]:
        """Yields the tables and the paragraphs that `evaluate` prints."""
        headline = evaluation.findings.headline
        yield self._methods_table(evaluation.findings.summaries)
        yield from business_case.summary(evaluation.case)
        yield f"{answer(headline)}."
        yield from explanation(headline)
        yield from wording.impact(evaluation.audits)
        yield from (f"Warning: {warning}" for warning in overspend_warnings(evaluation))

    def _methods_table(self, summaries: tuple[MethodSummary, ...]) -> TextTable:
        rows = [["Method", *self.method_figures(summaries[0]), "Spend", "Products", "Bill for 90%"]]
        for each in summaries:
            bill = f"{each.mean.spend:,.3f}", f"{each.mean.products:.1f}"
            needed = "-" if each.bill_share is None else f"{each.bill_share:.1%}"
            rows.append([each.method, *self.method_figures(each).values(), *bill, needed])
        if not any(each.curves for each in summaries):  # only a sweep shows the last column
            return TextTable([row[:-1] for row in rows])
        return TextTable(
            rows, "Bill for 90%: the share of the full bill that keeps 90% of what everything is worth."
        )

    def _sweep_charts(self, evaluation: Evaluation[Found], sweep: Sweep) -> list[Chart]:
        """Returns a chart of the loss and one of the ranking. All that data can explain of a deviance is a sliver."""
        x = "products" if sweep == "max_products" else "spend"
        return [
            line_chart(
                _series(evaluation, sweep, x, y),
                _TITLES[x],
                _TITLES[y],
                least_span=0.005 if y == "deviance" else 0.1,
            )
            for y in (evaluation.findings.headline.measure, self.ranking)
        ]


def _series(evaluation: Evaluation[Any], sweep: Sweep, x: str, y: str) -> Iterator[Series]:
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
