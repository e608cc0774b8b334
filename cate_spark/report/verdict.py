"""An evaluation's answer, in words."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from cate_spark.report.formats import listed, money, score

if TYPE_CHECKING:
    from cate_spark.evaluation.results import Comparison, Estimate, Headline


def answer(headline: Headline) -> str:
    if headline.verdict == "buy_nothing":
        return "Nothing is worth buying"
    if headline.verdict == "fixed_basket":
        return "One fixed basket does as well as the policy, or better"
    name, rival = "buying everything", headline.everything
    if rival.saving.low <= 0 < headline.fixed.saving.low:
        name, rival = "the best fixed basket", headline.fixed
    if rival.saving.value <= 0:
        return f"The policy predicts better than any fixed basket, for {money(headline.policy.spend.value)} a record"
    return f"The policy saves {money(rival.saving.value)} a record against {name}"


def explanation(headline: Headline) -> list[str]:
    """Paragraphs, each with its uncertainty."""
    fixed = f"the best fixed basket ({listed(headline.fixed_basket, 6) or 'nothing'})"
    if headline.verdict == "buy_nothing":
        return [
            "Neither the policy nor one fixed basket clearly beats deciding on the observed columns alone. "
            f"Buying nothing saves the whole bill of {money(headline.everything.rival.spend.value)} a record.",
            _against("buying nothing", headline.nothing, headline),
        ]
    paragraphs = [
        _against("buying everything", headline.everything, headline),
        _against(fixed, headline.fixed, headline),
    ]
    if headline.verdict == "fixed_basket":
        paragraphs[-1] += " On this evidence, buying the same for everyone is enough, and simpler to run."
    return paragraphs


def _against(name: str, rival: Comparison, headline: Headline) -> str:
    saving = _difference(rival.saving, "saves {} a record", "costs {} a record more", "costs the same", money)
    if headline.measure == "decision_loss":
        return f"Against {name}, counting both data and wrong decisions, the policy {saving}."
    loss = _difference(rival.loss_saved, "{} lower", "{} higher", "the same", lambda value: score(value, 4))
    return f"Against {name}, the policy {saving}, and its log loss is {loss}."


def _difference(
    estimate: Estimate, ahead: str, behind: str, level: str, write: Callable[[float], str]
) -> str:
    if estimate.low == estimate.high == 0:
        return level
    sign, phrase = (1, ahead) if estimate.value >= 0 else (-1, behind)
    low, high = (write(end) for end in sorted([sign * estimate.low, sign * estimate.high]))
    doubt = ", so this may be chance" if estimate.low <= 0 <= estimate.high else ""
    interval = f" (95% interval {low} to {high}{doubt})" if low != high else ""
    return phrase.format(write(abs(estimate.value))) + interval
