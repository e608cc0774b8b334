"""How much worth a waterfall keeps when old rules have hidden most of its history, and how true its card is.

python jobs/selective_history.py taiwan.yaml heloc.yaml    # each config has a Parquet file of its name beside it
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from cate_spark.arrays import Flags, Floats, logit
from cate_spark.config.operations import Gates, TextFormat
from cate_spark.config.sections import Budget, Method
from cate_spark.config.spec import EXPLORED, PLANNED_PRODUCTS, Spec
from cate_spark.config_file.config import load_config
from cate_spark.data.encoder import EncodedBatch, Encoder
from cate_spark.data.label import Classes
from cate_spark.data.normal_scores import NormalScores
from cate_spark.data.prices import Prices
from cate_spark.model.card import ModelBundle
from cate_spark.model.decide import simulate
from cate_spark.model.model import Model
from cate_spark.model.target import objective_for
from cate_spark.spark.history import read_history
from cate_spark.spark.session import spark_session
from cate_spark.spark.tables import open_table
from cate_spark.training import pipeline

Train = Callable[[pd.DataFrame, Spec], ModelBundle]

_BILL_SHARE = 0.3  # the average budget
_CHOSEN = 0.3  # the share of the records for which an old rule buys its dear products
_FULL, _EXPLORED_ALONE = "full history", "explored alone"


def old_rules(spec: Spec, frame: pd.DataFrame) -> dict[str, Flags]:
    """[product, record]: what each of three rules would have bought."""
    cells = _cells(frame)
    batch, labels = Encoder.fit(spec, cells).encode(cells, history=True)[0], _labels(spec, frame)
    by_price = np.argsort([product.price for product in spec.products], kind="stable")

    def risk(products: np.ndarray) -> Floats:
        shown = batch.holding(np.isin(np.arange(len(by_price)), products)[:, None])
        points = NormalScores(shown).of(shown)
        return LogisticRegression(C=0.1, max_iter=500).fit(points, labels).decision_function(points)

    def buying(first: np.ndarray, rank: Floats) -> Flags:
        return np.isin(np.arange(len(by_price)), first)[:, None] | (rank <= np.quantile(rank, _CHOSEN))

    nothing, cheapest, cheap_half = by_price[:0], by_price[:1], by_price[: len(by_price) // 2]
    return {
        "riskiest": buying(nothing, -risk(nothing)),
        "borderline": buying(cheapest, np.abs(risk(cheapest) - logit(np.array(spec.cutoff)))),
        "safest": buying(cheap_half, risk(cheap_half)),
    }


def hidden(spec: Spec, frame: pd.DataFrame, planned: Flags, explored: Flags) -> pd.DataFrame:
    """As `collect` would write it."""
    names = np.array([product.name for product in spec.products])
    frame = frame.assign(
        **{EXPLORED: explored, PLANNED_PRODUCTS: [",".join(names[row]) for row in planned.T]}
    )
    for product, held in zip(spec.products, planned | explored, strict=True):
        frame[list(product.columns)] = frame[list(product.columns)].where(
            pd.Series(held, frame.index), axis=0
        )
        frame[f"{product.name}_status"] = np.where(held, "hit", "")
    return frame


def compare(path: Path, train: Train, split: int, share: float) -> Iterator[dict[str, object]]:
    table = pd.read_parquet(path.with_suffix(".parquet"))
    spec = load_config(str(path)).spec().resolve(table.columns)
    average = round(_BILL_SHARE * Prices.of(spec).cost(range(len(spec.products))))
    spec = replace(spec, selector=Method("waterfall"), rounds=2, budget=Budget(average=average))
    history, test = train_test_split(table, test_size=0.3, random_state=split, stratify=_labels(spec, table))
    labels = _labels(spec, test)

    def loss(model: Model, outputs: Callable[[EncodedBatch], Floats]) -> float:
        batch = model.encoder.encode(_cells(test), history=True)[0]
        return float((objective_for(model.spec).losses(outputs(batch), labels) * batch.exposure).mean())

    def row(rule: str, bundle: ModelBundle) -> dict[str, object]:
        tested = loss(bundle.model, lambda batch: simulate(bundle.model, batch).outputs)
        on_card = bundle.card.quality["policy"].decision_loss or np.nan
        losses = {"nothing": nothing, "everything": everything, "test": tested, "card": on_card}
        return {"portfolio": path.stem, "history": rule, **losses}

    full = train(history, spec)
    everything = loss(full.model, lambda batch: full.model.classifier.logits(batch, batch.held))
    nothing = loss(full.model, lambda batch: full.model.classifier.logits(batch, ~batch.held))
    yield row(_FULL, full)
    rng = np.random.default_rng(split)
    yield row(_EXPLORED_ALONE, train(history[rng.random(len(history)) < share], spec))
    for rule, planned in old_rules(spec, history).items():
        frame = hidden(spec, history, planned, rng.random(len(history)) < share)
        yield row(rule, train(frame, replace(spec, random_sample=EXPLORED)))


def summarise(rows: list[dict[str, object]]) -> None:
    """Losses are averaged over the splits first. A worth kept above 1 is mostly noise, and counts as 1."""
    losses = pd.DataFrame(rows).groupby(["portfolio", "history"], sort=False).mean()
    kept = (losses["nothing"] - losses["test"]) / (losses["nothing"] - losses["everything"])
    for name, figures in {
        "worth kept": kept.clip(upper=1),
        "card / test": losses["card"] / losses["test"],
    }.items():
        table = figures.unstack(sort=False)
        table["three rules"] = table.drop(columns=[_FULL, _EXPLORED_ALONE]).mean(axis=1)
        table.loc["mean"] = table.mean()
        print(f"\n{name}\n{table.round(3).to_string()}")


def _cells(frame: pd.DataFrame) -> dict[str, pa.Array]:
    return {name: pa.array(frame[name].to_numpy(), from_pandas=True) for name in frame}


def _labels(spec: Spec, frame: pd.DataFrame) -> np.ndarray:
    cells = _cells(frame[[spec.label]])[spec.label or ""]
    return Classes.fit(spec, cells.unique()).read(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("configs", nargs="+", type=Path, help="each needs `decision`")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--explore", type=float, default=0.05, help="the share that got everything")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, spark_session() as spark:

        def train(frame: pd.DataFrame, spec: Spec) -> ModelBundle:
            with tempfile.NamedTemporaryFile(suffix=".parquet", dir=scratch) as file:
                frame.to_parquet(file.name, index=False)
                source = open_table(spark, file.name, spec.named_columns, TextFormat())
                return pipeline.train(read_history(source, spec), Gates())

        runs = [(path, split) for path in arguments.configs for split in range(arguments.splits)]
        summarise([row for path, split in runs for row in compare(path, train, split, arguments.explore)])


if __name__ == "__main__":
    main()
