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
        is_behind = headline.measure == "decision_loss" and headline.fixed.saving.high < 0
        return f"One fixed basket does {'better than' if is_behind else 'as well as'} the policy"
    name, rival = "buying everything", headline.everything
    if rival.saving.low <= 0 < headline.fixed.saving.low:
        name, rival = "the best fixed basket", headline.fixed
    if rival.saving.value <= 0:
        return f"The policy predicts better than a fixed basket, for {money(headline.policy.spend.value)} a record"
    return f"The policy saves {money(rival.saving.value)} a record against {name}"


def explanation(headline: Headline) -> list[str]:
    """Two paragraphs, with the uncertainty of each figure."""
    counted = " That counts both the data and the wrong decisions." * (headline.measure == "decision_loss")
    if headline.verdict == "buy_nothing":
        policy = _against("buying nothing", headline.nothing, headline) + counted
        return [
            "Neither the policy nor one fixed basket clearly beats deciding on the observed columns alone. "
            f"Buying nothing spares the whole bill of {money(headline.everything.rival.spend.value)} a record.",
            policy if headline.policy.spend.value else "The policy found the same, and buys nothing.",
        ]
    basket = listed(headline.fixed_basket, 4) or "nothing"
    fixed = _against(f"the best fixed basket ({basket})", headline.fixed, headline)
    everything = _against("buying everything", headline.everything, headline)
    if headline.verdict == "fixed_basket":
        return [f"{fixed}{counted} On this evidence, it is enough to buy the same for everyone.", everything]
    return [everything + counted, fixed]


def _against(name: str, rival: Comparison, headline: Headline) -> str:
    saving = _difference(rival.saving, "saves {} a record", "costs {} a record more", "costs the same", money)
    if headline.measure == "decision_loss":
        return f"Against {name}, the policy {saving}."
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
