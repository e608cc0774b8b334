"""The evaluation of a policy that was learnt from outcomes, against buying nothing, everything and one basket.

A basket is a set of products (paid data), and a spec is a parsed config. A play is a simulation of a model's purchases
and decisions on test records. A method is a named way of buying, and a sweep tests it at several values of one budget
limit. The rules say which products a record may or must buy. The full bill is the cost of buying all products.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from cate_spark.config.sections import Budget
from cate_spark.config.spec import Spec
from cate_spark.data.design_matrix import DesignMatrix
from cate_spark.data.encoder import Encoder
from cate_spark.data.prices import Prices
from cate_spark.data.sample import Sample
from cate_spark.errors import BudgetError, ConfigError
from cate_spark.evaluation import methods
from cate_spark.evaluation.evaluator import Evaluator, PolicyTest
from cate_spark.evaluation.experiment import Experiment, stated_limit
from cate_spark.evaluation.measurer import Measurer
from cate_spark.evaluation.plays import HeldOutRecords, Play
from cate_spark.evaluation.results import Findings, Headline, MethodFindings, MethodSummary, Sweep
from cate_spark.evaluation.splits import Split
from cate_spark.evaluation.verdict import headline
from cate_spark.evaluation.ways import PlayedWays, joined
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.model.scorers import Classifier, LinearScorer
from cate_spark.policy.policy import Basket
from cate_spark.selection import selector_named
from cate_spark.selection.review import must_pay
from cate_spark.training.clusters import ClusteredState, fit_clusters, needs_clusters
from cate_spark.training.planning import PolicyPlanner
from cate_spark.training.trainer import PlannedModel

Played = TypeVar("Played")  # a dataclass of arrays, with one entry for each test record

_WORTH_KEPT = 0.9  # the share of all products' loss reduction that `bill_share` must reach


@dataclass(frozen=True)
class MethodResult:
    """One row of results.csv: a method's scores on one train/test split, under one budget."""

    method: str
    split: int
    sweep: Sweep  # "none": at the configured budgets
    budget: float | None  # the swept limit or, with no sweep, the first limit that the config sets
    scores: Any  # the target's own dataclass of metrics


@dataclass(frozen=True, eq=False)
class RivalPlays(Generic[Played]):
    """The simulated results, on one split's test records, of the policy and of its three baselines (rivals)."""

    ways: dict[str, Played]  # "policy", "nothing", "everything", "fixed": the target's own results
    played: PlayedWays  # the same four, with exploring
    fixed_basket: Basket


class SplitSimulator(ABC, Generic[Played]):
    """A simulator for one split: it fits a method's policy on the training records, and runs it on the test records."""

    def __init__(self, state: ClusteredState, test: HeldOutRecords, measurer: type[Measurer]) -> None:
        self.state, self.test, self._measurer_class = state, test, measurer
        self._planners: dict[tuple[bool, bool], PolicyPlanner] = {}

    @abstractmethod
    def result_of(self, play: Play) -> Played:
        """Returns each test record's predictions, bill and losses."""

    @abstractmethod
    def scores_of(self, result: Played) -> Any:
        """Returns the metrics of one way of buying, as a dataclass whose fields are columns of results.csv."""

    def plan(self, spec: Spec, for_any_basket: bool = False) -> PlannedModel:
        """Returns a model with a policy fitted for `spec`. With `for_any_basket`, it can score any set of products."""
        for_any_basket |= bool(self.test.history.rules or Prices.of(spec).reserved)
        for_any_basket |= _needs_any_basket_classifier(spec)
        if (key := (needs_clusters(spec), for_any_basket)) not in self._planners:
            state = self.state.clustered_for(spec)
            if not for_any_basket:
                state = replace(
                    state, out_of_fold=cache(partial(_constant_predictions, state.planning_sample))
                )
            self._planners[key] = PolicyPlanner(state)
        return self._planners[key].plan(spec)

    @cached_property
    def measurer(self) -> Measurer:
        """The measurer of the test records, which holds the play of buying all that the rules allow."""
        model = self.plan(methods.everything(self.state.spec)).model
        return self._measurer_class(self.test.play_everything(model), self.state.spec)

    def score(self, method: str, budget: Budget) -> Any:
        """Returns a method's scores on the test records, under this budget."""
        spec = replace(self.state.spec, budget=budget)
        if method == "everything":
            return self.scores_of(self.result_of(self.measurer.everything))
        plays = (
            self.test.play(self.plan(each).model, budget) for each in methods.baseline(method).specs(spec)
        )
        return combine([self.scores_of(self.result_of(play)) for play in plays])


