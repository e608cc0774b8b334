"""The page of `monitor`, and its answer in words."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from cate_spark.monitoring.results import EVERY_MONTH, EVERYONE, Figures, Interval, Monitoring
from cate_spark.report.charts import Chart, Series, calibration_chart, trend_chart
from cate_spark.report.formats import ABSENT, count, listed, money, percent, score, stated_percent
from cate_spark.report.pages import render

_LATEST_VERSIONS = 4  # in the calibration chart, and the tables by group and decision
_COLOURS = 8
_NEARLY_ALL = 0.95


@dataclass(frozen=True)
class Measure:
    title: str
    of: Callable[[Figures], Interval | None]
    write: Callable[[float], str]
    in_terminal: bool = True

    def value(self, cell: Figures) -> str:
        return self.write(figure.value) if (figure := self.of(cell)) else ABSENT

    def interval(self, cell: Figures) -> str:
        figure = self.of(cell)
        return (
            ""
            if not figure or math.isnan(figure.low)
            else f"{self.write(figure.low)} to {self.write(figure.high)}"
        )


def measures(found: Monitoring) -> list[Measure]:
    """Those that any month has."""

    def share(name: str) -> Measure:
        return Measure(f"Share {name.replace('_', ' ')}", lambda cell: cell.shares.get(name), percent, False)

    every = [
        Measure("Spend", attrgetter("spend"), money),
        *(
            share(name)
            for name in found.decisions
            if found.decisions != ["negative", "positive"] or name == "positive"
        ),
        Measure("Disagreement", attrgetter("disagreement"), percent),
        Measure("Bad rate", attrgetter("bad_rate"), percent),
        Measure("AUC", attrgetter("auc_roc"), score),
        Measure("KS", attrgetter("ks"), score),
        Measure("Decision loss", attrgetter("decision_loss"), money),
    ]
    return [measure for measure in every if any(map(measure.of, found.monthly))]


def monitoring_page(found: Monitoring) -> str:
    shown, latest = measures(found), found.totals[-_LATEST_VERSIONS:]
    versions = {cell.model_version for cell in latest}
    curves = [
        Series(
            cell.model_version,
            [(each.predicted, each.observed) for each in cell.calibration],
            _colour(found, cell),
        )
        for cell in found.totals
        if cell.calibration
    ]
    return render(
        "monitoring.html",
        found=found,
        headline=_headline(found),
        answer=list(answer(found)),
        warnings=list(warnings(found)),
        measures=shown,
        charts=[_trend(found, measure) for measure in shown],
        calibration=calibration_chart(curves[-_LATEST_VERSIONS:]) if curves else None,
        colours={cell.model_version: _colour(found, cell) for cell in found.totals},
        latest=latest,
        groups=[
            c
            for c in found.cells
            if c.month == EVERY_MONTH and c.group != EVERYONE and c.model_version in versions
        ],
    )


def answer(found: Monitoring) -> Iterator[str]:
    records, outcomes = (
        sum(getattr(cell, name) for cell in found.totals) for name in ("records", "outcomes")
    )
    spend = sum(cell.spend.value * cell.records for cell in found.totals if cell.spend)
    yield f"{count(records, 'final decision')} cost {money(spend)} in data, or {money(spend / records)} each."
    if abs(found.bill - spend) > 0.005 + 1e-9 * spend:
        yield f"The whole bill is {money(found.bill)}; the rest is for unfinished records and later reviews."
    if not outcomes:
        yield "No outcome is known, so there is no bad rate, AUC or loss."
    elif outcomes < _NEARLY_ALL * records:
        yield f"Only {percent(outcomes / records)} have an outcome."
        yield "The bad rate, AUC, KS and loss speak of those alone."
    latest = found.totals[-1]
    if found.bound(latest) is None or found.has_failed(latest.model_version):
        return
    if not latest.disagreement:
        yield "The certificate cannot be checked, as no explored record was kept. Set `explore` and `keep_records`."
    elif found.certificate(latest) == "holds":
        yield f"The certificate holds: {_disagreement(found, latest)}."
    else:
        yield f"The certificate is neither confirmed nor refuted yet: {_disagreement(found, latest)}."


def warnings(found: Monitoring) -> Iterator[str]:
    for version in found.specs:
        broken = [c for c in found.monthly if c.model_version == version and found.certificate(c) == "broken"]
        evidence = "".join(f"In {cell.month}, {_disagreement(found, cell)}. " for cell in broken[-1:])
        evidence += f"It was also above the bound in {listed(c.month for c in broken[:-1])}. " * bool(
            broken[:-1]
        )
        if found.has_failed(version):
            stopped = "The nights now decide only by bounds and full scores. " * (version in found.stopped)
            yield (
                f"The certificate of version {version} no longer holds. {evidence}{stopped}"
                "Run `collect`, and train on the new history."
            )
        elif broken:
            yield f"The certificate of version {version} is in doubt. {evidence}That may yet be chance."


def _disagreement(found: Monitoring, cell: Figures) -> str:
    assert cell.disagreement
    value, low, high = map(percent, cell.disagreement)
    return (
        f"the policy alone would have differed from the incumbent on {value} of "
        f"{count(cell.compared, 'explored record')} ({low} to {high}), "
        f"against a bound of {stated_percent(found.bound(cell) or 0)}"
    )


def _headline(found: Monitoring) -> str:
    if found.has_failed(found.totals[-1].model_version):
        return "The certificate no longer holds"
    records, months = sum(cell.records for cell in found.totals), {cell.month for cell in found.monthly}
    return f"{count(records, 'decision')} in {count(len(months), 'month')}"


def _colour(found: Monitoring, cell: Figures) -> str:
    return f"c{[total.model_version for total in found.totals].index(cell.model_version) % _COLOURS}"


def _trend(found: Monitoring, measure: Measure) -> Chart:
    """A line for each version, and a dashed one for what it promised."""

    def place(cell: Figures) -> int:
        year, month = map(int, cell.month.split("-"))
        return 12 * year + month - 1

    promises: dict[str, tuple[str, Callable[[Figures], float | None]]] = {
        "Disagreement": ("Certified bound", found.bound),
        "Bad rate": ("Predicted", attrgetter("mean_probability")),
    }
    series = []
    for total in found.totals:
        own = [
            (c, figure)
            for c in found.monthly
            if c.model_version == total.model_version and (figure := measure.of(c))
        ]
        points, intervals = [(place(c), f.value) for c, f in own], [(place(c), f.low, f.high) for c, f in own]
        series.append(Series(total.model_version, points, _colour(found, total), intervals))
        if measure.title in promises:
            name, promised = promises[measure.title]
            levels = [
                (place(c) + side, level)
                for c, _ in own
                if (level := promised(c)) is not None
                for side in (-0.3, 0.3)
            ]
            series.append(Series(name, levels, "guide"))
    first, last = place(found.monthly[0]), place(found.monthly[-1])
    months = {n: f"{n // 12}-{n % 12 + 1:02d}" for n in range(first, last + 1)}
    return trend_chart(series, months, measure.title, "%" if measure.write is percent else "f")
