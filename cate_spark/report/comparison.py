"""The page that `compare` writes, and what it prints. No sentence claims more than its 95% interval shows.

The champion is the first version that was named, and each of the others is a challenger.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from cate_spark.evaluation.comparison import VersionComparison
from cate_spark.evaluation.results import MEASURES
from cate_spark.libraries import library_versions
from cate_spark.model.card import Estimate
from cate_spark.report import business_case
from cate_spark.report.formats import TextTable, money, percent, score
from cate_spark.report.pages import render
from cate_spark.report.verdict import difference_phrase


def comparison_page(found: VersionComparison) -> str:
    challengers = [
        (
            version,
            sentences(found, version),
            _differences_table(found, version),
            list(sides_tables(found, version)),
        )
        for version in found.contrasts
    ]
    return render(
        "comparison.html",
        found=found,
        answer=answer(found),
        versions=versions_table(found),
        challengers=challengers,
        libraries=library_versions(),
    )


def summary(found: VersionComparison) -> Iterator[str | TextTable]:
    """Yields the tables and the paragraphs that `compare` prints."""
    yield from found.notes
    yield versions_table(found)
    for version in found.contrasts:
        yield sentences(found, version)
        yield from sides_tables(found, version)
    yield f"{answer(found)}."


def answer(found: VersionComparison) -> str:
    """Returns the verdict as a heading. Where the loss is not money, it speaks of one challenger's spend and loss."""
    loss = MEASURES[found.measures[0]]
    version, best = max(
        found.contrasts.items(), key=lambda each: (each[1].saving.low > 0, each[1].saving.value)
    )
    if loss.in_money and best.saving.low > 0:
        return f"Version {version} saves {money(best.saving.value)} a record against the champion"
    if loss.in_money:
        is_best = all(each.saving.high < 0 for each in found.contrasts.values())
        return "The champion costs least" if is_best else "No challenger clearly saves money"
    spend, change = best.differences["spend"], best.differences[found.measures[0]]
    costs = _by_sign(
        spend,
        f"spends {money(-spend.value)} less",
        f"spends {money(spend.value)} more",
        "spends about as much",
    )
    predicts = _by_sign(change, "less", "more", "no clear change in")
    return f"Version {version} {costs} a record, with {predicts} {loss.noun}"


def sentences(found: VersionComparison, version: str) -> str:
    """Returns a paragraph on how a challenger differs from the champion."""
    contrast, measure = found.contrasts[version], found.measures[0]
    loss, unclear = MEASURES[measure], "not clearly different: the estimated change is {}"
    spend, change = (
        difference_phrase(
            contrast.differences[name], _writer(found, name), "{} higher", "{} lower", "the same", unclear
        )
        for name in ("spend", measure)
    )
    parts = [f"Under version {version}, the spend on a record is {spend}. Its {loss.noun} is {change}."]
    if loss.in_money:
        parts += business_case.net_saving(contrast, loss, "the champion", _writer(found, measure), "a record")
    if not (contrast.decision_changes or contrast.price_changes):
        parts.append("No record changes sides.")
    return " ".join(parts)


def versions_table(found: VersionComparison) -> TextTable:
    """Returns a row for each version, with its spend, its losses and its rates."""
    ways = list(found.figures.values())
    means = {
        _title(name): [_writer(found, name)(way.means[name].value) for way in ways] for name in ways[0].means
    }
    return TextTable.of_columns({"Version": list(found.figures), **means, **business_case.rate_columns(ways)})


def sides_tables(found: VersionComparison, version: str) -> Iterator[TextTable]:
    """Yields the tables of who changes sides from the champion to a challenger: by direction, and by audited group."""
    yield from business_case.change_tables(
        found.contrasts[version], MEASURES[found.measures[0]], found.price_name
    )
    if groups := found.groups[version]:
        columns = {
            "Group": [each.name for each in groups],
            "Records": [f"{each.records:,}" for each in groups],
            "Changed": [percent(each.changed) for each in groups],
        }
        if rates := [each.approval_rates for each in groups if each.approval_rates]:
            columns["Approved by the champion"] = [percent(before) for before, _ in rates]
            columns["By the challenger"] = [percent(after) for _, after in rates]
        yield TextTable.of_columns(columns)


def _differences_table(found: VersionComparison, version: str) -> TextTable:
    rows = [["Per record", "Champion", "Challenger", "Change", "95% interval"]]
    for name, change in found.contrasts[version].differences.items():
        means = (found.figures[each].means[name].value for each in (found.champion, version))
        write = _writer(found, name)
        rows.append([_title(name), *map(write, (*means, change.value)), business_case.span(change, write)])
    return TextTable(rows)


def _title(figure: str) -> str:
    return next((loss.title for name, loss in MEASURES.items() if name == figure), "Spend")


def _writer(found: VersionComparison, figure: str) -> Callable[[float], str]:
    """Returns the function that writes the spend or a loss as text."""
    loss = next((loss for name, loss in MEASURES.items() if name == figure), None)
    if not loss or loss.in_money:
        return partial(money, beside=max(each.spend for each in found.figures.values()))
    return (lambda share: f"{score(100 * share, 2)}%") if loss.is_share else partial(score, decimals=4)


def _by_sign(change: Estimate, below: str, above: str, unclear: str) -> str:
    return below if change.high < 0 else above if change.low > 0 else unclear
