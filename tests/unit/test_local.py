"""`load` on files, against the same model on a frame that holds the right values."""

import numpy as np
import pandas as pd
import pytest

import cate_spark
from tests.spark.nights import store
from tests.support import bundle_of, state_of

CONFIG = {"id": "id", "label": "y", "observed": ["damage", "code", "opened", "amount"], "costs": {"a": 1}}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    rng = np.random.default_rng(0)
    records = pd.DataFrame(
        {
            "id": [f"{number:04}" for number in range(400)],
            "damage": rng.choice(["None", "Minor", "2.1", None], 400),
            "code": rng.choice(["042", "42"], 400),
            "opened": pd.to_datetime(rng.choice(["2023-04-03", "2023-03-04"], 400)),
            "amount": rng.normal(size=400).round(2),
            "a": rng.normal(size=400),
        }
    )
    history = records.assign(y=(records.damage == "None") | (records.code == "042"))
    state = state_of(history, CONFIG | {"exact_text": ["code"], "clusters": 1, "classifier": "logistic"})
    return store(bundle_of(state), tmp_path_factory.mktemp("model")), records.drop(columns="a")


def test_a_path_is_read_as_score_reads_it(trained, tmp_path):
    folder, records = trained
    path = tmp_path / "tonight.csv"
    records.to_csv(path, sep=";", decimal=",", date_format="%d/%m/%Y", index=False)
    path.write_text(path.read_text() + "Total;;;;12\n")
    model = cate_spark.load(folder, config={"date_format": "DD/MM/YYYY"})
    with pytest.warns(UserWarning, match="1 of 401 rows.*totals line"):
        predictions = model.predict(path)
    pd.testing.assert_frame_equal(predictions, model.predict(records))
    assert (predictions.prediction == ((records.damage == "None") | (records.code == "042"))).all()
    assert model.rejects(str(path)).id.tolist() == ["Total"]
    assert cate_spark.load(folder).rejects(path).cause[:400].str.contains("date_format").all()


def test_a_date_format_holds_for_a_frame(trained):
    folder, records = trained
    model = cate_spark.load(folder, config={"date_format": "%d/%m/%Y"})
    as_text = records.assign(opened=records.opened.dt.strftime("%d/%m/%Y"))
    pd.testing.assert_frame_equal(model.predict(as_text), model.predict(records))


def test_a_file_with_no_rows_gives_no_rows(trained, tmp_path):
    (tmp_path / "t.csv").write_text("id,damage,code,opened,amount\n")
    assert cate_spark.load(trained[0]).plan(tmp_path / "t.csv").empty


def test_a_frame_that_read_csv_has_changed_is_refused_and_a_few_true_blanks_are_not(trained, tmp_path):
    model, records = cate_spark.load(trained[0]), trained[1]
    records.to_csv(path := tmp_path / "tonight.csv", index=False)
    for options, level in [({"dtype": str}, "None"), ({"keep_default_na": False}, "042")]:
        with pytest.raises(cate_spark.DataError, match=f"lost its level '{level}'"):
            model.predict(pd.read_csv(path, **options))
    assert len(model.predict(pd.read_csv(path, dtype=str, keep_default_na=False))) == len(records)
    assert len(model.predict(records[records.damage != "None"][:10])) == 10
