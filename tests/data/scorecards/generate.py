"""Writes the files beside it: each library's points table, and its own scores of generated records.

    python generate.py scorecardpy    # scorecardpy 0.1.9.7, with pandas 2.1
    python generate.py optbinning     # OptBinning 1.0.0, with pandas 3.1
    python generate.py toad           # toad 0.1.7

All need openpyxl and pyarrow. The tests read the files, and never run this.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

HERE = Path(__file__).parent
JOBS = [
    *("nurse", "owner's agent", "clerk, senior", 'so-called "temp"', "self employed", "NA", "none"),
    *("21 to 25", "long-distance lorry driver", "primary school teacher", "civil servant (retired)"),
]


def applicants(rows=6000):
    rng = np.random.default_rng(0)
    job, region = rng.integers(len(JOBS), size=rows), rng.integers(1, 7, rows)
    age, enquiries = rng.integers(18, 75, rows).astype(float), rng.poisson(3, rows).astype(float)
    ratio = rng.random(rows).round(3)
    enquiries = np.where(rng.random(rows) < 0.2, rng.choice([-9, -8, -7], rows), enquiries)
    risk = (40 - age) / 25 + 0.15 * np.abs(enquiries) + 2 * ratio + (job > 2) + 0.2 * region - 4
    table = pd.DataFrame({"age": age, "enquiries": enquiries, "ratio": ratio, "job": np.array(JOBS)[job]})
    for name in ("age", "enquiries", "job"):
        empty = rng.random(rows) < 0.08
        table[name], risk = table[name].mask(empty), risk + 0.6 * empty
    return table.assign(region=region), (rng.random(rows) < 1 / (1 + np.exp(-risk))).astype(int)


def on_cutoffs(table, cutoffs):
    records = table.head(200).copy()
    for name, values in cutoffs.items():
        records.loc[: len(values) - 1, name] = list(values)
    return records


def with_scorecardpy():
    import scorecardpy as sc

    table, bad = applicants()
    table["region"] = table["region"].astype(str)
    # scorecard_ply finds special codes only in a column of integers
    table["enquiries"] = table["enquiries"].fillna(-9).astype(int)
    data = table.assign(bad=bad)
    bins = sc.woebin(
        data,
        "bad",
        breaks_list={"age": ["26%,%missing", 35, 50]},
        special_values={"enquiries": [-7, -8, -9]},
        no_cores=1,
    )
    woe = sc.woebin_ply(data, bins, no_cores=1).drop(columns="bad")
    card = sc.scorecard(bins, LogisticRegression().fit(woe, bad), woe.columns)
    points = pd.concat(card.values())
    points.to_csv(HERE / "scorecardpy-points.csv", index=False)
    pd.concat(card).to_excel(HERE / "scorecardpy-points.xlsx")
    lows = points.assign(low=points["bin"].str.extract(r"^\[([0-9.]+),")[0].astype(float)).dropna()
    records = on_cutoffs(table, dict(list(lows.groupby("variable")["low"]))).astype({"enquiries": int})
    records["score"] = sc.scorecard_ply(records, card)["score"]
    records.to_parquet(HERE / "scorecardpy-records.parquet", index=False)


def with_optbinning(name, codes, pandas_text, style, **options):
    from optbinning import BinningProcess, Scorecard

    pd.set_option("future.infer_string", pandas_text)  # else groups are NumPy arrays, as before pandas 3
    table, bad = applicants()
    process = BinningProcess(
        list(table),
        categorical_variables=["region"],
        max_n_bins=4,
        binning_fit_params={
            "enquiries": {"special_codes": codes},
            "ratio": {"split_digits": 2},
            "job": {"max_n_bins": 2},
        },
    )
    scaling = {"pdo": 20, "odds": 20, "scorecard_points": 600}
    card = Scorecard(process, LogisticRegression(), "pdo_odds", scaling, **options)
    card.fit(table, bad, metric_special="empirical", metric_missing="empirical")
    points = card.table(style).reset_index(drop=True)
    if card.intercept_based:  # the library leaves it out of its table
        points.loc[len(points), ["Variable", "Points"]] = "intercept", np.ravel(card.intercept_)[0]
    points.to_csv(HERE / f"{name}-points.csv")
    points.set_index(["Variable", points.index]).to_excel(HERE / f"{name}-points.xlsx")
    binned = card.binning_process_.get_binned_variable
    records = on_cutoffs(table, {column: binned(column).splits for column in ("age", "enquiries", "ratio")})
    records["score"] = card.score(records)
    records.to_parquet(HERE / f"{name}-records.parquet", index=False)
    listed = list(codes.values()) if isinstance(codes, dict) else codes
    (HERE / f"{name}-special_values.json").write_text(json.dumps({"enquiries": listed}) + "\n")


def with_toad():
    import toad

    table, bad = applicants()
    table["job"] = table["job"].replace(
        "clerk, senior", "clerk"
    )  # toad's export cannot hold a comma in a level
    table["region"] = table["region"].astype(str)
    combiner = toad.transform.Combiner().fit(table, bad, method="dt", n_bins=4, empty_separate=True)
    transformer = toad.transform.WOETransformer()
    woe = transformer.fit_transform(combiner.transform(table), bad)
    card = toad.ScoreCard(combiner=combiner, transer=transformer).fit(woe, bad)
    card.export(to_csv=HERE / "toad-points.csv", decimal=10)
    cutoffs = {name: combiner[name][~np.isnan(combiner[name])] for name in ("age", "enquiries", "ratio")}
    records = on_cutoffs(table, cutoffs)
    records["score"] = card.predict(records)
    records.to_parquet(HERE / "toad-records.parquet", index=False)


if __name__ == "__main__":
    if sys.argv[1] == "scorecardpy":
        with_scorecardpy()
    elif sys.argv[1] == "toad":
        with_toad()
    else:
        named = {"no file": -9, "no trades": -8, "too old": -7}
        with_optbinning("optbinning", [-9, -8, -7], False, "summary")
        with_optbinning("optbinning_named", named, True, "detailed", intercept_based=True, rounding=True)
