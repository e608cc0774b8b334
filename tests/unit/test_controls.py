"""A version's rules, cap and orders: what inherits them, what lifts them, and which configs may run with it."""

from dataclasses import replace
from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import pytest

import cate_spark
from cate_spark.cli import main
from cate_spark.config.mapping import to_mapping
from cate_spark.config.money import UNIT
from cate_spark.config.operations import Controls, Orders, Rule
from cate_spark.config_file.config import Config, load_config
from cate_spark.errors import ConfigError, DataError
from cate_spark.registry.store import ModelStore
from cate_spark.training.promotion import with_controls
from tests import scorecards
from tests.spark.nights import store
from tests.support import bundle_of, planted, spec_of, state_of

BUREAU, BANK = {"price": 2, "columns": ["signal0", "signal1"]}, {"price": 1, "columns": ["signal2"]}
BASE = {
    "id": "id",
    "label": "y",
    "observed": ["income", "age"],
    "products": {"bureau": BUREAU, "bank": BANK},
    "classifier": "logistic",
    "clusters": 1,
    "decision": {"false_negative": 300, "false_positive": 200},
    "bands": {"labels": ["approve", "decline"], "cutoffs": [0.4]},
}
CONTROLS = {
    "rules": {"bureau": {"eligible": "consent", "max_age_days": 90, "available": False}},
    "budget": {"nightly": 100},
    "orders": {"retries": 5},
}
STORED = Controls(100 * UNIT, Orders(retries=5), {"bureau": Rule("consent", max_age_days=90)})
RENAMED = BASE | {"products": {"credit_file": BUREAU, "bank": BANK}}
TONIGHT = planted(300, seed=1)[["id", "income", "age"]].assign(consent=np.arange(300) % 2 == 0)


@pytest.fixture(scope="module")
def state():
    return state_of(planted(2000), BASE)


def version_of(state, config):
    spec = spec_of(config)
    return with_controls(bundle_of(state, spec), Config(config).operations_for(spec).controls)


@pytest.fixture(scope="module")
def models(state, tmp_path_factory):
    return ModelStore(store(version_of(state, BASE | CONTROLS), tmp_path_factory.mktemp("model")))


def inherited(document, *overrides, earlier=BASE | CONTROLS):
    config, before = Config(document, overrides), spec_of(earlier)
    return config.operations_for(
        config.spec(), to_mapping(before, Config(earlier).operations_for(before))
    ).controls


def test_a_version_stores_all_its_controls_but_an_outage(models):
    assert models.open().model().controls == STORED


@pytest.mark.parametrize(
    "document", [{}, BASE, {"budget": {}, "rules": {}}, {"rules": {"BUREAU": {"available": True}}}]
)
def test_a_config_that_leaves_them_out_inherits_them(models, document):
    assert Config(document).deploy(models).operations.controls == STORED


@pytest.mark.parametrize(
    ("document", "override", "expected"),
    [
        ({"rules": None}, None, replace(STORED, rules={})),
        ({"rules": {"bureau": None}}, None, replace(STORED, rules={})),
        ({}, "rules.bureau=null", replace(STORED, rules={})),
        ({}, "rules.bureau.eligible=null", replace(STORED, rules={"bureau": Rule(max_age_days=90)})),
        ({"rules": None}, "rules.bank.required=true", replace(STORED, rules={"bank": Rule(required="true")})),
        ({"budget": {"nightly": 7}}, "budget.nightly=null", replace(STORED, nightly_cap=None)),
        ({"budget": {"nightly": None}}, "budget.nightly=8", replace(STORED, nightly_cap=8 * UNIT)),
        (
            {"orders": {"pending_days": 3}},
            "orders.retries=null",
            replace(STORED, orders=Orders(pending_days=3)),
        ),
    ],
)
def test_the_file_lies_over_the_version_and_set_over_the_file(models, document, override, expected):
    assert Config(document, (override,) if override else ()).deploy(models).operations.controls == expected


def test_a_blank_never_lifts_a_control(models, tmp_path):
    def deployed(text, *overrides):
        (tmp_path / "night.yaml").write_text(text)
        return load_config(str(tmp_path / "night.yaml"), overrides).deploy(models).operations.controls

    assert deployed("rules:\n#  bureau: {available: false}\nbudget:\n#  nightly: 5\n") == STORED
    assert deployed("rules: ~\n").rules == {}
    for text, overrides in [("rules:\n  bureau:\n    eligible:\n", ()), ("", ["budget.nightly="])]:
        with pytest.raises(ConfigError, match="has no value"):
            deployed(text, *overrides)


