"""An evaluation's verdict in words, none of which claims more than its 95% interval shows.

It compares the policy with buying nothing, buying everything, and buying one fixed basket of products for all records.
"""

from __future__ import annotations

from collections.abc import Callable

from cate_spark.evaluation.results import Comparison, Headline
from cate_spark.model.card import Estimate
from cate_spark.report.formats import listed, money, score

_NAMES = {
    "policy": "the policy",
    "fixed": "one fixed basket",
    "nothing": "buying nothing",
    "everything": "buying everything",
}


def answer(headline: Headline) -> str:
    """Returns the verdict as a heading."""
    in_money, fixed = headline.measure == "decision_loss", headline.fixed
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

    counted = " That counts both the data and the wrong decisions." * (headline.measure == "decision_loss")
    if headline.unclear:
        pairs = dict.fromkeys([headline.unclear, ("policy", "nothing"), ("policy", "everything")])
        first, *others = (against(*pair) for pair in pairs)
        return [first + counted, _what_would_tell(headline), " ".join(others)]
    if headline.verdict == "policy":
        return [against("policy", "everything") + counted, against("policy", "fixed")]
    if headline.verdict == "fixed_basket":
        has_edge = headline.fixed.saving.low > 0  # it is cheaper, and predicts less well
        advice = "" if has_edge else " On this evidence, it is enough to buy the same for everyone."
        return [against("policy", "fixed") + counted + advice, against("policy", "everything")]
    buys = headline.policy.spend.value > headline.nothing.rival.spend.value
    hint = " Check whether the budgets leave room for what helps." * (headline.verdict == "everything")
    return [
        f"Neither the policy nor one fixed basket gains enough over buying nothing to matter.{hint}",
        against("everything", "nothing") + counted,
        against("policy", "nothing") if buys else "The policy chooses to buy nothing.",
    ]


def _what_would_tell(headline: Headline) -> str:
    if headline.records_needed is None:
        return "The difference is so borderline that no likely number of test records would tell."
    return (
        f"If the estimate holds, about {headline.records_needed:,} test records would tell; this test had "
        f"{headline.records:,}. Give more history, or test more of it with --splits or sample_rows."
    )


def _differences(found: Comparison, headline: Headline) -> str:
    """Returns a phrase on what one way of buying saves against a rival, and on its log loss if that counts."""
    saving = _difference(
        found.saving,
        money,
        "saves {} a record",
        "costs {} a record more",
        "costs the same",
        "shows no clear difference in cost: the estimated saving is {} a record",
    )
    if headline.measure == "decision_loss":
        return saving
    loss = _difference(
        found.loss_saved,
        lambda value: score(value, 4),
        "{} lower",
        "{} higher",
        "the same",
        "not clearly different: the estimated fall is {}",
    )
    return f"{saving}, and its log loss is {loss}"


def _difference(
    estimate: Estimate, write: Callable[[float], str], ahead: str, behind: str, level: str, unclear: str
) -> str:
    """Returns whichever of the four phrases the estimate's interval supports, with its figures filled in."""
    if estimate.low == estimate.high == 0:
        return level
    if estimate.high < 0:
        return behind.format(write(-estimate.value)) + interval_phrase(estimate, write, -1)
    phrase = ahead if estimate.low > 0 else unclear
    return phrase.format(write(estimate.value)) + interval_phrase(estimate, write)


def interval_phrase(estimate: Estimate, write: Callable[[float], str], sign: int = 1) -> str:
    """Returns a phrase such as " (95% interval 1.20 to 1.45)", or nothing if its two ends read the same."""
    low, high = map(write, sorted([sign * estimate.low, sign * estimate.high]))
    return f" (95% interval {low} to {high})" if low != high else ""
