"""Fills the templates. Everything that goes into one is escaped."""

from __future__ import annotations

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from cate_spark.report import case, flow, formats, validation, wording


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
