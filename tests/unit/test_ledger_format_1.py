"""A ledger of format 1, which has no digests, is checked against its runs and carried on."""

import shutil
from dataclasses import replace
from datetime import date
from hashlib import md5
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cate_spark.errors import DataError
from cate_spark.ledger.rebuild import rebuild_ledger
from cate_spark.registry.store import ModelStore
from tests.nights import Output, night_in_process
from tests.simulation import rows_of
from tests.support import SIGNALS
from tests.unit.test_ledger_files import copied, edited, emptied, halved

GOLDEN = Path(__file__).parents[1] / "golden" / "format-1"
RECORDS = pq.read_table(GOLDEN / "records.parquet", columns=["id", "income", "age", "region", *SIGNALS])
PLANS = pq.read_table(GOLDEN / "runs/first/plans").to_pylist()
STATE = "*.state/*.parquet"


@pytest.fixture
def output(tmp_path):
    return Output(shutil.copytree(GOLDEN / "runs", tmp_path / "runs"))


@pytest.fixture(scope="module")
def model():
    return ModelStore(GOLDEN / "models/waterfall").open().model()


def night(output, model, run_id="second", records=RECORDS, responses=()):
    card = ModelStore(GOLDEN / "models/waterfall").open().card()
    night_in_process(output.folder, model, card, run_id, date(2025, 3, 1), records, responses)
    return output.run(run_id)


def require_all_pending(run):
    assert run.actions == {"pending": len(PLANS)}
    assert {row["order_id"] for row in run.plans} == {row["order_id"] for row in PLANS}
    assert run.manifest["spend"]["earlier_on_this_date"] == "19.000000"


def shortened(file):
    pq.write_table(pq.read_table(file)[:3], file)


def doubled(file):
    shutil.copy(file, file.with_name(file.name.replace("00000", "00001", 1)))


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        *((STATE, harm) for harm in (emptied, halved, Path.unlink, copied, shortened, doubled)),
        *(("*.json", harm) for harm in (emptied, halved, Path.unlink, edited)),
        ("../_ledger", shutil.rmtree),
    ],
)
def test_damage_is_refused_and_repaired(output, model, pattern, harm):
    harm(max(output.ledger.glob(pattern)))
    with pytest.raises(DataError, match="cate-spark rebuild"):
        night(output, model)
    rebuild_ledger(str(output.folder))
    require_all_pending(night(output, model))


def test_a_backup_from_before_the_upgrade_is_behind(output, model):
    require_all_pending(night(output, model))
    shutil.rmtree(output.ledger)
    shutil.copytree(GOLDEN / "runs/_ledger", output.ledger)
    with pytest.raises(DataError, match=r"'second' .* is ahead"):
        night(output, model, "third")
    assert rebuild_ledger(str(output.folder)).replayed == ["second"]
    require_all_pending(night(output, model, "third"))


def test_a_product_renamed_at_the_upgrade_stays_pending(output, model):
    products = tuple(replace(product, name=f"new {product.name}") for product in model.spec.products)
    encoder = replace(model.encoder, spec=replace(model.spec, products=products))
    require_all_pending(night(output, replace(model, encoder=encoder)))


def test_keys_that_were_stored_as_fractions_keep_their_orders_and_order_ids(output, model):
    def numbers(table, name, spelling):
        ids = [spelling.format(id_.removeprefix("r1-")) for id_ in table[name].to_pylist()]
        return table.set_column(0, name, pa.array(ids))

    (file,) = output.ledger.glob(STATE)
    pq.write_table(state := numbers(pq.read_table(file), "key", "{}.0"), file)
    ids = {
        md5(f"{row['key']}\x1f{order['product']}\x1f1\x1f2025-03-01".encode()).hexdigest()
        for row in state.to_pylist()
        for order in row["book"]
    }
    responses = [(order_id, "error", 1) for order_id in ids]
    run = night(output, model, records=numbers(RECORDS, "id", "{}"), responses=responses)
    assert {(row["order_id"], row["attempt"]) for row in run.orders} == {(id_, 2) for id_ in ids}
    assert sum(row["amount"] for row in rows_of(output.folder / "second/ledger")) == 0
