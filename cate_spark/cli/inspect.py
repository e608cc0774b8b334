"""The `inspect` subcommand, which describes a stored model in the terminal, or as JSON, without starting Spark.

A model puts records into clusters by their observed (free) columns. A cluster's plan says which products (paid data)
it buys: one basket (set) of them, or a series of steps whose rules each name a basket for a range of scores.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Annotated, Any

from rich import box
from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text
from typer import Option

from cate_spark.cli import options
from cate_spark.cli.console import facts, say
from cate_spark.registry.store import ModelStore
from cate_spark.report import wording
from cate_spark.report.description import ModelDescription
from cate_spark.report.formats import listed, money, percent, score
from cate_spark.report.plan_descriptions import ClusterDescription, PlanDescription
from cate_spark.report.presenter import Presenter, presenter_for
from cate_spark.storage.folder import to_json

CARD = "report.html"  # the page in a version's folder that describes the model

_MOST_TRAITS, _MOST_INPUTS, _MOST_VERSIONS = 5, 10, 10  # how many of each are listed
_RIGHT_ALIGNED = {"Gain in bits", "Share", "Gain", "Cost", "Spend", "AUC", "Accuracy", "Importance"}


def inspect(
    model: options.ModelFolder = None,
    model_version: options.ModelVersion = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, for programs.")] = False,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
) -> None:
    """Show a model's clusters of records, which data each cluster buys, and why.

    It also lists the stored versions, and starts no Spark session.
    \f
    A waterfall is printed as numbered steps. Start at step 1, and take the line whose range or segment holds the
    record. A range includes its upper end. The share is of all training records, and a line that none of them reached
    still applies at night. The gain is the expected fall in the loss for a record that makes the purchase, the cost is
    the basket's price with any unpaid fee, and the spend is the share times the cost. Under a scorecard the steps test
    the chance that the full score reaches the cut-off.

    With `--json`, money is a number per record, and the keys are these:

    - `version`, `live`, `versions`, `created` and `history`: which version it is, which are stored, and when and on
      what it was trained.
    - `label`, `positive`, `classes` (the rows of each), and `rows`, with `counted`, `sampled`, `unlabelled` and
      `rejected`.
    - `selector`, `classifier`, `fill`, `budget`, `fees`, `bands`, `pricing`, and `decision` with its `cutoff`: as
      configured, or null.
    - `rules`, `nightly_cap`, `orders` and `overrides`: the stored controls. `spend_with_overrides` is the bill with the
      last of those.
    - `quality`: for `nothing`, `policy` and `everything`, the `spend`, `auc`, `gini`, `ks`, `log_loss` or `deviance`,
      `decision_loss`, and `loss_error`, which is the standard error of the last of those that it has. For a count,
      `decision_loss` is the pricing loss, and the error is that of the saving against `nothing`.
    - `exploring`: null, or the `share` that the config had at training and the `spend` that it adds. `history_spend` is
      what the history bought, at today's prices.
    - `products`: each with `name`, `price`, `fee`, `price_by`, `no_hit_price`, `columns`, `required_for`, the `share`
      that buys it, and the history's `history_share` and `no_hit_rate`. `backups` have the first five of those, and
      `backs_up`.
    - `clusters`: each with `cluster`, `share`, `classes`, a count's `frequency`, and `traits`, which have `column`,
      `typical` and `overall`.
    - `plans`: each with `cluster` (null if one plan serves all), `pooled`, `spend`, `picks` (`product`, `gain` and
      `columns`), `steps`, and the ensemble's `findings`. `gain_unit` is `bits`, `deviance`, `money` or `disagreement`.
    - `plans[].steps`: each with `step`, `round`, `holding`, `rules`, and `by`, which is `probability`, `frequency`,
      `segment`, `exposure`, `margin`, `price of NAME` or null.
    - `plans[].steps[].rules`: each with `above` and `up_to` or else `segments`, and `share`, `buy`, `cost`, `gain`,
      `fallbacks` and `then`, which is a step, or null to decide.
    - `decisions` and `approvals`: the bands or classes, and those that count as approval.
    - `inputs`: the most important first, each with `column`, `product`, `importance`, `direction`, `highest_level`,
      `monotone` and `reason`.
    - `reasons`: null, or `top`, `decisions`, `reference_records` and `reference_scores`.
    - `audits`: for each `audit_only` column, its groups' figures, its `benchmark`, and how many records are `withheld`.
    - `claims`: for a count, `time_on_risk`, `amount`, `amount_cap`, `frequency`, `mean_time`, `mean_amount`,
      `share_over_cap`, `term`, and the card's tables under `experience`.
    - `incumbent`: for a scorecard, its config keys with `max_disagreement` as one total, any `bounds` for each
      decision, `never_estimated`, `certificate_failed`, `never_disagrees`, `certificate_uses` and `agreement`.
    - `incumbent.agreement`: on the set-aside records, the final `records`, `disagreements`, `incomplete`, `spend`,
      `full_bill`, `decided_by` and `wrongly_given`. Its `pairs` have the band of the `incumbent` and `ours`, `records`,
      `with_outcome` and `bad_rate`. Its `groups` have `name`, `records`, `spend`, and how many got a `higher` or a
      `lower` band.
    - `rating_plan`: its `file` and config keys, `defaults`, the `premium_limit` above which everything is ordered,
      `never_misrates`, `certificate_failed`, `certificate_uses` and `leakage`.
    - `rating_plan.leakage`: on the set-aside records, the `overall` `spend`, `premium`, `undercharged` and
      `overcharged`; `full_bill`; the premium `missed` after conversion; the shares that are `incomplete`, `exact`,
      `too_low` and `too_high`; `by_product`, `by_basket` and `by_group`; and `stopped_by`.
    - `points_table`: for a scorecard or a rating plan, its `file`, `checksums`, `base` and `rows`, each with
      `variable`, `product`, `bin`, `read_as` and `points`.
    - `notes`: sentences on what training chose or cut short.
    """
    store = ModelStore(options.required_path(options.read_config(config, overrides), "model", model))
    version = store.open(model_version)
    presenter = presenter_for(version.model(), version.card())
    described = presenter.model
    versions, live = store.versions(), store.live_version()
    if as_json:
        print(to_json(asdict(described) | {"live": live, "versions": versions}), end="")
        return
    say(Text(f"Version {version.name} ({'live' if version.name == live else 'not live'})", "bold"))
    say(facts(presenter.summary() | presenter.settings() | wording.rules(described)))
    say(*map(_indented_text, [presenter.sampling(), *wording.vendor_terms(described), *described.notes]))
    say(*_validation(presenter), *_policy(presenter), *_votes(described))
    say(_bold_heading("Stored versions, newest first"))
    names = [f"{name} (live)" if name == live else name for name in reversed(versions)]
    say(_indented_text(listed(names, _MOST_VERSIONS, "\n")))
    if version.folder.has(CARD):
        say("", f"The model's card: {version.folder / CARD}")


def _validation(presenter: Presenter[Any]) -> Iterator[RenderableType]:
    """Yields the audit of protected groups, the most important inputs, and how reason codes are chosen."""
    model = presenter.model
    yield from map(_indented_text, wording.impact(model.audits))
    if model.inputs:
        yield _bold_heading("The most important inputs")
        rows = (
            (each.column, each.product or "observed", percent(each.importance), wording.direction(each))
            for each in model.inputs[:_MOST_INPUTS]
        )
        yield _table(["Column", "From", "Importance", f"As it rises, the {presenter.score_name}"], rows)
    if model.reasons:
        yield from ("", _indented_text(presenter.reasons()))


def _policy(presenter: Presenter[Any]) -> Iterator[RenderableType]:
    """Yields each cluster's typical column values and its plan. A plan that all clusters share is shown once."""
    model = presenter.model
    shared = model.plans[0] if len(model.plans) == 1 else None
    if len(model.clusters) > 1:
        for cluster in model.clusters:
            yield from _cluster(cluster, presenter)
            if not shared:
                yield from ("", *_plan(model.plans[cluster.cluster], presenter))
    if shared:
        yield _bold_heading("The plan for every record")
        yield from _plan(shared, presenter)
    legend = [wording.TRAITS] if len(model.clusters) > 1 else []
    if any(plan.picks for plan in model.plans):
        legend.append(wording.GAINS)
    if legend:
        yield from ("", Text(" ".join(legend), "dim"))


