import json
import re
import runpy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import pytest

from cate_spark.config.keys import DECIDES, REFITS, At, Money, Range
from cate_spark.config.operations import Operations, Rule
from cate_spark.config.sections import Budget, Decision, Method, Product
from cate_spark.config.spec import Spec
from cate_spark.config_file import schema
from cate_spark.config_file.config import Config, differences, load_config, to_mapping
from cate_spark.errors import ConfigError

ROOT = Path(__file__).parents[2]
BASE = """\
label: defaulted
observed: [limit, tenure]
products:
  bureau: {price: 1.85, columns: [score, late]}
costs: {income: 4}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        file = tmp_path / "config.yaml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(str(file), overrides)

    return load


def refusal(config):
    with pytest.raises(ConfigError) as caught:
        _ = config.spec(), config.operations
    return str(caught.value)


def prices(spec):
    return {product.name: product.price for product in spec.products}


def test_the_smallest_config_takes_every_default(load):
    products = Product("bureau", 1_850_000, ("score", "late")), Product("income", 4_000_000, ("income",))
    assert load(BASE).spec() == Spec("defaulted", ("limit", "tenure"), products)
    assert load(BASE).operations == Operations()


@pytest.mark.parametrize(
    "saved",
    [
        BASE.replace("\n", "\r\n").encode("utf-8-sig"),
        BASE.encode("utf-16"),
        BASE.replace(" ", "\N{NO-BREAK SPACE}"),
        BASE + "selector: CATE\nclusters: Auto\nfill: Missing",
        f"---\n# Prices in €\n{BASE}budget:\nrules:\nid: ~\n",
        BASE.replace("1.85", '"1.850"').replace(": 4", ": 4.00"),
        BASE.replace("[limit, tenure]", "\n- limit\n- ' tenure '"),
    ],
)
def test_other_ways_to_save_and_type_it_mean_the_same(load, saved):
    assert load(saved).spec() == load(BASE).spec()


def test_names_keep_their_spelling(load):
    spec = load(
        "label: no\nobserved: [007, 2024.10, 1e3, 0x1F, 2024-01-31, on]\ncosts: {010: 1, 7: 1_000}"
    ).spec()
    assert spec.label == "no"
    assert spec.observed == ("007", "2024.10", "1e3", "0x1F", "2024-01-31", "on")
    assert prices(spec) == {"010": 10**6, "7": 10**9}


@pytest.mark.parametrize(
    ("typed", "micros"),
    [("0.1", 10**5), ("2.50", 2_500_000), ("1e-6", 1), ("99999999999.999999", 10**17 - 1)],
)
def test_money_is_exact(load, typed, micros):
    assert load(BASE, f"budget.per_record={typed}").spec().budget.per_record == micros


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "budgets: {}", "Unknown config key budgets. Did you mean 'budget'?"),
        (BASE + "budget: {per_recrod: 3}", "budget.per_recrod. Did you mean 'per_record'?"),
        (BASE + "budget:\nnightly: 3", "belongs under `budget`"),
        (BASE + "budget:\n  seed: 3", "top level"),
        (BASE + "for: decline", "belongs under `reasons`"),
        (BASE + "reasons: {decisions: decline}", "The keys here are 'top', 'for', 'codes'."),
        (BASE + "budget: 3", "budget: must hold keys and values"),
        (BASE + "budget: {nightly: 25,000}", "no commas"),
        (BASE + "budget:\n  nightly: 25,000", "no currency sign or commas"),
        (BASE + "budget: {average:3}", "space after the colon"),
        (BASE.replace("1.85", "1,85"), "no commas"),
        (BASE.replace(": 4", ": 4,50"), "no commas"),
        (BASE.replace("1.85", "$1.85"), "products.bureau.price: must be a plain amount"),
        (BASE.replace("1.85", "-1"), "must be from 0"),
        (BASE.replace("1.85", "1e999"), "must be from 0"),
        (BASE.replace("1.85", ".nan"), "plain amount"),
        (BASE.replace("1.85", "0.0000005"), "six decimals"),
        (BASE.replace("[limit, tenure]", "limit, tenure"), "square brackets"),
        (BASE.replace("[limit, tenure]", "[]"), "observed: must name a column"),
        (BASE.replace("[limit, tenure]", str(list(range(201)))), "has 201 entries, and the limit is 200"),
        (BASE.replace("tenure", "Score"), "both in the product 'bureau' and observed"),
        (BASE.replace("late]", "late], fee: visit") + "fees: {vist: 1}", "Did you mean 'vist'?"),
        (BASE + "audit_only: [tenure]", "both audit_only and observed"),
        (BASE + "categorical: [tenur]", "Did you mean 'tenure'?"),
        (BASE + "id: status", "also the name of an output column"),
        (BASE + "exposure: limit", "needs `decision`"),
        (BASE + "decision: {false_negative: 3}", "lacks the key decision.false_positive"),
        (BASE + "rounds: true", "rounds: must be a number"),
        (BASE + "rounds: 4", "rounds: must be less than or equal to 3"),
        (BASE + "clusters: 2.5", "auto, or a whole number"),
        (BASE + "gates: {max_reject_share: 5}", "less than or equal to 1"),
        (BASE + "selector: waterfal", "Did you mean 'waterfall'?"),
        (BASE + "selector: {redundacy: sum}", "Did you mean 'redundancy'?"),
        (BASE + "selector: {min_class_rows: -1}", "min_class_rows must be zero or more"),
        (BASE + "encoding: ansi", "must name an encoding"),
        (BASE + "rules: {bureau: {eligable: x}}", "Did you mean 'eligible'?"),
        ("label: y\nobserved: a", "nothing to buy"),
        ("", "`init` drafts one"),
    ],
)
def test_a_slip_is_named_with_its_fix(load, text, message):
    assert message in refusal(load(text))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (BASE + "label: other", "line 6: the key 'label' is repeated"),
        (BASE.replace("  bureau", "\tbureau"), "line 4 is not valid YAML"),
        (BASE + "special_values: {*: [-9]}", "quote text"),
        (BASE + "---\nseed: 1", "not valid YAML"),
        ("- label", "must hold keys and values"),
        ("label: défaut".encode("cp1252"), "Save it as UTF-8"),
        ("#" * (2**20 + 1), "1 MiB"),
        (
            "a0: &a0 [0]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "200,000 values",
        ),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_file_that_is_no_config_is_refused(load, saved, message):
    with pytest.raises(ConfigError, match=message):
        load(saved)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"Cannot read the config .*absent\.yaml"):
        load_config(str(tmp_path / "absent.yaml"))


def test_overrides_reach_into_sections_and_shorthands(load):
    config = load(
        BASE + "selector: cate",
        *("label.positive=[bad, 2]", "selector.redundancy=sum", "products.Bureau.price = 2", "costs.a.b=3"),
        *("products.x.y={price: 1, columns: z}", "products.x.y.price=5", "budget.max_products=auto"),
        *("decision={false_negative: 0.60, false_positive: 1}", "decision.exposure=limit"),
    )
    spec = config.spec()
    assert (spec.label, spec.positive) == ("defaulted", ("bad", 2))
    assert spec.selector == Method("cate", {"redundancy": "sum"})
    assert prices(spec) == {"bureau": 2 * 10**6, "x.y": 5 * 10**6, "income": 4 * 10**6, "a.b": 3 * 10**6}
    assert (spec.budget, spec.decision) == (Budget(max_products="auto"), Decision(0.6, 1, "limit"))
    assert config.document["products"]["bureau"]["price"] == 1.85


def test_overrides_need_no_second_pair_of_quotes(load):
    overrides = "decimal=,", "rules.bureau.required=`Credit Limit` >= 5", "rules.bureau.available=no"
    config = load(BASE, *overrides, "paths.model=2024.10", "paths.responses=*.csv")
    assert config.operations.text.decimal == ","
    assert config.operations.rules == {"bureau": Rule(required="`Credit Limit` >= 5", available=False)}
    assert (config.paths.model, config.paths.responses) == ("2024.10", ["*.csv"])


def test_null_takes_a_setting_or_an_entry_away(load):
    spec = load(BASE + "budget: {average: 2}", "budget.average=null", "products.bureau=null").spec()
    assert (spec.budget, list(prices(spec))) == (Budget(), ["income"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed", "dotted.key=VALUE"),
        ("observed=[a, b", "not valid YAML"),
        ("budget.per_record=1,5", "commas"),
        ("budget.per_record.x=1", "Unknown config key"),
        ("products.bureua.price=1", "misspelt"),
        ("products.bureua=null", "Did you mean 'bureau'?"),
        ("seed.x=1", "seed: must be"),
    ],
)
def test_a_bad_override_is_refused(load, override, message):
    assert message in refusal(load(BASE, override))


def test_a_partial_config_changes_only_what_it_names(load):
    stored = load(BASE + "budget: {average: 2, per_record: 5}\nselector: {redundancy: sum}").spec()
    assert load("gates: {max_drift: 1}\nbudget: {nightly: 9}").spec(stored) == stored

    spec = load("products: {bureau: {price: 3}}\nbudget: {average: 1}", "costs.Income=7").spec(stored)
    assert list(prices(spec).items()) == [("bureau", 3 * 10**6), ("income", 7 * 10**6)]
    assert (spec.budget, spec.selector) == (Budget(5 * 10**6, None, 10**6), stored.selector)
    assert load("selector: {name: waterfall}").spec(stored).selector == Method("waterfall")
    with pytest.raises(ConfigError, match="whole config"):
        load("", "costs.*=2").spec(stored)


def test_a_config_with_a_label_takes_nothing_from_the_model(load):
    assert load(BASE).spec(load(BASE + "seed: 5").spec()).seed == 0


@pytest.mark.parametrize("file", sorted((ROOT / "conf").glob("*.yaml")), ids=lambda file: file.name)
def test_the_examples_are_valid_and_survive_the_manifest(file):
    config = load_config(str(file))
    again = Config(json.loads(json.dumps(to_mapping(config.spec(), config.operations))))
    assert (again.spec(), again.operations) == (config.spec(), config.operations)
    assert set(config.operations.rules) <= set(prices(config.spec()))


@dataclass(frozen=True)
class Markup:
    margin: Annotated[float, Range(ge=0, lt=1), DECIDES]
    floor: Money | None = None
    regions: tuple[str, ...] = ()


@dataclass(frozen=True)
class LaterSpec(Spec):
    years: Annotated[str | None, At("label.years"), REFITS] = None
    rounding: Annotated[Literal["up", "down"], DECIDES] = "up"
    markup: Markup | None = None
    tiers: tuple[Markup, ...] = ()


@pytest.fixture
def later(load, monkeypatch):
    """Reads configs with the package's own code, as it would be if Spec had LaterSpec's fields."""
    monkeypatch.setattr("cate_spark.config.spec.Spec", LaterSpec)
    derived = runpy.run_path(schema.__file__)
    for name in ("SpecSettings", "validate"):
        monkeypatch.setattr(f"cate_spark.config_file.translate.{name}", derived[name])
    for module in ("translate", "config"):
        monkeypatch.setattr(f"cate_spark.config_file.{module}.Spec", LaterSpec)
    return lambda *overrides: load(BASE, *overrides).spec()


def test_a_new_key_needs_only_its_field(later):
    markup = "markup={margin: 0.1, floor: 2.5, regions: north}"
    plain, spec = later(), later("label.years=term", "rounding=Down", markup, "tiers=[{margin: 0}]")
    values = {"markup": Markup(0.1, 2_500_000, ("north",)), "tiers": (Markup(0),)}
    assert spec == replace(plain, years="term", rounding="down", **values)
    assert Config(json.loads(json.dumps(to_mapping(spec)))).spec() == spec
    assert differences(spec, plain).decisions == ["rounding", "markup.margin"]
    assert spec.fitting_keys() == plain.fitting_keys() | {"label.years": "term"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("markup.margin=1", "markup.margin: must be less than 1"),
        ("markup.floor=1", "lacks the key markup.margin"),
        ("tiers=[{margin: 0, flor: 1}]", "tiers.0.flor. Did you mean 'floor'?"),
        ("years=term", "belongs under `label`"),
    ],
)
def test_a_new_key_has_its_hints(later, override, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        later(override)
