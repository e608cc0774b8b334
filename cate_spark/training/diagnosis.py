"""The checks of a history (the table of past records) for what would mislead a model that learns from it.

A product is a set of paid columns, and a record holds it if it was bought for that record. A no-hit is a purchase that
returned no data. The checks look for unreadable rows, for blank products that could be either no-hits or not bought,
for outcomes that only approved applicants have, and for products that only some records hold. Gates are the config's
thresholds for these checks. An explored record was picked at random to buy every product.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict

from cate_spark.arrays import Flags, Floats, Ints, distinct_columns, logit
from cate_spark.config.money import format_money
from cate_spark.config.operations import Gates
from cate_spark.config.sections import Product
from cate_spark.config.spec import EXPLORED, PLANNED_DECISION, PLANNED_PRODUCTS, Spec
from cate_spark.data.blanks import ambiguous_blanks
from cate_spark.data.cells import to_levels
from cate_spark.data.column import FREE
from cate_spark.data.encoder import EncodedBatch, Encoder, RowErrors
from cate_spark.data.history import History
from cate_spark.data.normal_scores import NormalScores
from cate_spark.data.sample import (
    FEWEST_HOLDERS,
    FULL_COVERAGE,
    Purchases,
    Sample,
    read_flags,
    related_column,
)
from cate_spark.errors import DataError, listing
from cate_spark.training.explanations import trait_of

_MOST_DESCRIBED, _MOST_CONFIG_LINES = 3, 200  # products with ambiguous blanks, in one message

# Records without outcomes
_FEWEST_UNLABELLED, _LEAST_SHARE = 30, 0.01
_RISKIER_ODDS, _RISK_STANDARD_ERRORS = 1.4, 4.0  # the first is a multiple of the labelled records' odds
_FITTED_ROWS = 20_000
_SCREENING_AUC, _TREND_STANDARD_ERRORS = 0.85, 2.0
_NEXT_TO_NONE = 0.1  # a decision lacks outcomes if its share with one is below this times the highest share

# Products that only some records hold
_LEAST_EXPLAINED = 0.01  # a share of the label's variance that the recorded columns leave unexplained
_UNRECORDED_STANDARD_ERRORS = 4.5
_MOST_TESTS, _TESTED_ROWS = 8, 15_000
_NOTABLE_BUYERS = 0.01  # a purchase for a smaller share of the records gets no warning
_FEWEST_CASES = 50  # of the rarest class, in a random sample
_EXPLORE = (
    "Set `explore` and `keep_records`, and retrain on what `collect` writes, with `random_sample: explored`."
)


class _Finding(NamedTuple):
    text: str  # the caveat, and what the user can do about it
    misleads: bool = False  # whether a model trained on it would be wrong, and not only limited


def check_history(history: History, encoder: Encoder, gates: Gates) -> list[str]:
    """Returns the history's caveats as sentences, or raises DataError if a model trained on it would mislead."""
    check_rejects(history, encoder, gates)
    sample, rows = history.sample(encoder)
    notes = check_blanks(history, sample, rows, sample.labels, gates)
    findings = [*_missing_outcomes(history, encoder, sample), *_missing_products(history, sample, rows)]
    causes = "".join(f"  {finding.text}\n" for finding in findings if finding.misleads)
    if causes and gates.selective_history == "fail":
        raise DataError(
            f"{history.location} is too selective to learn from (gates.selective_history).\n{causes}"
            "To train on it all the same, set gates.selective_history: warn."
        )
    return [*notes, *(finding.text for finding in findings)]