def _cluster(cluster: ClusterDescription, presenter: Presenter[Any]) -> Iterator[RenderableType]:
    """Yields a cluster's heading, and a table of its typical values beside those of all records."""
    mix = presenter.cluster_outcomes(cluster)
    yield _bold_heading(f"Cluster {cluster.cluster}", f"{percent(cluster.share)} of records; {mix}")
    rows = ((trait.column, trait.typical, trait.overall) for trait in cluster.traits[:_MOST_TRAITS])
    yield _table(["Observed column", "This cluster", "All records"], rows)


def _plan(plan: PlanDescription, presenter: Presenter[Any]) -> Iterator[RenderableType]:
    """Yields the sentences and tables that show a plan, whether it is one basket or a series of steps."""
    return _basket(plan) if plan.is_one_basket else _rules(plan, presenter)


def _basket(plan: PlanDescription) -> Iterator[RenderableType]:
    """Yields a one-basket plan's products, the information that each adds if known, and their substitutes."""
    rule = plan.steps[0].rules[0]
    yield _indented_text(wording.basket_sentence(plan))
    if plan.picks:
        rows = ((pick.product, score(pick.gain, 4), wording.sources(pick)) for pick in plan.picks)
        yield _table(["Product", "Gain in bits", "From the columns"], rows)
    elif rule.buy:
        yield _indented_text(", ".join(rule.buy))
    if rule.fallbacks:
        yield _indented_text(f"If a product cannot be had, buy instead: {wording.fallbacks(rule)}.")


