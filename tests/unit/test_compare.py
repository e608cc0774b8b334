"""`compare` for every target, against versions that are played through the product's own nights."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from cate_spark.config.operations import Gates, Operations
from cate_spark.errors import ConfigError, DataError
from cate_spark.evaluation.comparison import Contender, compare, shared_terms, view_of
from cate_spark.model.target import TARGETS
from cate_spark.report.comparison import comparison_page, summary
from tests import scorecards
from tests.support import history_of
from tests.unit.test_business_case import COSTS, example_with_consent, nights, with_outcomes
from tests.unit.test_report import Page

CHALLENGERS = {
    "classes": lambda config: {"budget": {"average": 0.4}},
    "counts": lambda config: {"budget": {"average": 0.5}},
    "scorecard": lambda config: {"bands": config["bands"] | {"cutoffs": [530]}},
    "rating_plan": lambda config: {"incumbent": config["incumbent"] | {"base_rate": 430}},
}


def compared(frame, configs, bundles):
    """Returns the comparison of the bundles. The first config must read the frame as the reference version does."""
    contenders = [
        Contender(f"<v{number}>", each.model, each.model.controls, "elsewhere")
        for number, each in enumerate(bundles, 1)
    ]
    terms, whole = shared_terms(contenders, bundles[0].model.spec), history_of(frame, configs[0])
    histories = {each.version: view_of(whole, each.model.spec, terms) for each in contenders}
    return compare(contenders, histories, terms, Gates())


def results_of(found):
    return pd.read_csv(io.StringIO(found.to_csv())).set_index("model_version")


@pytest.mark.parametrize("name", TARGETS)
def test_each_version_spends_and_decides_as_its_nights_do(name, tmp_path):
    frame, config = example_with_consent(name, tmp_path, 3000)
    past, recent = frame[:2200], frame[2200:].assign(sex=np.resize(["F", "M"], 800))
    config |= {"audit_only": ["sex"]}
    configs = [config, config | CHALLENGERS[name](config)]
    champion = scorecards.trained(past, config)
    bundles = [champion, scorecards.trained(past, configs[1], champion), champion]
    found = compared(recent, configs, bundles)
    first, second = (
        nights(each.model, each.card, Operations(rules=each.model.controls.rules), recent, tmp_path / str(n))
        for n, each in enumerate(bundles[:2])
    )

    results, change = results_of(found), second.bill - first.bill
    assert results.spend.tolist() == pytest.approx([first.bill.mean(), second.bill.mean(), first.bill.mean()])
    row = results.loc["<v2>"]
    assert row.spend_change == pytest.approx(change.mean(), abs=1e-6)
    assert row.spend_change_high - row.spend_change_low == pytest.approx(2 * 1.96 * change.sem(), rel=0.15)
    assert not results.loc["<v3>"].filter(regex="change|saving").any()

    result = {"classes": "prediction", "counts": "expected_frequency", "scorecard": "decision"}.get(
        name, "premium"
    )
    differs = (first[result].astype(str) != second[result].astype(str)).to_numpy()
    assert row.changed == pytest.approx(differs.mean(), abs=1e-6)
    assert differs.any()
    by_group = {each.name: each.changed for each in found.groups["<v2>"]}
    assert by_group == pytest.approx({f"sex={sex}": differs[recent.sex == sex].mean() for sex in "FM"})
    text = Page(comparison_page(found)).text
    assert all(words in text for words in ("<v2>", "Who changes sides", "No record changes sides"))
    assert "sex=F" in str(list(summary(found)))


@pytest.fixture(scope="module")
def rivals(tmp_path_factory):
    """The records, and the configs and versions of a learnt model and of a scorecard."""
    frame = with_outcomes(scorecards.applicants(2000))
    kept = scorecards.config_of(scorecards.write_points(tmp_path_factory.mktemp("rivals")), rounds=1)
    learnt = {key: kept[key] for key in ("id", "observed", "products")}
    learnt |= {"label": "y", "decision": COSTS, "classifier": "logistic", "clusters": 1}
    return (
        frame.assign(consent="Y"),
        [learnt, kept],
        [scorecards.trained(frame, each) for each in (learnt, kept)],
    )


def test_a_learnt_challenger_is_set_against_a_scorecard_by_what_their_decisions_cost(rivals, tmp_path):
    frame, configs, (learnt, kept) = rivals
    found = compared(frame, configs, [kept, learnt])
    approved = (nights(kept.model, kept.card, Operations(), frame, tmp_path).decision == "approve").to_numpy()
    loss = np.where(approved, 60 * frame.y, 40 * (1 - frame.y)).mean()
    assert found.measures == ("decision_loss",)
    assert results_of(found).decision_loss["<v1>"] == pytest.approx(loss)
    changes = found.contrasts["<v2>"].decision_changes
    assert [each.name for each in changes] == ["approved → not approved", "not approved → approved"]


def test_versions_and_histories_that_cannot_be_compared_are_refused_with_the_cause(rivals):
    frame, configs, (learnt, kept) = rivals

    def changed(**keys):
        encoder = replace(learnt.model.encoder, spec=replace(learnt.model.spec, **keys))
        return replace(learnt, model=replace(learnt.model, encoder=encoder))

    with pytest.raises(ConfigError, match="different outcomes"):
        compared(frame, configs, [learnt, changed(label="fraud")])
    with pytest.raises(ConfigError, match="different kinds"):
        compared(frame, configs, [kept, changed(label_kind="count")])
    with pytest.raises(ConfigError, match="what their decisions cost"):
        compared(frame, configs, [kept, changed(decision=None)])
    with pytest.raises(DataError, match=r"Version <v1>: .* cannot be read"):
        compared(frame.assign(home="boat"), configs, [kept, learnt])
    lacking = frame.assign(bank_status=np.where(frame.score > 500, "hit", None))
    with pytest.raises(DataError, match="lack the incumbent's full score"):
        compared(lacking, configs[1:], [kept, kept])
