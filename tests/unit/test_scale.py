"""A column that changes its unit is a dead feed, and the ordinary changes of a night are not."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from cate_spark.data.column import FREE, Column
from cate_spark.nightly.drift import changes_of_scale
from cate_spark.nightly.scale import count_sizes, scale_factor
from cate_spark.nightly.stats import RunStats
from cate_spark.registry.store import ModelStore
from tests.support import cells_of

GOLDEN = Path(__file__).parents[1] / "golden"
SPECIALS = (-9.0, 999_999.0)
DRAWS = {
    "income": lambda rng, n: rng.lognormal(10.5, 0.6, n).round(),
    "balance": lambda rng, n: (rng.lognormal(6, 1.5, n) * rng.choice([-1, 0, 1], n, p=[0.1, 0.1, 0.8])).round(
        2
    ),
    "percentage": lambda rng, n: rng.uniform(0, 100, n).round(1),
    "score": lambda rng, n: rng.normal(690, 30, n).round(),
    "age": lambda rng, n: rng.integers(18, 80, n) * 1.0,
    "days_ago": lambda rng, n: -rng.uniform(7000, 25_000, n).round(),
    "signal": lambda rng, n: rng.normal(size=n),
    "mostly_zero": lambda rng, n: rng.lognormal(6, 1, n).round() * (rng.random(n) < 0.07),
    "few_amounts": lambda rng, n: rng.choice([1000.0, 2000, 5000, 10_000, 20_000], n),
}


def factor(history, tonight, *parts):
    column = Column.fit("x", FREE, pa.array(history), False, SPECIALS)
    counts = [column.coarse_counts(np.asarray(each, float), len(each)) for each in (tonight, history, *parts)]
    sizes = count_sizes([column], np.array([tonight], float), [len(tonight)])
    return scale_factor(column, sizes, counts[0], np.array(counts[1:]))


@pytest.mark.parametrize("times", [1000, 100, 12, 1 / 12, 1 / 100, 1 / 1000])
@pytest.mark.parametrize("name", DRAWS)
def test_a_new_unit_is_found_with_its_factor(name, times):
    rng = np.random.default_rng(0)
    assert factor(DRAWS[name](rng, 5000), DRAWS[name](rng, 4000) * times) == pytest.approx(times, rel=0.4)


@pytest.mark.parametrize("name", DRAWS)
def test_ordinary_nights_of_any_size_pass(name):
    rng = np.random.default_rng(1)
    history = DRAWS[name](rng, 2000)
    for size in [0, 1, 5, 20, 25, 40, 100, 1000] * 5:
        assert factor(history, DRAWS[name](rng, size) * rng.choice([1, 1.05, 0.95, 2])) is None


def test_special_codes_and_empty_cells_neither_hide_a_new_unit_nor_look_like_one():
    rng = np.random.default_rng(2)

    def with_codes(values, share):
        return np.where(rng.random(len(values)) < share, rng.choice([*SPECIALS, np.nan], len(values)), values)

    history = with_codes(DRAWS["income"](rng, 3000), 0.2)
    assert factor(history, with_codes(DRAWS["income"](rng, 1000), 0.95)) is None
    assert factor(history, with_codes(DRAWS["income"](rng, 1000) * 100, 0.8)) == pytest.approx(100, rel=0.2)


@pytest.mark.parametrize(
    ("history", "tonight"),
    [
        (range(1, 13), [1]),
        (range(6, 13), [12, 1]),
        (range(1, 4), [12]),
        (range(1, 32), [1, 2, 3]),
        (range(200, 366), range(1, 8)),
        (range(1, 32), range(340, 366)),
        (range(2015, 2026), [2026]),
        (range(202401, 202413), [202501]),
        (range(1000, 30_000, 500), [100]),
    ],
)
def test_new_months_days_and_years_and_a_batch_of_one_value_pass(history, tonight):
    rng = np.random.default_rng(3)
    assert factor(rng.choice(history, 3000), rng.choice(tonight, 500)) is None


def test_more_or_fewer_zeros_pass():
    rng = np.random.default_rng(4)
    for before, after in [(0.05, 1), (1, 0.05), (0.05, 0), (0.5, 0.9)]:
        draws = (DRAWS["income"](rng, 2000) * (rng.random(2000) < share) for share in (before, after))
        assert factor(*draws) is None


@pytest.mark.parametrize("name", DRAWS)
def test_a_night_of_the_buyers_at_either_end_of_history_passes_unless_its_unit_is_new(name):
    rng = np.random.default_rng(5)
    history, everyone = np.sort(DRAWS[name](rng, 5000)), np.sort(DRAWS[name](rng, 5000))
    for buyers in (slice(250), slice(2400, 2700), slice(-250, None)):
        assert factor(history, everyone[buyers], history[buyers]) is None
    assert factor(history, everyone[-250:] * 1000, history[-250:])


@pytest.mark.parametrize("release", ["format-1", "format-2"])
@pytest.mark.parametrize("name", ["income", "signal1"])
def test_released_models_know_their_scale(release, name):
    bundle = ModelStore(GOLDEN / release / "models/waterfall").open().bundle()
    records = pd.concat([pd.read_parquet(GOLDEN / release / "records.parquet")] * 3, ignore_index=True)

    def changes(frame):
        batch, stats = bundle.model.encoder.encode(cells_of(frame))[0], RunStats()
        stats.bins.update(dict(enumerate(batch.histogram().tolist())))
        stats.sizes = count_sizes(batch.columns, batch.values, [len(batch)] * len(batch.columns))
        return list(changes_of_scale(RunStats.from_lists(stats.to_lists()), bundle.model, bundle.card))

    assert changes(records) == []
    assert changes(records.assign(**{name: records[name] * 1000})) == [name]
