"""The work of `compare`, which plays stored versions on one history and sets each challenger against the champion.

The champion is the first version, and the others are challengers. Each is played as it is stored, under its own rules
and at its own prices. All are measured on the same records, and their mistakes are priced at the same costs.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from cate_spark.config.names import by_name_key, match_names, name_key, name_keys
from cate_spark.config.operations import Controls, Gates
from cate_spark.config.spec import Spec
from cate_spark.data.groups import groups_of
from cate_spark.data.history import History
from cate_spark.errors import ConfigError, DataError, listing
from cate_spark.evaluation.business_case import contrast, decision_moves, figures_of, price_moves, rate
from cate_spark.evaluation.evaluator import evaluator_for
from cate_spark.evaluation.plays import HeldOutRecords, Play
from cate_spark.evaluation.results import BusinessFigures, Contrast, MeasureName
from cate_spark.evaluation.rules import rules_for_history
from cate_spark.evaluation.run import exploring_notes, exposure_column
from cate_spark.evaluation.ways import PlayedWays
from cate_spark.model.card import Estimate
from cate_spark.model.model import Model
from cate_spark.model.target import target_name
from cate_spark.policy.rules import rule_conditions
from cate_spark.spark.history import read_history
from cate_spark.spark.tables import Source
from cate_spark.storage.writers import Cell, csv_text
from cate_spark.training.promotion import has_same_prices

_DECIDING_TARGETS = {"classes", "scorecard"}  # which can be compared with each other, by their decisions

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Contender:
    """A stored version that is to be compared."""

    version: str
    model: Model
    controls: Controls  # its own rules and overrides, with any config laid over them
    trained_on: str  # the location of its history


@dataclass(frozen=True)
class GroupChange:
    """How one group of an `audit_only` column fares under the champion and under a challenger."""

    name: str  # such as "sex=F"
    records: int
    changed: float  # the share whose decision or, where there is none, whose price differs
    approval_rates: tuple[float, float] | None  # under the champion, and under the challenger


@dataclass(frozen=True)
class VersionComparison:
    """All that `compare` finds. The dicts go by version, and `contrasts` and `groups` leave out the champion."""

    history: str
    records: int
    measures: tuple[MeasureName, ...]  # the versions are judged by the first
    price_name: str | None  # "premium" or "frequency", if a record's score sets its price
    explore_share: float
    figures: dict[str, BusinessFigures]
    contrasts: dict[str, Contrast]
    groups: dict[str, tuple[GroupChange, ...]]
    notes: tuple[str, ...]

    @property
    def champion(self) -> str:
        return next(iter(self.figures))

    def to_csv(self) -> str:
        """Returns the text of results.csv, which has a row for each version."""
        return csv_text([self._row(version) for version in self.figures])

    def _row(self, version: str) -> dict[str, Cell]:
        own, found = self.figures[version], self.contrasts.get(version)
        none = Estimate(0.0, 0.0, 0.0)  # the champion does not differ from itself
        estimates = {
            **own.means,
            **{f"{name}_change": found.differences[name] if found else none for name in own.means},
            "saving": found.saving if found else none,
        }
        changes = (found.decision_changes or found.price_changes) if found else ()
        return {
            "model_version": version,
            "records": self.records,
            **{
                name + suffix: getattr(estimate, end)
                for name, estimate in estimates.items()
                for suffix, end in (("", "value"), ("_low", "low"), ("_high", "high"))
            },
            "approval_rate": own.approval_rate,
            "bad_rate": own.bad_rate,
            "incomplete": own.incomplete,
            "changed": sum(each.share for each in changes),
        }


def reference_of(contenders: Sequence[Contender]) -> Contender:
    """Returns the version whose label and costs all are measured by. Raises ConfigError if they cannot be compared."""
    reference = min(
        contenders, key=lambda each: (not each.model.spec.learnt_label, not each.model.spec.has_money_losses)
    )
    ours = reference.model
    for other in contenders:
        theirs, both = other.model, f"Versions {reference.version} and {other.version} cannot be compared"
        targets = {target_name(ours.spec), target_name(theirs.spec)}
        if len(targets) > 1 and (targets != _DECIDING_TARGETS or len(ours.classes) > 2):
            raise ConfigError(f"{both}, as their targets are of different kinds: {listing(sorted(targets))}.")
        if _outcome_of(theirs) not in (None, _outcome_of(ours)):
            raise ConfigError(f"{both}, as they predict different outcomes: their `label` keys differ.")
    return reference


def shared_terms(contenders: Sequence[Contender], configured: Spec) -> Spec:
    """Returns the reference version's spec, with the outcomes, costs and audited columns that all are to share.

    Each comes from the `configured` spec if that has it, and otherwise from the first version that does.
    """
    spec, specs = reference_of(contenders).model.spec, [each.model.spec for each in contenders]

    def first(key: str) -> Any:
        return next(filter(None, (getattr(each, key) for each in (configured, *specs))), getattr(spec, key))

    keys = [
        "decision",
        "audit_only",
        "weight",
        "random_sample",
        *("label", "positive") * (not spec.learnt_label),
    ]
    terms = replace(spec, **{key: first(key) for key in keys})
    if not terms.decision and len(set(map(target_name, specs))) > 1:
        raise ConfigError(
            "A scorecard and a learnt model can be compared only by what their decisions cost. Give that, as in "
            '--set "decision={false_negative: 300, false_positive: 100}".'
        )
    return terms


def read_for_comparison(
    source: Source, contenders: Sequence[Contender], terms: Spec
) -> tuple[dict[str, History], list[str]]:
    """Returns each version's view of one sample of the table, and a note on each rule that could not be applied."""
    specs = [each.model.spec for each in contenders]
    # These two keys describe the table that a version was trained on, and this one may have no such column.
    weight, flag = (
        name if _present([name], source) else None for name in (terms.weight, terms.random_sample)
    )
    terms = replace(terms, weight=weight, random_sample=flag)
    rules = [rules_for_history(source, each.model.spec, each.controls) for each in contenders]
    # The table is read once, so each version's rules get numbers of their own.
    renumbered = [
        {product * len(rules) + place: rule for product, rule in own.applied.items()}
        for place, own in enumerate(rules)
    ]
    every_rule = {number: rule for own in renumbered for number, rule in own.items()}
    statuses = _present((name for own in specs for name in own.marker_columns("status").values()), source)
    extra = [*statuses, *exposure_column(terms, source)]
    extra += (
        name for own, spec in zip(rules, specs, strict=True) for name in own.override_columns(source, spec)
    )
    whole = read_history(source, _spec_to_read(specs, terms, source), extra, draws=True, rules=every_rule)

    histories, notes = {}, list[str]()
    for each, own, numbered in zip(contenders, rules, renumbered, strict=True):
        aliases = zip(rule_conditions(own.applied), rule_conditions(numbered), strict=True)
        answers = {alias: whole.answers[read_as] for alias, read_as in aliases}
        view = view_of(whole, each.model.spec, terms)
        histories[each.version] = replace(
            view, rules=own.applied, answers=answers, overrides=own.applied_overrides
        )
        notes += (f"Version {each.version}: {note}" for note in own.omissions)
    return histories, notes


