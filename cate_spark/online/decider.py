"""The whole decision on one record, as `model/decide.py` and `model/columns.py` make it for a batch.

Nothing is kept from call to call. The fees that a record has paid, and what it has used of its limits, are found by
playing its application again from the start, and counting each order for which it now has an answer.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from cate_spark.config.money import UNIT, to_decimal
from cate_spark.config.names import name_key
from cate_spark.config.operations import Operations
from cate_spark.data.ids import exploring_draws, id_keys, key_hashes
from cate_spark.data.single_cells import as_column
from cate_spark.errors import ConfigError, DataError, did_you_mean
from cate_spark.model.columns import PRODUCTS_HIT, joined_names
from cate_spark.model.model import FINAL, INCOMPLETE, PROVISIONAL, STATUSES, UNDECIDED, Model
from cate_spark.model.reasons import reason_names
from cate_spark.model.target import target_module
from cate_spark.online.clustering import RecordClustering
from cate_spark.online.conditions import FieldLayout, FieldViews
from cate_spark.online.purchases import NOTHING, PlanLine, PurchaseState, as_products, plan_lines, route
from cate_spark.online.reasons import RecordReasons
from cate_spark.online.record import Fields, Products, Record, RecordReader, UnreadableRecordError
from cate_spark.online.result import Order, Result
from cate_spark.online.scorer import RecordConclusion, RecordScorer
from cate_spark.policy.objectives import NO_DECISION
from cate_spark.policy.overrides import BY_MODEL, BY_OVERRIDE, NO_OVERRIDE, OverrideList
from cate_spark.policy.record_state import ACTIONS, HELD, INELIGIBLE, OPEN, PENDING, RETRY, UNAVAILABLE
from cate_spark.policy.routing import BASES, POLICY, REQUIRED
from cate_spark.policy.rules import numbered_rules
from cate_spark.readers.dates import from_format

_CACHED = 1024


class _Application(NamedTuple):
    """What stays the same through a record's rounds of orders."""

    cluster: int
    blocked: dict[int, int]  # the standing of each source that may not be ordered
    required: Products
    is_explored: bool
    met_overrides: list[int]


class _Step(NamedTuple):
    """The outcome of one round."""

    conclusion: RecordConclusion
    override: int
    status: int
    lines: list[PlanLine]  # each names the source to buy from
    is_on_policy: bool  # whether it orders only what the policy's first choices want


