"""Order ids, against hashlib."""

from datetime import date, timedelta
from hashlib import md5

import numpy as np
import pyarrow as pa

from cate_spark.ledger.order_ids import find_ids, from_hex, ids_to_arrow, md5_digests, new_order_ids, to_hex


def test_the_digests_are_md5_at_every_length():
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("a7\0 é€"), size)) for size in range(150)] + [
        "x" * n for n in range(200)
    ]
    found = md5_digests(pa.array(["skipped", *texts])[1:])
    assert [row.tobytes() for row in found] == [md5(text.encode()).digest() for text in texts]


def test_an_order_id_is_what_earlier_releases_made_it():
    rng = np.random.default_rng(0)
    keys, names = [f"é{n}" for n in range(20_000)], ["bureau", "lab panel"]
    product, serial, day = rng.integers([0, 1, -5], [2, 12, 30_000], (len(keys), 3)).T
    ids = new_order_ids(pa.array(keys), pa.DictionaryArray.from_arrays(product, names), serial, day)
    assert to_hex(ids_to_arrow(ids)).to_pylist() == [
        md5(f"{k}\x1f{names[p]}\x1f{s}\x1f{date(1970, 1, 1) + timedelta(int(d))}".encode()).hexdigest()
        for k, p, s, d in zip(keys, product, serial, day, strict=True)
    ]


def test_only_32_hex_digits_are_an_order_id():
    known = "0123456789abcdef" * 2
    cells = [f" {known.upper()} ", known[1:], known + "0", "g" * 32, "é" * 16, "-" * 32, "", None, known]
    ids = from_hex(pa.array(cells))
    assert to_hex(ids).to_pylist() == [known, *[None] * 7, known]
    assert find_ids(ids, from_hex(pa.array(["f" * 32, known]))).tolist() == [1, *[-1] * 7, 1]
    assert from_hex(pa.array([7])).to_pylist() == [None]
