"""What a history can tell about the products that only some of its records hold."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cate_spark.arrays import Flags, Ints, distinct_columns
from cate_spark.errors import listing
from cate_spark.features.history import History
from cate_spark.features.purchases import FEWEST_HOLDERS, FULL_COVERAGE, Purchases
from cate_spark.features.sample import Sample
from cate_spark.spec import EXPLORED, PLANNED_PRODUCTS, Spec
from cate_spark.training.diagnosis.finding import Finding
from cate_spark.training.diagnosis.unrecorded import LEAST_EXPLAINED, unrecorded_knowledge

_NOTABLE_BUYERS = 0.01
_FEWEST_CASES = 50  # of the rarest class, in a random sample
_MOST_TESTS = 8
_EXPLORE = (
    "Set `explore` and `keep_records`, and retrain on what `collect` writes, with `random_sample: explored`."
)


def missing_products(history: History, sample: Sample, rows: Ints) -> Iterator[Finding]:
    """The findings on products that some records lack. `rows` says where each record is in the history."""
    if not (purchases := sample.purchases):
        return
    spec, holders = history.spec, sample.batch.held.sum(axis=1)
    # A record that an `eligible` rule kept from a product will not get it at night either.
    could_hold = sample.batch.held | ~history.ineligible[:, rows]
    is_unexplained = sample.batch.held @ sample.weights < FULL_COVERAGE * (could_hold @ sample.weights)
    if (never := purchases.partial & (holders < FEWEST_HOLDERS)).any():
        yield Finding(
            f"The history holds {_names(spec, never)} for next to no records, so it cannot tell what that is worth, "
            f"and it is not bought. {_EXPLORE}"
        )
    if (purchases.random & is_unexplained).any():
        yield _random_part(history, sample, purchases)
    if (chosen := purchases.partial & is_unexplained & ~purchases.random & ~never).any():
        yield from _chosen(history, sample, chosen, could_hold)


def untested_purchases(spec: Spec, sample: Sample, bought_on: Ints) -> Iterator[str]:
    """The baskets that a policy buys mostly for records that never held them, with no random sample to go by."""
    if not (purchases := sample.purchases):
        return
    lacking = ~sample.batch.held & (purchases.partial & ~purchases.random)[:, None]
    for night in range(1, bought_on.max(initial=0) + 1):
        baskets, basket_of = distinct_columns(bought_on == night)
        for index, basket in enumerate(baskets):
            buyers = basket_of == index
            held = 1 - lacking[basket][:, buyers].any(axis=0).mean()
            if held < 0.5 and buyers.mean() >= _NOTABLE_BUYERS:
                yield (
                    f"Round {night} buys {_names(spec, basket)} for {buyers.mean():.0%} of the records, but history "
                    f"holds that for only {held:.0%} of them. The figures count no gain for the others."
                )


def _random_part(history: History, sample: Sample, purchases: Purchases) -> Finding:
    names = _names(history.spec, purchases.random)
    if purchases.explored is None:
        members = sample.batch.held[purchases.random].any(axis=0)
        text = f"The history holds {names} for a part of the records that looks random, and that stands for the rest."
    else:
        members = purchases.explored > 0
        text = (
            f"The history holds {names} for only some records. A random sample of {members.sum():,} "
            f"({np.average(members, weights=sample.weights):.1%}) shows what that is worth for the rest."
        )
    cases = np.bincount(sample.labels[members], minlength=sample.classes)
    if cases.min() < _FEWEST_CASES:
        text += (
            f" Only {cases.min():,} of those are {history.classes.names[cases.argmin()]!r}, and under {_FEWEST_CASES} "
            "are too few to judge a product by: buy it for a larger random share, or for longer."
        )
    return Finding(text)


def _chosen(history: History, sample: Sample, chosen: Flags, could_hold: Flags) -> Iterator[Finding]:
    spec, held = history.spec, sample.batch.held
    way_out = _EXPLORE
    if not spec.random_sample and EXPLORED in history.cells:
        way_out = f"If the column {EXPLORED!r} marks a random sample, set `random_sample: {EXPLORED}`."
    # Our own runs choose by the record alone.
    groups = np.unique(held[chosen & (PLANNED_PRODUCTS not in history.cells)], axis=0)
    for holders in sorted(groups, key=np.sum, reverse=True)[:_MOST_TESTS]:
        products = (held == holders).all(axis=1)
        eligible = np.flatnonzero(could_hold[products & chosen].all(axis=0))
        if explained := unrecorded_knowledge(sample.take(eligible), holders[eligible]):
            yield Finding(
                f"Who holds {_names(spec, products)} predicts {spec.label!r} beyond all that was "
                f"recorded before: it explains {explained:.1%} of the remaining variance, and the limit is "
                f"{LEAST_EXPLAINED:.0%}. Whoever chose them knew something that is not in the table, and a model would "
                "credit that to the product. Add what they knew to `observed`, or buy everything for a random share "
                "and name its column in `random_sample`.",
                misleads=True,
            )
            return
    yield Finding(
        f"The history holds {_names(spec, chosen)} only for records that a rule chose, so it cannot tell what that is "
        f"worth for the others, and the plan will keep close to the old rule. {way_out}"
    )


def _names(spec: Spec, products: Flags) -> str:
    return listing((spec.products[product].name for product in np.flatnonzero(products)), 6)
