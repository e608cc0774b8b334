"""Report text for a model that keeps an insurer's rating plan, and orders only some of the reports.

Leakage is the share of the premium with every report that is mis-rated, in either direction. The premium missed is the
mis-rated premium on the quotes that become policies. The net saving is the fall in the bill, less the premium missed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from cate_spark.evaluation.results import Evaluation
from cate_spark.model.leakage import ERROR_EDGES, Leakage
from cate_spark.report import business_case, wording
from cate_spark.report.description import ModelDescription
from cate_spark.report.formats import TextTable, count, listed, money, percent, price, score, stated_percent
from cate_spark.report.incumbent_descriptions import FactorDefault, RatingPlanDescription
from cate_spark.report.presenter import Presenter
from cate_spark.report.steps import Step, StepRule

if TYPE_CHECKING:  # `inspect` need not load what evaluates
    from cate_spark.targets.rating_plan.evaluation import RatingPlanFindings

_SLIGHT_SAVING = 0.03  # of the full bill


class Clause(NamedTuple):
    """One item of the ordering rules in words, with the cases in which it applies."""

    text: str
    cases: tuple[str, ...] = ()


class RatingPlanPresenter(Presenter["RatingPlanFindings"]):
    """The writer of such a model's reports, which say what it saves, what it misses, and when it orders a report."""

    score_name, score_plural, effect_unit = "premium", "premiums", "relativities"
    spend_caveat = ", on the records that the rules were fitted on"

    @property
    def plan(self) -> RatingPlanDescription:
        assert self.model.rating_plan
        return self.model.rating_plan

    @property
    def leakage(self) -> Leakage:
        """The certificate's figures, with exploring in the bill and in the premium missed."""
        found, share = self.plan.leakage, self.model.exploring.share if self.model.exploring else 0.0
        return _with_money(found, self.model.spend, found.full_bill, (1 - share) * found.missed)

    def format_score(self, value: float) -> str:
        return price(value)

    def headline(self) -> str:
        """Returns the heading of the card, which gives the net saving."""
        return _net_saving_heading(self.leakage)

    def summary(self) -> dict[str, str]:
        """Returns the lines that `train` prints, by heading."""
        return {
            "Result": f"{self.headline()}. {_account(self.leakage)}",
            **wording.exploring(self.model),
            "Stopped by": self.what_stopped(),
            "Certificate": self.certificate(),
            "Orders": wording.purchases(self.model),
        }

    def method(self) -> dict[str, str]:
        """Returns the lines on how the model was set up, by heading."""
        plan, conversion = self.plan, self.conversion
        minimum = f", and a minimum premium of {price(plan.min_premium)}" * bool(plan.min_premium)
        checked = f"; checked against {plan.score_column}" * bool(plan.score_column)
        return {
            "Rating plan": f"{plan.file}, with a base rate of {price(plan.base_rate)}{minimum}{checked}",
            "If not ordered": listed(
                (f"{each.factor} {self.default(each)}" for each in plan.defaults), joint="; "
            ),
            "Conversion": f"the column {conversion}"
            if isinstance(conversion, str)
            else stated_percent(conversion),
            **({"Bands": self.bands()} if self.model.bands else {}),
            "Budget": wording.limits(self.model),
        }

    @property
    def conversion(self) -> float | str:
        return self.model.pricing["conversion"] if self.model.pricing else 1.0

    def what_stopped(self) -> str:
        """Returns sentences on why the policy does not order less."""
        ceiling = stated_percent(self.plan.max_leakage)
        hint = " Every quote is taken to become a policy. If fewer do, set pricing.conversion."
        return {
            "money": "Money stopped the saving: ordering less would miss more premium than it saves."
            + hint * (not self.model.pricing),
            "ceiling": f"The ceiling stopped the saving: ordering less would pay, but could not be certified at a "
            f"leakage of {ceiling}. More history, or a higher incumbent.max_leakage, would save more.",
            "records": f"Too little history stopped the saving: no policy can be certified at a leakage of {ceiling}.",
            "budget": "The average budget set the bill: ordering more would find more premium than it costs.",
        }[self.plan.leakage.stopped_by]

    def certificate(self) -> str:
        """Returns sentences on what the certificate promises, and on its evidence."""
        plan, found = self.plan, self.plan.leakage.overall
        if plan.never_misrates:
            return "Every report that the plan reads is ordered, so no premium is mis-rated."
        if plan.certificate_failed:
            return (
                "Explored records have shown that the ceiling on leakage no longer holds, so this version now orders "
                "every report that the plan reads. Train again on recent quotes."
            )
        reuse = (
            f" These records have been used {plan.certificate_uses} times to certify a version. Choosing among "
            "versions by their results weakens the certificate, and new history restores it."
        )
        return (
            f"At most {stated_percent(plan.max_leakage)} of the premium is mis-rated, at "
            f"{stated_percent(plan.confidence)} confidence. On {count(found.records, 'record')} that were kept out of "
            f"the fitting it was {percent(found.leakage)}, {_overcharges(plan.leakage)}."
        ) + reuse * (plan.certificate_uses > 1)

    def default(self, each: FactorDefault) -> str:
        """Returns how a factor is rated without its report, as in "as declared in stated_violations"."""
        if each.declared:
            return f"as declared in {each.declared}" + f", or else at the level {each.level}" * each.is_named
        return (
            f"at {'the level' if each.is_named else 'its cheapest level,'} {each.level} ({each.relativity:g})"
        )

    def filing(self) -> Iterator[tuple[str, list[Clause]]]:
        """Yields the ordering rules in words that stand on their own: each paragraph's opening, and its items."""
        plan, steps = self.plan, self.model.plans[0].steps
        minimum = f", but no less than {price(plan.min_premium)}" * bool(plan.min_premium)
        yield (
            f"The premium is the base rate of {price(plan.base_rate)} times the relativity of each factor{minimum}, "
            "rounded to the cent. Until a report is received, and if it is not ordered, its factors are rated as "
            "follows, which gives the premium so far.",
            [
                Clause(f"{each.factor}, from {each.product}, is rated {self.default(each)}.")
                for each in plan.defaults
            ],
        )
        for step in steps:
            stopping_last = sorted(step.rules, key=lambda rule: not (rule.buy or rule.then))
            yield _step_opening(step), [_rule_in_words(rule, step, self.model) for rule in stopping_last]
        closing = [
            "A report that finds no record is rated at the level for missing values.",
            "If a report is ordered and cannot be obtained, no premium is quoted.",
        ]
        if any("eligible" in rule for rule in self.model.rules.values()):
            closing.append(
                "A report that may not be ordered for a quote is passed over, and its factors stay as above."
            )
        if plan.premium_limit and not plan.never_misrates:
            limit = price(round(plan.premium_limit, 2))
            closing.append(f"If the reports could take a premium above {limit}, all of them are ordered.")
        yield "At every step:", list(map(Clause, closing))

    def sampling(self) -> str:
        """Returns a paragraph on which rows of the history were used for what."""
        return (
            f"Training read a uniform sample of up to sample_rows rows, and could use {self.model.rows.sampled:,}. "
            "Some were set aside for the certificate, and the rules were fitted on the others. No claims were used."
        )

    def class_mix(self, classes: dict[str, int]) -> str:
        """Returns each band's share of these record counts, such as "preferred 20.0%, standard 80.0%"."""
        total = max(sum(classes.values()), 1)
        return ", ".join(f"{name} {percent(records / total)}" for name, records in classes.items())

    def how_to_read_steps(self) -> str:
        """Returns a paragraph on how to read the numbered steps that say which reports to order for which records."""
        per = "that becomes a policy" if isinstance(self.conversion, str) else "at the configured conversion"
        return (
            "Start at step 1. The premium so far has the defaults for the reports that are not yet in hand. The gain "
            f"is the mis-rated premium that an order is expected to put right, for a quote {per}."
        )

    def format_gain(self, rule: StepRule) -> str:
        return money(rule.gain)

    def card_context(self) -> dict[str, Any]:
        """Returns the values for the template card.html."""
        return _leakage_context(self.leakage) | {"account": _account(self.leakage)}

    def findings_context(self, evaluation: Evaluation[RatingPlanFindings]) -> dict[str, Any]:
        """Returns the values for the template findings.html."""
        answer, options = self._verdict(evaluation), evaluation.findings.options
        return _leakage_context(_tested_leakage(evaluation)) | {"answer": answer, "options": options}

    def evaluation_summary(self, evaluation: Evaluation[RatingPlanFindings]) -> Iterator[str | TextTable]:
        """Yields the tables and the paragraphs that `evaluate` prints."""
        rows = [["Method", "Ceiling", "Leakage", "Spend", "Premium missed", "Net saving"]]
        for each in evaluation.findings.options:
            amounts = (score(amount, 2) for amount in (each.spend, each.missed_premium, each.net_saving))
            rows.append([each.method, stated_percent(each.max_leakage), percent(each.leakage), *amounts])
        yield TextTable(rows, "Per quote, before exploring." if evaluation.case.explore_share else None)
        yield from business_case.summary(evaluation.case)
        yield from self._verdict(evaluation)
        yield from wording.impact(evaluation.audits)

    def _verdict(self, evaluation: Evaluation[RatingPlanFindings]) -> list[str]:
        """Returns a sentence on the net saving, and paragraphs on it and on whether the test confirms the ceiling."""
        found, limit = evaluation.findings, self.plan.max_leakage
        leaked, saving, tested = (
            found.leaked,
            evaluation.case.against_everything.saving,
            _tested_leakage(evaluation),
        )
        shows = "agree with the ceiling of {}, but are too few to confirm it by themselves"
        if leaked.high <= limit:
            shows = "confirm the ceiling of {}"
        elif leaked.low > limit:
            shows = "show that the ceiling of {} does not hold for them"
        return [
            f"{_net_saving_heading(tested)}.",
            f"{_account(tested)} The net saving's 95% interval is {money(saving.low)} to {money(saving.high)}. "
            + self.what_stopped(),
            f"On {count(found.records, 'test record')}, {percent(leaked.value)} of the premium was mis-rated (95% "
            f"interval {percent(leaked.low)} to {percent(leaked.high)}), {_overcharges(found.leakage)}. These records "
            f"{shows.format(stated_percent(limit))}.",
        ]


