"""Points tables that can be read, but would not give the history the scores that their owner means."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from cate_spark.config.operations import Gates, TextFormat
from cate_spark.data.encoder import Encoder
from cate_spark.data.points import is_scored_by_level
from cate_spark.errors import ConfigError, DataError
from cate_spark.readers.points_table import read_points_table
from cate_spark.targets.scorecard.estimator import full_scores
from cate_spark.targets.scorecard.table_checks import check_points_table
from tests.support import history_of

RNG = np.random.default_rng(0)
SIZE = 1000
AGES, RATIOS = RNG.integers(18, 80, SIZE), RNG.random(SIZE).round(3)
INCOMES = RNG.lognormal(10.3, 0.5, SIZE).round()
BUREAU = RNG.choice(["good", "poor"], SIZE)


@pytest.fixture
def scores(tmp_path):
    """Checks a table of the variables `x` and `bureau` against a history, and returns the history's scores."""

    def scores(bins, x, base=500, cutoffs=(520,), bureau=(40, -10), supplied=None, **keys):
        rows = [("basepoints", "", base)] * (base is not None) + [("x", *each) for each in bins.items()]
        rows += [("bureau", *each) for each in zip(("good", "poor"), bureau, strict=True)]
        pd.DataFrame(rows, columns=["variable", "bin", "points"]).to_csv(tmp_path / "p.csv", index=False)
        incumbent = {"scorecard": str(tmp_path / "p.csv"), "max_disagreement": 0}
        columns = {"x": x, "bureau": BUREAU}
        if supplied is not None:
            incumbent["score_column"], columns["score"] = "score", supplied
        labels = [*["decline", "refer"][: len(cutoffs)], "approve"]
        config = {"observed": ["x"], "costs": {"bureau": 1}, "incumbent": incumbent}
        history = history_of(columns, config | {"bands": {"labels": labels, "cutoffs": list(cutoffs)}} | keys)
        encoder = Encoder.fit(history.spec, history.cells)
        check_points_table(history, encoder, Gates())
        return full_scores(encoder, history.encode(encoder)[0]).tolist()

    return scores


def expected(points, base=500):
    return (base + points + np.where(BUREAU == "good", 40, -10)).tolist()


def optbinning(cutoff, low=5, high=30):
    return {f"(-inf, {cutoff})": low, f"[{cutoff}, inf)": high, "Special": 12, "Missing": 12}


def test_rounded_cutoffs_are_refused_where_a_value_could_move(scores):
    for value in (0.405, 0.41, 0.414):
        with pytest.raises(DataError, match=r"cut-offs of 'x' to 2 decimals.*show_digits=8"):
            scores(optbinning("0.41"), np.append(RATIOS[1:].round(1), value))
    with pytest.raises(DataError, match="show_digits"):
        scores(optbinning("26"), AGES)


@pytest.mark.parametrize(
    ("bins", "x", "cutoff"),
    [
        (optbinning("26.50"), AGES, 26.5),
        (optbinning("26.00"), AGES, 26),
        (optbinning("0.41"), np.append(RATIOS[2:].round(1), [0.404, 0.415]), 0.41),
        (optbinning("0.41000000"), RATIOS, 0.41),
        ({"[-inf,0.35)": 5, "[0.35,inf)": 30, "missing": 0}, RATIOS, 0.35),
        ({"(-inf, 0.35)": 5, "[0.35, inf)": 30, "Missing": 0}, RATIOS, 0.35),
    ],
)
def test_cutoffs_that_leave_no_doubt_pass(scores, bins, x, cutoff):
    assert scores(bins, x) == expected(np.where(x < cutoff, 5, 30))


def test_a_score_column_settles_whether_cutoffs_were_rounded(scores):
    as_printed, exact = (expected(np.where(cutoff > RATIOS, 5, 30)) for cutoff in (0.41, 0.4149))
    assert scores(optbinning("0.41"), RATIOS, supplied=as_printed) == as_printed
    for supplied in (exact, [None] * SIZE):
        with pytest.raises(DataError, match="show_digits"):
            scores(optbinning("0.41"), RATIOS, supplied=supplied)
    overridden = [0.0, 0.0, *as_printed[2:]]
    assert scores(optbinning("0.41"), RATIOS, supplied=overridden) == overridden


def test_a_table_that_lacks_its_base_points_is_refused(scores):
    bins = {"[18, 30)": -20, "[30, 90)": 10, "[90, inf)": 600}
    with pytest.raises(DataError, match=r"no row of base points.*one side of the cut-off 520"):
        scores(bins, AGES, base=None)
    with pytest.raises(DataError, match="intercept_based"):
        scores(optbinning("26.50", low=0), AGES, base=None, bureau=(40, 0), cutoffs=[50])
    assert scores(bins, AGES, base=None, cutoffs=[0]) == expected(np.where(AGES < 30, -20, 10), base=0)
    assert set(scores(optbinning("26.50", low=0), AGES, base=0, bureau=(40, 0), cutoffs=[50])) == {
        0,
        30,
        40,
        70,
    }


@pytest.mark.parametrize("cutoffs", [[551], [470], [520, 600]])
def test_a_cutoff_that_no_total_can_cross_is_refused(scores, cutoffs):
    bins = {"<30": -20, ">=30": 10}
    with pytest.raises(ConfigError, match="totals from 470 to 550"):
        scores(bins, AGES, cutoffs=cutoffs)
    assert scores(bins, AGES, cutoffs=[471, 550]) == expected(np.where(AGES < 30, -20, 10))