class OutcomeEvaluator(Evaluator[SplitSimulator[Played], RivalPlays[Played], Findings], ABC):
    """The base of these evaluators. A split's methods and budgets all share the tables that Spark counts once."""

    default_sweeps = ("average", "max_products")

    simulator: ClassVar[type[SplitSimulator[Any]]]

    @staticmethod
    def default_methods(spec: Spec) -> tuple[str, ...]:
        """Returns the default methods: buy nothing ("observed"), a fixed basket, the config's own, and everything."""
        return tuple(dict.fromkeys(["observed", "fixed", spec.selector.name, "everything"]))

    @classmethod
    def check_experiment(cls, experiment: Experiment) -> None:
        """Raises a ConfigError for a sweep of a bound that only an incumbent has."""
        for sweep in sorted({"max_disagreement", "max_leakage"}.intersection(experiment.sweeps)):
            raise ConfigError(f"--sweep: {sweep} needs `incumbent` in the config.")

    def fit_split(self, split: Split) -> tuple[ClusteredState, SplitSimulator[Played]]:
        """Returns the clusters fitted on the split's training records, and a simulator for its test records."""
        history, training = self.history, self.history.where(split.trains)
        encoder = Encoder.fit(history.spec, training.cells)
        rivals = (
            spec for name in self.experiment.methods for spec in methods.baseline(name).specs(history.spec)
        )
        state = fit_clusters(training, encoder, with_classifier=False, rivals=rivals)
        test = self.measurer.records_of(history, state.encoder, split.tests)
        return state, self.simulator(state, test, self.measurer)

    def test_policy(self, fitted: SplitSimulator[Played], is_shown: bool) -> PolicyTest[RivalPlays[Played]]:
        """Returns the configured policy, with its own and the baselines' results on the split's test records."""
        spec, share = self.history.spec, self.experiment.explore_share
        # The model in the report needs a full card, and an explored record holds more than any plan buys.
        policy = fitted.plan(spec, for_any_basket=is_shown or bool(share))
        fixed = fitted.plan(methods.best_fixed_basket(spec), for_any_basket=bool(share)).model
        measurer = fitted.measurer
        plays = {
            "policy": fitted.test.play(policy.model),
            "nothing": fitted.test.play(fitted.plan(methods.nothing(spec)).model, spec.budget),
            "everything": measurer.everything,
            "fixed": fitted.test.play(fixed, spec.budget),
        }
        # A fixed basket would run under the same config as the policy, and so would explore too.
        explorers = ("policy", "fixed") if share else ()
        ways = {name: measurer.way(play, name in explorers, spec.budget) for name, play in plays.items()}
        results = {name: fitted.result_of(play) for name, play in plays.items()}
        rivals = RivalPlays(results, measurer.side_by_side(ways, share), fixed.policy.plans[0].first_basket)
        return PolicyTest(policy, fitted.test.rows, rivals)

    def test_method(
        self, fitted: SplitSimulator[Played], policy: PolicyTest[RivalPlays[Played]], split: int, method: str
    ) -> Iterator[MethodResult]:
        """Yields a method's scores on one split: at the configured budget, and at each value of each sweep."""
        spec, baseline = self.history.spec, methods.baseline(method)
        if not baseline.takes_budget:
            yield MethodResult(method, split, "none", None, fitted.score(method, spec.budget))
            return
        for sweep, budget in self.experiment.budgets(spec):
            limit = stated_limit(budget, sweep)
            is_papers_test = self.experiment.random_prices and baseline.is_papers
            if is_papers_test and must_pay(replace(spec, budget=budget)):
                # The CATE paper's prices are not money, so add a loose average budget: purchases need not then pay off.
                budget = replace(budget, average=Prices.of(spec).cost(range(len(spec.products))))
            with suppress(BudgetError):  # skip a budget too small for the mandatory (`required_for`) products
                yield MethodResult(method, split, sweep, limit, fitted.score(method, budget))

    def compare(
        self, plays: Sequence[RivalPlays[Played]], results: Sequence[MethodResult]
    ) -> tuple[RivalPlays[Played], MethodFindings]:
        """Returns each way of buying's results over the test records of all splits, and the findings from them."""
        pooled = joined(plays)
        played, basket = pooled.played, tuple(self.history.spec.products[p].name for p in pooled.fixed_basket)
        answer = headline(played.means, played.measures[0], played.records, basket)
        summaries = tuple(_summarise(method, results, answer) for method in self.experiment.methods)
        return pooled, MethodFindings(answer, summaries)

    def notes(self) -> Iterator[str]:
        """Yields the sentences that say which records were tested, and at which prices."""
        history, experiment = self.history, self.experiment
        sampled, total = len(history.labels), round(history.class_weights[history.labels].sum())
        if sampled < total:
            yield (
                f"A sample of {sampled:,} of the {total:,} labelled records was split, to fit and to test "
                "(sample_rows). Figures are weighted to the whole."
            )
        if history.unlabelled:
            yield f"{history.unlabelled:,} records have no label, and were left out."
        if unreadable := sum(history.unreadable.values()):
            yield f"{unreadable:,} rows could not be read, and were left out."
        for name in history.spec.audit_only:
            if name not in history.cells:
                yield f"The history has no column {name!r}, so its groups are not reported."
        if experiment.random_prices:
            yield "Prices were drawn at random between 0 and 1, in place of the config's prices and fees."


