"""Scoring that charges an insurer's filed rating plan exactly, while it orders only some of the reports (products).

No premium is an estimate. A factor whose report was not ordered is rated at its default. A record is final once the
policy wants nothing more for it, and never while it lacks a report that the policy wanted, unless a rule forbids that
report. Leakage is the share of the full premium (with every report that a record may have) that is mis-rated.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.money import UNIT, to_money_array
from cate_spark.config.sections import Incumbent, Pricing
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Cells, EncodedBatch
from cate_spark.errors import ConfigError
from cate_spark.model.certificate_check import CertificateCheck
from cate_spark.model.columns import coded
from cate_spark.model.decide import simulate, starting_state
from cate_spark.model.model import FINAL, UNDECIDED, Decisions, Model
from cate_spark.model.target import Conclusion, OutputCache, ScorePart, ScoreParts, Target, source_of
from cate_spark.policy.policy import STOP
from cate_spark.policy.record_state import HELD, INELIGIBLE, MISSING, OPEN, UNAVAILABLE, RecordState
from cate_spark.policy.routing import Route, places_to_complete, wanted_places
from cate_spark.targets.rating_plan.betting import STAKES_AGAINST, Ceiling
from cate_spark.targets.rating_plan.premiums import MisratedPremium, Rater

DECIDED_BY = ("incumbent", "defaults")
INCUMBENT, DEFAULTS = range(2)
_PREMIUM_TYPE = pa.decimal128(18, 2)
_STEPS = (
    10**9
)  # logs are summed as whole steps, so that no result depends on how records are split into batches


class RatingPlanTarget(Target):
    """The scoring logic for a rating plan, which rates a factor at its default if its report was not worth ordering."""

    stored_types: ClassVar[Mapping[str, type]] = {"rater": Rater}
    has_probabilities, takes_pricing = False, True
    unfamiliar_no_hit_notice = (
        "They are rated at the plan's missing level, and are incomplete if it has none."
    )

    @staticmethod
    def applies_to(spec: Spec) -> bool:
        return spec.has_rating_plan

    def check_spec(self) -> None:
        """Raises a ConfigError for a key that has no meaning with a rating plan."""
        if faults := list(_faults(self.spec)):
            raise ConfigError("\n".join(faults))

    @property
    def objective(self) -> MisratedPremium:
        """The loss to minimise: the mis-rated premium, times the chance that the quote becomes a policy."""
        return MisratedPremium(self.spec.bands, (self.spec.pricing or Pricing()).fixed_conversion)

    def scores(self, outputs: Floats) -> Floats:
        """Returns each record's premium so far."""
        return outputs[:, 0]

    def output_cache(self, model: Model, batch: EncodedBatch, held: Flags) -> OutputCache:
        """Returns a cache of the premiums that follow from any of the reports in hand."""
        return OutputCache(model, batch, held, np.zeros_like(held))

    def routing_state(self, state: RecordState) -> RecordState:
        """Returns the state with each report that a rule forbids as if it had come, so that its defaults stand."""
        return replace(state, standing=np.where(state.standing == INELIGIBLE, np.int8(HELD), state.standing))

    def conclude(
        self, model: Model, batch: EncodedBatch, state: RecordState, taken: Route, outputs: OutputCache
    ) -> Conclusion:
        """Returns each record's premium from all the reports that it holds, and the reports that it still wants."""
        rater, needed, standing = rater_of(model), model.encoder.needed, state.standing
        premiums = outputs.of(np.arange(len(batch)), state.held)
        is_informed = self.routing_state(state).held[needed].all(axis=0)
        is_failed = (standing == UNAVAILABLE) | (standing == MISSING)
        places = wanted_places(model.policy.flat, taken)

        # A record that the certificate does not cover orders every report. So does one that ran out of rounds under
        # another policy. A failed report is no such reason, as the others could not make up for it.
        orders_all = (rater.highest_premiums(batch) > rater.premium_limit) | model.certificate_failed
        orders_all |= taken.deviated & ~(taken.passed_over & is_failed).any(axis=0)
        if len(records := np.flatnonzero(orders_all & ~is_informed)):
            own = replace(state.take(records), rounds_left=np.ones(len(records), int))
            places[:, records] = places_to_complete(model.prices, needed, rater.widths(len(needed)), own)
        is_unrated = np.isnan(premiums[:, 0])
        places[:, is_informed] = 0
        places[is_unrated & (standing == OPEN)] = 0
        at_end = (taken.halted_at == STOP) & ~taken.deviated & ~orders_all
        decided_by = np.select(
            [is_unrated, state.held[needed].all(axis=0), is_informed | at_end],
            [UNDECIDED, INCUMBENT, DEFAULTS],
            UNDECIDED,
        )
        return Conclusion(premiums, decided_by, places)

    def prediction_columns(self, model: Model, decisions: Decisions) -> dict[str, pa.Array]:
        """Returns the output columns `decided_by` and `premium`, which are null unless the plan gave the result."""
        is_open = ~decisions.is_by_model
        micros = _cents(np.where(is_open, 0, decisions.outputs[:, 0])) * (UNIT // 100)
        premiums = to_money_array(micros).cast(_PREMIUM_TYPE)
        return {
            "decided_by": coded(pa.array(decisions.decided_by.astype(np.int8), mask=is_open), DECIDED_BY),
            "premium": premiums.take(pa.array(np.arange(len(premiums)), mask=is_open)),
        }

    def count_predictions(self, model: Model, decisions: Decisions) -> Counter[Any]:
        """Returns the sum of a batch's final premiums in cents, and how many rest on every report and on defaults."""
        is_final = decisions.is_by_model
        counts = np.bincount(decisions.decided_by[is_final], minlength=len(DECIDED_BY)).tolist()
        cents = int(_cents(decisions.outputs[is_final, 0]).sum())
        return Counter(dict(zip(DECIDED_BY, counts, strict=True)) | {"cents": cents})

    def summarise_predictions(self, model: Model, sums: Counter[Any], records: int) -> dict[str, Any]:
        """Returns those counts for a nightly run, and the mean of its final premiums, which is None if it has none."""
        counts = {name: sums[name] for name in DECIDED_BY}
        final = sum(counts.values())
        return {
            "decided_by": counts,
            "premium": {"mean": round(sums["cents"] / final / 100, 2) if final else None},
        }

    def score_parts(self, model: Model, cells: Cells) -> ScoreParts:
        """Returns the base rate, each factor's level, relativity and source, and the minimum premium if it applies."""
        table, rater, (batch, _) = model.encoder.points_table, rater_of(model), model.encoder.encode(cells)
        assert table
        relativities = rater.relativities(batch, batch.held)[:, 0]
        parts = [ScorePart("base rate", "", rater.base_rate, "the rating plan", "")]
        for (index, factor), relativity in zip(table.variables.items(), relativities.tolist(), strict=True):
            column, default = factor.column, table.defaults.get(index)
            cell, source = cells[column.name], source_of(self.spec, batch, column)
            level = factor.bin_of(cell)
            if default and not batch.held[column.product, 0]:
                cell = cells[default.declared] if default.declared else pa.nulls(1)
                level, source = (
                    (default.declared and factor.bin_of(cell)) or None,
                    f"declared in {default.declared}",
                )
                if not level:
                    level, source = (
                        default.level,
                        "the default level" if default.is_named else "the cheapest level",
                    )
                source += f", without {self.spec.products[column.product].name}"
            elif default and batch.without_data[column.product, 0]:
                level = factor.bin_of(pa.nulls(1, pa.string()))
            amount = None if np.isnan(relativity) else relativity
            parts.append(
                ScorePart(column.name, cell[0].as_py(), amount, source, level.label if level else "")
            )
        if rater.base_rate * relativities.prod() < rater.min_premium:
            parts.append(ScorePart("minimum premium", "", rater.min_premium, "it applies instead", ""))
        return ScoreParts("Relativity", "Source", parts)

    def compare_explored(
        self, model: Model, decisions: Decisions, is_new: Flags
    ) -> tuple[Ints, Counter[Any]]:
        """Returns the new explored records that are final, and sums on the premiums that the policy would give them."""
        records = np.flatnonzero(is_new & (decisions.status == FINAL) & (decisions.decided_by != UNDECIDED))
        batch = decisions.batch.take(records)
        start = starting_state(self.spec, batch)
        start.standing[~batch.held] = INELIGIBLE  # exploring ordered all that it could
        alone = simulate(replace(model, certificate_failed=False), batch, start)
        full = decisions.outputs[records, 0]
        errors = np.abs(alone.outputs[:, 0] - full) * (alone.status == FINAL)
        logs = np.floor(ceiling_of(model).log_winnings_against(errors, full) * _STEPS).astype(np.int64)
        sums: Counter[Any] = Counter(dict(enumerate(logs.sum(axis=1).tolist())))
        sums.update(premium=int(_cents(full).sum()), misrated=int(_cents(errors).sum()))
        sums["differed"] = int(np.count_nonzero(errors))
        return records, sums

    def check_certificate(
        self, check: CertificateCheck, records: int, sums: Counter[Any]
    ) -> CertificateCheck:
        """Returns the state of the test of the ceiling, given the night's sums from `compare_explored`."""
        totals = {
            name: round(check.sums.get(name, 0) + sums[name] / 100, 2) for name in ("premium", "misrated")
        }
        if records:
            logs = np.array([[sums[stake] / _STEPS for stake in range(len(STAKES_AGAINST))]])
            check = check.with_evidence(
                records, sums["differed"], logs, np.array([[self.spec.leakage_bound]])
            )
        return replace(check, sums=totals)


TARGET = RatingPlanTarget


def rater_of(model: Model) -> Rater:
    assert isinstance(model.classifier.scorer, Rater)
    return model.classifier.scorer


def ceiling_of(model: Model) -> Ceiling:
    """Returns the model's ceiling on leakage, in the form in which it is tested."""
    rater = rater_of(model)
    return Ceiling(model.spec.leakage_bound or 0.0, rater.largest_error, rater.premium_limit)


def _cents(premiums: Floats) -> Ints:
    return np.rint(premiums * 100).astype(np.int64)


def _faults(spec: Spec) -> Iterator[str]:
    """Yields a message for each key of the config that a rating plan cannot honour."""
    assert spec.incumbent
    if spec.incumbent.scorecard:
        yield "incumbent: has both `scorecard`, which adds points, and `rating_plan`, which multiplies. Keep one."
    if spec.incumbent.max_disagreement != Incumbent.max_disagreement:
        yield "incumbent.max_disagreement: is for a scorecard's decisions. For a rating plan, give `max_leakage`."
    if spec.decision:
        yield "decision: prices a wrong class, but a rating plan's loss is the mis-rated premium. Leave it out."
    if spec.reasons:
        yield (
            "reasons: are not given with a rating plan, as a factor at its default says nothing of the applicant. "
            "Leave it out. `explain` shows each factor's level, relativity and source."
        )
    unusable = {
        "monotone": bool(spec.monotone),
        "selector": spec.selector.name != "waterfall",
        "selector.router: score": spec.selector.options.get("router") == "score",
        "fill": spec.fill != "missing",
        "budget.max_products: auto": spec.budget.max_products == "auto",
    }
    for key in filter(unusable.get, unusable):
        yield (
            f"{key} cannot be combined with `incumbent.rating_plan`, which estimates nothing and always plans a "
            "waterfall of segments. Leave it out."
        )
