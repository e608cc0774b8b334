"""A model's card.

Fills the templates. Everything that goes into one is escaped.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from cate_spark.model.card import ModelCard
from cate_spark.model.model import Model
from cate_spark.report import case, flow, formats, validation, wording
from cate_spark.report.charts import Chart, Series, calibration_chart, line_chart
from cate_spark.report.description import describe


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        lstrip_blocks=True,
    )
    environment.globals.update(wording=wording, validation=validation, case=case, flow=flow)
    environment.filters.update(
        price=formats.price,
        money=formats.money,
        percent=formats.percent,
        stated_percent=formats.stated_percent,
        score=formats.score,
        number=formats.number,
        whole="{:,}".format,
        counted=formats.count,
        listed=formats.listed,
    )
    return environment


_PARAMETERS = {
    "psi": "ψ, penalty on weak selectors",
    "tau": "τ, weight of strong vetoes",
    "theta": "θ, score to be kept",
}
_SMALL = 230, 180


def model_page(model: Model, card: ModelCard) -> str:
    if model.spec.incumbent:
        return render("incumbent_model.html", model=describe(model, card), libraries=card.libraries)
    curve = Series("This policy", [(each.predicted, each.observed) for each in card.calibration], "c0")
    return render(
        "model.html",
        model=describe(model, card),
        calibration=calibration_chart([curve]),
        bins=card.calibration,
        search_charts=_search_charts,
        libraries=card.libraries,
    )


def _search_charts(findings: dict[str, Any]) -> list[Chart]:
    """The ensemble's fitness against each parameter, and against the generations of a genetic search."""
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
