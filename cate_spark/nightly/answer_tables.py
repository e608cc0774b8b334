"""Opening a nightly run's tables of vendors' answers to orders.

There are two kinds: "responses" give only each order's status, and "vendor files" bring one paid product's data. The
ledger (the record of orders) remembers the day on which each file was first read, to tell old files from new answers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from glob import has_magic
from typing import NamedTuple

import numpy as np

from cate_spark.arrays import Flags
from cate_spark.config.names import match_names, name_key, require_names
from cate_spark.config.operations import TextFormat
from cate_spark.config.sections import Product
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Encoder
from cate_spark.errors import ConfigError, DataError, NoFilesError, did_you_mean, listing
from cate_spark.ledger.answers import ANSWER_SCHEMA, AS_OF, ATTEMPT, ORDER_ID, STATUS, AnswerReader
from cate_spark.ledger.commits import FilesRead
from cate_spark.ledger.orders import NONE
from cate_spark.ledger.products import ProductChanges
from cate_spark.nightly.file_history import CORRECTIONS, RESPONSES, FileHistory
from cate_spark.nightly.platform import Platform
from cate_spark.readers.file_table import ColumnRequest, ColumnSelection, InputTable
from cate_spark.readers.parts import text_roles
from cate_spark.spark.catalog import CATALOG_PREFIX
from cate_spark.storage.locations import list_files

VendorLocations = Sequence[tuple[str, str]]  # (product name, location of its vendor files)


class AnswerSources(NamedTuple):
    """The locations of a night's answers. A correction is a vendor's file that replaces the answers that stand."""

    responses: Sequence[str] = ()
    vendor_files: VendorLocations = ()
    corrections: VendorLocations = ()


@dataclass(frozen=True, eq=False)
class AnswerTable:
    """One table of responses or of a vendor's files, with the columns to read and the reader of its rows."""

    table: InputTable
    selection: ColumnSelection
    reader: AnswerReader


@dataclass(frozen=True, eq=False)
class AnswerTables:
    """All of a night's tables of answers, and what the ledger is to remember of their files."""

    tables: Sequence[AnswerTable]
    vendor_file_names: dict[int, tuple[str, str]]  # file number: (product, name)
    _vendor_files_read: FilesRead  # name: [digest, first day of that name, first day of that content]
    _response_files: dict[int, tuple[str, int]]  # file number: (name in the ledger, day first read)

    @classmethod
    def open(
        cls,
        platform: Platform,
        locations: AnswerSources,
        encoder: Encoder,
        text: TextFormat,
        changes: ProductChanges,
        earlier: FilesRead,
        today: int,
    ) -> AnswerTables:
        """Returns the opened tables, once checked. `earlier` has the files that the ledger remembers."""
        spec, numbers = (
            encoder.spec,
            product_numbers([*locations.vendor_files, *locations.corrections], encoder.spec),
        )
        sources = [(NONE, location, "") for location in locations.responses]
        for kind, own in (("", locations.vendor_files), (CORRECTIONS, locations.corrections)):
            sources += [(numbers[product], location, kind) for product, location in own]
        opened = [
            platform.open_table(location, (ORDER_ID, STATUS, *_data_columns(spec, product)), text)
            for product, location, _ in sources
        ]
        names = sorted((name, number) for number, table in enumerate(opened) for name in table.file_names)
        rank = {file: place for place, file in enumerate(names)}

        history, tables, response_files, vendor_file_names = FileHistory(earlier, today), [], {}, {}
        for number, ((product, _, kind), table) in enumerate(zip(sources, opened, strict=True)):
            files = []
            if product == NONE:
                prefix, digests = RESPONSES + _stable_location(table), [""] * len(table.file_names)
            else:
                prefix, digests = kind + spec.orderable[product].name, table.file_digests()
            for file, digest in zip(table.file_names, digests, strict=True):
                name = f"{prefix}/{file}"
                past = history.read(name, digest)
                files.append((*past, rank[file, number]))
                if product == NONE:
                    response_files[rank[file, number]] = name, min(past.name_read, today)
                else:
                    vendor_file_names[rank[file, number]] = spec.orderable[product].name, file
            reader = AnswerReader(encoder, product, {}, np.array(files, np.int32).T)
            tables.append(_answer_table(table, reader, changes))
        return cls(tables, vendor_file_names, history.remembered, response_files)

    @cached_property
    def estimated_cells(self) -> int:
        """About how many cells the tables have once they are read, from which a night estimates its memory."""
        sizes = ((each.table.estimated_rows(), len(each.selection.types)) for each in self.tables)
        return sum(rows * (columns + len(ANSWER_SCHEMA)) for rows, columns in sizes)

    @property
    def have_order_ids(self) -> bool:  # whether any of the tables has that column
        return any(ORDER_ID in each.selection.types for each in self.tables)

    @property
    def have_record_ids(self) -> bool:  # whether any vendor's file has that column
        return any(each.reader.encoder.spec.id in each.selection.types for each in self.tables)

    def files_read(self, files_with_errors: Sequence[int], today: int) -> FilesRead:
        """Returns the files for the ledger to remember: the vendor files, and response files that report errors."""
        responses = (self._response_files[file] for file in files_with_errors)
        return self._vendor_files_read | {name: ["", first_read, today] for name, first_read in responses}