def check_rejects(history: History, encoder: Encoder, gates: Gates) -> None:
    """Raises a DataError if too many rows cannot be read. It estimates that from the sample, so as to fail early."""
    row_errors = history.encode(encoder)[1]
    weights = history.class_weights[history.labels]
    unreadable = sum(history.unreadable.values())
    rejected = unreadable + weights[row_errors.refused].sum()
    share = rejected / (unreadable + weights.sum())
    classes_left = len(np.unique(history.labels[~row_errors.refused]))
    # One odd line, such as a totals line, does not stop a small table.
    if (rejected > 1 and share > gates.max_reject_share) or classes_left < len(history.classes):
        causes = Counter(history.unreadable)
        causes += Counter(f"{column}: {why}" for column, why in row_errors.reasons.values())
        raise DataError(
            f"{share:.1%} of the rows of {history.location} cannot be read; gates.max_reject_share is "
            f"{gates.max_reject_share:g}. Most often:\n"
            + "".join(f"  {cause}\n" for cause, _ in causes.most_common(3))
            + "Correct the data, list a column of codes under `categorical`, or raise the gate."
        )


def check_blanks(history: History, sample: Sample, rows: Ints, outcomes: Ints, gates: Gates) -> list[str]:
    """Raises DataError if a product's empty cells are ambiguous. Returns a note if the gate only warns, or else [].

    `rows` says where each record of the sample is in the history, and `outcomes` gives its class, if that is known.
    """
    spec, first = history.spec, np.unique(sample.groups)
    compared = {spec.label: outcomes[first]} if spec.label else {}
    if flag := spec.random_sample:
        is_random = read_flags(flag, history.cells[flag], RowErrors(len(history.labels)))
        compared[flag] = is_random[rows[first]].astype(int)
    found = ambiguous_blanks(spec, history.cells, sample.batch.take(first), sample.weights[first], compared)
    if not found:
        return []

    described = [
        f"{spec.products[each.product].name!r} is wholly empty for {each.share:.0%} of the records, which differ "
        f"from the rest in {each.column!r}."
        for each in found[:_MOST_DESCRIBED]
    ]
    if more := len(found) - len(described):
        described.append(f"The same is true of {more:,} more.")
    opening, products = " ".join(described), [spec.products[each.product] for each in found]
    if gates.selective_history == "warn":
        return [f"{opening} With no `blank` in the config, each is taken as bought, with no data returned."]
    raise DataError(
        f"{history.location} does not say what an empty product means. {opening}\n"
        f"Set `products.{products[0].name}.blank` to `no_hit` if it was bought and returned no data, or to "
        "`not_bought` if it was not bought. If both happened, add a column "
        f"{products[0].name + '_status'!r} that holds `hit` or `no_hit` where it was bought. For no-hits, merge this "
        "into the config, and remove the same names from `costs` if they are listed there:\n"
        "products:\n"
        + "".join(f"  {_config_line(product)}\n" for product in products[:_MOST_CONFIG_LINES])
        + "To take the blanks of every product as no-hits instead, set `gates.selective_history: warn`."
    )


def untested_purchases(spec: Spec, sample: Sample, bought_on: Ints) -> Iterator[str]:
    """Yields a warning for each set of products that the model buys mostly for records that lack it in the history."""
    if not (purchases := sample.purchases).is_selective:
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


def _config_line(product: Product) -> str:
    """Returns YAML such as `"bureau": {blank: no_hit}`. A product defined under `costs` also gets price and columns."""
    name = json.dumps(product.name, ensure_ascii=False)
    if product != Product(product.name, product.price, (product.name,)):
        return f"{name}: {{blank: no_hit}}"
    price = format_money(product.price).replace(",", "")
    return f"{name}: {{price: {price}, columns: [{name}], blank: no_hit}}"


