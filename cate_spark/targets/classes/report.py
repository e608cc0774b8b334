"""The page that says what a policy is worth."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from cate_spark.report.charts import Chart, Series, calibration_chart, line_chart
from cate_spark.report.description import describe
from cate_spark.report.pages import render
from cate_spark.report.verdict import answer, explanation, warnings

if TYPE_CHECKING:
    from cate_spark.evaluation.results import Evaluation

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


def evaluation_page(evaluation: Evaluation) -> str:
    sweeps = dict.fromkeys(curve.sweep for curve in evaluation.curves) or ["none"]
    bins = [(each.predicted, each.observed) for each in evaluation.calibration]
    return render(
        "evaluation.html",
        evaluation=evaluation,
        answer=answer(evaluation.headline),
        explanation=explanation(evaluation.headline),
        warnings=list(warnings(evaluation)),
        sweeps={_SWEEPS[sweep]: _charts(evaluation, sweep) for sweep in sweeps},
        model=describe(evaluation.model, evaluation.card),
        calibration=calibration_chart([Series("This policy", bins, "c0")]),
    )


def _charts(evaluation: Evaluation, sweep: str) -> list[Chart]:
    x = "products" if sweep == "max_products" else "spend"
    return [
        line_chart(_series(evaluation, sweep, x, y), _TITLES[x], _TITLES[y], least_span=0.1)
        for y in (evaluation.headline.measure, "auc_roc")
    ]


def _series(evaluation: Evaluation, sweep: str, x: str, y: str) -> Iterator[Series]:
    """A method that was not swept is one dot. Buying everything is a level, lest it stretch the axis."""
    scores = {summary.method: [summary.mean] for summary in evaluation.summaries}
    scores |= {c.method: [point.scores for point in c.points] for c in evaluation.curves if c.sweep == sweep}
    points = {method: [(getattr(s, x), getattr(s, y)) for s in each] for method, each in scores.items()}
    if "everything" in points and sweep != "none":
        level = points.pop("everything")[0][1]
        widest = max((spend for each in points.values() for spend, _ in each), default=0)
        yield Series("everything", [(0, level), (widest, level)], "guide")
    rivals = sorted(
        points.keys() - _EXTREMES, key=lambda name: (name != evaluation.model.spec.selector.name, name)
    )
    styles = {method: f"c{index % _COLOURS}" for index, method in enumerate(rivals)} | _EXTREMES
    for method, each in points.items():
        yield Series(method, sorted(each), styles[method])
