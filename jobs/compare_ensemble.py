"""Compare the ensemble with its base selectors, a plain vote and all columns, on rows that none of them saw.

python jobs/compare_ensemble.py colon.parquet Y prostate_ge.parquet Y
"""

from __future__ import annotations

import argparse
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from cate_spark.selection.ensemble.accuracy import accuracy, auc
from cate_spark.selection.ensemble.transformer import GreedyEnsembleSelector


def read(path: Path, label: str) -> tuple[pd.DataFrame, np.ndarray]:
    table = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)
    labels = pd.factorize(table.pop(label), sort=True)[0]
    return pd.get_dummies(table).astype(float), labels


def selections(
    table: pd.DataFrame, labels: np.ndarray, presets: Sequence[str], seed: int
) -> Iterator[tuple[str, list[str], dict[str, float]]]:
    """Each method's name, columns and timing. The rivals come from the first preset's final vote."""
    selectors = [GreedyEnsembleSelector(preset=preset, random_state=seed) for preset in presets]
    for selector in selectors:
        wall, cpu = time.perf_counter(), time.process_time()
        selector.fit(table, labels)
        timing = {"CPU s": time.process_time() - cpu, "Wall s": time.perf_counter() - wall}
        yield f"ensemble, {selector.preset}", selector.findings_["kept"], timing
    subsets = {name: found["columns"] for name, found in selectors[0].findings_["base_selectors"].items()}
    for name, columns in subsets.items():
        yield name, columns, {}
    votes = Counter(column for columns in subsets.values() for column in columns)
    yield "plain vote", [column for column, count in votes.items() if count > len(subsets) / 2], {}
    yield "all columns", list(table), {}


def quality(table: pd.DataFrame, labels: np.ndarray, train: np.ndarray, test: np.ndarray) -> dict[str, float]:
    """The mean over a linear model and a forest, both fitted to the training rows."""
    scores = []
    for classifier in (
        LogisticRegression(max_iter=1000),
        RandomForestClassifier(min_samples_leaf=3, random_state=0),
    ):
        model = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler(), classifier)
        probabilities = model.fit(table.iloc[train], labels[train]).predict_proba(table.iloc[test])
        scores.append(
            {"Accuracy": accuracy(labels[test], probabilities), "AUC": auc(labels[test], probabilities)}
        )
    return dict(pd.DataFrame(scores).mean())


def compare(
    table: pd.DataFrame, labels: np.ndarray, presets: Sequence[str], folds: int, repeats: int
) -> pd.DataFrame:
    splits = RepeatedStratifiedKFold(n_splits=folds, n_repeats=repeats, random_state=0).split(table, labels)
    by_method = pd.DataFrame(
        {"Method": name, "Columns": len(columns), **quality(table[columns], labels, train, test), **timing}
        for seed, (train, test) in enumerate(splits)
        for name, columns, timing in selections(table.iloc[train], labels[train], presets, seed)
    ).groupby("Method", sort=False)
    summary = by_method.mean()
    summary.insert(3, "SD of AUC", by_method["AUC"].std())
    return summary


def markdown(summary: pd.DataFrame) -> str:
    digits = {"Columns": 0, "CPU s": 1, "Wall s": 1}
    rows = [["Method", *summary], ["---"] * (1 + summary.shape[1])]
    for method, row in summary.iterrows():
        rows.append(
            [
                method,
                *(
                    "" if np.isnan(value) else f"{value:.{digits.get(name, 3)}f}"
                    for name, value in row.items()
                ),
            ]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tables", nargs="+", metavar="TABLE LABEL", help="a Parquet or CSV file, then its label"
    )
    parser.add_argument(
        "--published", action="store_true", help="also run the published preset, which is slow"
    )
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    if len(arguments.tables) % 2:
        parser.error("each table needs the name of its label after it")
    presets = ["default", "published"] if arguments.published else ["default"]
    for path, label in zip(map(Path, arguments.tables[::2]), arguments.tables[1::2], strict=True):
        table, labels = read(path, label)
        print(f"\n{path.stem}: {len(table):,} rows × {table.shape[1]:,} columns\n")
        print(markdown(compare(table, labels, presets, arguments.folds, arguments.repeats)), flush=True)


if __name__ == "__main__":
    main()