def _missing_outcomes(history: History, encoder: Encoder, sample: Sample) -> Iterator[_Finding]:
    """Yields a finding if the records that have an outcome are not representative of those that have none."""
    share = history.unlabelled / (history.unlabelled + history.class_weights[history.labels].sum())
    if not history.unlabelled_cells or share < _LEAST_SHARE:
        return
    others, row_errors = history.encode_unlabelled(encoder)
    if len(others := others.take(np.flatnonzero(~row_errors.refused))) < _FEWEST_UNLABELLED:
        return
    # Thins the sample back to the history's class proportions.
    chances = sample.class_weights[sample.labels] / sample.class_weights.max()
    labelled = sample.take(np.flatnonzero(np.random.default_rng(0).random(len(sample)) < chances))
    opening = f"{share:.0%} of the records have no outcome"
    who = _main_difference(labelled.batch, others)

    cause = _decision_without_outcomes(history) or _higher_risk(history, sample, labelled.batch, others)
    if cause := cause or _screened_on_bought_data(labelled, others):
        found = f"{opening}: {'; '.join(filter(None, [cause, who]))}. A model would understate their risk."
        if history.spec.weight:
            yield _Finding(f"{found} It is only as right about them as the reject inference in `weight` is.")
        else:
            yield _Finding(
                f"{found} Exploring cannot mend that, as it approves nobody. Keep your own model as the `incumbent`, "
                "which needs no outcomes, or add your reject inference and name its weights in `weight`.",
                misleads=True,
            )
    elif who:
        yield _Finding(f"{opening}: {who}. The model knows less about records of that kind.")


def _main_difference(labelled: EncodedBatch, others: EncodedBatch) -> str | None:
    """Returns how unlabelled records differ most, as in "their age is typically 21 to 30, against ...", or None."""
    codes = np.hstack([labelled.coarse_codes(), others.coarse_codes()])
    shown = np.hstack([labelled.visible(labelled.held), others.visible(others.held)])
    if (index := related_column(np.arange(codes.shape[1]) >= len(labelled), codes, shown)) is None:
        return None
    theirs, rest = (each.values[index, each.visible(each.held)[index]] for each in (others, labelled))
    trait = trait_of(labelled.columns[index], theirs, np.append(theirs, rest))
    return f"their {trait.column} is typically {trait.typical}, against {trait.overall} for everyone"


def _decision_without_outcomes(history: History) -> str | None:
    """Returns a phrase naming a decision, such as "decline", whose records hardly ever have an outcome, or None."""
    if PLANNED_DECISION not in history.cells:  # only a history written by `collect` has this column
        return None
    with_outcome, without = Counter[str](), Counter[str]()
    for counter, cells, total in (
        (with_outcome, history.cells, history.class_weights[history.labels].sum()),
        (without, history.unlabelled_cells, history.unlabelled),
    ):
        found = to_levels(cells[PLANNED_DECISION])
        for index, count in enumerate(np.bincount(found.indices[found.indices >= 0])):
            counter[found.spellings[index]] += count * total / len(found.indices)
    rates = {name: with_outcome[name] / size for name, size in (with_outcome + without).items()}
    unseen = [
        name
        for name, rate in sorted(rates.items())
        if without[name] >= _FEWEST_UNLABELLED and rate < _NEXT_TO_NONE * max(rates.values())
    ]
    return f"they include nearly all whose {PLANNED_DECISION} was {unseen[0]!r}" if unseen else None


def _higher_risk(
    history: History, sample: Sample, labelled: EncodedBatch, others: EncodedBatch
) -> str | None:
    """Returns a phrase on how much riskier the records without outcomes (`others`) are, or None if not clearly so.

    It uses a linear model, which unlike trees extrapolates beyond the records that it has seen.
    """
    fitted = sample.at_most(_FITTED_ROWS)
    scores = NormalScores(fitted.batch, held_only=True)
    model = LogisticRegression(C=0.1, max_iter=200).fit(scores.of(fitted.batch), fitted.labels)

    def risks(batch: EncodedBatch) -> Floats:
        probabilities = model.predict_proba(scores.of(batch)) * fitted.class_weights
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    ours, theirs = risks(labelled), risks(others)
    errors = np.sqrt(ours.var(axis=0) / len(ours) + theirs.var(axis=0) / len(theirs))
    ours, theirs = ours.mean(axis=0), theirs.mean(axis=0)
    is_higher = logit(theirs) - logit(ours) > np.log(_RISKIER_ODDS)
    is_higher &= theirs - ours > _RISK_STANDARD_ERRORS * errors
    # A higher chance of the commonest class does not count as risk, unless that is the positive class.
    is_higher[ours.argmax()] &= len(ours) == 2 and ours.argmax() == 1
    if not is_higher.any():
        return None
    worst = int(((theirs - ours) * is_higher).argmax())
    return (
        f"a linear model puts their chance of {history.classes.names[worst]!r} at {theirs[worst]:.1%}, against "
        f"{ours[worst]:.1%} for the rest, as when only approved applicants have outcomes"
    )


