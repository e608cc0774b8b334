"""The verb that explains a stored model. It needs no Spark."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Annotated, Any

from rich import box
from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text
from typer import Option

from cate_spark.cli.console import say
from cate_spark.cli.options import ConfigFile, ModelFolder, ModelVersion, Overrides, configure, path
from cate_spark.registry.store import ModelStore
from cate_spark.report import validation, wording
from cate_spark.report.description import ClusterDescription, ModelDescription, PlanDescription
from cate_spark.report.formats import listed, money, percent, price, score
from cate_spark.report.presenter import Presenter, presenter_for
from cate_spark.storage.folder import to_json

CARD = "report.html"

_MOST_TRAITS, _MOST_INPUTS, _MOST_VERSIONS = 5, 10, 10
_NUMERIC = {"Gain in bits", "Share", "Gain", "Cost", "Spend", "AUC", "Accuracy", "Importance"}


def inspect(
    model: ModelFolder = None,
    model_version: ModelVersion = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, for programs.")] = False,
    config: ConfigFile = None,
    overrides: Overrides = None,
) -> None:
    """Show a model's clusters and plans, and why each product was picked."""
    store = ModelStore(path(configure(config, overrides), "model", model))
    version = store.open(model_version)
    words = presenter_for(version.model(), version.card())
    described = words.model
    versions, live = store.versions(), store.live_version()
    if as_json:
        print(to_json(asdict(described) | {"live": live, "versions": versions}), end="")
        return
    say(Text(f"Version {version.name} ({'live' if version.name == live else 'not live'})", "bold"))
    say(facts(words.summary() | words.settings()))
    say(*map(_paragraph, [words.sampling(), *wording.vendor_terms(described), *described.notes]))
    say(*_validation(words), *_policy(words), *_votes(described))
    say(_heading("Stored versions, newest first"))
    names = [name + " (live)" * (name == live) for name in reversed(versions)]
    say(_paragraph(listed(names, _MOST_VERSIONS, "\n")))
    if version.folder.has(CARD):
        say("", f"The model's card: {version.folder / CARD}")


def facts(lines: Mapping[str, str]) -> Padding:
    table = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for line in lines.items():
        table.add_row(*line)
    return _indented(table)


def _validation(words: Presenter[Any]) -> Iterator[RenderableType]:
    model = words.model
    yield from map(_paragraph, validation.impact(model.audits))
    if model.inputs:
        yield _heading("The most important inputs")
        yield _table(
            ["Column", "From", "Importance", f"As it rises, the {words.score_name}"],
            (
                (
                    each.column,
                    each.product or "observed",
                    percent(each.importance),
                    validation.direction(each),
                )
                for each in model.inputs[:_MOST_INPUTS]
            ),
        )
    if model.reasons:
        yield from ("", _paragraph(words.reasons()))


def _policy(words: Presenter[Any]) -> Iterator[RenderableType]:
    model = words.model
    shared = model.plans[0] if len(model.plans) == 1 else None
    if len(model.clusters) > 1:
        for cluster in model.clusters:
            yield from _cluster(cluster, words)
            if not shared:
                plan = model.plans[cluster.cluster]
                yield from ("", *(_basket(plan) if plan.is_one_basket else _rules(plan, words)))
    if shared:
        yield _heading("The plan for every record")
        yield from _basket(shared) if shared.is_one_basket else _rules(shared, words)
    legend = [wording.TRAITS] * (len(model.clusters) > 1)
    legend += [wording.GAINS] * any(plan.picks for plan in model.plans)
    if legend:
        yield from ("", Text(" ".join(legend), "dim"))


def _cluster(cluster: ClusterDescription, words: Presenter[Any]) -> Iterator[RenderableType]:
    mix = words.class_mix(cluster.classes)
    yield _heading(f"Cluster {cluster.cluster}", f"{percent(cluster.share)} of records; {mix}")
    yield _table(
        ["Observed column", "This cluster", "All records"],
        ((trait.column, trait.typical, trait.overall) for trait in cluster.traits[:_MOST_TRAITS]),
    )


def _basket(plan: PlanDescription) -> Iterator[RenderableType]:
    rule = plan.steps[0].rules[0]
    yield _paragraph(wording.basket_sentence(plan))
    if plan.picks:
        yield _table(
            ["Product", "Gain in bits", "From the columns"],
            ((pick.product, score(pick.gain, 4), wording.sources(pick)) for pick in plan.picks),
        )
    elif rule.buy:
        yield _paragraph(", ".join(rule.buy))
    if rule.fallbacks:
        yield _paragraph(f"If a product cannot be had, buy instead: {wording.fallbacks(rule)}.")


def _rules(plan: PlanDescription, words: Presenter[Any]) -> Iterator[RenderableType]:
    yield _paragraph(f"{words.reading_rules()} Shares and spend are over all records.")
    for step in plan.steps:
        rows: list[Sequence[RenderableType]] = []
        for rule in step.rules:
            buy = Text(" + ".join(rule.buy) or ("nothing yet" if rule.then else "nothing"))
            if rule.fallbacks:
                buy.append(f"\nor else {wording.fallbacks(rule, 1)}", "dim")
            then = f"step {rule.then}" if rule.then else "decide"
            spend = money(rule.share * rule.cost, beside=plan.spend)
            bill = (words.gain(rule), price(rule.cost), spend) if rule.buy else ()
            rows.append((wording.band(rule, step), buy, then, percent(rule.share), *bill))
        yield _heading(f"Step {step.step}", wording.situation(step, plan, words.model))
        yield _table(
            [wording.measure(step, words.model), "Buy", "Then", "Share", "Gain", "Cost", "Spend"], rows
        )


def _votes(model: ModelDescription) -> Iterator[RenderableType]:
    for plan in model.searches:
        found = plan.findings
        rows = [
            (wording.BASE_SELECTORS[name], score(each["accuracy"]), listed(each["columns"]))
            for name, each in found["base_selectors"].items()
        ]
        rows += [
            ("All columns", score(found["all_columns_accuracy"]), ""),
            ("The vote", "", listed(found["kept"])),
        ]
        group = "all records" if plan.cluster is None or plan.pooled else f"cluster {plan.cluster}"
        yield _heading(f"The ensemble in {group}", wording.search_result(found))
        yield _table(["Selector", "AUC" if found["metric"] == "auc" else "Accuracy", "Its choice"], rows)


def _heading(title: str, remark: str = "") -> Text:
    return Text.assemble("\n", (title, "bold"), f": {remark}" if remark else "")


def _paragraph(text: str) -> Padding:
    return _indented(Text(text))


def _table(titles: Sequence[str], rows: Iterable[Sequence[RenderableType]]) -> Padding:
    columns = (Column(t, justify="right" if t in _NUMERIC else "left", overflow="fold") for t in titles)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim")
    for row in rows:
        table.add_row(*row)
    return _indented(table)


def _indented(thing: RenderableType) -> Padding:
    return Padding.indent(thing, 2)