PRESENTER = RatingPlanPresenter


def _tested_leakage(evaluation: Evaluation[RatingPlanFindings]) -> Leakage:
    """Returns the figures of the test records, with the money of the business case, which includes exploring."""
    policy, everything = (evaluation.case.ways[name] for name in ("policy", "everything"))
    missed = policy.means["missed_premium"].value
    return _with_money(evaluation.findings.leakage, policy.spend, everything.spend, missed)


def _with_money(found: Leakage, spend: float, full_bill: float, missed: float) -> Leakage:
    return replace(found, overall=replace(found.overall, spend=spend), full_bill=full_bill, missed=missed)


def _net_saving_heading(found: Leakage) -> str:
    saving, share = found.net_saving, found.net_saving / (found.full_bill or 1)
    if share < -0.0005:
        return f"Costs {money(-saving)} a quote more than ordering every report"
    if share < 0.0005:
        return "Saves nothing against ordering every report"
    slight = "The saving is slight:" if share < _SLIGHT_SAVING else "Saves"
    return f"{slight} {money(saving)} a quote after the premium missed, or {percent(share)} of the bill for reports"


def _account(found: Leakage) -> str:
    """Returns a sentence that gives the bill before and after, the premium missed, and any records left unrated."""
    unrated = (
        f" {percent(found.incomplete)} of the records got no premium, as a rule or a limit stopped them."
    )
    return (
        f"The bill goes from {money(found.full_bill)} to {money(found.overall.spend)} a quote, and "
        f"{money(found.missed)} of premium is missed on the quotes that become policies."
    ) + unrated * bool(found.incomplete)


