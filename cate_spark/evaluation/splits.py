"""The splits of a history (the table of past records) into training and test records, either at random or by date.

Each side of a split is a filter and not a list, so that Spark's workers can apply it to rows outside the sample. A
filter reads a row's cells and its draw: a hash of the row, which the rows of one id share.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints, scramble
from cate_spark.config.operations import Gates
from cate_spark.data.cells import guess_kind, to_days, to_numbers
from cate_spark.data.encoder import Cells
from cate_spark.data.history import History, RowFilter
from cate_spark.data.label import read_labels
from cate_spark.errors import DataError
from cate_spark.evaluation.experiment import Experiment


@dataclass(frozen=True)
class Split:
    """The filters that pick one split's training records and its test records."""

    trains: RowFilter
    tests: RowFilter


@dataclass(frozen=True)
class Splitting:
    """All the splits of an evaluation, with a sentence that describes them."""

    splits: tuple[Split, ...]
    description: str


def split_history(history: History, gates: Gates, experiment: Experiment) -> Splitting:
    """Returns splits by date if the experiment names a date column, and otherwise random ones."""
    if experiment.date_column:
        return out_of_time(history, experiment.date_column, experiment.splits, experiment.test_share, gates)
    return stratified(history, experiment.splits, experiment.test_share)


def stratified(history: History, count: int, test_share: float) -> Splitting:
    """Returns `count` random splits, each of which holds out `test_share` of every class."""
    splits = tuple(_stratified(history, number, test_share) for number in range(count))
    _check_classes(history, splits, "Change --test-share, or give more history.")
    kind = "stratified" if len(history.classes) > 1 else "random"
    what = f"One {kind} split" if count == 1 else f"{count} {kind} splits, each"
    return Splitting(splits, f"{what} with {test_share:.0%} of the records held out for testing.")


def out_of_time(history: History, column: str, count: int, test_share: float, gates: Gates) -> Splitting:
    """Returns splits that test the latest records in `count` periods, each after training on all before it."""
    is_date = guess_kind(history.cells[column]) != "number"  # 2019 and 20240131 sort as they are

    def times(cells: Cells) -> Floats:
        return (to_days if is_date else to_numbers)(cells[column])[0]

    def period(start: float, end: float) -> Split:
        # An id with both training and test rows keeps only one of the two sets, chosen at random.
        in_period = (sampled >= start) & (sampled < end)
        shared = np.intersect1d(history.draws[sampled < start], history.draws[in_period])
        is_tested = scramble(shared, 0) < 0.5
        tested, trained = shared[is_tested], shared[~is_tested]
        return Split(
            trains=lambda cells, draws: (times(cells) < start) & ~np.isin(draws, tested),
            tests=lambda cells, draws: (
                ((time := times(cells)) >= start) & (time < end) & ~np.isin(draws, trained)
            ),
        )

    sampled, weights = times(history.cells), history.class_weights[history.labels]
    dated = ~np.isnan(sampled)
    undated_share = weights[~dated].sum() / weights.sum()
    if not dated.any() or undated_share > gates.max_reject_share:
        example = history.cells[column][int(dated.argmin())].as_py()
        raise DataError(
            f"--out-of-time: {undated_share:.1%} of {column!r} is empty or not a date, "
            f"such as {example!r:.40}; gates.max_reject_share is {gates.max_reject_share:g}. "
            "Write dates as 2024-01-31, or raise the gate."
        )
    starts = _period_starts(sampled[dated], weights[dated], count, test_share)
    if len(starts) < count:
        raise DataError(
            f"--out-of-time: {column!r} has too few distinct dates for {count} test "
            f"period{'s' * (count > 1)}. Lower --splits, or raise --test-share."
        )
    splits = tuple(map(period, starts, [*starts[1:], np.inf]))
    _check_classes(history, splits, "Change --test-share or --splits, or leave out --out-of-time.")

    first = np.datetime64(int(np.floor(starts[0])), "D") if is_date else f"{starts[0]:.15g}"
    how = "after training on the earlier ones"
    if count > 1:
        how = f"in {count} periods, each after training on all before it"
    description = f"Out of time: records whose {column} is {first} or later were tested {how}."
    if not dated.all():
        description += f" The {undated_share:.2%} with no date were left out."
    if len(np.unique(history.draws)) < len(history.draws):
        description += " An id with rows on both sides of a split kept those of one side, at random."
    return Splitting(splits, description)


def _stratified(history: History, number: int, test_share: float) -> Split:
    """Returns one random split, which tests a record if its random number is below its class's threshold.

    Each threshold is that class's `test_share` quantile in the sample. An id with several classes uses `test_share`.
    """
    spec, classes = history.spec, history.classes  # workers get these, and not the history
    uniform = scramble(history.draws, number)
    thresholds = np.zeros(len(classes))
    for index in range(len(classes)):
        own = np.unique(uniform[history.labels == index])
        thresholds[index] = own[min(max(round(test_share * len(own)), 1), len(own) - 1)]
    by_class = [np.unique(history.draws[history.labels == index]) for index in range(len(classes))]
    ids, class_counts = np.unique(np.concatenate(by_class), return_counts=True)
    mixed = ids[class_counts > 1]

    def tests(cells: Cells, draws: Ints) -> Flags:
        of_class = thresholds[read_labels(spec, classes, cells, len(draws))]
        return scramble(draws, number) < np.where(np.isin(draws, mixed), test_share, of_class)

    return Split(lambda cells, draws: ~tests(cells, draws), tests)


def _period_starts(times: Floats, weights: Floats, count: int, test_share: float) -> list[float]:
    """Returns each test period's start time. Periods have near-equal total weight, and no date is split."""
    dates, date_of = np.unique(times, return_inverse=True)
    share_before = np.cumsum(np.bincount(date_of, weights))[:-1] / weights.sum()
    wanted = 1 - test_share * np.arange(count, 0, -1) / count
    if not len(share_before):
        return []
    return sorted({float(dates[1 + np.abs(share_before - share).argmin()]) for share in wanted})


def _check_classes(history: History, splits: tuple[Split, ...], fix: str) -> None:
    """Raises a DataError if a split's training rows lack a class, or its test rows have fewer than two classes."""
    label = history.spec.label
    for split in splits if len(history.classes) > 1 else ():
        trained = np.unique(history.labels[split.trains(history.cells, history.draws)])
        if len(trained) < len(history.classes):
            raise DataError(f"A split has no training record of one class of {label!r}. {fix}")
        if len(np.unique(history.labels[split.tests(history.cells, history.draws)])) < 2:
            raise DataError(f"A split's test records hold fewer than two classes of {label!r}. {fix}")
