"""The columns that scoring must read from a table of incoming records, for a model and its rules."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import chain

from cate_spark.config.names import match_names
from cate_spark.config.operations import Rule
from cate_spark.config.spec import Spec
from cate_spark.policy.rules import dated_columns
from cate_spark.readers.file_table import ColumnRequest
from cate_spark.readers.parts import text_roles


def scoring_columns(spec: Spec, rules: Mapping[int, Rule]) -> list[str]:
    """Returns the columns that scoring reads, besides the id."""
    return [*spec.free_columns, *spec.optional_columns, *dated_columns(spec, rules)]


def incoming_request(
    columns: Sequence[str],
    spec: Spec,
    rules: Mapping[int, Rule],
    unused: Collection[str],
    categories: Collection[str],
    extra: Collection[str],
) -> ColumnRequest:
    """Returns what to read of a table that has these `columns`, with the id last.

    The priced columns that the model leaves `unused` only show who has bought their product. So each product's are
    pooled in one flag, and are not read at all if it has a status column.
    """
    statuses, ids = spec.marker_columns("status"), [spec.id] if spec.id else []
    present = match_names(statuses.values(), columns)
    without_status = (each for p, each in enumerate(spec.products) if statuses.get(p) not in present)
    pools = [[name for name in product.columns if name in unused] for product in without_status]
    names = dict.fromkeys(
        [*(n for n in scoring_columns(spec, rules) if n not in unused), *chain(*pools), *extra]
    )
    roles = text_roles([*spec.categories, *categories], spec.exact_text, ids)
    return ColumnRequest([*names, *ids], roles, pools)
