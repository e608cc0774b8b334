"""Whether the records that have outcomes can speak for those that have none."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict

from cate_spark.arrays import Floats, logit
from cate_spark.features.cells import to_levels
from cate_spark.features.column import FREE
from cate_spark.features.encoder import Encoded, Encoder
from cate_spark.features.history import History
from cate_spark.features.purchases import related_column
from cate_spark.features.ranks import NormalScores
from cate_spark.features.sample import Sample
from cate_spark.spec import PLANNED_DECISION
from cate_spark.training.diagnosis.finding import Finding
from cate_spark.training.traits import trait_of

_FEWEST_UNLABELLED, _LEAST_SHARE = 30, 0.01
_RISKIER_ODDS = 1.4  # how many times the odds of the labelled
_STANDARD_ERRORS = 4.0
_FITTED_ROWS = 20_000
_SCREENING_AUC, _TREND_STANDARD_ERRORS = 0.85, 2.0
_NEXT_TO_NONE = 0.1  # of the other decisions' share with an outcome


def missing_outcomes(history: History, encoder: Encoder, sample: Sample) -> Iterator[Finding]:
    share = history.unlabelled / (history.unlabelled + history.class_weights[history.labels].sum())
    if not history.unlabelled_cells or share < _LEAST_SHARE:
        return
    others, row_errors = history.encode_unlabelled(encoder)
    if len(others := others.take(np.flatnonzero(~row_errors.refused))) < _FEWEST_UNLABELLED:
        return
    # As the classes really are, and not as they were sampled.
    chances = sample.class_weights[sample.labels] / sample.class_weights.max()
    labelled = sample.take(np.flatnonzero(np.random.default_rng(0).random(len(sample)) < chances))
    opening = f"{share:.0%} of the records have no outcome"
    who = _who(labelled.batch, others)

    cause = _decision_without_outcomes(history) or _higher_risk(history, sample, labelled.batch, others)
    if cause := cause or _screened_on_bought_data(labelled, others):
        found = f"{opening}: {'; '.join(filter(None, [cause, who]))}. A model would understate their risk."
        if history.spec.weight:
            yield Finding(f"{found} It is only as right about them as the reject inference in `weight` is.")
        else:
            yield Finding(
                f"{found} Exploring cannot mend that, as it approves nobody. Keep your own model as the `incumbent`, "
                "which needs no outcomes, or add your reject inference and name its weights in `weight`.",
                misleads=True,
            )
    elif who:
        yield Finding(f"{opening}: {who}. The model knows less about records of that kind.")


def _who(labelled: Encoded, others: Encoded) -> str | None:
    """How the records without outcomes differ most, if at all."""
    codes = np.hstack([labelled.coarse_codes(), others.coarse_codes()])
    shown = np.hstack([labelled.visible(labelled.held), others.visible(others.held)])
    if (index := related_column(np.arange(codes.shape[1]) >= len(labelled), codes, shown)) is None:
        return None
    theirs, rest = (each.values[index, each.visible(each.held)[index]] for each in (others, labelled))
    trait = trait_of(labelled.columns[index], theirs, np.append(theirs, rest))
    return f"their {trait.column} is typically {trait.typical}, against {trait.overall} for everyone"


def _decision_without_outcomes(history: History) -> str | None:
    """In a history that `collect` wrote, the decisions are on record."""
    if PLANNED_DECISION not in history.cells:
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


def _higher_risk(history: History, sample: Sample, labelled: Encoded, others: Encoded) -> str | None:
    """By a linear model, which unlike trees carries a trend on beyond the records that it has seen."""
    fitted = sample.at_most(_FITTED_ROWS)
    scores = NormalScores(fitted.batch, held_only=True)
    model = LogisticRegression(C=0.1, max_iter=200).fit(scores.of(fitted.batch), fitted.labels)

    def risks(batch: Encoded) -> Floats:
        probabilities = model.predict_proba(scores.of(batch)) * fitted.class_weights
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    ours, theirs = risks(labelled), risks(others)
    errors = np.sqrt(ours.var(axis=0) / len(ours) + theirs.var(axis=0) / len(theirs))
    ours, theirs = ours.mean(axis=0), theirs.mean(axis=0)
    is_higher = (logit(theirs) - logit(ours) > np.log(_RISKIER_ODDS)) & (
        theirs - ours > _STANDARD_ERRORS * errors
    )
    is_higher[ours.argmax()] &= (
        len(ours) == 2 and ours.argmax() == 1
    )  # the commonest class is no risk, unless positive
    if not is_higher.any():
        return None
    worst = int(((theirs - ours) * is_higher).argmax())
    return (
        f"a linear model puts their chance of {history.classes.names[worst]!r} at {theirs[worst]:.1%}, against "
        f"{ours[worst]:.1%} for the rest, as when only approved applicants have outcomes"
    )


def _screened_on_bought_data(labelled: Sample, others: Encoded) -> str | None:
    """A good screen leaves too little risk to learn a trend from, but who passed it is easy to learn."""
    ours, labels = labelled.batch.take(slice(_FITTED_ROWS)), labelled.labels[:_FITTED_ROWS]
    priced = [index for index, column in enumerate(ours.columns) if column.product != FREE]
    values, held = (
        np.hstack([ours.values[priced], others.values[priced]]),
        np.hstack([ours.held, others.held]),
    )
    both = Encoded(tuple(ours.columns[i] for i in priced), values, held, held & False, np.ones(held.shape[1]))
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