def test_a_new_version_inherits_the_controls_and_nothing_else(models):
    live = replace(models.open().model(), controls=STORED)
    operations = Config(BASE).operations_after(live, spec_of(BASE))
    assert vars(operations) == vars(Config(BASE).operations) | vars(STORED)


def test_a_rule_follows_its_products_columns():
    rule, one_each = (
        STORED.rules["bureau"],
        {name: {"price": 1, "columns": name} for name in BUREAU["columns"]},
    )
    assert inherited(RENAMED).rules == {"credit_file": rule}
    assert inherited(BASE | {"products": {"bureau": BANK, "bank": BUREAU}}).rules == {"bank": rule}
    assert inherited(BASE | {"products": one_each}).rules == dict.fromkeys(one_each, rule)
    assert inherited(BASE | {"products": {"bank": BANK}}).rules == {}

    merged = BASE | {"products": {"all": {"price": 3, "columns": ["signal0", "signal1", "signal2"]}}}
    both = BASE | {"rules": {"bureau": {"eligible": "a", "max_age_days": 9}, "bank": {"eligible": "b OR c"}}}
    assert inherited(merged, earlier=both).rules == {"all": Rule("(a\n) AND (b OR c\n)", max_age_days=9)}


def test_a_product_that_may_be_an_old_one_under_new_names_needs_a_word_on_its_rule():
    replaced = BASE | {"products": {"file": {"price": 2, "columns": ["noise0"]}, "bank": BANK}}
    with pytest.raises(ConfigError, match=r"rules\.bureau=null"):
        inherited(replaced)
    assert inherited(replaced, "rules.bureau=null").rules == {}
    assert inherited(replaced, "rules.file.eligible=consent").rules == {"file": Rule("consent")}
    assert inherited(BASE | {"products": replaced["products"] | {"bureau": BUREAU}}).rules == STORED.rules


def test_a_night_may_not_lose_the_cap_or_a_consent_rule_of_the_night_before(state, tmp_path):
    models = ModelStore(store(version_of(state, BASE), tmp_path))
    night_before = to_mapping(
        spec := spec_of(RENAMED),
        Config(CONTROLS | {"rules": {"credit_file": {"eligible": "consent"}}}).operations_for(spec),
    )
    with pytest.raises(ConfigError, match=r"--set budget\.nightly=null --set rules\.bureau\.eligible=null"):
        Config({}).deploy(models, None, night_before)
    with pytest.raises(ConfigError, match=r"--set rules\.bureau\.eligible=null"):
        Config({"budget": {"nightly": 5}}).deploy(models, None, night_before)
    assert Config({}, ("budget.nightly=null", "rules.bureau.eligible=null")).deploy(
        models, None, night_before
    )
    assert Config(CONTROLS).deploy(models, None, night_before)


@pytest.mark.parametrize(
    "override",
    [
        "bands.cutoffs=[0.3]",
        "products.bank=null",
        "products.bank.required_for=approve",
        "decision.false_negative=900",
        "budget.per_record=2",
        "budget.average=9",
        "rounds=2",
        "observed=[age]",
        "reasons=2",
    ],
)
@pytest.mark.parametrize("document", [BASE, {}])
def test_a_config_that_would_decide_differently_is_refused_unless_the_version_was_chosen(
    models, document, override
):
    config = Config(document, (override,))
    with pytest.raises(ConfigError, match="Run `replan` or `train`"):
        config.deploy(models)
    [warning] = config.deploy(models, models.live_version()).warnings
    assert override.split("=")[0].split(".")[0] in warning


def test_a_config_that_only_looks_different_runs(models):
    products = {"bank": BANK | {"blank": "no_hit"}, "bureau": BUREAU | {"columns": ["SIGNAL1", "signal0"]}}
    alike = BASE | {"observed": ["Age", "income"], "products": products}
    assert Config(alike, ("bands.best=approve", "label.kind=classes")).deploy(models).warnings == ()
    [warning] = Config(BASE, ("random_sample=explored", "seed=3")).deploy(models).warnings
    assert "seed, random_sample" in warning


