"""Report text and charts for a model that buys less data to match the decisions of the incumbent (a user's scorecard).

The model estimates the incumbent's score from the data bought so far. Each band (range of scores) is one decision.
The certificate is a statistical upper bound, from held-out records, on how often the two decide differently. The
agreement compares their decisions and spend. The full bill is what the incumbent's data costs per record.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from cate_spark.evaluation.results import BusinessCase, Evaluation
from cate_spark.model.card import GroupAgreement
from cate_spark.report import business_case, wording
from cate_spark.report.charts import Series, line_chart
from cate_spark.report.formats import TextTable, count, exact, money, number, percent, stated_percent
from cate_spark.report.incumbent_descriptions import (
    AgreementDescription,
    IncumbentDescription,
    describe_agreement,
)
from cate_spark.report.presenter import Presenter
from cate_spark.report.steps import StepRule

if TYPE_CHECKING:  # `inspect` need not load what evaluates
    from cate_spark.targets.scorecard.evaluation import ScorecardFindings

_LEAST_SAVING = 0.005  # of the full bill; less is called nothing


class ScorecardPresenter(Presenter["ScorecardFindings"]):
    """The writer of such a model's reports, which say what the model saves and how often its decisions may differ."""

    score_name, score_plural, effect_unit = "score", "scores", "points"
    spend_caveat = ", on the records that the rules were fitted on"

    @property
    def incumbent(self) -> IncumbentDescription:
        assert self.model.incumbent
        return self.model.incumbent

    @property
    def agreement(self) -> AgreementDescription:
        """The certificate's comparison with the incumbent, with exploring in its spend."""
        return replace(self.incumbent.agreement, spend=self.model.spend)

    def format_score(self, value: float) -> str:
        assert self.model.bands
        return exact(value) if value in self.model.bands["cutoffs"] else number(value)

    def headline(self) -> str:
        """Returns the heading of the model's HTML report, which says how much the model saves on data."""
        return _saving_heading(self.agreement)

    def summary(self) -> dict[str, str]:
        """Returns the lines that `train` prints, by heading: the saving, the bound, its evidence and the purchases."""
        return {
            "Result": self.headline(),
            **wording.exploring(self.model),
            "Bound": _promise_text(self.incumbent),
            "Certificate": " ".join([_evidence(self.incumbent), *_undecided_note(self.incumbent.agreement)]),
            "Buys": wording.purchases(self.model),
        }

    def method(self) -> dict[str, str]:
        """Returns the lines on how the model was set up, by heading: the incumbent, its decisions and the budget."""
        sources = {"the points table": self.incumbent.scorecard, "the column": self.incumbent.score_column}
        return {
            "Incumbent": " and ".join(f"{kind} {name}" for kind, name in sources.items() if name),
            "Bands": self.bands(),
            "Its decisions": self.class_mix(self.model.classes),
            "Budget": wording.limits(self.model),
        }

    def sampling(self) -> str:
        """Returns a paragraph on which rows of the history were used for what."""
        return (
            f"Training read a uniform sample of up to sample_rows rows, and could use {self.model.rows.sampled:,}. "
            "Some were set aside for the certificate, and the estimates and rules were fitted on the others."
        )

    def class_mix(self, classes: dict[str, int]) -> str:
        """Returns each decision's share of these record counts, such as "decline 20.0%, approve 80.0%"."""
        total = max(sum(classes.values()), 1)
        return ", ".join(f"{name} {percent(records / total)}" for name, records in classes.items())

    def how_to_read_steps(self) -> str:
        """Returns a paragraph on how to read the numbered steps that say which data to buy for which records."""
        stop = " A record also stops, and is in no later row, once no points still to buy could change its decision."
        never = " or ".join(self.incumbent.never_estimated)
        rest = f" Where a step says to decide and the estimate is {never}, the record first buys the rest of its data."
        return (
            "Start at step 1. Each step estimates the full score from the data in hand, and from that the chance that "
            f"it reaches the cut-off.{stop if self.incumbent.scorecard else ''} The gain is how much a purchase is "
            "expected to lower the chance of a decision that is not the incumbent's."
        ) + (rest if never else "")

    def format_gain(self, rule: StepRule) -> str:
        """Returns, as a percentage, how much a step's purchase should lower the chance of a differing decision."""
        return percent(rule.gain)

    def disagreements(self, groups: Sequence[GroupAgreement]) -> list[float | None]:
        """Returns each audited group's share of decisions that differ from the incumbent's, or None if it is empty."""
        return [(each.higher + each.lower) / each.records if each.records else None for each in groups]

    def card_context(self) -> dict[str, Any]:
        """Returns the values for the template card.html: the agreement, and sentences on the certificate."""
        agreement = self.agreement
        lead = f"{_promise_text(self.incumbent)} {_evidence(self.incumbent)}"
        return {"agreement": agreement, "lead": lead, "incomplete": _undecided_note(agreement)}

    def findings_context(self, evaluation: Evaluation[ScorecardFindings]) -> dict[str, Any]:
        """Returns findings.html's values: the verdict, the agreement, and each method's spend at each bound tried."""
        options = [each for each in evaluation.findings.options if not each.decision]
        agreement = _tested_agreement(evaluation)
        methods = sorted(dict.fromkeys(option.method for option in options), key="everything".__eq__)
        curves, full_bill = [], agreement.full_bill or 1
        for colour, method in enumerate(methods):
            points = [(o.max_disagreement, o.spend / full_bill) for o in options if o.method == method]
            curves.append(Series(method, points, "idle" if method == "everything" else f"c{colour}"))
        chart = line_chart(curves, "Certified bound on disagreement", "Share of the full bill", style="%")
        return {
            "answer": _verdict_paragraphs(evaluation),
            "agreement": agreement,
            "bounds": _bounds_table(evaluation, by_decision=False),
            "bounds_by_decision": _bounds_table(evaluation, by_decision=True),
            "chart": chart if len(options) > 2 else None,
        }

    def evaluation_summary(self, evaluation: Evaluation[ScorecardFindings]) -> Iterator[str | TextTable]:
        """Yields the tables and the paragraphs that `evaluate` prints."""
        yield from filter(None, (_bounds_table(evaluation, by_decision) for by_decision in (False, True)))
        yield from business_case.summary(evaluation.case)
        yield from _verdict_paragraphs(evaluation)
        yield from wording.impact(evaluation.audits)


