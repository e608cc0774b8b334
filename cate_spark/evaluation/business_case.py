"""The figures of a business case: what each way of buying data spends and loses, and whom it treats differently.

Every figure is an expectation over which records are explored, that is, chosen at random to buy everything. Money is
in currency units, and is averaged over all records.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from cate_spark.arrays import Flags, Floats
from cate_spark.data.label import UNLABELLED
from cate_spark.evaluation.bootstrap import with_interval
from cate_spark.evaluation.results import MEASURES, BusinessFigures, Change, Contrast
from cate_spark.evaluation.ways import Amounts, PlayedRecords, PlayedWays, Way

Moves = dict[str, Flags]  # the records that make each kind of move, by its name

_NO_DECISION = "no decision"
_LARGE_MOVE = 0.1  # of a price


def figures_of(played: PlayedWays, name: str) -> BusinessFigures:
    """Returns the spend, the losses, the approval rate and the bad rate of one way of buying."""
    way = played.ways[name]
    has_approvals = played.classes == 2 and bool(way.decisions)
    is_known, is_bad = played.labels != UNLABELLED, played.labels == played.bad_class
    approved_known = rate(played, way, lambda each: each.is_approved & is_known)
    approved_bad = rate(played, way, lambda each: each.is_approved & is_bad)
    return BusinessFigures(
        means={figure: with_interval(means) for figure, means in played.means[name].items()},
        exploring_spend=played.explore_share
        * played.mean(way.explored.figures["spend"] - way.usual.figures["spend"]),
        approval_rate=rate(played, way, lambda each: each.is_approved) if has_approvals else None,
        bad_rate=approved_bad / approved_known if has_approvals and approved_known else None,
        incomplete=rate(played, way, lambda each: ~each.is_final),
    )


def rate(
    played: PlayedWays, way: Way, flags_of: Callable[[PlayedRecords], Flags], among: Flags | bool = True
) -> float:
    """Returns the share of the records, or of those `among`, that are flagged under this way of buying."""

    def share(each: PlayedRecords) -> float:
        weights = each.holder_weights * among
        return float(np.average(flags_of(each), weights=weights if weights.any() else played.weights * among))

    return played.mix(share(way.usual), share(way.explored))


def contrast(played: PlayedWays, name: str, rival_name: str) -> Contrast:
    """Returns how one way of buying differs from a rival, on the same records."""
    own, rival, measure = played.ways[name], played.ways[rival_name], played.measures[0]
    differences = {key: means - played.means[rival_name][key] for key, means in played.means[name].items()}
    in_money = MEASURES[measure].in_money
    saving = with_interval(-differences["spend"] - in_money * differences[measure])

    swing = played.mix(own.usual.swing - rival.usual.swing, own.explored.swing - rival.explored.swing)
    at_worst = np.maximum(swing * (1 - played.chances), -swing * played.chances) * (
        played.labels == UNLABELLED
    )
    return Contrast(
        differences={key: with_interval(means) for key, means in differences.items()},
        saving=saving,
        worst_saving=saving.value - played.mean(at_worst) if at_worst.any() else None,
        decision_changes=_changes(played, own, rival, decision_moves(own, rival), measure == "decision_loss"),
        price_changes=_changes(played, own, rival, price_moves, in_money) if played.price_name else (),
    )


def decision_moves(own: Way, rival: Way) -> Callable[[PlayedRecords, PlayedRecords], Moves]:
    """Returns a function that sorts out the changed decisions. If the ways name theirs differently, approval counts."""
    has_same_names = set(own.decisions) == set(rival.decisions)

    def sides(way: Way, records: PlayedRecords) -> Moves:
        named = {"approved": records.is_approved, "not approved": records.is_final & ~records.is_approved}
        if has_same_names:
            named = {name: records.decision == number for number, name in enumerate(way.decisions)}
        return named | {_NO_DECISION: ~np.any(list(named.values()), axis=0)}

    def moves(before: PlayedRecords, after: PlayedRecords) -> Moves:
        if not (own.decisions and rival.decisions):
            return {}
        then, now = sides(rival, before), sides(own, after)
        return {f"{old} → {new}": then[old] & now[new] for old in then for new in now if old != new}

    return moves


def price_moves(before: PlayedRecords, after: PlayedRecords) -> Moves:
    """Returns the records whose premium or frequency moves, by the direction and the size of the move."""
    rise, large = (after.score / before.score - 1).round(9), f"{_LARGE_MOVE:.0%}"
    return {
        f"lower by over {large}": rise < -_LARGE_MOVE,
        f"lower by up to {large}": (rise >= -_LARGE_MOVE) & (rise < 0),
        f"higher by up to {large}": (rise > 0) & (rise <= _LARGE_MOVE),
        f"higher by over {large}": rise > _LARGE_MOVE,
        "no longer given": np.isnan(after.score) & ~np.isnan(before.score),
        "newly given": np.isnan(before.score) & ~np.isnan(after.score),
    }


def joint_weights(played: PlayedWays, before: PlayedRecords, after: PlayedRecords) -> Floats:
    """Returns how many records each stands for in two plays at once. It is 1 unless the history bought at random."""
    weights = np.array([before.holder_weights, after.holder_weights])
    return weights.all(axis=0) * weights.max(axis=0) / played.weights


def _changes(
    played: PlayedWays,
    own: Way,
    rival: Way,
    moves_of: Callable[[PlayedRecords, PlayedRecords], Mapping[str, Flags]],
    is_priced: bool,
) -> tuple[Change, ...]:
    """Returns each kind of move that any record makes, with its outcomes and, if it `is_priced`, what it costs."""
    pairs, measure = ((rival.usual, own.usual), (rival.explored, own.explored)), played.measures[0]
    usual, explored = (moves_of(*pair) for pair in pairs)
    stands_for = [joint_weights(played, *pair) for pair in pairs]
    movers = {
        name: (usual[name] * stands_for[0], explored[name] * stands_for[1])
        for name in usual
        if played.mix(usual[name] @ stands_for[0], explored[name] @ stands_for[1])
    }
    losses = [after.uncorrected[measure] - before.uncorrected[measure] for before, after in pairs]
    swings = [after.swing - before.swing for before, after in pairs]
    amounts = [
        Amounts(
            moved * losses[0], if_explored * losses[1], played.mix(moved * swings[0], if_explored * swings[1])
        )
        for moved, if_explored in movers.values()
    ]
    costs = map(with_interval, played.resampled(amounts) if is_priced and amounts else ())

    changes = []
    for name, (moved, if_explored) in movers.items():
        weights = played.mix(moved, if_explored) * played.weights
        known = weights * (played.labels != UNLABELLED) * (played.classes == 2)
        changes.append(
            Change(
                name=name,
                records=len(np.unique(played.ids[weights > 0])),
                share=float(weights.sum() / played.weights.sum()),
                with_outcome=len(np.unique(played.ids[known > 0])),
                bad_rate=float(known @ (played.labels == played.bad_class) / known.sum())
                if known.any()
                else None,
                cost=next(costs, None),
            )
        )
    return tuple(changes)
