"""The guess at which of a label's values is the one to predict, and the AUC with which one column predicts it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Codes, Floats, Ints
from cate_spark.cli.drafting.naming import words
from cate_spark.data.cells import to_levels
from cate_spark.data.label import (
    MAX_CLASSES,
    UNLABELLED,
    advice_on_counts,
    label_spellings,
    looks_like_counts,
)
from cate_spark.errors import DataError, listing

_EVENTS = {
    "bad", "default", "defaulted", "delinquent", "charged", "fraud", "claim", "yes", "y", "t", "positive",
}  # fmt: skip
_NEGATIONS = {"no", "non", "none", "not"}
_FEWEST_OF_A_CLASS = 10  # the records that a class needs to be included in a column's mean AUC


@dataclass(frozen=True, eq=False)
class LabelGuess:
    """A guess at how to read a label column, for the config file that is generated for the user to edit."""

    name: str
    positive: tuple[str, ...]  # the values to predict; empty if each value is a class of its own
    needs_kind: bool  # whether the config needs `kind: classes`, as the classes could be mistaken for counts
    reason: str  # the sentences that tell the user what it holds, and how `positive` was chosen
    is_guess: bool  # whether it holds anything but 0 and 1, so that the user should check it
    classes: Ints  # each record's class, or UNLABELLED; with `positive`, 1 stands for any of those values

    @property
    def class_count(self) -> int:
        return max(2, int(self.classes.max()) + 1)

    def auc(self, bins: Codes) -> float:
        """Returns a binned column's one-vs-rest AUC, by two-fold cross-validation, or 0.5 if records are too few."""
        labelled = self.classes != UNLABELLED
        classes, half = self.classes[labelled], np.arange(labelled.sum()) % 2
        shape = 2, self.class_count, int(bins.max()) + 1
        cells = np.ravel_multi_index((half, classes, bins[labelled]), shape)
        tables = np.bincount(cells, minlength=np.prod(shape)).reshape(shape)
        judged = np.flatnonzero(tables.sum(axis=2).min(axis=0) >= _FEWEST_OF_A_CLASS / 2).tolist()
        if len(judged) < 2:
            return 0.5
        aucs = [_held_out_auc(learnt, tested, c) for learnt, tested in (tables, tables[::-1]) for c in judged]
        return float(np.mean(aucs))


def read_label(name: str, cells: pa.Array, is_whole_table: bool) -> LabelGuess:
    """Returns the guess for this label column. Raises DataError if it has too many classes, or too few."""
    found = to_levels(cells)
    spellings = label_spellings(cells)
    keys = sorted(spellings)
    if len(keys) > MAX_CLASSES:
        raise DataError(
            f"The label {name!r} has {len(keys):,} values, such as {listing(spellings.values(), 3)}, and the limit "
            f"is {MAX_CLASSES} classes. Give --label a column of outcomes, such as 0 and 1.{advice_on_counts(keys)}"
        )
    if len(keys) < 2 and is_whole_table:
        holds = listing(spellings.values()) or "nothing"
        raise DataError(f"The label {name!r} needs two classes or more. It holds {holds}.")
    numbers = [keys.index(key) if key in spellings else UNLABELLED for key in found.keys]
    classes = np.array([*numbers, UNLABELLED])[found.indices]
    sizes = Counter({key: int((classes == number).sum()) for number, key in enumerate(keys)})
    mix = ", ".join(f"{spellings[key]!r} ({size / sizes.total():.1%})" for key, size in sizes.most_common())
    positive, why = _guess_positive(sizes, is_whole_table)
    if positive:
        classes = np.where(classes == UNLABELLED, UNLABELLED, np.isin(keys, positive)[classes])
    return LabelGuess(
        name,
        positive=tuple(spellings.get(key, key) for key in positive),
        needs_kind=not positive and bool(advice_on_counts(keys)),
        reason=f"It holds {mix or 'nothing'}. {why}",
        is_guess=set(keys) != {"0", "1"},
        classes=classes,
    )


def _guess_positive(sizes: Counter[str], is_whole_table: bool) -> tuple[list[str], str]:
    """Returns the positive values, if any can be chosen, and a sentence on why. `sizes` counts each value."""
    if len(sizes) < 2:
        return [], "Later rows must hold the other classes. Unless they are 0 and 1, set label.positive."
    if looks_like_counts(sizes):
        unseen = [] if is_whole_table else map(str, range(1, MAX_CLASSES + 1))  # later rows may hold those
        above_zero = sorted({*sizes, *unseen} - {"0"}, key=lambda key: (int(key.removesuffix("+")), key))
        return above_zero, (
            "It looks like a count, so `positive` is every value above 0, to predict the chance of one or more. "
            "If its values are classes with no order, put `kind: classes` in place of `positive`."
        )
    if len(sizes) > 2:
        advice = advice_on_counts(sizes) or " For two classes, list the adverse values under label.positive."
        return [], f"Each is a class of its own.{advice}"
    if set(sizes) in ({"0", "1"}, {"-1", "1"}):
        return ["1"], "By convention, `positive` is the 1."
    events = [key for key in sizes if _EVENTS & set(words(key)) and not _NEGATIONS & set(words(key))]
    events = events or [key for key in sizes if "none" in sizes and key != "none"]
    if len(events) == 1:
        return events, "`positive` is guessed from its wording."
    return [min(reversed(sizes), key=sizes.__getitem__)], "`positive` is guessed to be the rarer one."


def _held_out_auc(learnt: Ints, tested: Ints, target: int) -> float:
    """Returns class `target`'s AUC on `tested`, with bins ranked by its rate in `learnt`. Both count [class, bin]."""
    prior = learnt[target].sum() / learnt.sum()
    rates: Floats = (learnt[target] + prior) / (learnt.sum(axis=0) + 1)
    ranks = np.unique(rates, return_inverse=True)[1]
    hits, others = np.bincount(ranks, tested[target]), np.bincount(ranks, tested.sum(axis=0) - tested[target])
    return float(hits @ (others.cumsum() - others / 2) / (hits.sum() * others.sum()))