@pytest.mark.parametrize(("base", "cutoff"), [(None, 2), (None, 1.1), (412, 450)])
def test_relativities_are_refused(scores, base, cutoff):
    with pytest.raises(DataError, match="look like relativities"):
        scores({"<30": 1.45, ">=30": 1}, AGES, base, [cutoff], bureau=(0.85, 1.2))


@pytest.mark.parametrize("points", [(1, 3), (0, 1.5), (-0.4, 1.2), (2.5, 4.5)])
def test_small_points_are_no_relativities(scores, points):
    low, high = points
    found = scores({"<30": low, ">=30": high}, AGES, None, [low + high], bureau=points)
    assert found == pytest.approx(np.where(AGES < 30, low, high) + np.where(BUREAU == "good", low, high))


@pytest.mark.parametrize(
    ("bins", "x"),
    [
        (["[0, 20.000)", "[20.000, 50.000)", "[50.000, inf)"], INCOMES),
        (["[0, 20.000)", "[20.000, inf)"], INCOMES),
        (["<0.3", "[0.3, 0.7)", ">=0.7"], (100 * RATIOS).round()),
        (["<30", "[30, 70)", ">=70"], RATIOS),
        (["<30", "[30, 70)", ">=70"], np.where(RATIOS > 0.995, 900, RATIOS)),
        (["<40", ">=40"], RATIOS),
        (["<24000", "[24000, 48000)", ">=48000"], INCOMES / 12),
    ],
)
def test_bins_in_another_unit_are_refused(scores, bins, x):
    with pytest.raises(DataError, match="bins of 'x' in the points table do not fit"):
        scores({label: 10 * n for n, label in enumerate(bins)}, x)


@pytest.mark.parametrize(
    ("cutoffs", "x"),
    [
        ([18], AGES),
        ([16, 18], AGES),
        ([1_000_000], INCOMES),
        ([1], INCOMES * (RATIOS > 0.3)),
        ([1, 3], AGES * 0),
        ([0], INCOMES),
        ([50, 80], np.where(RATIOS > 0.99, 95, 15 * RATIOS)),  # a fraud score
        ([7, 30], np.where(RATIOS > 0.99, 3, 20 * AGES)),  # an account's age in days
    ],
)
def test_bins_that_few_records_fall_in_pass(scores, cutoffs, x):
    edges = ["-inf", *cutoffs, "inf"]
    bins = {f"[{edges[n]}, {edges[n + 1]})": 10 * n for n in range(len(cutoffs) + 1)}
    assert scores(bins, x) == expected(10 * np.digitize(x, cutoffs))


def test_thousands_are_read_as_the_config_says(scores):
    found = scores({"[0, 20.000)": 0, "[20.000, inf)": 30}, INCOMES, decimal=",")
    assert found == expected(30 * (INCOMES >= 20_000))


def test_typed_ranges_score_numbers_and_leave_a_gap_unscored(scores):
    bins, points = {"<30": 0, "30-49": 10, ">=50": 20}, 10 * np.digitize(AGES, [30, 50])
    assert scores(bins, AGES) == scores(bins, AGES.astype(str)) == expected(points)
    assert np.isnan(scores(bins, np.append(49.5, AGES[1:]))[0])
    with pytest.raises(DataError, match=r"covers 'x'.*49\.5.*leave no gap, like \[30, 50\)"):
        scores(bins, np.where(RATIOS < 0.1, 49.5, AGES))


@pytest.mark.parametrize(
    ("cells", "by_level"), [(["0"] * 9 + ["3+"], True), (["0", "1", "2", "4", "3+"], False), ([0, 5], False)]
)
def test_the_cells_tell_whether_typed_ranges_are_categories(tmp_path, cells, by_level):
    (tmp_path / "p.csv").write_text("variable,bin,points\nx,0,1\nx,1-2,2\nx,3+,3\n")
    [variable] = read_points_table(str(tmp_path / "p.csv"), TextFormat(), {}).variables
    assert is_scored_by_level(variable, pa.array(cells)) == by_level


@pytest.mark.parametrize(
    ("bins", "x", "advice"),
    [
        (["young", "old"], AGES, "read as categories. If they are ranges"),
        (["<30", "<50", "50+"], AGES, "'<30' and '<50' of 'x' overlap"),
        (["None", "1-30", "31+"], AGES, "zero or an empty cell"),
        (["good", "bad"], BUREAU, "'poor'.*Add each category"),
    ],
)
def test_the_table_is_blamed_for_values_that_it_does_not_cover(scores, bins, x, advice):
    with pytest.raises(DataError, match=f"No bin of the points table covers 'x'.*{advice}"):
        scores({label: 10 * n for n, label in enumerate(bins)}, x)


def test_typed_ranges_score_a_column_that_holds_their_text(scores):
    bins, band = {"<30": 0, "30-49": 10, ">=50": 20}, np.digitize(AGES, [30, 50])
    assert scores(bins, np.array(list(bins))[band]) == expected(10 * band)


def test_a_special_row_needs_its_codes_where_the_history_seems_to_have_some(scores):
    bins, ages = optbinning("26.50"), np.where(RATIOS < 0.1, -9, AGES)
    with pytest.raises(DataError, match=r"special_values: \{x: \[-9\]\}"):
        scores(bins, ages)
    by_range = np.where(ages < 26.5, 5, 30)
    assert scores(bins, ages, special_values={"x": [-9]}) == expected(np.where(ages == -9, 12, by_range))
    assert scores(bins, ages, special_values={"x": []}) == expected(by_range)
