"""Values that are easy to misread, through `train` and `score`, in each form that a night may come in."""

import json

import numpy as np
import pandas as pd
import pytest

import cate_spark
from tests.spark.nights import Nights, save, store
from tests.support import PLANTED, bundle_of, planted, state_of

AMOUNT = "amount ${usd}"
CONFIG = {
    **{"id": "id", "label": "y", "observed": ["damage", "code", "version", "opened", AMOUNT]},
    **{"products": {"bureau": {"price": 1, "columns": ["score", "grade"]}}, "exact_text": ["code"]},
    **{"special_values": {AMOUNT: [-999.99]}, "clusters": 1, "classifier": "logistic"},
}


@pytest.fixture
def history():
    rng, size = np.random.default_rng(0), 600
    records = pd.DataFrame(
        {
            "id": [f"r{number:03}" for number in range(size)],
            "damage": rng.choice(["None", 'a 5" dent, deep', "Minor", None], size),
            "code": rng.choice(["250.1", "250.10", "042", "42"], size),
            "version": rng.choice(["2.1", "beta", "old"], size),
            "opened": pd.to_datetime(rng.choice(["2023-04-03", "2023-03-04"], size)),
            AMOUNT: rng.choice([-999.99, 0.5, 2.085, 30.25], size),
            "score": rng.normal(size=size).round(2),
            "grade": rng.choice(["a", "b"], size),
        }
    )
    risk = (
        (records.code == "250.10") + 1.0 * (records.damage == "None") + (records[AMOUNT] < 0) + records.score
    )
    return records.assign(y=(3 * risk - 2 + rng.logistic(size=size) > 0) * 1)


def test_every_form_of_a_night_gives_the_same_result(spark, cate, tmp_path, history):
    def european(frame, name):
        frame.to_csv(tmp_path / name, sep=";", decimal=",", date_format="%d/%m/%Y", index=False)
        return tmp_path / name

    (tmp_path / "config.yaml").write_text(json.dumps(CONFIG | {"date_format": "DD/MM/YYYY"}))
    nights = Nights(cate, tmp_path / "model", tmp_path)
    cate(
        "train",
        "--config",
        tmp_path / "config.yaml",
        "--history",
        european(history, "history.csv"),
        "--model",
        nights.model,
    )

    # So few of version's cells are words that only the model knows it for a category.
    tonight = history.drop(columns=["y", "score", "grade"]).query("version == '2.1'")
    model = cate_spark.load(nights.model, config=tmp_path / "config.yaml")
    expected = model.predict(tonight).set_index("id").probability
    assert (
        expected[(tonight.code == "250.10").values].mean()
        > expected[(tonight.code == "250.1").values].mean() + 0.1
    )
    required = set(
        tonight.id[(tonight.code == "042") & (tonight.opened > "2023-04-01") & (tonight[AMOUNT] > 1)]
    )
    assert required

    typed = save(tonight.astype({AMOUNT: "float32"}).assign(opened=tonight.opened.dt.date), tmp_path)
    spark.read.parquet(str(typed)).write.csv(str(tmp_path / "by spark"), header=True)
    unbought = european(tonight.assign(score="NULL", grade="NA"), "tonight.csv")
    rule = f"\"code = '042' AND opened > '2023-04-01' AND `{AMOUNT}` > 1\""
    settings = [f"rules.bureau.{kind}={rule}" for kind in ("eligible", "required")]
    for incoming, setting in (
        (typed, "encoding=utf-8"),
        (unbought, "date_format=DD/MM/YYYY"),
        (tmp_path / "by spark", "escape=\\"),
    ):
        run = nights.score(incoming, setting, *settings, flags=["--dry-run"])
        assert run.predictions.set_index("id").probability.to_dict() == pytest.approx(expected.to_dict())
        assert set(run.orders.id) == required
    assert model.predict(unbought).probability.tolist() == expected.tolist()

    assert "`date_format: " in nights.score(unbought, expect=3).printed
    assert "`escape: " in nights.score(tmp_path / "by spark", expect=3).printed
    assert (
        "needs a column 'consent'" in nights.score(typed, "rules.bureau.eligible=consent", expect=3).printed
    )


def test_a_duration_scores_alike_in_every_unit_and_entry_point(spark, cate, tmp_path):
    def with_age(frame, unit):
        return frame.assign(age=pd.to_timedelta(frame.age, "D").astype(f"timedelta64[{unit}]"))

    config = PLANTED | {"observed": ["age"], "costs": {"signal0": 1}, "clusters": 1}
    history = planted(400).assign(y=lambda frame: frame.y | (frame.age > 50))
    nights = Nights(
        cate, store(bundle_of(state_of(with_age(history, "ns"), config)), tmp_path / "m"), tmp_path
    )
    model, in_days = cate_spark.load(nights.model), planted(30, seed=1)[["id", "age"]]
    expected = model.predict(in_days).set_index("id").probability.to_dict()
    assert np.ptp(list(expected.values())) > 0.3

    frame = spark.createDataFrame(with_age(in_days, "us"))
    frame.write.parquet(str(tmp_path / "by spark"))
    frame.createOrReplaceTempView("with_durations")
    in_seconds = save(with_age(in_days, "s"), tmp_path)
    results = [
        *map(model.predict, [with_age(in_days, "ms"), in_seconds, tmp_path / "by spark"]),
        *(
            nights.score(incoming, flags=["--dry-run"]).predictions
            for incoming in (in_seconds, tmp_path / "by spark", "table:with_durations")
        ),
        cate_spark.CateModel.from_folder(nights.model)
        .transform(frame)
        .toPandas()
        .assign(probability=lambda scored: [vector[1] for vector in scored.probability]),
    ]
    for result in results:
        assert result.set_index("id").probability.to_dict() == pytest.approx(expected)
