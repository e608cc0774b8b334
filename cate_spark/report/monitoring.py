"""The page that `monitor` writes, and the sentences that it prints, on how past decisions turned out.

A cell holds the figures for one month, model version and group of applicants. A version's certificate is a tested upper
bound on how often its decisions differ from those of the incumbent, the user's own scorecard. The bound is checked on
explored records: a random sample for which all the data was bought, so that the incumbent's decision is known.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from cate_spark.monitoring.results import EVERY_MONTH, EVERYONE, Figures, Interval, MonitoringResults
from cate_spark.report.charts import Chart, Series, calibration_chart, trend_chart
from cate_spark.report.formats import ABSENT, count, frequency, listed, money, percent, score, stated_percent
from cate_spark.report.pages import render

_LATEST_VERSIONS = 4  # in the calibration chart, and the tables by group and decision
_COLOURS = 8
_NEARLY_ALL = 0.95


@dataclass(frozen=True)
class Measure:
    """One figure that is tracked by month: a column of the tables, and a chart."""

    title: str
    of: Callable[[Figures], Interval | None]
    write: Callable[[float], str]
    in_terminal: bool = True

    def value(self, cell: Figures) -> str:
        """Returns the cell's figure as text, or a dash if it has none."""
        return self.write(figure.value) if (figure := self.of(cell)) else ABSENT

    def interval(self, cell: Figures) -> str:
        """Returns the figure's confidence interval as text, such as "1.20 to 1.45", or "" if it has none."""
        figure = self.of(cell)
        if not figure or math.isnan(figure.low):
            return ""
        return f"{self.write(figure.low)} to {self.write(figure.high)}"


def monitoring_page(found: MonitoringResults) -> str:
    shown, latest = measures(found), found.totals[-_LATEST_VERSIONS:]
    versions = {cell.model_version for cell in latest}
    colours = {cell.model_version: f"c{index % _COLOURS}" for index, cell in enumerate(found.totals)}
    curves = []
    for cell in found.totals:
        if points := [(each.predicted, each.observed) for each in cell.calibration]:
            curves.append(Series(cell.model_version, points, colours[cell.model_version]))
    groups = [cell for cell in found.cells if cell.month == EVERY_MONTH and cell.group != EVERYONE]
    return render(
        "monitoring.html",
        found=found,
        headline=_page_heading(found),
        answer=list(answer(found)),
        warnings=list(warnings(found)),
        measures=shown,
        counts=record_counts(found),
        charts=[_trend(found, measure, colours) for measure in shown],
        calibration=calibration_chart(curves[-_LATEST_VERSIONS:]) if curves else None,
        colours=colours,
        latest=latest,
        groups=[cell for cell in groups if cell.model_version in versions],
    )


def measures(found: MonitoringResults) -> list[Measure]:
    """Returns the measures that have a value in any month."""

    def share(name: str) -> Measure:
        return Measure(f"Share {name.replace('_', ' ')}", lambda cell: cell.shares.get(name), percent, False)

    # The shares of two decisions add up to one, so only the positive share is shown.
    decisions = ["positive"] if found.decisions == ["negative", "positive"] else found.decisions
    every = [
        Measure("Spend", attrgetter("spend"), money),
        *map(share, decisions),
        Measure("Disagreement", attrgetter("disagreement"), percent),
        Measure("Leakage", attrgetter("leakage"), percent),
        Measure("Bad rate", attrgetter("bad_rate"), percent),
        Measure("AUC", attrgetter("auc_roc"), score),
        Measure("KS", attrgetter("ks"), score),
        Measure("Frequency", attrgetter("frequency"), frequency),
        Measure("A/E", attrgetter("actual_over_expected"), score),
        Measure("Gini", attrgetter("gini"), score),
        Measure("Decision loss", attrgetter("decision_loss"), money),
    ]
    return [measure for measure in every if any(map(measure.of, found.monthly))]


def record_counts(found: MonitoringResults) -> dict[str, Callable[[Figures], int]]:
    """Returns the columns that count records, by heading: all, and any that are open or incomplete."""
    names = [name for name in ("records", "open", "incomplete") if any(map(attrgetter(name), found.totals))]
    return {name.capitalize(): attrgetter(name) for name in names}