PRESENTER = ScorecardPresenter


def _tested_agreement(evaluation: Evaluation[ScorecardFindings]) -> AgreementDescription:
    """Returns the agreement on the test records, with the bills of the business case, which include exploring."""
    found, ways = (
        describe_agreement(evaluation.model.spec, evaluation.findings.agreement),
        evaluation.case.ways,
    )
    return replace(found, spend=ways["policy"].spend, full_bill=ways["everything"].spend)


def _bounds_table(evaluation: Evaluation[ScorecardFindings], by_decision: bool) -> TextTable | None:
    """Returns what each bound costs: those on all decisions together, or those on one decision alone."""
    if not (options := [each for each in evaluation.findings.options if bool(each.decision) == by_decision]):
        return None
    columns = {
        "Method": [each.method for each in options],
        **({"May wrongly get": [each.decision for each in options]} if by_decision else {}),
        "Bound": [stated_percent(each.max_disagreement) for each in options],
        "Disagreement": [percent(each.disagreement) for each in options],
        "Spend": [money(each.spend) for each in options],
    }
    if evaluation.case.loss.in_money:
        scale = evaluation.case.ways["everything"].spend
        columns["Cost of changes"] = [money(each.cost_of_changes, scale) for each in options]
        columns["Net saving"] = [money(each.net_saving, scale) for each in options]
    caption = "Per record, before exploring." if evaluation.case.explore_share else None
    return TextTable.of_columns(columns)._replace(caption=caption)


def _tested_heading(found: AgreementDescription, case: BusinessCase) -> str:
    """Returns the saving on data and, if the changed decisions have a price, what is left after them."""
    saving = case.against_everything.saving
    if not case.loss.in_money or found.saving < _LEAST_SAVING:
        return _saving_heading(found)
    net = "with no clear net saving after the changed decisions"
    if saving.low > 0 or saving.high < 0:
        net = f"for a net {'saving' if saving.value > 0 else 'loss'} of {money(abs(saving.value))} a record"
    return f"Cuts the data bill by {found.saving:.0%}, {net}"


