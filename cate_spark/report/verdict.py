"""The verdict of an evaluation in words. No sentence claims more than its 95% interval shows.

The verdict compares the policy (which paid data products to buy for whom) with buying nothing, buying everything, and
buying one fixed basket (set of products) for all records.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from cate_spark.config.money import UNIT
from cate_spark.evaluation.results import Comparison, Evaluation, Headline
from cate_spark.model.card import Estimate
from cate_spark.report.formats import listed, money, percent, score

_NAMES = {
    "policy": "the policy",
    "fixed": "one fixed basket",
    "nothing": "buying nothing",
    "everything": "buying everything",
}
_OVERSPEND = 1.05  # test spend above this multiple of `budget.average` is pointed out


def answer(headline: Headline) -> str:
    """Returns the verdict as a heading, such as "One fixed basket does as well as the policy"."""
    in_money, fixed = headline.loss.in_money, headline.fixed
    if headline.unclear == ("everything", "nothing"):
        return "Inconclusive: nothing was found worth buying, but the test is too small to be sure"
    if headline.unclear:
        own, rival = (_NAMES[name] for name in headline.unclear)
        return f"Inconclusive: the test cannot tell whether {own} beats {rival}"
    if headline.verdict == "buy_nothing":
        return "Nothing is worth buying"
    if headline.verdict == "everything":
        return "Buying everything beats buying nothing, but the policy does not"
    if headline.verdict == "fixed_basket":
        if (fixed.saving if in_money else fixed.loss_saved).high < 0:
            return f"One fixed basket {'does' if in_money else 'predicts'} better than the policy"
        return "One fixed basket does as well as the policy"
    for name, each in (("buying everything", headline.everything), ("the best fixed basket", fixed)):
        if each.saving.low > 0:
            caveat = ", but predicts less well" if not in_money and each.loss_saved.high < 0 else ""
            return f"The policy saves {money(each.saving.value)} a record against {name}{caveat}"
    spend = money(headline.policy.spend.value)
    return f"The policy predicts better than a fixed basket, for {spend} a record"


def explanation(headline: Headline) -> list[str]:
    """Returns a few paragraphs that support the verdict, with the uncertainty of each figure."""
    basket = f"the best fixed basket ({listed(headline.fixed_basket, 4) or 'nothing'})"
    names = _NAMES | {"fixed": basket}
    comparisons = {
        ("policy", "everything"): headline.everything,
        ("policy", "fixed"): headline.fixed,
        ("policy", "nothing"): headline.nothing,
        ("fixed", "nothing"): headline.fixed_over_nothing,
        ("everything", "nothing"): headline.everything_over_nothing,
    }

    def against(own: str, rival: str) -> str:
        return f"Against {names[rival]}, {names[own]} {_differences(comparisons[own, rival], headline)}."

    counted = f" That counts both the data and the {headline.loss.mistakes}." * headline.loss.in_money
    if headline.unclear:
        pairs = dict.fromkeys([headline.unclear, ("policy", "nothing"), ("policy", "everything")])
        first, *others = (against(*pair) for pair in pairs)
        return [first + counted, _records_needed_advice(headline), " ".join(others)]
    if headline.verdict == "policy":
        return [against("policy", "everything") + counted, against("policy", "fixed")]
    if headline.verdict == "fixed_basket":
        has_edge = headline.fixed.saving.low > 0  # the policy is cheaper, but predicts less well
        advice = "" if has_edge else " On this evidence, it is enough to buy the same for everyone."
        return [against("policy", "fixed") + counted + advice, against("policy", "everything")]
    buys = headline.policy.spend.value > headline.nothing.rival.spend.value
    hint = " Check whether the budgets leave room for what helps." * (headline.verdict == "everything")
    return [
        f"Neither the policy nor one fixed basket gains enough over buying nothing to matter.{hint}",
        against("everything", "nothing") + counted,
        against("policy", "nothing") if buys else "The policy chooses to buy nothing.",
    ]


def _records_needed_advice(headline: Headline) -> str:
    if headline.records_needed is None:
        return "The difference is so borderline that no likely number of test records would tell."
    return (
        f"If the estimate holds, about {headline.records_needed:,} test records would tell; this test had "
        f"{headline.records:,}. Give more history, or test more of it with --splits or sample_rows."
    )


def _differences(found: Comparison, headline: Headline) -> str:
    """Returns a phrase such as "saves 1.20 a record", with the change in the loss if that is not money."""
    saving = difference_phrase(
        found.saving,
        money,
        "saves {} a record",
        "costs {} a record more",
        "costs the same",
        "shows no clear difference in cost: the estimated saving is {} a record",
    )
    if headline.loss.in_money:
        return saving
    loss = difference_phrase(
        found.loss_saved,
        lambda value: score(value, 4),
        "{} lower",
        "{} higher",
        "the same",
        "not clearly different: the estimated fall is {}",
    )
    return f"{saving}, and its {headline.loss.noun} is {loss}"


def difference_phrase(
    estimate: Estimate, write: Callable[[float], str], ahead: str, behind: str, tied: str, unclear: str
) -> str:
    """Returns the phrase for an interval that is above zero, below it, exactly zero or across it, with its figures."""
    if estimate.low == estimate.high == 0:
        return tied
    if estimate.high < 0:
        return behind.format(write(-estimate.value)) + interval_phrase(estimate, write, -1)
    phrase = ahead if estimate.low > 0 else unclear
    return phrase.format(write(estimate.value)) + interval_phrase(estimate, write)


def interval_phrase(estimate: Estimate, write: Callable[[float], str], sign: int = 1) -> str:
    """Returns a phrase such as " (95% interval 1.20 to 1.45)", or nothing if its two ends read the same."""
    low, high = map(write, sorted([sign * estimate.low, sign * estimate.high]))
    return f" (95% interval {low} to {high})" if low != high else ""


def overspend_warnings(evaluation: Evaluation[Any]) -> Iterator[str]:
    """Yields warnings if test spend is well over `budget.average`, which is enforced only on the training records."""
    spec, policy = evaluation.model.spec, evaluation.case.ways["policy"]
    spend = policy.spend - policy.exploring_spend  # the budget leaves exploring out
    remark = " before exploring" if policy.exploring_spend else interval_phrase(policy.means["spend"], money)
    if spec.budget.average is None:
        return
    average = spec.budget.average / UNIT
    limit = f"budget.average of {money(average)}"
    if spend > _OVERSPEND * average:
        excess = f"{percent(spend / average - 1)} " if average else ""
        yield (
            f"On the test records the policy spends {money(spend)} a record"
            f"{remark}, {excess}above the {limit}. That budget is met on the training "
            "records, before any rules. Lower it, or set budget.per_record or budget.nightly, which are hard "
            "limits."
        )
    if others := [
        f"{summary.method} ({money(summary.mean.spend)})"
        for summary in evaluation.findings.summaries
        if summary.method not in ("observed", "everything", spec.selector.name)
        and summary.mean.spend > _OVERSPEND * average
    ]:
        yield f"Test spend is above the {limit} for {', '.join(others)}."
