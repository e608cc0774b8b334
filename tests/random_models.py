"""Random models of every target, with random rules and overrides, and applicants whose answers are known."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from cate_spark.config.operations import Gates
from cate_spark.config_file.config import Config
from cate_spark.training.pipeline import train
from tests import scorecards
from tests.support import history_of
from tests.targets import counts, rating_plan

KINDS = ("scorecard", "score_column", "classes", "three_classes", "counts", "rating_plan")
GATES = {"max_missing_share": 1, "max_reject_share": 1, "dead_feeds": "warn", "selective_history": "warn"}


@dataclass
class Case:
    config: dict
    bundle: object
    records: object  # a function from a size and a seed to a frame with everything bought

    def operations(self, rng):
        """Returns random run settings, which need not be those that the model was trained under."""
        spec = self.bundle.model.spec
        rules = {each.name: _rule(rng, each) for each in spec.orderable if rng.random() < 0.4}
        keys = {"rules": rules, "overrides": _overrides(rng, self.config), "gates": GATES}
        if spec.budget.per_record is None and spec.budget.max_products is None and rng.random() < 0.5:
            keys["explore"] = 0.2
        return Config(self.config | keys).operations_for(spec)

    def model(self, rng):
        model = self.bundle.model
        return replace(model, certificate_failed=model.spec.is_certified and rng.random() < 0.1)


def random_case(kind, seed, folder):
    rng = random.Random(f"{kind}{seed}")
    config, records = {"counts": _insurer, "rating_plan": _insurer}.get(kind, _lender)(kind, rng, folder)
    products = config["products"] = {name: dict(own) for name, own in config["products"].items()}
    names, labels = list(products), config.get("bands", {}).get("labels", [])
    if rng.random() < 0.5:
        config["fees"] = {"access": 0.5}
        for name in rng.sample(names, 2):
            products[name]["fee"] = "access"
    if rng.random() < 0.4:
        products[names[-1]]["price_by"] = {
            "column": "branch",
            "prices": {"north": products[names[-1]]["price"] / 2},
        }
    if labels and rng.random() < 0.3:
        products[rng.choice(names)]["required_for"] = [config["bands"]["best"]]
    blank = next(name for name in names if products[name].get("blank"))
    products[blank]["no_hit_price"] = rng.choice([None, 0.25])
    for backup, primary in [("second", blank), ("third", "second")][: rng.choice([0, 1, 1, 2])]:
        products[backup] = {
            "price": 1.25,
            "backs_up": primary,
            "fee": rng.choice([None, *config.get("fees", [])]),
        }
    everything = sum(products[name]["price"] for name in names)
    limits = [{}, {}, {"per_record": everything + 1}, {"max_products": len(names)}]
    limits += [{"per_record": round(everything * 0.8, 2)}, {"max_products": 2}] * ("incumbent" not in config)
    config["budget"] = rng.choice(limits)
    if rng.random() < 0.3:
        config["overrides"] = _overrides(rng, config)

    def with_other_columns(size, seed):
        draw = np.random.default_rng(seed)
        return records(size, seed).assign(
            branch=draw.choice(["north", "South", None], size),
            consent=draw.choice(["Y", "y", "N", None], size, p=[0.6, 0.25, 0.1, 0.05]),
            amount=draw.integers(1, 50, size) * 100,
        )

    history = history_of(with_other_columns(1500, 0), config)
    return Case(config, train(history, Gates(selective_history="warn")), with_other_columns)


def _lender(kind, rng, folder):
    has_no_hits_in_history = rng.random() < 0.7

    def records(size, seed):
        frame, draw = scorecards.applicants(size, seed), np.random.default_rng(seed + 1)
        frame.loc[draw.random(size) < 0.15 * (seed or has_no_hits_in_history), "debt"] = np.nan
        frame["score"] = scorecards.scores_of(frame)
        risk = frame.score + draw.normal(0, 12, size)
        return frame.assign(
            bad=(risk < 520).astype(int), grade=np.array(list("abc"))[np.digitize(risk, [500, 540])]
        )

    bands = rng.choice([scorecards.TWO_BANDS, scorecards.THREE_BANDS]) | {"best": "approve"}
    limit = rng.choice([0.03, 0.05, {"approve": 0.03, "decline": 0.03}, *[0] * (kind == "scorecard")])
    points = scorecards.write_points(folder) if kind == "scorecard" else None
    config = scorecards.config_of(points, limit, bands=bands, rounds=rng.choice([2, 3]))
    config["products"]["bureau"]["blank"] = "no_hit"
    if kind in ("scorecard", "classes") and rng.random() < 0.7:
        config["reasons"] = {"top": 3, "codes": {"cash": "Money", "rent": "Money", "bureau": "No file"}}
    if kind in ("scorecard", "score_column"):
        return config, records
    del config["incumbent"], config["bands"]
    config |= {"label": "grade", "clusters": 3, "selector": "cate", "rounds": 1}
    if kind == "classes":
        config |= {
            "label": "bad",
            "decision": {"false_negative": 0.03, "false_positive": 0.02},
            "exposure": "amount",
        }
        config |= rng.choice([{"fill": "mean"}, {}, *[{"selector": "waterfall", "rounds": 3}] * 3])
        if rng.random() < 0.6:
            config["bands"] = {
                "labels": ["approve", "refer", "decline"],
                "cutoffs": [0.3, 0.5],
                "best": "approve",
            }
    return config | {"classifier": rng.choice(["boosting", "boosting", "logistic"])}, records


def _insurer(kind, rng, folder):
    if kind == "rating_plan":
        config, records = rating_plan.config(folder), rating_plan.records
        cutoff = 600
    else:
        config, cutoff = counts.config(folder) | rng.choice([{}, {"reasons": 2}]), 1
        config["products"] = config["products"] | {
            "vehicle": config["products"]["vehicle"] | {"blank": "no_hit"}
        }

        def records(size, seed):
            frame = counts.records(size, seed)
            return frame.assign(power=frame.power.mask(frame.index % 9 == 0))

    if rng.random() < 0.5:
        config["bands"] = {"labels": ["standard", "decline"], "cutoffs": [cutoff], "best": "standard"}
    return config, records


def _rule(rng, product):
    rule = {"eligible": "consent = 'Y'", "available": False, "max_age_days": 30}
    rule |= {} if product.backs_up else {"required": "amount > 4000 AND branch IS NOT NULL"}
    return dict(rng.sample(sorted(rule.items()), rng.choice([1, 1, 2])))


def _overrides(rng, config):
    products = config["products"]
    blank = next(name for name, own in products.items() if own.get("blank"))
    decisions = [*config.get("bands", {}).get("labels", []), "Withdrawn"]
    conditions = ["amount < 400", "branch = 'south' AND amount > 4500", f"{blank}_status = 'no_hit'"]
    conditions += [
        f"{products[blank]['columns'][0]} > 1",
        *["second_status = 'hit'"] * ("second" in products),
    ]
    return [
        {"when": when, "decision": rng.choice(decisions), "reason": rng.choice([None, "Policy", "Money"])}
        for when in rng.sample(conditions, rng.choice([0, 1, 2, 3]))
    ]


def answer(rng, spec, source, truth):
    """Returns the fields that a vendor's answer adds to a record. A no-hit may come with values, as codes do."""
    primary = spec.primary_of[[each.name for each in spec.orderable].index(source)]
    values = {name: truth[name] for name in spec.products[primary].columns}
    if all(map(pd.isna, values.values())) or rng.random() < 0.25 * (primary in spec.backup_chains):
        has_codes = source == spec.products[primary].name and rng.random() < 0.3
        return (values if has_codes else {}) | {f"{source}_status": "no_hit"}
    return values | {f"{source}_status": "hit"}