def answer(found: MonitoringResults) -> Iterator[str]:
    """Yields sentences on the spend, how many outcomes are known, and whether the latest certificate still holds."""
    records = sum(cell.records for cell in found.totals)
    outcomes = sum(cell.outcomes for cell in found.totals)
    spend = sum(cell.spend.value * cell.records for cell in found.totals if cell.spend)
    finals, still_open = (sum(map(attrgetter(name), found.totals)) for name in ("final", "open"))
    yield f"{count(records, 'record')} cost {money(spend)} in data, or {money(spend / records)} each."
    if finals < records:
        yield (
            f"Of those, {finals:,} are final, {still_open:,} are still open, and {records - finals - still_open:,} "
            "ended incomplete. Shares are of all of them."
        )
    if still_open:
        yield "Quick decisions come first, so a month's shares and spend will rise as its open records close."
    if abs(found.bill - spend) > 0.005 + 1e-9 * spend:
        yield f"The whole bill is {money(found.bill)}; the rest is for erased records, or was booked after a decision."
    needs_outcomes = not found.specs[found.totals[-1].model_version].has_rating_plan
    if not outcomes and needs_outcomes:
        yield f"No outcome is known, so there is no {'lift or A/E' if found.has_counts else 'bad rate, AUC or loss'}."
    elif 0 < outcomes < _NEARLY_ALL * finals:
        yield f"Only {percent(outcomes / finals)} have an outcome."
        yield f"The {'claims' if found.has_counts else 'bad rate, AUC, KS and loss'} speak of those alone."
    latest = found.totals[-1]
    if ratio := latest.actual_over_expected:
        value, low, high = map(score, ratio)
        yield f"Under the latest version, claims are {value} times those expected (95% interval {low} to {high})."
    if (ceiling := found.specs[latest.model_version].leakage_bound) and not latest.leakage:
        yield "The ceiling on leakage cannot be checked, as no explored record is final. Set `explore`."
    elif ceiling and latest.leakage:
        verdict = "refute" if found.has_failed(latest.model_version) else "do not refute"
        yield (
            f"The policy alone would have mis-rated {percent(latest.leakage.value)} of the premium of "
            f"{count(latest.compared, 'explored record')}. They {verdict} the ceiling of {stated_percent(ceiling)}."
        )
    if found.bound(latest) is None or found.has_failed(latest.model_version):
        return
    if not latest.disagreement:
        yield "The certificate cannot be checked, as no explored record was kept. Set `explore` and `keep_records`."
    elif found.certificate(latest) == "holds":
        yield f"The certificate holds: {_disagreement_clause(found, latest)}."
    else:
        yield f"The certificate is neither confirmed nor refuted yet: {_disagreement_clause(found, latest)}."


def warnings(found: MonitoringResults) -> Iterator[str]:
    """Yields a warning for each version whose certificate has failed, or is in doubt."""
    for version in found.specs:
        broken = [c for c in found.monthly if c.model_version == version and found.certificate(c) == "broken"]
        evidence = "".join(f"In {cell.month}, {_disagreement_clause(found, cell)}. " for cell in broken[-1:])
        if earlier := broken[:-1]:
            evidence += f"It was also above the bound in {listed(cell.month for cell in earlier)}. "
        if found.has_failed(version):
            has_plan = found.specs[version].has_rating_plan
            remedy = "order every report" if has_plan else "decide only by bounds and full scores"
            stopped = f"The nights now {remedy}. " * (version in found.stopped)
            yield (
                f"The certificate of version {version} no longer holds. {evidence}{stopped}"
                "Run `collect`, and train on the new history."
            )
        elif broken:
            yield f"The certificate of version {version} is in doubt. {evidence}That may yet be chance."


def _disagreement_clause(found: MonitoringResults, cell: Figures) -> str:
    assert cell.disagreement
    value, low, high = map(percent, cell.disagreement)
    return (
        f"the policy alone would have differed from the incumbent on {value} of "
        f"{count(cell.compared, 'explored record')} ({low} to {high}), "
        f"against a bound of {stated_percent(found.bound(cell) or 0)}"
    )


def _page_heading(found: MonitoringResults) -> str:
    if found.has_failed(found.totals[-1].model_version):
        return "The certificate no longer holds"
    records, months = sum(cell.final for cell in found.totals), {cell.month for cell in found.monthly}
    return f"{count(records, 'decision')} in {count(len(months), 'month')}"


def _trend(found: MonitoringResults, measure: Measure, colours: dict[str, str]) -> Chart:
    """Returns a measure's chart by month: a line for each version, and a dashed one for any bound or predicted rate."""
    promises: dict[str, tuple[str, Callable[[Figures], float | None]]] = {
        "Disagreement": ("Certified bound", found.bound),
        "Leakage": ("Certified ceiling", lambda cell: found.specs[cell.model_version].leakage_bound),
        "Bad rate": ("Predicted", attrgetter("mean_probability")),
        "Frequency": (
            "Predicted",
            lambda cell: cell.claims.overall.expected_frequency if cell.claims else None,
        ),
        "A/E": ("Predicted", lambda cell: 1.0),
    }
    promise_name, promised = promises.get(measure.title, ("", lambda cell: None))
    series = []
    for version, colour in colours.items():
        points, intervals, levels = [], [], []
        for cell in found.monthly:
            if cell.model_version == version and (figure := measure.of(cell)):
                month = _months_since_year_zero(cell)
                points.append((month, figure.value))
                intervals.append((month, figure.low, figure.high))
                if (level := promised(cell)) is not None:
                    levels += [(month - 0.3, level), (month + 0.3, level)]
        series += [Series(version, points, colour, intervals), Series(promise_name, levels, "guide")]
    first, last = _months_since_year_zero(found.monthly[0]), _months_since_year_zero(found.monthly[-1])
    months = {n: f"{n // 12}-{n % 12 + 1:02d}" for n in range(first, last + 1)}
    return trend_chart(series, months, measure.title, "%" if measure.write is percent else "f")


def _months_since_year_zero(cell: Figures) -> int:
    year, month = map(int, cell.month.split("-"))
    return 12 * year + month - 1