def _rules(plan: PlanDescription, presenter: Presenter[Any]) -> Iterator[RenderableType]:
    """Yields a table for each step of the plan, with a row for each of its rules."""
    yield _indented_text(f"{presenter.how_to_read_steps()} Shares and spend are over all records.")
    for step in plan.steps:
        rows: list[Sequence[RenderableType]] = []
        for rule in step.rules:
            buy = Text(" + ".join(rule.buy) or ("nothing yet" if rule.then else "nothing"))
            if rule.fallbacks:
                buy.append(f"\nor else {wording.fallbacks(rule, 1)}", "dim")
            then = f"step {rule.then}" if rule.then else "decide"
            spend = money(rule.share * rule.cost, beside=plan.spend)
            bill = (presenter.format_gain(rule), money(rule.cost), spend) if rule.buy else ()
            rows.append((wording.band(rule, step), buy, then, percent(rule.share), *bill))
        yield _bold_heading(f"Step {step.step}", wording.situation(step, plan, presenter.model))
        measure = wording.measure(step, presenter.model)
        yield _table([measure, "Buy", "Then", "Share", "Gain", "Cost", "Spend"], rows)


def _votes(model: ModelDescription) -> Iterator[RenderableType]:
    """Yields a table for each vote among several feature selectors, with each selector's score and chosen columns."""
    for plan in model.searches:
        found = plan.findings
        rows = [
            (wording.BASE_SELECTORS[name], score(each["accuracy"]), listed(each["columns"]))
            for name, each in found["base_selectors"].items()
        ]
        rows.append(("All columns", score(found["all_columns_accuracy"]), ""))
        rows.append(("The vote", "", listed(found["kept"])))
        group = "all records" if plan.cluster is None or plan.pooled else f"cluster {plan.cluster}"
        yield _bold_heading(f"The ensemble in {group}", wording.search_result(found))
        yield _table(["Selector", "AUC" if found["metric"] == "auc" else "Accuracy", "Its choice"], rows)


def _bold_heading(title: str, remark: str = "") -> Text:
    return Text.assemble("\n", (title, "bold"), f": {remark}" if remark else "")


def _indented_text(text: str) -> Padding:
    return Padding.indent(Text(text), 2)


def _table(titles: Sequence[str], rows: Iterable[Sequence[RenderableType]]) -> Padding:
    columns = (Column(t, justify="right" if t in _RIGHT_ALIGNED else "left", overflow="fold") for t in titles)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim")
    for row in rows:
        table.add_row(*row)
    return Padding.indent(table, 2)
