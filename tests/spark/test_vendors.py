"""Vendor files and carried records, beside a fully joined table and invoices that know nothing of the ledger."""

import random
from collections import Counter, defaultdict
from decimal import Decimal

import pandas as pd
import pytest

from tests.spark.nights import Nights, day, save, store
from tests.support import PLANTED, SIGNALS, bundle_of, planted, spec_of, state_of

PRODUCTS = {
    "a": {"price": 1.1, "columns": "signal0", "no_hit_price": 0.25}
    | {"price_by": {"column": "state", "prices": {"CA": 1.75}}},
    "b": {"price": 0.7, "columns": "signal1"},
    "c": {"price": 0.9, "columns": "signal2", "no_hit_price": 0},
    "a2": {"price": 2.05, "backs_up": "a", "no_hit_price": 1},
}
CONFIG = PLANTED | {"costs": {}, "products": PRODUCTS, "selector": "waterfall", "rounds": 2}
CONFIG["decision"] = {"false_negative": 100, "false_positive": 100}
COLUMN = dict(zip(PRODUCTS, [*SIGNALS, "signal0"], strict=True))
FREE, CARRY = ["id", "income", "age", "state"], "orders.carry_open=true"


def applicants(size, seed):
    frame = planted(size, seed)
    return frame.assign(state=[("CA", "TX", " ca")[n % 3] for n in range(size)], consent=frame.index % 7 > 0)


@pytest.fixture(scope="module")
def bundles():
    history = applicants(3000, 0)
    history.loc[::9, SIGNALS] = None
    state = state_of(history, CONFIG)
    return bundle_of(state), bundle_of(
        state, spec_of(CONFIG | {"selector": {"name": "fixed", "basket": "random"}})
    )


@pytest.fixture
def nights(cate, bundles, tmp_path):
    """Every record wants a, b and c."""
    return Nights(cate, store(bundles[1], tmp_path / "model"), tmp_path)


def sent(folder, name, **tables):
    flags = []
    for product, table in tables.items():
        (folder / product).mkdir(exist_ok=True)
        pd.DataFrame(table).to_csv(folder / product / f"{name}.csv", index=False)
        flags += ["--vendor-file", f"{product}={folder / product / name}.csv"]
    return flags


def counts(run, product):
    return {result: count for result, count in run.manifest["vendor_rows"][product].items() if count}


def charge(product, status, state):
    if status == "no_hit":
        return Decimal({"a": "0.25", "b": "0.7", "c": "0", "a2": "1"}[product])
    return Decimal(
        "1.75" if product == "a" and state.strip().upper() == "CA" else str(PRODUCTS[product]["price"])
    )