def test_after_a_rollback_the_newer_config_runs_and_its_rule_holds_under_the_old_name(state, tmp_path):
    models, newer = ModelStore(tmp_path), RENAMED | {"rules": {"credit_file": {"eligible": "consent"}}}
    old, new = (models.save(version_of(state, config)).name for config in (BASE, newer))
    models.promote(old)
    with pytest.raises(ConfigError, match="differs from version"):  # as the newer one never went live
        Config(newer).deploy(models)
    models.promote(new)
    with pytest.raises(ConfigError, match="differs from version"):
        Config(BASE).deploy(models)
    models.promote(old)
    assert models.versions() == [old, new]
    for document in (newer, {"rules": newer["rules"]}):
        assert Config(document).deploy(models).operations.rules == {"bureau": Rule("consent")}
    with pytest.raises(ConfigError, match="differs from version"):
        Config(newer, ("bands.cutoffs=[0.3]",)).deploy(models)
    with pytest.raises(ConfigError, match=r"The price of 'credit_file' is 5\.00 in the config, but 2\.00"):
        Config(newer, ("products.credit_file.price=5",)).deploy(models, old)


def test_other_points_are_refused_and_a_table_that_has_moved_or_gone_is_not(tmp_path):
    points = tmp_path / "points.csv"
    config = scorecards.config_of(scorecards.write_points(tmp_path), limit=0)
    models = ModelStore(store(scorecards.trained(scorecards.applicants(200), config), tmp_path / "model"))
    text = points.read_text()
    points.write_text(text.replace("own,10", "own,11"))
    with pytest.raises(ConfigError, match="the points table"):
        Config(config).deploy(models)
    assert Config({}).deploy(models)

    heading, *rows = text.splitlines()
    (moved := tmp_path / "moved.csv").write_text("\n".join([heading, *reversed(rows)]))
    points.unlink()
    assert Config(config).deploy(models).warnings == ()
    assert Config(config, (f"incumbent.scorecard={moved}",)).deploy(models).warnings == ()


def test_a_model_with_an_id_always_keeps_its_ledger():
    with pytest.raises(ConfigError, match="no `id`"):
        inherited(BASE, "orders.ledger=false")
    assert inherited(BASE, earlier=BASE | {"id": None, "orders": {"ledger": False}}).orders.ledger


@pytest.mark.parametrize("as_file", [False, True])
def test_load_obeys_the_stored_rule_and_cap(models, as_file, tmp_path):
    tonight = TONIGHT.rename(columns={"consent": "Consent"})
    if as_file:
        tonight.replace({"Consent": {True: "Y", False: "n"}}).to_csv(tonight := tmp_path / "tonight.csv")
    plans = cate_spark.load(models.folder).plan(tonight)
    orders = plans.query("action == 'order'")
    assert set(orders.query("product == 'bureau'").id) <= set(TONIGHT.id[TONIGHT.consent])
    assert Decimal(97) < orders.cost.sum() <= 100
    assert set(plans.action) == {"order", "deferred", "ineligible"}
    assert ((plans.attempt == 1) == (plans.action == "order")).all()

    lifted = cate_spark.load(models.folder, config={"rules": None, "budget": {"nightly": None}})
    assert set(lifted.plan(tonight).action) == {"order"}


def test_load_refuses_a_table_that_cannot_answer_a_rule_and_a_config_that_differs(models):
    with pytest.raises(DataError, match="'consent'"):
        cate_spark.load(models.folder).plan(TONIGHT.drop(columns="consent"))
    with pytest.raises(ConfigError, match="bands"):
        cate_spark.load(models.folder, config=BASE | {"bands": BASE["bands"] | {"cutoffs": [0.2]}})


def test_load_orders_stale_data_again(models):
    days = [date.today() - timedelta(age) for age in (90, 91)]
    records = planted(2).assign(consent=True, bureau_as_of=days)
    assert cate_spark.load(models.folder).predict(records).products_used.tolist() == ["bureau,bank", "bank"]


def test_inspect_shows_what_a_version_stores(models, capsys):
    assert main(["inspect", "--model", models.folder]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "at most 100.00 a night" in printed
    assert "bureau may be bought only where consent; bureau goes stale after 90 days" in printed