def locations_with_files(locations: VendorLocations) -> list[tuple[str, str]]:
    """Returns the locations, less any glob that matches no file, since a vendor may have sent nothing yet."""
    return [(product, location) for product, location in locations if _is_literal_or_matches_files(location)]


def product_numbers(locations: VendorLocations, spec: Spec) -> dict[str, int]:
    """Returns each named product's index in `spec.orderable`. Raises a ConfigError for an unknown name."""
    numbers = {name_key(product.name): number for number, product in enumerate(spec.orderable)}
    for name, location in locations:
        if name_key(name) not in numbers:
            hint = did_you_mean(name, (product.name for product in spec.orderable))
            raise ConfigError(
                f"The vendor file {location} is for {name!r}, and the model has no such product.{hint}"
            )
    return {name: numbers[name_key(name)] for name, _ in locations}


def _is_literal_or_matches_files(location: str) -> bool:
    try:
        return location.startswith(CATALOG_PREFIX) or not has_magic(location) or bool(list_files(location))
    except NoFilesError:
        return False


def _stable_location(table: InputTable) -> str:
    """Returns the table's location without any catalog snapshot id, which changes from night to night."""
    is_in_catalog = table.location.startswith(CATALOG_PREFIX)
    return CATALOG_PREFIX + table.file_names[0] if is_in_catalog else table.location


def _data_columns(spec: Spec, product: int) -> tuple[str, ...]:
    """Returns the id and the product's columns, or nothing for responses."""
    return () if product == NONE else (spec.id_column, *spec.products[spec.primary_of[product]].columns)


def _answer_table(table: InputTable, reader: AnswerReader, changes: ProductChanges) -> AnswerTable:
    """Returns the table with its columns to read and its reader. Raises if it lacks a column that it needs."""
    encoder, product, spec = reader.encoder, reader.product, reader.encoder.spec
    if product == NONE:
        require_names([ORDER_ID, STATUS], table.columns, table.location)
        ids, columns = [ORDER_ID], list[str]()
        markers = {name: name for name in match_names([STATUS, ATTEMPT], table.columns)}
    else:
        _, *columns = _data_columns(spec, product)
        reader = replace(
            reader, lacking=_lacking_columns(table, spec.products[spec.primary_of[product]], changes)
        )
        if not (ids := list(match_names([ORDER_ID, spec.id_column], table.columns))):
            raise DataError(
                f"{table.location} needs a column {ORDER_ID!r} or {spec.id_column!r}, to say whom each row is for. "
                f"Its columns are {listing(table.columns, 20)}."
            )
        markers = dict(_markers(table, spec.orderable[product].name, columns))
    roles = text_roles([*spec.categories, *encoder.categories], spec.exact_text, ids)
    selection = table.select(ColumnRequest([*ids, *columns, *markers.values()], roles))
    return AnswerTable(table, selection, replace(reader, markers=markers))


def _lacking_columns(table: InputTable, product: Product, changes: ProductChanges) -> dict[str, Flags]:
    """Returns, for each of the product's columns that any file lacks, whether each file does.

    A file may lack a column that the product has gained since the ledger began. Raises DataError for any other.
    """
    added = changes.added_columns(product.name, product.columns)
    needed = [name for name in product.columns if name not in added] or product.columns
    require_names(needed, table.columns, table.location)
    found = {own: match_names(product.columns, own) for own in set(table.file_columns)}
    lacking = {
        name: np.array([name not in found[own] for own in table.file_columns]) for name in product.columns
    }
    return {name: files for name, files in lacking.items() if files.any()}


def _markers(table: InputTable, product: str, columns: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields (standard name, the table's own column name) for each of STATUS, AS_OF and ATTEMPT that the table has.

    A name such as `bureau_status` is accepted too, and is required where `status` is one of the product's data columns.
    """
    data = set(map(name_key, columns))
    for marker in (STATUS, AS_OF, ATTEMPT):
        names = (name for name in (f"{product}_{marker}", marker) if name_key(name) not in data)
        if found := match_names(names, table.columns):
            yield marker, next(iter(found))
