"""One rule says which ids are the same record, in Spark and in Arrow."""

from decimal import Decimal

import pyarrow as pa
import pytest

from cate_spark.data.encoder import RowErrors
from cate_spark.data.ids import id_keys, reject_bad_ids
from cate_spark.spark.tables import from_frame, id_key

SPELLINGS = ["100000", " 100000.0", "100000.", "1e+05", "1.0E5", "1.000000000000000000e+05"]
AS_TYPED = ["007", "007.0", "12e4", "1.10", "1.5e+00", "a.0", "1e+99", "7.0\n", "E-1"]
KEYS = {
    "string": dict.fromkeys(SPELLINGS, "100000")
    | {text: text for text in AS_TYPED}
    | {"9007199254740993.0": "9007199254740993", "-7.00": "-7", " ": None, None: None},
    "long": {9007199254740993: "9007199254740993", None: None},
    "double": {7.0: "7", -0.0: "0", 1.5: "1.5", 1e15: str(10**15), 1e21: str(10**21), float("nan"): None},
    "decimal(38,10)": {Decimal("7.0000000000"): "7", Decimal("0E-10"): "0"},
    "binary": {b"\x0a\xff": "0AFF"},
}


@pytest.mark.parametrize("kind", KEYS)
def test_spark_and_arrow_give_an_id_the_same_key(spark, kind):
    ids, keys = list(KEYS[kind]), list(KEYS[kind].values())
    table = from_frame(spark.createDataFrame([(id_,) for id_ in ids], f"id {kind}")).read(["id"])
    assert [row[0] for row in table.frame.select(id_key(table, "id")).collect()] == keys
    assert id_keys(pa.array(ids)).to_pylist() == keys


def test_empty_ids_and_every_copy_of_a_repeated_one_are_rejected():
    row_errors = RowErrors(5)
    reject_bad_ids(pa.array(["7", "007", "7.0", " ", None]), "id", row_errors)
    assert {row: cause for row, (_, cause) in row_errors.reasons.items()} == {
        **dict.fromkeys([0, 2], "the id is repeated"),
        **dict.fromkeys([3, 4], "the id is empty"),
    }