@pytest.mark.parametrize("length", [9, pytest.param(30, marks=pytest.mark.platform)])
def test_new_applications_and_new_files_end_as_a_joined_table_does(cate, bundles, tmp_path, length):
    model, rng = store(bundles[0], tmp_path / "model"), random.Random(length)
    (tmp_path / "joined").mkdir()
    carried, joined = Nights(cate, model, tmp_path), Nights(cate, model, tmp_path / "joined")
    truth, table, due, ends = {}, {}, defaultdict(list), ({}, {})
    invoices, seen, answered = defaultdict(Counter), Counter(), set()
    for night in range(length):
        new = applicants(40, night + 1)[: 40 * (night < length - 6)]
        truth |= {row["id"]: row for row in new.to_dict("records")}
        table |= {row["id"]: row for row in new[[*FREE, "consent"]].to_dict("records")}
        if night == length // 4:
            store(bundles[1], model)
        files = defaultdict(list)
        for order, status in due.pop(night, ()):
            record, column = table[order.id], COLUMN[order.product]
            value = truth[order.id][column] if status == "hit" else None
            by = {"id": order.id} if order.product == "b" else {"order_id": order.order_id}
            files[order.product].append(by | {"status": status, column: value})
            record |= {f"{order.product}_status": status} | ({column: value} if status == "hit" else {})
        keys = ["orders.pending_days=2", "rules.c.eligible=consent", f"rules.a.available={night != 1}"]
        keys += ["gates.max_missing_share=0"]
        flags = sent(tmp_path, f"night-{night}", **files)
        ours = carried.score(new[[*FREE, "consent"]], CARRY, *keys, on=night, flags=flags)
        everything = pd.DataFrame(
            list(table.values()), columns=[*FREE, "consent", *SIGNALS, *(f"{p}_status" for p in PRODUCTS)]
        )
        theirs = joined.score(everything[~everything.id.isin(ends[1])], *keys, on=night)

        assert set(ours.orders.order_id) == set(theirs.orders.order_id)
        for run, end in zip((ours, theirs), ends, strict=True):
            final = run.predictions.query("status == 'final'")
            end |= dict(zip(final.id, zip(final.probability, final.products_used, strict=True), strict=True))
        rows = ours.manifest["rows"]
        assert rows["incoming"] + rows["carried"] == rows["predictions"] + rows["rejects"]
        seen.update({**Counter(ours.ledger.event), **Counter(ours.orders["product"])})
        for order in ours.orders.itertuples():
            if order.order_id not in answered:
                answered.add(order.order_id)
                status = rng.choices(["hit", "no_hit"], [4, 1])[0]
                due[night + rng.choice([1, 1, 1, 3] if night < length - 6 else [1])].append((order, status))
                amount = charge(order.product, status, truth[order.id]["state"])
                invoices[f"{day(night):%Y-%m}", order.product].update(
                    {"orders": 1, f"{status}s": 1, "amount": amount}
                )

    assert ends[0] == {key: (pytest.approx(p, abs=1e-12), used) for key, (p, used) in ends[1].items()}
    assert ends[0].keys() == truth.keys()
    assert min(seen[kind] for kind in ("hit", "no_hit", "expired", *PRODUCTS)) > 0
    assert not list((carried.output / "_ledger").glob("*.open"))
    cate("monitor", "--runs", carried.output, "--output", tmp_path / "monitor")
    found = pd.read_csv(tmp_path / "monitor" / "invoices.csv", converters={"amount": Decimal})
    found = found.set_index(["month", "product"]).to_dict("index")
    assert {key: +Counter(line) for key, line in found.items()} == invoices


def test_each_kind_of_row_has_its_result(nights, tmp_path):
    new = applicants(4, 1)[FREE]
    first = nights.score(new, CARRY).orders.query("product == 'b'").set_index("id").order_id[new.id].tolist()
    rows = [
        (first[0].upper(), "Hit", "1.5"),
        (first[0], "hit", "1.50"),
        (first[0], "hit", "-3"),
        (first[1], "No hit", None),
        (first[2], "error", None),
        (first[3], "hit", "12x"),
        ("f" * 32, "hit", "1"),
    ]
    flags = sent(tmp_path, "1", b=pd.DataFrame(rows, columns=["Order_ID", "status", "signal1"]))
    assert (
        "'12x' is not a number"
        in nights.score(new[:0], CARRY, "gates.max_reject_share=0", on=1, flags=flags, expect=3).printed
    )
    keys = CARRY, "keep_records=true"
    run = nights.score(new[:0], *keys, on=1, flags=flags)
    assert counts(run, "b") == {"answered": 2} | dict.fromkeys(
        ["failed", "repeated", "conflicting", "unknown", "unreadable"], 1
    )
    assert run.orders[["order_id", "attempt"]].values.tolist() == [[first[2], 2]]

    # The same file again fails no newer attempt, and a later file does not replace the first answer.
    sent(tmp_path, "2", b={"order_id": [first[0]], "status": "hit", "signal1": 9})
    flags = ["--vendor-file", f"b={tmp_path}/b/*.csv", "--vendor-file", f"a2={tmp_path}/none/*.csv"]
    flags += sent(tmp_path, "1", a={"id": new.id, "signal0": 1}, c={"id": new.id, "signal2": None})
    run = nights.score(new[:0], *keys, on=2, flags=flags)
    assert counts(run, "b") == {"repeated": 4, "conflicting": 2, "unknown": 1, "unreadable": 1}
    assert run.orders.empty
    assert "No file matches" in run.printed
    kept = run.records.set_index("id").loc[new.id[:2]]
    assert (kept.signal1.iloc[0], list(kept.b_status), set(kept.c_status)) == (
        1.5,
        ["hit", "no_hit"],
        {"no_hit"},
    )