def view_of(history: History, spec: Spec, terms: Spec) -> History:
    """Returns the history as a version with this spec sees it: under its names, and with the shared terms' columns."""
    keys = ("label", "positive", "audit_only", "weight", "random_sample")
    spec = replace(spec, **{key: getattr(terms, key) for key in keys})
    names = match_names([*spec.named_columns, *spec.marker_columns("status").values()], history.cells)
    cells = {**history.cells, **{name: history.cells[spelling] for name, spelling in names.items()}}
    return replace(history, spec=spec, cells=cells)


def compare(
    contenders: Sequence[Contender],
    histories: Mapping[str, History],
    terms: Spec,
    gates: Gates,
    explore_share: float = 0.0,
    notes: Iterable[str] = (),
) -> VersionComparison:
    """Returns how the versions do on the records that all of them can read. `terms` comes from `shared_terms`."""
    reference = reference_of(contenders)
    history = histories[reference.version]
    if (
        _outcome_of(reference.model)
        and not terms.has_counts
        and history.classes.names != reference.model.classes.names
    ):
        raise DataError(
            f"The label {terms.label!r} has the classes {listing(history.classes.names)} in {history.location}, but "
            f"the versions predict {listing(reference.model.classes.names)}. Give a history with those."
        )
    records = _common_records(contenders, histories, gates)
    # Cut-offs set the price of each band's mistakes, so bands are priced only if all versions share them.
    has_same_bands = all(each.model.spec.bands == terms.bands for each in contenders)
    costs = terms if has_same_bands else replace(terms, bands=None)
    measurer = evaluator_for(terms).measurer(
        records[reference.version].play_everything(reference.model), costs
    )

    ways, notes = {}, [*history.notes, *notes, *measurer.notes]
    for each in contenders:
        log.info("Playing version %s", each.version)
        play = records[each.version].play(each.model)
        ways[each.version] = measurer.way(play, explores=bool(explore_share))
        notes += _caveats(each, play, contenders[0], explore_share)
    if left_out := len(history.labels) - len(measurer.records.rows):
        notes.append(
            f"Left out {left_out:,} of the {len(history.labels):,} sampled rows, which a version cannot read, or "
            "which lack a full score."
        )
    if history.unlabelled:
        notes.append(f"{history.unlabelled:,} records have no label, and were left out.")

    log.info("Measuring the uncertainty")
    played = measurer.side_by_side(ways, explore_share)
    champion, *challengers = ways
    return VersionComparison(
        history=history.location,
        records=played.records,
        measures=tuple(played.measures),
        price_name=played.price_name,
        explore_share=explore_share,
        figures={version: figures_of(played, version) for version in ways},
        contrasts={version: contrast(played, version, champion) for version in challengers},
        groups={
            version: tuple(_group_changes(played, version, champion, measurer.records))
            for version in challengers
        },
        notes=tuple(dict.fromkeys(notes)),
    )