def _overcharges(found: Leakage) -> str:
    share = sum(found.too_high)
    return f"and {percent(share)} of the records were overcharged" if share else "and nobody was overcharged"


def _leakage_context(found: Leakage) -> dict[str, Any]:
    """Returns the values for leakage.html: the figures, and the rows of the histogram of errors."""
    edges = list(map(stated_percent, ERROR_EDGES))
    names = [f"up to {edges[0]}", *(f"{low} to {high}" for low, high in pairwise(edges)), f"over {edges[-1]}"]
    return {"found": found, "errors": list(zip(names, found.too_low, found.too_high, strict=True))}


def _step_opening(step: Step) -> str:
    if step.holding:
        return f"Step {step.step}, with {_joined(step.holding)} in hand:"
    return f"Step {step.step}, for {'every quote' if step.step == 1 else 'a quote that is sent here'}:"


def _rule_in_words(rule: StepRule, step: Step, model: ModelDescription) -> Clause:
    """Returns a rule, such as "Order mvr, then go to step 2, in any of these cases:", with its cases."""
    order = f"order {_joined(rule.buy)}" if rule.buy else "" if rule.then else "order no further report"
    action = ", then ".join(
        filter(None, [order, f"go to step {rule.then}" if rule.then else "set the premium"])
    )
    action = action[0].upper() + action[1:]
    if rule.segments and not (rule.buy or rule.then):
        return Clause(f"For every other quote, {order}, and set the premium.")
    if rule.segments:
        return Clause(
            f"{action}, in {'any of these cases' if rule.segments[1:] else 'this case'}:", rule.segments
        )
    if step.by:
        return Clause(f"{action}, if {wording.measure(step, model)} is {wording.band(rule, step)}.")
    return Clause(f"{action}.")


def _joined(names: tuple[str, ...]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
