import numpy as np
import pyarrow as pa

from cate_spark.spark.batches import distribute, map_packed


def test_packed_columns_arrive_exactly_as_plain_ones(spark):
    rng, rows = np.random.default_rng(0), 10_007
    makers = {
        "long": lambda: rng.integers(-(2**63), 2**63 - 1, rows),
        "int": lambda: rng.integers(-(2**31), 2**31 - 1, rows, np.int32),
        "byte": lambda: rng.integers(-128, 127, rows, np.int8),
        "double": lambda: rng.choice([np.nan, np.inf, -0.0, 0.1, 1e300], rows),
        "float": lambda: rng.random(rows, np.float32),
        "text": lambda: rng.integers(0, 9, rows).astype(str),
        "flag": lambda: rng.random(rows) < 0.5,
    }
    columns = {
        f"{kind}{index}": pa.array(make(), mask=rng.random(rows) < empty)
        for index, empty in enumerate([0, 0.3, 1])
        for kind, make in makers.items()
    }
    frame = distribute(spark, pa.table({**columns, "alone": np.arange(rows, dtype=np.int16)}))

    def spell(batches):
        for batch in batches:
            yield pa.RecordBatch.from_pydict({"row": [repr(row) for row in batch.to_pylist()]})

    packed = map_packed(frame, spell, "row string").collect()
    assert len(packed) == rows
    assert packed == frame.mapInArrow(spell, "row string").collect()