def _summarise(method: str, results: Sequence[MethodResult], headline: Headline) -> MethodSummary:
    by_sweep: dict[Sweep, dict[float | None, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        if result.method == method:
            by_sweep[result.sweep][result.budget].append(result.scores)
    configured = [scores for splits in by_sweep.pop("none", {}).values() for scores in splits]
    curves = {sweep: list(map(combine, by_budget.values())) for sweep, by_budget in by_sweep.items()}
    money_first = sorted(curves, key=lambda sweep: sweep == "max_products")
    return MethodSummary(
        method=method,
        description=methods.baseline(method).description,
        mean=combine(configured),
        deviation=combine(configured, np.std),
        curves=curves,
        bill_share=_bill_share(curves[money_first[0]], headline) if curves else None,
    )


def _bill_share(curve: Sequence[Any], headline: Headline) -> float | None:
    """Returns the share of the full bill that gives 90% of the loss reduction from all products; None if unknown."""
    nothing, everything = headline.nothing.rival, headline.everything.rival
    worth = nothing.loss.value - everything.loss.value
    is_clear = headline.everything_over_nothing.loss_saved.low > 0
    if not is_clear or not everything.spend.value or headline.verdict == "buy_nothing":
        return None
    points = sorted((s.spend, (nothing.loss.value - getattr(s, headline.measure)) / worth) for s in curve)
    for (spend, kept), (next_spend, next_kept) in pairwise([(nothing.spend.value, 0.0), *points]):
        if next_kept >= _WORTH_KEPT:
            needed = float(np.interp(_WORTH_KEPT, [kept, next_kept], [spend, next_spend]))
            return needed / everything.spend.value
    return None


def _needs_any_basket_classifier(spec: Spec) -> bool:
    """Returns whether the spec needs the classifier that is trained to score any subset of the products.

    It is not needed if unbought values are filled with zero or the mean, and no choice of products uses predictions.
    """
    by_counts = selector_named(spec.selector.name).PER_CLUSTER and not must_pay(spec)
    blind = by_counts or spec.selector.options.get("basket") == "random"
    return spec.fill == "missing" or spec.budget.max_products == "auto" or not blind


def _constant_predictions(sample: Sample) -> OutOfFoldPredictions:
    """Returns constant predictions, which stand in for a classifier that is slow to fit and would not be used."""
    zeros = np.zeros(len(sample.offset))
    scorer = LinearScorer(DesignMatrix.fit(sample.batch, []), np.empty((0, len(zeros))), zeros)
    return OutOfFoldPredictions(sample, sample.folds, Classifier(scorer, zeros), ())


def combine(scores: Sequence[Any], statistic: Callable[..., float] = np.mean) -> Any:
    """Returns a statistic of each metric over several dataclasses of scores, by default the mean."""
    columns = zip(*map(astuple, scores), strict=True)
    return type(scores[0])(*(None if None in column else float(statistic(column)) for column in columns))