def _screened_on_bought_data(labelled: Sample, others: EncodedBatch) -> str | None:
    """Returns a warning phrase if paid data predicts who has no outcome and similar records are riskier, or None.

    A good approval rule leaves too few bad outcomes to learn a trend from, but whom it approved is easy to learn.
    """
    ours, labels = labelled.batch.take(slice(_FITTED_ROWS)), labelled.labels[:_FITTED_ROWS]
    priced = [index for index, column in enumerate(ours.columns) if column.product != FREE]
    values = np.hstack([ours.values[priced], others.values[priced]])
    held = np.hstack([ours.held, others.held])
    both = EncodedBatch(
        tuple(ours.columns[i] for i in priced), values, held, held & False, np.ones(held.shape[1])
    )
    points, is_missing = NormalScores(both, held_only=True).of(both), np.arange(len(both)) >= len(ours)
    is_case = labels == 1 if labelled.classes == 2 else labels != np.bincount(labels).argmax()
    if not points.size or min(is_case.sum(), (~is_case).sum()) < 3:
        return None
    model = LogisticRegression(C=0.1, max_iter=200)
    scores = cross_val_predict(model, points, is_missing, cv=3, method="decision_function")
    if (auc := roc_auc_score(is_missing, scores)) < _SCREENING_AUC:
        return None
    if np.corrcoef(scores[~is_missing], is_case)[0, 1] * np.sqrt(len(ours)) < _TREND_STANDARD_ERRORS:
        return None
    return (
        f"the bought data tells who they are (AUC {auc:.2f}), and risk rises towards them, "
        "as when only approved applicants have outcomes"
    )


def _missing_products(history: History, sample: Sample, rows: Ints) -> Iterator[_Finding]:
    """Yields the findings on products that some records lack. `rows` says where each record is in the history."""
    if not (purchases := sample.purchases).is_selective:
        return
    spec, holders = history.spec, sample.batch.held.sum(axis=1)
    # If the config's `eligible` rule bars a record from a product, it will not get that product in production either.
    could_hold = sample.batch.held | ~history.ineligible[:, rows]
    is_unexplained = sample.batch.held @ sample.weights < FULL_COVERAGE * (could_hold @ sample.weights)
    if (never := purchases.partial & (holders < FEWEST_HOLDERS)).any():
        yield _Finding(
            f"The history holds {_names(spec, never)} for next to no records, so it cannot tell what that is worth, "
            f"and it is not bought. {_EXPLORE}"
        )
    if (purchases.random & is_unexplained).any():
        yield _random_purchases(history, sample, purchases)
    if (chosen := purchases.partial & is_unexplained & ~purchases.random & ~never).any():
        yield from _chosen_purchases(history, sample, chosen, could_hold)


def _random_purchases(history: History, sample: Sample, purchases: Purchases) -> _Finding:
    """Returns the finding on products that the history bought for a random share of its records."""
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
    return _Finding(text)


