"""Which columns of the incoming table a night reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from cate_spark.errors import listing
from cate_spark.features.encoder import Encoder
from cate_spark.io.readers.file_table import InputTable
from cate_spark.io.readers.selection import Selection
from cate_spark.nightly.rules import RuleConditions
from cate_spark.orders.incoming_columns import incoming_request, inputs_of
from cate_spark.spec import Spec
from cate_spark.spec.names import match_names, name_key, require_names
from cate_spark.spec.operations import Rule


@dataclass(frozen=True, eq=False)
class NightColumns:
    selection: Selection
    conditions: RuleConditions
    merged: (
        tuple[str, ...] | None
    )  # with vendor files or carried records, every column that a record may have

    @classmethod
    def of(
        cls, table: InputTable, encoder: Encoder, rules: Mapping[int, Rule], keeps_records: bool, merges: bool
    ) -> NightColumns:
        spec = encoder.spec
        ids = [spec.id] if spec.id else []
        require_names([*ids, *spec.free_columns], table.columns, table.location)
        extra = spec.audit_only if keeps_records else ()
        # A rule may read a column that only a vendor's file or an earlier night brings.
        inputs = [*ids, *inputs_of(spec, rules), *extra]
        available = inputs if merges else list(match_names(inputs, table.columns))
        own_keys = set(map(name_key, available))
        others = [name for name in table.columns if name_key(name) not in own_keys]
        conditions = RuleConditions.of(rules, list(dict.fromkeys([*available, *others])), spec.exact_text)
        extra = (*extra, *(name for name in conditions.names if name != spec.id))

        # Kept and carried records have every column, since the next model may want those that this one passed over.
        unused = frozenset() if keeps_records or merges else encoder.unused.difference(conditions.names)
        selection = table.select(
            incoming_request(table.columns, spec, rules, unused, encoder.categories, extra)
        )
        merged = tuple(dict.fromkeys([*inputs_of(spec, rules), *extra])) if merges else None
        return cls(selection, conditions.with_nested_for_spark(selection.types), merged)

    def uncarried_warnings(self, spec: Spec, carried_columns: Sequence[str]) -> Iterator[str]:
        needed = {
            *spec.free_columns,
            *set(self.conditions.names).difference(spec.optional_columns, [spec.id_column]),
        }
        carried = set(map(name_key, carried_columns))
        if lacking := sorted(name for name in needed if name_key(name) not in carried):
            yield (
                f"The carried records lack {listing(lacking)}, which nothing needed when they arrived. It counts as "
                "empty for them, unless they are sent again."
            )
