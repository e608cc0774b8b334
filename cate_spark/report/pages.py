"""The rendering of the HTML pages from their Jinja templates. Everything that goes into a template is escaped."""

from __future__ import annotations

from functools import cache
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from cate_spark.evaluation.results import Evaluation
from cate_spark.model.card import ModelCard
from cate_spark.model.model import Model
from cate_spark.model.target import TARGETS, target_name
from cate_spark.report import business_case, experience, flow, formats, wording
from cate_spark.report.presenter import presenter_for


def model_page(model: Model, card: ModelCard) -> str:
    """Returns the HTML page of the model card: the figures that a trained model reports about itself."""
    words = presenter_for(model, card)
    page = _environment(TARGETS[target_name(model.spec)]).get_template("card.html")
    return page.render(words.card_context(), words=words, model=words.model, libraries=card.libraries)


def evaluation_page(evaluation: Evaluation[Any]) -> str:
    """Returns the HTML page that says what a model's policy for buying data is worth."""
    words = presenter_for(evaluation.model, evaluation.card)
    page = _environment(TARGETS[target_name(evaluation.model.spec)]).get_template("findings.html")
    context = words.findings_context(evaluation)
    return page.render(context, words=words, model=words.model, evaluation=evaluation)


def render(template: str, **context: Any) -> str:
    """Returns the HTML of a template in this package, for pages that do not depend on what a model predicts."""
    return _environment().get_template(template).render(context)


@cache
def _environment(*target_packages: str) -> Environment:
    """Returns the Jinja environment, which looks for a template in `target_packages` and then in this package."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package) for package in (*target_packages, __package__)]),
        autoescape=True,
        undefined=StrictUndefined,
        lstrip_blocks=True,
    )
    environment.globals.update(
        wording=wording, business_case=business_case, flow=flow, experience_charts=experience
    )
    environment.filters.update(
        price=formats.price,
        money=formats.money,
        percent=formats.percent,
        stated_percent=formats.stated_percent,
        score=formats.score,
        frequency=formats.frequency,
        number=formats.number,
        exact=formats.exact,
        whole="{:,}".format,
        counted=formats.count,
        listed=formats.listed,
    )
    return environment