def _saving_heading(agreement: AgreementDescription) -> str:
    """Returns "Cuts the data bill by 40%: <spend> a record, against <full bill>", or "Saves nothing: ..."."""
    bills = f"{money(agreement.spend)} a record, against {money(agreement.full_bill)}"
    if agreement.saving < _LEAST_SAVING:
        return f"Saves nothing: {bills}"
    return f"Cuts the data bill by {agreement.saving:.0%}: {bills}"


def _promise_text(incumbent: IncumbentDescription) -> str:
    """Returns what the certificate promises, such as "Of all records, at most 1% wrongly get approve, at 95% ..."."""
    if incumbent.certificate_failed:
        return (
            "Explored records have shown that the certificate no longer holds, so this version now decides only by "
            "bounds and full scores. Train again on recent applicants."
        )
    if incumbent.never_disagrees:
        return "No decision can differ from the incumbent's."
    bounds = [
        f"{stated_percent(limit)} wrongly get {label}" for label, limit in incumbent.bounds.items()
    ] or [f"{stated_percent(incumbent.max_disagreement)} get a decision other than the incumbent's"]
    confidence = stated_percent(incumbent.confidence)
    sentence = f"Of all records, at most {' and at most '.join(bounds)}, at {confidence} confidence."
    if never := " or ".join(incumbent.never_estimated):
        sentence += f" Nobody wrongly gets {never}: a record with that estimate buys the rest of its data."
    return sentence


def _evidence(incumbent: IncumbentDescription) -> str:
    """Returns sentences on how many held-out records got a different decision, and how often they have been reused."""
    found, others = incumbent.agreement, incumbent.certificate_uses - 1
    records = found.records + found.incomplete
    by_weight = " by weight" * (not math.isclose(found.disagreement * records, found.disagreements))
    evidence = (
        f"Of {count(records, 'record')} that were kept out of the fitting, "
        f"{found.disagreements:,} differed ({percent(found.disagreement)}{by_weight})."
    )
    if incumbent.never_disagrees:
        return evidence
    if not others:
        return f"{evidence} These records have certified no other version."
    return (
        f"{evidence} These records have been used {others + 1} times to certify a version. Choosing among versions by "
        "their results weakens the certificate, and new history restores it."
    )


def _undecided_note(agreement: AgreementDescription) -> list[str]:
    """Returns a list of one sentence on the records that got no decision, or [] if there are none."""
    if not agreement.incomplete:
        return []
    share = agreement.incomplete / (agreement.incomplete + agreement.records)
    return [
        f"{percent(share)} of the records ended incomplete, with no decision: a rule, a limit or a no-hit stopped them."
    ]


def _verdict_paragraphs(evaluation: Evaluation[ScorecardFindings]) -> list[str]:
    """Returns a sentence on the saving, and then paragraphs on whether the test records confirm the certificate."""
    spec, (low, high) = evaluation.model.spec, evaluation.findings.interval
    assert spec.incumbent
    found, limit = _tested_agreement(evaluation), spec.incumbent.total_bound
    tested = f"On {count(evaluation.findings.records, 'test record')}, "
    if not limit and not found.disagreements:
        verdict = tested + "no decision differed from the incumbent's, and in this mode none can."
    else:
        shows = "agree with the bound of {}, but are too few to confirm it by themselves"
        if high <= limit:
            shows = "confirm the bound of {}"
        elif low > limit:
            shows = "show that the bound of {} does not hold for them"
        elif found.disagreement > limit:
            shows = "are above the bound of {}, though by no more than chance could explain"
        verdict = (
            f"{tested}{percent(found.disagreement)} got a final decision other than the incumbent's (95% "
            f"interval {percent(low)} to {percent(high)}). These records {shows.format(stated_percent(limit))}."
        )
    limits = spec.incumbent.max_disagreement
    by_decision = [
        f"{percent(found.wrongly_given[label])} wrongly got {label}, against a bound of {stated_percent(own)}."
        for label, own in (limits.items() if isinstance(limits, dict) else ())
    ]
    return [f"{_tested_heading(found, evaluation.case)}.", verdict, *by_decision, *_undecided_note(found)]