def _chosen_purchases(
    history: History, sample: Sample, chosen: Flags, could_hold: Flags
) -> Iterator[_Finding]:
    """Yields the finding on the `chosen` products, which the history bought for a non-random part of its records."""
    spec, held = history.spec, sample.batch.held
    way_out = _EXPLORE
    if not spec.random_sample and EXPLORED in history.cells:
        way_out = f"If the column {EXPLORED!r} marks a random sample, set `random_sample: {EXPLORED}`."
    # A history from this job's own runs needs no test for hidden selection, as they buy by recorded columns alone.
    groups = np.unique(held[chosen & (PLANNED_PRODUCTS not in history.cells)], axis=0)
    for holders in sorted(groups, key=np.sum, reverse=True)[:_MOST_TESTS]:
        products = (held == holders).all(axis=1)
        eligible = np.flatnonzero(could_hold[products & chosen].all(axis=0))
        if explained := _unrecorded_knowledge(sample.take(eligible), holders[eligible]):
            yield _Finding(
                f"Who holds {_names(spec, products)} predicts {spec.label!r} beyond all that was "
                f"recorded before: it explains {explained:.1%} of the remaining variance, and the limit is "
                f"{_LEAST_EXPLAINED:.0%}. Whoever chose them knew something that is not in the table, and a model "
                "would credit that to the product. Add what they knew to `observed`, or buy everything for a random "
                "share and name its column in `random_sample`.",
                misleads=True,
            )
            return
    yield _Finding(
        f"The history holds {_names(spec, chosen)} only for records that a rule chose, so it cannot tell what that is "
        f"worth for the others, and the plan will keep close to the old rule. {way_out}"
    )


def _unrecorded_knowledge(sample: Sample, holders: Flags) -> float | None:
    """Returns the share of the label's remaining variance that holding a product explains, or None if it is low.

    The label and the `holders` flag are each predicted, out of fold, from the free columns and the more widely held
    products, which could have been bought first. The two residuals are then correlated (double machine learning).
    """
    earlier = sample.batch.held.sum(axis=1) > holders.sum()
    rows = np.unique(sample.groups)[:_TESTED_ROWS]
    batch = sample.batch.take(rows).holding(earlier[:, None])
    points = np.hstack([NormalScores(batch).of(batch), batch.held.T])
    if sample.claims:  # a claim is likelier on a longer policy, and that is no secret knowledge
        points = np.column_stack([points, sample.claims.relative_time[rows]])
    label = sample.labels[rows] == np.bincount(sample.labels).argmax()
    targets = np.column_stack([label, holders[rows]]).astype(float)
    of_label, of_holding = _residuals(
        points[:, np.ptp(points, axis=0) > 0], targets, sample.folds[rows] % 3
    ).T
    products = of_label * of_holding
    explained = products.sum() ** 2 / max((of_label**2).sum() * (of_holding**2).sum(), 1e-12)
    is_clear = abs(products.sum()) > _UNRECORDED_STANDARD_ERRORS * np.sqrt((products**2).sum())
    return float(explained) if is_clear and explained > _LEAST_EXPLAINED else None


def _residuals(points: Floats, targets: Floats, folds: np.ndarray) -> Floats:
    """Returns out-of-fold residuals of trees given a linear fit as an input, as past rules often cut a linear score."""
    errors = targets - targets.mean(axis=0)
    for fold in np.unique(folds) if points.size else ():
        inside = folds == fold
        linear = Ridge(10.0).fit(points[~inside], targets[~inside]).predict(points)
        both = np.hstack([points, linear])
        for index, target in enumerate(targets.T):
            trees = HistGradientBoostingRegressor(
                max_iter=60, max_leaf_nodes=12, max_bins=64, early_stopping=False, random_state=0
            )
            trees.fit(both[~inside], target[~inside])
            errors[inside, index] = target[inside] - trees.predict(both[inside])
    return errors


def _names(spec: Spec, products: Flags) -> str:
    """Returns the names of the flagged products as one phrase for a message, cut short if there are over six."""
    return listing((spec.products[product].name for product in np.flatnonzero(products)), 6)