def test_an_old_row_closes_no_newer_order(nights, tmp_path):
    new, keys = applicants(3, 1)[FREE], ["rules.b.max_age_days=5"]
    nights.score(new, *keys)
    sent(tmp_path, "old", b={"id": new.id, "signal1": 1.0})
    keys.append(f"paths.vendor_files.b={tmp_path}/b/*.csv")
    assert counts(nights.score(new, *keys, on=1), "b") == {"answered": 3}
    assert (nights.score(new, *keys, on=8).orders["product"] == "b").sum() == 3
    sent(tmp_path, "old", b={"id": [*new.id, new.id[0]], "signal1": [1.0, 1.0, 1.0, 2.0]})  # it has grown
    sent(tmp_path, "new", b={"id": new.id[1:2], "signal1": 1.0})
    run = nights.score(new, *keys, on=9)
    assert counts(run, "b") == {"answered": 2, "repeated": 3}
    assert run.plans.query("product == 'b'")[["id", "action"]].values.tolist() == [[new.id[2], "pending"]]


def test_a_carried_record_takes_new_values_and_leaves_when_its_time_is_up(nights, cate):
    new, keys = (
        applicants(3, 1)[FREE],
        [CARRY, "orders.review_days=4", "gates.max_reject_share=1", "keep_records=true"],
    )
    nights.score(new, *keys)
    changes = new[:2].assign(income=["77", "12x"], age=None)
    run = nights.score(changes, *keys, on=1)
    assert run.manifest["rows"].items() >= {"incoming": 2, "carried": 1, "rejects": 1, "open": 3}.items()
    assert nights.score(new[:0], *keys, on=2, flags=["--dry-run"]).manifest["rows"]["carried"] == 3
    cate("rebuild", "--output", nights.output)

    last = nights.score(new[:0], *keys[1:], on=4)
    assert (list(last.predictions.status), len(last.plans)) == (["incomplete"] * 3, 0)
    kept = last.records.set_index("id").loc[new.id]
    assert (list(kept.income), list(kept.age.fillna(-1))) == ([77, *new.income[1:]], [-1, *new.age[1:]])
    assert not list((nights.output / "_ledger").glob("*.open"))
    assert nights.score(new[:0], *keys, on=5).predictions.empty


def test_lost_carried_records_are_refused_and_then_restored_from_the_latest_run(nights, cate):
    new = applicants(3, 1)[FREE]
    nights.score(new, CARRY, run_id="first")
    for night, folders in enumerate([["_ledger/*.open"], ["_ledger/*.open", "*/_carried"]], 1):
        for folder in folders:
            max(nights.output.glob(f"{folder}/*.parquet")).write_bytes(b"")
        assert "cate-spark rebuild" in nights.score(new[:0], CARRY, on=night, expect=3).printed
        is_lost = "Send the open applications again" in cate("rebuild", "--output", nights.output)
        assert is_lost == (night == 2)
        assert list(nights.score(new[: 3 * is_lost], CARRY, on=night).plans.action) == ["pending"] * 9
    assert len(list(nights.output.glob("*/_carried"))) == 1


def test_the_first_hit_stands_and_a_backup_inherits_the_rule(nights, tmp_path):
    new = applicants(3, 1)[[*FREE, "consent"]].assign(signal1=0, signal2=0)
    keys = CARRY, "rules.a.eligible=consent", "keep_records=true", "orders.retries=0"
    assert len(nights.score(new, *keys, "rules.a.available=false", flags=["--dry-run"]).orders) == 2
    nights.score(new, *keys)
    assert list(nights.score(new[:0], *keys, on=8).orders["product"]) == ["a2"] * 2
    flags = sent(tmp_path, "1", a={"id": new.id[1:2], "signal0": 1}, a2={"id": new.id[1:], "signal0": 2})
    run = nights.score(new[:0], *keys, on=9, flags=flags)
    assert (counts(run, "a"), counts(run, "a2")) == ({"late": 1}, {"answered": 1, "conflicting": 1})
    assert list(run.records.sort_values("id").signal0) == [1, 2]


def test_what_cannot_be_a_vendor_file_is_refused(nights, tmp_path):
    new = applicants(2, 1)[FREE]
    for flag, code, words in [
        ("b", 2, "PRODUCT=TABLE"),
        (f"bb={tmp_path}", 2, "Did you mean 'b'"),
        (f"b={tmp_path}/absent.csv", 3, "There is no file"),
        (f"b={save(new, tmp_path)}", 3, "has no column 'signal1'"),
        (f"b={save(pd.DataFrame({'signal1': [1]}), tmp_path)}", 3, "needs a column 'order_id' or 'id'"),
    ]:
        assert words in nights.score(new, flags=["--vendor-file", flag], expect=code).printed
