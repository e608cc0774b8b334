"""The subcommands for single people's records: `explain`, which answers a complaint, and `erase`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import RenderableType
from rich.padding import Padding
from typer import Argument, Option

from cate_spark.cli import options
from cate_spark.cli.console import facts, figures_table, printable, say
from cate_spark.config.names import match_names, require_names
from cate_spark.config_file.config import Config
from cate_spark.errors import ConfigError, DataError
from cate_spark.report.formats import ABSENT, bands, count, listed, number, price

if TYPE_CHECKING:
    import pyarrow as pa

    from cate_spark.ledger.erasure import Erasure
    from cate_spark.model.target import ScoreParts
    from cate_spark.monitoring.story import Night, Story

_ANSWERS = {
    "hit": "answered with data",
    "no_hit": "answered that it has no data",
    "error": "failed",
    "expired": "did not answer in time",
    "corrected": "sent a correction, which replaced its answer",
}
_WAITS = {
    "pending": "was still awaited",
    "deferred": "was put off by the nightly cap",
    "ineligible": "could not be ordered for this record",
    "unavailable": "could not be had from its vendor",
    "missing": "had been bought, but its data was not at hand",
}
_STATUSES = {
    "provisional": "No decision yet, as data is awaited",
    "incomplete": "No decision, as data that it needs cannot be had",
}
_DECIDED_BY = {
    "incumbent": "by the scorecard's full score",
    "bounds": "since no further data could change the scorecard's decision",
    "estimate": "by an estimate of the scorecard's score",
    "override": "by an override",
}
_RATED_BY = {
    "incumbent": "by the rating plan, with every report",
    "defaults": "by the rating plan, with defaults for the reports that were not ordered",
}
_NOT_BY_SCORE = ("bounds", "estimate", "override")  # a final result of these kinds has no exact score
_SHOWN_ELSEWHERE = (
    "status",
    "decision",
    "decided_by",
    "products_used",
    "products_hit",
    "cluster",
    "explored",
    "model_version",
)
_MOST_IDS = 10_000_000


def explain(
    id_: Annotated[str, Argument(metavar="ID", help="The record's id.")],
    runs: options.RunsFolder = None,
    model: options.ModelFolder = None,
    as_json: Annotated[bool, Option("--json", help="Print the story as JSON.")] = False,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
) -> None:
    """Tell one record's story: each night's rules, orders and answers, and its score, decision and reasons.

    Nights that are alike are told once. On a local folder it starts no JVM.
    \f
    The record's values, and each variable's points, relativity or effect on the score, need `keep_records` or a record
    that is still carried. They also need `--model`, with the version of that night. Effects are measured from the
    applicants who only just passed if the model has `reasons`, and otherwise from the whole history. A learnt model
    from before release 3 has them only with `reasons`, and `svm` never. With `reasons`, a points table also shows each
    variable's shortfall from the points of those who only just passed.
    """
    from cate_spark.ledger.runs import complete_runs
    from cate_spark.monitoring.story import read_story
    from cate_spark.registry.store import ModelStore

    settings = options.read_config(config, overrides)
    models = model or settings.paths.model
    story = read_story(
        id_, complete_runs(options.runs_path(settings, runs)), ModelStore(models) if models else None
    )
    if as_json:
        print(printable(json.dumps(asdict(story), indent=2, ensure_ascii=False, default=str)))
    else:
        say(*_story(story))


def erase(
    ids: Annotated[
        str, Option(metavar="TABLE", help="The ids to erase, under the heading of the id column.")
    ],
    runs: options.RunsFolder = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
    verbose: options.Verbose = False,
) -> None:
    """Remove some people's records from every run and from the ledger. Money and order ids stay.

    It names the copies that it cannot reach. If it is killed, run it again.
    \f
    `--ids` may have 10 million rows. Those records' rows leave `predictions/`, `rejects/`, `records/` and `rules/` of
    every run and dry run. Their rows in `plans/` and `ledger/` stay, with a null id. The ledger loses their values and
    results, and keeps their orders under a random key, where they can still be answered or expire.

    Each file is replaced in one step, so every verb works during an erasure, but a night that is under way loses its
    commit and must be run again. The driver does all the work, and reads the ids of every file. It exits 3 if a damaged
    file could not be searched.
    """
    from cate_spark.ledger.erasure import erase_records, id_columns

    settings = options.read_config(config, overrides)
    location = options.runs_path(settings, runs)
    keys = _read_keys(ids, id_columns(location), settings, verbose)
    erasure = erase_records(location, keys)
    say(*_erasure(erasure, len(keys), location))
    if erasure.unreadable:
        raise DataError(
            f"These files are damaged, and may still hold the records: {listed(erasure.unreadable)}. Restore or delete "
            "them, and run this again."
        )


def _read_keys(location: str, names: Sequence[str], settings: Config, verbose: bool) -> pa.Array:
    """Returns the distinct ids in a table, as text. `names` are those that the id column has had."""
    import pyarrow as pa

    from cate_spark.data.ids import id_keys
    from cate_spark.readers.file_table import ColumnRequest, FileTable, InputTable
    from cate_spark.readers.layout import FOOTNOTE, TOTALS

    with ExitStack() as session:
        table: InputTable
        if location.startswith("table:"):
            from cate_spark.spark.runner import CatalogTable

            table = CatalogTable(
                session.enter_context(options.spark_work(verbose)), location, settings.operations.text
            )
        else:
            table = FileTable(location, names, settings.operations.text)
        [name, *_] = match_names(names, table.columns) or require_names(names[:1], table.columns, location)
        blocks = list(table.head(table.select(ColumnRequest([name], {name: "id"})), _MOST_IDS + 1))
    if sum(map(len, blocks)) > _MOST_IDS:
        raise ConfigError(
            f"{location} has over {_MOST_IDS:,} rows, which is the most that one `erase` takes. Split it."
        )
    if problems := {problem for rows in blocks for problem in rows.problems.drop_null().to_pylist()} - {
        TOTALS,
        FOOTNOTE,
    }:
        raise DataError(f"{location}: {min(problems)}. Correct that row; nothing was erased.")
    keys = (id_keys(rows.cells[name].filter(rows.problems.is_null())) for rows in blocks)
    return pa.concat_arrays([pa.nulls(0, pa.string()), *keys]).drop_null().unique()


def _erasure(erasure: Erasure, asked: int, location: str) -> Iterator[RenderableType]:
    yield f"Erased {count(len(erasure.found), 'record')} from {count(len(erasure.runs), 'run')} in {location}"
    if absent := asked - len(erasure.found):
        yield f"  No file had {absent:,} of the {asked:,} ids. They are unknown, erased before, or spelt otherwise."
    yield "Their orders stay, with their money and order ids, and without their ids."
    yield "Copies that this cannot reach:"
    others = {
        "Catalog tables": erasure.catalog_tables,
        "Inputs": erasure.input_tables,
        "Not searched": erasure.strangers,
    }
    yield facts(
        {heading: listed(names, 20) for heading, names in others.items() if names}
        | {
            "Histories": "any that `collect` wrote, or that you train on",
            "Backups": "archived runs, copies of _ledger/ and a bucket's old versions. Erase again after a restore",
        }
    )


def _story(story: Story) -> Iterator[RenderableType]:
    results = [night for night in story.nights if night.result]
    yield f"Record {story.id}"
    latest = (
        f"{_outcome(results[-1].result or {})}, on {results[-1].run_date}"
        if results
        else "It was never scored"
    )
    orders = {plan["order_id"] for night in story.nights for plan in night.plans if plan["action"] == "order"}
    yield facts(
        {"Latest result": latest, "Data bought": f"{count(len(orders), 'order')}, for {price(story.bill)}"}
    )
    # A record that waits is scored every night to the same end, and such nights are told once.
    for (version, lines), alike in groupby(story.nights, lambda night: (night.model_version, _lines(night))):
        nights = list(alike)
        first, last = nights[0], nights[-1]
        when = first.run_date if first is last else f"{first.run_date} to {last.run_date}"
        runs = f"run {first.run_id}" if first is last else count(len(nights), "run")
        yield f"\n{when}: {runs}, version {version}"
        yield facts(lines)
        if last.score_parts:
            yield Padding.indent(_parts_table(last.score_parts), 1)
    yield from (f"\nNote: {note}" for note in story.notes)


def _lines(night: Night) -> dict[str, str]:
    """Returns what happened on a night, as a text under each heading."""
    result, values = night.result or {}, night.values or {}
    in_parts = {part.variable for part in night.score_parts.parts} if night.score_parts else set()
    figures = {
        name: value for name, value in result.items() if value is not None and name not in _SHOWN_ELSEWHERE
    }
    reasons = [figures.pop(name) for name in list(figures) if name.startswith("reason_")]
    is_exact = result.get("status") == "final" and result.get("decided_by") not in _NOT_BY_SCORE
    earlier = result.get("model_version", night.model_version) != night.model_version
    lines = {
        "Answers": [_answer(answer) for answer in night.answers],
        "Rejected": [": ".join(filter(None, (row["column"], row["cause"]))) for row in night.rejections],
        "Rules": [
            f"{'' if rule.is_met else 'not '}{'eligible for' if rule.kind == 'eligible' else 'required to have'} "
            f"{rule.product}: {rule.condition} was {'true' if rule.is_met else 'not true'}"
            for rule in night.rules
        ],
        "Override": [f"{night.override['when']} was true" if night.override else ""],
        "Rules saw": [_pairs(night.rule_values)],
        "Ordered": [_order(plan) for plan in night.plans if plan["action"] == "order"],
        "Wanted": [
            f"{plan['product']}, which {_WAITS[plan['action']]}"
            for plan in night.plans
            if plan["action"] != "order"
        ],
        "Data held": [(result["products_used"].replace(",", ", ") or "none") if result else ""],
        "Values": [
            _pairs(
                {name: value for name, value in values.items() if value is not None and name not in in_parts}
            )
        ],
        "Score" if is_exact else "Estimate": [
            _pairs({name: _rounded(value) for name, value in figures.items()})
        ],
        "Bands": [
            bands(night.bands, _text) if night.bands and result.get("decision") and not earlier else ""
        ],
        "Result": [
            _outcome(result) + earlier * f", as version {result.get('model_version')} decided"
            if result
            else ""
        ],
        "Reasons": [f"{rank}. {reason}" for rank, reason in enumerate(reasons, 1)],
    }
    return {heading: "\n".join(own) for heading, own in lines.items() if any(own)}


def _answer(answer: dict[str, Any]) -> str:
    amount = answer["amount"]
    money = f", so {price(abs(amount))} was {'booked again' if amount > 0 else 'released'}" if amount else ""
    return f"{answer['product']} {_ANSWERS[answer['event']]}{money}"


def _order(plan: dict[str, Any]) -> str:
    attempt = f", attempt {plan['attempt']}" if plan["attempt"] > 1 else ""
    return (
        f"{plan['product']} for {price(plan['cost'])}, as {plan['why']}\n(order {plan['order_id']}{attempt})"
    )


def _outcome(result: dict[str, Any]) -> str:
    if result["status"] != "final":
        return _STATUSES[result["status"]]
    decision = f"Final: {result['decision']}" if result.get("decision") else "Final"
    if result.get("premium") is not None:
        return f"{decision}, at a premium of {result['premium']}, {_RATED_BY[result['decided_by']]}"
    return (
        f"{decision}, {_DECIDED_BY[result['decided_by']]}"
        if result.get("decided_by") in _DECIDED_BY
        else decision
    )


def _parts_table(parts: ScoreParts) -> RenderableType:
    has_levels = any(part.level for part in parts.parts)
    has_shortfalls = any(part.shortfall for part in parts.parts)
    write = _text if has_levels else number  # a filed relativity is shown with all its digits
    rows = (
        (
            part.variable,
            _text(part.value),
            *[part.level or ""] * has_levels,
            part.note,
            ABSENT if part.amount is None else write(part.amount),
            *[number(part.shortfall) if part.shortfall else ""] * has_shortfalls,
        )
        for part in parts.parts
    )
    headings = ["Variable", "Value", *["Level"] * has_levels, parts.note_heading]
    return figures_table(headings, [parts.amount_heading, *["Shortfall"] * has_shortfalls], rows)


def _rounded(figure: object) -> object:
    return float(f"{figure:.6g}") if isinstance(figure, float) else figure


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} = {_text(value)}" for name, value in values.items())


def _text(value: object) -> str:
    return "empty" if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)
