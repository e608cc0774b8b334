"""The product's own night, run in this process on a model and on tables that a test has in memory."""

import json
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq

from cate_spark.config.money import to_micros
from cate_spark.config.operations import Gates, Operations
from cate_spark.ledger.ledger import folder_name
from cate_spark.ledger.runs import MANIFEST
from cate_spark.nightly.platform import Platform
from cate_spark.nightly.request import NightRequest
from cate_spark.nightly.run import run_night
from cate_spark.registry.store import Deployment
from tests.simulation import FIRST_DAY, TERMS, Offer, model_with, rows_of
from tests.support import bundle_of, planted, spec_of, state_of


def night_in_process(
    output,
    model,
    card,
    run_id,
    run_date,
    incoming,
    responses=(),
    operations=None,
    buckets=1,
    vendor_files=None,
):
    """Returns the manifest. `responses` are tuples of order id, status and attempt. `vendor_files` go by product."""
    operations = operations or Operations()
    deployment = Deployment(SimpleNamespace(name="test", card=lambda: card), model, operations, ())
    config = SimpleNamespace(operations=operations, deploy=lambda *_: deployment)
    with TemporaryDirectory() as folder:

        def saved(name, table):
            pq.write_table(table, path := f"{folder}/{run_id.encode().hex()[:99]}-{name}.parquet")
            return path

        columns = dict(zip(["order_id", "status", "attempt"], zip(*responses, strict=True), strict=False))
        request = NightRequest(
            config,
            saved("incoming", incoming),
            folder,
            str(output),
            run_id,
            run_date,
            responses=(saved("responses", pa.table(columns)),) if responses else (),
            vendor_files=[
                (name, saved(f"vendor-{name}", rows)) for name, rows in (vendor_files or {}).items()
            ],
        )
        return run_night(Platform(min_buckets=buckets), request, page=lambda _: "").manifest


@dataclass
class Run:
    manifest: dict
    plans: list

    @property
    def actions(self):
        return Counter(row["action"] for row in self.plans)

    @property
    def orders(self):
        return [row for row in self.plans if row["action"] == "order"]

    @property
    def warnings(self):
        return " ".join(self.manifest["warnings"])


@dataclass
class Output:
    """An output folder whose records hold nothing, and all want one basket."""

    folder: Path

    @property
    def ledger(self):
        return self.folder / "_ledger"

    def night(self, run_id, ids, on=0, cap=None, config=None, basket=(0, 1, 2), responses=(), buckets=1):
        config = Offer().config | (config or {})
        trained = _trained(tuple(product.columns for product in spec_of(config).products))
        model = model_with(trained.model, config, [basket])
        ids = pa.array(ids, None if ids else pa.int64())
        incoming = pa.table({"id": ids, "income": pa.repeat(3e4, len(ids)), "age": pa.repeat(40, len(ids))})
        operations = Operations(
            nightly_cap=cap and to_micros(cap), orders=TERMS, gates=Gates(max_missing_share=1)
        )
        run_date = FIRST_DAY + timedelta(on)
        night_in_process(
            self.folder, model, trained.card, run_id, run_date, incoming, responses, operations, buckets
        )
        return self.run(run_id)

    def run(self, run_id):
        folder = self.folder / folder_name(run_id)
        return Run(json.loads((folder / MANIFEST).read_text()), rows_of(folder / "plans"))

    def keys(self):
        return {row["key"] for row in rows_of(max(self.ledger.glob("*.state")))}


@cache
def _trained(columns):
    products = {f"p{number}": {"price": 1, "columns": list(own)} for number, own in enumerate(columns)}
    return bundle_of(state_of(planted(300), Offer().config | {"products": products, "fees": {}}))