class Decider:
    """One model under one config, prepared to decide records one at a time. Threads may share it."""

    def __init__(self, model: Model, operations: Operations, version: str) -> None:
        spec, prices, self._model, self._version = model.spec, model.prices, model, version
        self._rules, overrides = (
            numbered_rules(operations.rules, spec),
            OverrideList(spec, operations.overrides),
        )
        ages = {source: rule.max_age_days for source, rule in self._rules.items() if rule.max_age_days}
        self._reader = RecordReader(model.encoder, ages)
        self._layouts = lru_cache(_CACHED)(partial(FieldLayout, spec, self._rules, overrides))
        self._clustering = RecordClustering(model.clustering, model.encoder.columns)
        self._scorer: RecordScorer = target_module(spec, "online").SCORER(model)
        self._reasons = RecordReasons(model) if spec.reasons else None
        self._reason_names, self._explained = reason_names(spec, overrides), spec.explained_decisions
        numbers = (column.name for column in model.encoder.columns if column.kind == "number")
        self._no_dates = {*spec.exact_text, *numbers}
        self._date_format, self._explore = operations.text.date_format, operations.explore

        self._sources, self._primary_of = [each.name for each in spec.orderable], spec.primary_of
        self._outages = {source: UNAVAILABLE for source, rule in self._rules.items() if not rule.available}
        self._chains, self._joined_names = spec.backup_chains, lru_cache(_CACHED)(self._join_names)
        self._fee_of, self._fees = prices.quotes().fee_of[:, 0].tolist(), prices.fees.tolist()
        self._money = math.inf if spec.budget.per_record is None else spec.budget.per_record
        self._counts_products = isinstance(spec.budget.max_products, int)

        self._overrides, self._labels = overrides, overrides.labels
        self._reads = list(map(as_products, overrides.reads))
        self._always_required = as_products(overrides.always_required)
        self._required_for = dict(
            enumerate(map(as_products, (prices.required_for | overrides.required_for).T))
        )

    def decide(self, given: Mapping[str, Any], unavailable: Collection[str] = ()) -> Result:
        """Returns the record's orders and result. Raises DataError, which names the field, if it cannot be read."""
        layout = self._layouts(tuple(given))
        fields = (
            {layout.renamed.get(name, name): cell for name, cell in given.items()}
            if layout.renamed
            else given
        )
        fields = self._with_iso_dates(fields, self._date_format) if self._date_format else fields
        try:
            record = self._reader.read(fields)
            self._scorer.check(record)
        except (UnreadableRecordError, DataError):
            raise self._reader.refusal(fields, layout.names) from None
        application = self._application(record, layout, unavailable)
        step = self._step(record, application, self._fresh_state(record, application))
        # Earlier orders can only hold back an order or a backup, or pay a fee. The policy's path has enough rounds.
        past_matters = self._money < math.inf or self._counts_products or self._fees or not step.is_on_policy
        may_buy = step.status == PROVISIONAL or (record.no_hits and self._chains)
        if record.answered and may_buy and past_matters:
            step = self._step(record, application, self._state_after_orders(record, application))
        return self._result(record, application, step)

    def _application(self, record: Record, layout: FieldLayout, unavailable: Collection[str]) -> _Application:
        views, met = FieldViews(record.fields), layout.met_overrides(record)
        blocked = self._outages | {self._source_named(name): UNAVAILABLE for name in unavailable}
        blocked |= {source: INELIGIBLE for source, is_met in layout.eligible.items() if not is_met(views)}
        required = frozenset([source for source, is_met in layout.required.items() if is_met(views)])
        is_explored = self._is_explored(record.fields) and all(self._reads[override] for override in met)
        return _Application(self._clustering.assign(record.values), blocked, required, is_explored, met)

    def _fresh_state(self, record: Record, application: _Application) -> PurchaseState:
        """Returns the state of a record that has used nothing of its limits."""
        blocked, model = application.blocked, self._model
        standing = [
            HELD if each in record.answered else blocked.get(each, OPEN) for each in range(len(self._sources))
        ]
        limits = self._money, model.prices.max_products, model.spec.rounds
        return PurchaseState(
            standing,
            record.prices,
            self._fee_of,
            self._fees,
            application.required,
            application.is_explored,
            *limits,
        )

    def _state_after_orders(self, record: Record, application: _Application) -> PurchaseState:
        """Returns the state in which the answers that the application would have ordered count against its limits."""
        spent, model = self._fresh_state(record, application), self._model
        while True:
            earlier = record.with_answers(model.spec, spent.booked)
            state = replace(spent, standing=self._fresh_state(earlier, application).standing)
            lines = self._step(earlier, application, state).lines
            if not (
                answered := [line for line in lines if line.is_order and line.product in record.answered]
            ):
                return spent
            for source, _, _, cost in answered:
                discount = max(record.prices[source] - model.prices.no_hit_price[source], 0)
                is_no_hit = source in record.no_hits
                spent.money_left -= cost - discount * is_no_hit
                spent.products_left -= self._counts_products
                spent.fees_paid |= {self._fee_of[source]}
                spent.booked |= {source}
            if any(line.is_order and line.product not in record.answered for line in lines):
                return spent  # the rest of this round is still to be bought
            spent.rounds_left -= any((line.standing, line.basis) == (OPEN, POLICY) for line in answered)

    def _step(self, record: Record, application: _Application, state: PurchaseState) -> _Step:
        """Returns what the record wants and gets in this state, which it may change."""
        state, sources = state.by_product(record.no_hits, self._chains)
        held, scorer, met = state.having(HELD), self._scorer, application.met_overrides
        override = (
            next((each for each in met if self._reads[each] <= held), NO_OVERRIDE) if met else NO_OVERRIDE
        )
        if override == NO_OVERRIDE:
            state.required |= self._always_required
        after_required = state.after_ordering(state.order_required(), PENDING)
        plan, score = (
            self._model.policy.plan_of(application.cluster),
            partial(scorer.routing_score, record, held),
        )
        taken = route(plan, record, score, scorer.routing_state(after_required))
        conclusion = scorer.conclude(record, held, after_required, taken)

        places, decision, is_undecided = (
            conclusion.places,
            conclusion.decision,
            conclusion.decided_by == UNDECIDED,
        )
        if override != NO_OVERRIDE:
            conclusion = conclusion if held.issuperset(places) else conclusion._replace(decided_by=UNDECIDED)
            places, decision, is_undecided = {}, int(self._overrides.decisions[override]), False
        needed = self._required_for.get(
            len(self._required_for) - 1 if decision == NO_DECISION else decision, NOTHING
        )
        if not (is_undecided or needed <= held):
            wanted = range(len(sources)) if state.is_explored else (*places, *state.required)
            if not any(state.standing[product] in (OPEN, RETRY) for product in wanted):
                state.required |= needed
                state.order_required()
        lines = plan_lines(state, places) if all(self._reads[each] for each in met) else []
        if self._chains:
            lines = [_addressed(line, sources[line.product]) for line in lines]

        status = INCOMPLETE if is_undecided or any(line.basis == REQUIRED for line in lines) else FINAL
        status = PROVISIONAL if any(line.is_order for line in lines) else status
        is_on_policy = not taken.deviated and taken.wanted_places() == places
        return _Step(conclusion, override, status, lines, is_on_policy)

    def _result(self, record: Record, application: _Application, step: _Step) -> Result:
        conclusion, names, spec = step.conclusion, self._sources, self._model.spec
        is_final = step.status == FINAL
        is_overridden = is_final and step.override != NO_OVERRIDE
        columns = {spec.id: record.fields.get(spec.id)} if spec.id else {}
        columns |= {
            "orders": [
                Order(names[p], to_decimal(cost), BASES[basis])
                for p, own, basis, cost in step.lines
                if own in (OPEN, RETRY)
            ],
            "status": STATUSES[step.status],
            "blocked": {
                names[line.product]: ACTIONS[line.standing] for line in step.lines if not line.is_order
            },
            "cluster": application.cluster,
            "probability": None,
            "prediction": None,
            "products_used": self._joined_names(record.answered),
        }
        decision = conclusion.decision if is_final and spec.bands else NO_DECISION
        decision = int(self._overrides.decisions[step.override]) if is_overridden else decision
        if self._labels:
            columns["decision"] = None if decision == NO_DECISION else self._labels[decision]
        columns |= self._scorer.columns(conclusion, is_final and not is_overridden)
        if self._overrides:
            columns["decided_by"] = (
                BY_OVERRIDE if is_overridden else columns.get("decided_by", BY_MODEL if is_final else None)
            )
        if self._reason_names:
            reasons = self._reasons_of(record, step, decision)[: len(self._reason_names)] if is_final else []
            columns.update(zip_longest(self._reason_names, reasons))
        if self._reasons:
            hits = [
                each
                for each in record.answered - record.no_hits
                if self._primary_of[each] not in record.without_data
            ]
            columns[PRODUCTS_HIT] = self._joined_names(frozenset(hits))
        if self._explore:
            columns["explored"] = application.is_explored
        return Result(**columns, model_version=self._version)

    def _reasons_of(self, record: Record, step: _Step, decision: int) -> list[str]:
        """Returns a final record's reasons: its override's, and then the model's if it gives the same decision."""
        conclusion, reasons = step.conclusion, []
        agrees = step.override == NO_OVERRIDE or (
            conclusion.decision == decision and conclusion.decided_by != UNDECIDED
        )
        if self._reasons and agrees and conclusion.decision in self._explained:
            contributions = self._scorer.contributions(record, conclusion)
            reasons = self._reasons.ranked(contributions, conclusion.shown, record.without_data)
        first = None if step.override == NO_OVERRIDE else self._overrides.reasons[step.override]
        return list(dict.fromkeys([first, *reasons])) if first else reasons

    def _is_explored(self, fields: Fields) -> bool:
        """Returns whether the record's id is drawn to buy everything, by the same draw as at night."""
        spec = self._model.spec
        if not (self._explore and self._explore.share and spec.id):
            return False
        if (keys := id_keys(as_column(fields.get(spec.id)))).null_count:
            raise DataError(f"{spec.id}: the id is empty, and `explore` draws its records by their ids.")
        return bool(
            exploring_draws(key_hashes(keys), spec.seed)[0] * UNIT < round(UNIT * self._explore.share)
        )

    def _with_iso_dates(self, fields: Fields, date_format: str) -> Fields:
        """Returns the fields with text in the config's `date_format` rewritten, but for numbers and exact text."""
        return {
            name: _iso_date(cell, date_format)
            if isinstance(cell, str) and name not in self._no_dates
            else cell
            for name, cell in fields.items()
        }

    def _source_named(self, name: str) -> int:
        keys = list(map(name_key, self._sources))
        if name_key(name) not in keys:
            raise ConfigError(
                f"unavailable: the model has no product {name!r}.{did_you_mean(name, self._sources)}"
            )
        return keys.index(name_key(name))

    def _join_names(self, sources: Products) -> str:
        flags = np.array([[source in sources] for source in range(len(self._sources))])
        return str(joined_names(pa.array(self._sources), flags)[0].as_py())


def _addressed(line: PlanLine, source: int) -> PlanLine:
    """Returns the line with its product replaced by its source. An order of a backup uses no round, as with RETRY."""
    return line._replace(
        product=source, standing=RETRY if source != line.product and line.is_order else line.standing
    )


@lru_cache(4 * _CACHED)
def _iso_date(text: str, date_format: str) -> str:
    return str(from_format(as_column(text), date_format)[0].as_py())
