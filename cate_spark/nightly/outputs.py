"""The published tables and the ledger's next state, each a projection of the staged table."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from cate_spark.core.money import to_decimal
from cate_spark.nightly.inputs import order_id
from cate_spark.nightly.tally import Tally


@dataclass(frozen=True)
class Outputs:
    staged: DataFrame  # with `deferred`
    id_column: str
    run_id: str
    run_date: date
    model_version: str

    def tables(self) -> dict[str, DataFrame]:
        tables = {
            "plans": self._plans(),
            "predictions": self._predictions(),
            "rejects": self.staged.where(F.col("reject").isNotNull()).select("id", "reject.*"),
            "ledger": self._ledger(),
        }
        stamps = {name: F.lit(getattr(self, name)) for name in ("run_id", "run_date", "model_version")}
        return {
            name: table.withColumns(stamps).withColumnRenamed("id", self.id_column)
            for name, table in tables.items()
        }

    def state(self) -> DataFrame:
        book = F.when(F.col("deferred"), F.slice("book", 1, F.col("settled"))).otherwise(F.col("book"))
        return self.staged.select("key", book.alias("book")).where(F.size("book") > 0)

    def record_deferrals(self, tally: Tally) -> None:
        """The map counted every basket as ordered."""
        lines = self._lines().where(F.col("deferred") & (F.col("line.action") == "order"))
        for product, count, cost in (
            lines.groupBy("line.product").agg(F.count("*"), F.sum("line.cost")).collect()
        ):
            tally.lines[product, "order"] -= count
            tally.lines[product, "deferred"] += count
            tally.spend[product] -= cost

    def _lines(self) -> DataFrame:
        return self.staged.select(
            "id", "key", "cluster", "deferred", F.posexplode("lines").alias("place", "line")
        )

    def _plans(self) -> DataFrame:
        line = F.col("line")
        deferred = F.col("deferred") & (line.action == "order")
        attempt = line.attempt - deferred.cast("int")
        return self._lines().select(
            "id",
            "cluster",
            "line.product",
            (F.col("place") + 1).alias("rank"),
            _money(line.cost).alias("cost"),
            F.when(deferred, "deferred").otherwise(line.action).alias("action"),
            "line.basis",
            F.when(attempt > 0, order_id(F.col("key"), line)).alias("order_id"),
            attempt.alias("attempt"),
        )

    def _predictions(self) -> DataFrame:
        names = ("cluster", "probability", "prediction", "status", "products_used", "probabilities")
        present = [name for name in names if name in self.staged.columns]
        return self.staged.where(F.col("cluster").isNotNull()).select("id", *present)

    def _ledger(self) -> DataFrame:
        def events(
            frame: DataFrame, record: Column, order: Column, event: Column, amount: Column
        ) -> DataFrame:
            return frame.select(
                record.alias("id"),
                order["product"].alias("product"),
                order_id(F.col("key"), order).alias("order_id"),
                event.alias("event"),
                _money(amount).alias("amount"),
            )

        # A record that is absent tonight has only its key.
        id_type = self.staged.schema["id"].dataType.simpleString()
        from_key = "unhex(key)" if id_type == "binary" else f"try_cast(key AS {id_type})"
        event, line = F.col("event"), F.col("line")
        settled = self.staged.select("id", "key", F.explode("events").alias("event"))
        issued = self._lines().where(~F.col("deferred") & (line.action == "order"))
        return events(
            settled, F.coalesce("id", F.expr(from_key)), event, event["event"], event["amount"]
        ).union(events(issued, F.col("id"), line, F.lit("issued"), line.cost))


def write_all(tables: Mapping[str, DataFrame]) -> None:
    """Writes each frame to its URL. Side by side, so that a small night does not wait on five jobs in turn."""
    with ThreadPoolExecutor(len(tables)) as pool:
        list(pool.map(lambda url: tables[url].write.parquet(url), tables))


def _money(micros: Column) -> Column:
    return (micros.cast("decimal(18,0)") * F.lit(to_decimal(1))).cast("decimal(18,6)")
