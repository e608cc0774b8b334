"""The vendors' files of a night: which there are, and their rows as one DataFrame."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from glob import has_magic

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from cate_spark.errors import ConfigError, DataError, NoFilesError, did_you_mean, listing
from cate_spark.features.cells import is_filled
from cate_spark.features.encoder import Encoder, RowErrors
from cate_spark.io.locations import list_files
from cate_spark.io.readers.parts import text_roles
from cate_spark.io.readers.records import FOOTNOTE, TOTALS
from cate_spark.orders.commits import FilesRead
from cate_spark.orders.vendor_rows import AS_OF, ATTEMPT, ORDER_ID, ROW, STATUS, TONIGHT, VendorRows
from cate_spark.spark.batches import Batches, named_cells
from cate_spark.spark.catalog import CATALOG_PREFIX
from cate_spark.spark.ids import id_key
from cate_spark.spark.internals import from_arrow_schema
from cate_spark.spark.tables import Source, file_digests, open_table
from cate_spark.spec import Spec
from cate_spark.spec.names import match_names, name_key, require_names
from cate_spark.spec.operations import TextFormat

_REMEMBERED_DAYS = 365  # of a file that is no longer read
_MATCHING = pa.schema([("key", pa.string()), (ORDER_ID, pa.string()), ("number", pa.int64())])

Locations = Sequence[tuple[str, str]]  # a product's name, and a table of its vendor's


def with_files(locations: Locations) -> list[tuple[str, str]]:
    """A vendor may have sent nothing yet. So a pattern may match nothing, but a file that is named must be there."""

    def has_files(location: str) -> bool:
        try:
            return (
                location.startswith(CATALOG_PREFIX) or not has_magic(location) or bool(list_files(location))
            )
        except NoFilesError:
            return False

    return [(product, location) for product, location in locations if has_files(location)]


def product_numbers(locations: Locations, spec: Spec) -> dict[str, int]:
    numbers = {name_key(product.name): number for number, product in enumerate(spec.orderable)}
    for name, location in locations:
        if name_key(name) not in numbers:
            hint = did_you_mean(name, (product.name for product in spec.orderable))
            raise ConfigError(
                f"The vendor file {location} is for {name!r}, and the model has no such product.{hint}"
            )
    return {name: numbers[name_key(name)] for name, _ in locations}


@dataclass(frozen=True)
class VendorFiles:
    rows: DataFrame | None  # `key` or ORDER_ID, `number`, and the columns of ROW
    files_read: FilesRead  # tonight's and earlier ones

    @classmethod
    def read(
        cls,
        spark: SparkSession,
        locations: Locations,
        encoder: Encoder,
        text: TextFormat,
        earlier: FilesRead,
        today: int,
    ) -> VendorFiles:
        spec, frames = encoder.spec, []
        numbers = product_numbers(locations, spec)
        files_read = {name: known for name, known in earlier.items() if today - known[2] <= _REMEMBERED_DAYS}
        for product, location in locations:
            first_read = {}
            for file, digest in file_digests(spark, location).items():
                name = f"{spec.orderable[numbers[product]].name}/{file}"
                known_digest, name_read, content_read = earlier.get(name, (None, TONIGHT, TONIGHT))
                first_read[file] = name_read, content_read if digest == known_digest else TONIGHT
                files_read[name] = [digest, *(min(day, today) for day in first_read[file])]
            reader = VendorRows(encoder, numbers[product], first_read)
            expected = (ORDER_ID, spec.id_column, STATUS, *reader.columns)
            frames.append(_rows(open_table(spark, location, expected, text), reader))
        return cls(reduce(lambda above, below: above.union(below), frames) if frames else None, files_read)


def _rows(source: Source, reader: VendorRows) -> DataFrame:
    spec, columns = reader.encoder.spec, reader.columns
    require_names(columns, source.columns, source.location)
    if not (ids := list(match_names([ORDER_ID, spec.id_column], source.columns))):
        raise DataError(
            f"{source.location} needs a column {ORDER_ID!r} or {spec.id_column!r}, to say whom each row is for. "
            f"Its columns are {listing(source.columns, 20)}."
        )
    markers = dict(_markers(source, spec.orderable[reader.product].name, columns))
    roles = text_roles([*spec.categories, *reader.encoder.categories], spec.exact_text)
    table = source.read([*columns, *markers.values(), *ids], verbatim=ids, roles=roles)
    names, nothing = table.names, F.lit(None).cast("string")
    order_id = F.lower(F.trim(table.column(ORDER_ID).cast("string"))) if ORDER_ID in ids else nothing
    matching = {
        "key": id_key(table, spec.id_column) if spec.id_column in ids else nothing,
        ORDER_ID: F.when(order_id != "", order_id),
        "number": F.monotonically_increasing_id(),
    }
    frame = table.frame.where(F.col("problem").isNull() | ~F.col("problem").isin(TOTALS, FOOTNOTE))

    def read(batches: Batches) -> Batches:
        for batch in batches:
            cells, row_errors = named_cells(batch, names), RowErrors(len(batch))
            for problem in batch["problem"].drop_null().unique().to_pylist():
                row_errors.add(
                    pc.equal(batch["problem"], problem).fill_null(False).to_numpy(zero_copy_only=False),
                    None,
                    problem,
                )
            row_errors.add(
                ~is_filled(batch["key"]) & ~is_filled(batch[ORDER_ID]), None, "it names no order or record"
            )
            values, marks = (
                {name: cells[name] for name in columns},
                {k: cells[name] for k, name in markers.items()},
            )
            matched_by = {name: batch[name] for name in _MATCHING.names}
            yield pa.RecordBatch.from_pydict(
                matched_by | reader.read(values, marks, batch["source"], row_errors)
            )

    return table.with_frame(frame.withColumns(matching)).map(
        read, from_arrow_schema(pa.schema([*_MATCHING, *ROW]))
    )


def _markers(source: Source, product: str, columns: Sequence[str]) -> Iterator[tuple[str, str]]:
    """`bureau_status` serves too, and has to where `status` is one of the product's columns."""
    data = set(map(name_key, columns))
    for marker in (STATUS, AS_OF, ATTEMPT):
        names = (name for name in (f"{product}_{marker}", marker) if name_key(name) not in data)
        if found := match_names(names, source.columns):
            yield marker, next(iter(found))