def _spec_to_read(specs: Sequence[Spec], terms: Spec, source: Source) -> Spec:
    """Returns `terms` with the inputs of all the specs. A points table needs no column of scores beside it."""
    scores = [own.score_column for own in specs if not own.scorecard or _present([own.score_column], source)]
    inputs = [name for own in specs for name in (*own.free_columns, *own.priced_columns)]
    priced = name_keys(terms.priced_columns)
    observed = [name for name in (*inputs, *filter(None, scores)) if name_key(name) not in priced]
    known = name_keys([*inputs, *terms.audit_only, terms.label or ""])

    def distinct(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(by_name_key(names).values())

    return replace(
        terms,
        observed=distinct(observed),
        categorical=distinct(name for own in specs for name in own.categories if name_key(name) in known),
        exact_text=distinct(name for own in specs for name in own.exact_text if name_key(name) in known),
        special_values={},
        incumbent=terms.incumbent and replace(terms.incumbent, score_column=None),
    )


def _present(names: Iterable[str | None], source: Source) -> list[str]:
    return list(match_names(filter(None, names), source.columns))


def _outcome_of(model: Model) -> tuple[object, ...] | None:
    """Returns what tells apart the outcomes that models learn, or None for a model that keeps an incumbent."""
    spec = model.spec
    classes = () if spec.has_counts else (model.classes.names, model.classes.positive)
    outcome = name_key(spec.label or ""), name_key(spec.time_on_risk or ""), classes
    return outcome if spec.learnt_label else None


def _common_records(
    contenders: Sequence[Contender], histories: Mapping[str, History], gates: Gates
) -> dict[str, HeldOutRecords]:
    """Returns the records that every version can be measured on, in one order, and encoded for each version."""
    own = {}
    for each in contenders:
        history, encoder, evaluator = (
            histories[each.version],
            each.model.encoder,
            evaluator_for(each.model.spec),
        )
        try:
            evaluator.check_playable(history, encoder, gates)
            own[each.version] = evaluator.measurer.records_of(history, encoder)
        except DataError as error:
            raise DataError(f"Version {each.version}: {error}") from None
    shared = reduce(np.intersect1d, (records.rows for records in own.values()))
    if not len(shared):
        raise DataError(
            f"No row of {history.location} can be scored in full by all the versions. Give more history."
        )
    return {
        version: records.take(np.intersect1d(records.rows, shared, return_indices=True)[1])
        for version, records in own.items()
    }


def _caveats(contender: Contender, play: Play, champion: Contender, explore_share: float) -> Iterator[str]:
    """Yields a sentence for each way in which a version's figures could mislead."""
    name, spec, sample = f"Version {contender.version}", contender.model.spec, play.records.sample
    if contender.trained_on == play.records.history.location:
        yield f"{name} was trained on this table, which flatters it. Compare on records that no version has seen."
    if not has_same_prices(spec, champion.model.spec):
        yield f"{name} has other prices than {champion.version}. Each version's spend is at its own prices."
    lacks_data = (play.final.held & ~sample.batch.held & ~sample.purchases.random[:, None]).any(axis=0)
    if lacks_data.any():
        yield (
            f"{name} orders data that the history lacks for {np.average(lacks_data, weights=sample.weights):.1%} of "
            "the records. They pay for it, and are scored without it. If a random share got everything, name its "
            "column in `random_sample`."
        )
    yield from exploring_notes(spec, explore_share)


def _group_changes(
    played: PlayedWays, version: str, champion: str, records: HeldOutRecords
) -> Iterator[GroupChange]:
    """Yields the share that changes sides, and both approval rates, in each group that a report may show."""
    own, rival, history = played.ways[version], played.ways[champion], records.history
    has_decisions = bool(own.decisions and rival.decisions)
    moves_of = decision_moves(own, rival) if has_decisions else price_moves
    pairs = (rival.usual, own.usual), (rival.explored, own.explored)
    changed = played.mix(*(np.any(list(moves_of(*pair).values()), axis=0).astype(float) for pair in pairs))
    for column, cells in history.audited(records.rows).items():
        for name, members in groups_of(history.spec, column, cells, played.ids):
            before, after = (
                rate(played, way, lambda each: each.is_approved, members) for way in (rival, own)
            )
            yield GroupChange(
                name=f"{column}={name}",
                records=len(np.unique(played.ids[members])),
                changed=float(np.average(changed, weights=played.weights * members)),
                approval_rates=(before, after) if has_decisions and played.classes == 2 else None,
            )
