"""`init` as a user runs it. Each draft is read back by the config reader that `train` uses."""

import re
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy.special import expit

from cate_spark.cli import main
from cate_spark.cli.drafting.naming import is_protected
from cate_spark.config.operations import Gates, Operations
from cate_spark.config.sections import Product
from cate_spark.config.spec import Spec
from cate_spark.config_file.config import load_config
from cate_spark.data.column import special_codes
from cate_spark.data.encoder import Encoder
from cate_spark.nightly.config_checks import check_operations
from cate_spark.training.trainer import trainer_for
from tests.policies import policies
from tests.scorecards import applicants, write_points
from tests.support import history_of
from tests.targets import rating_plan
from tests.unit.test_reader import workbook

ROWS = 400


@dataclass
class Drafted:
    code: int
    text: str
    errors: str
    spec: Spec | None = None
    operations: Operations | None = None

    @property
    def inputs(self):
        return {*self.spec.observed, *self.spec.priced_columns}


def loans(**columns):
    rng = np.random.default_rng(0)
    numbers = {name: rng.normal(50, 9, ROWS).round(1) for name in ("limit", "score", "late", "ldl", "hdl")}
    return pd.DataFrame({**numbers, "bad": (np.arange(ROWS) % 3 == 0) * 1, **columns})


@pytest.fixture
def init(tmp_path, capsys):
    def init(data, *flags, label="bad", prices=None):
        if isinstance(data, pd.DataFrame):
            data.to_csv(tmp_path / "loans.csv", index=False)
            data = tmp_path / "loans.csv"
        if prices is not None:
            (tmp_path / "prices.csv").write_text(prices, encoding="utf-8")
            flags += ("--prices", tmp_path / "prices.csv")
        drafted = Drafted(
            main(["init", data, *(["--label", label] if label else []), *flags]), *capsys.readouterr()
        )
        if not drafted.code:
            (tmp_path / "draft.yaml").write_text(drafted.text, encoding="utf-8")
            config = load_config(str(tmp_path / "draft.yaml"))
            drafted.spec, drafted.operations = config.spec(), config.operations
        return drafted

    return init


def test_each_column_gets_its_role_or_a_reason(init):
    rows = np.arange(ROWS)
    drafted = init(
        loans(
            index=rows,
            LoanID=[f"{2**53 + 1 + 7 * row}" for row in rows],
            note=[f"called about offer {row}" for row in rows],
            country="FR",
            opened=pd.date_range("2024-01-01", periods=ROWS),
            branch_code=rows % 7 + 100,
            children=rows % 5,
            Gender=np.where(rows % 2, "F", "M"),
            bureau_status=np.where(rows % 7, "hit", "no_hit"),
        ),
        label=" BAD ",
    )
    spec = drafted.spec
    assert (spec.id, spec.label, spec.positive) == ("LoanID", "bad", (1,))
    assert (spec.categorical, spec.audit_only) == (("branch_code",), ("Gender",))
    assert drafted.inputs == {"limit", "score", "late", "ldl", "hdl", "branch_code", "children"}
    for words in (
        "(a row number): 'index'",
        "differ): 'note'",
        "every row): 'country'",
        "'opened'",
        "PLACEHOLDER",
    ):
        assert words in drafted.text
    assert "'Gender'" in drafted.errors


def test_a_repeated_id_is_neither_the_id_nor_an_input(init):
    drafted = init(loans(customer_id=np.arange(ROWS) // 1.5))
    assert drafted.spec.id is None
    assert "customer_id" not in drafted.inputs


@pytest.mark.parametrize(
    ("common", "rare", "positive", "why"),
    [
        ("1", "2", (2,), "rarer"),
        ("Bad", "Good", ("Bad",), "wording"),
        ("no", "yes", ("yes",), "wording"),
        ("No default", "Default", ("Default",), "wording"),
        ("TRUE", "FALSE", ("TRUE",), "convention"),
    ],
)
def test_positive_is_guessed_and_the_draft_says_how(init, common, rare, positive, why):
    drafted = init(loans(bad=[common, common, rare, "NA"] * (ROWS // 4)))
    assert drafted.spec.positive == positive
    assert why in drafted.text


def test_several_classes_stay_classes(init):
    drafted = init(loans(bad=list("ABCD") * (ROWS // 4)))
    assert drafted.spec.positive == ()
    assert "label.positive" in drafted.errors


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (loans(bad=np.arange(ROWS)), "limit is 20 classes"),
        (loans(bad=0), "two classes or more"),
        (loans().rename(columns={"bad": "bads"}), "Did you mean 'bads'?"),
        (loans()[["limit", "bad"]], "two usable columns"),
        (loans()[:0], "no rows"),
    ],
)
def test_a_table_that_cannot_be_learnt_from_is_refused(init, data, message):
    drafted = init(data)
    assert (drafted.code, drafted.text) == (3, "")
    assert message in drafted.errors


def test_a_file_with_no_header_is_told_so(init, tmp_path):
    loans().to_csv(tmp_path / "bare.data", header=False, index=False)
    assert "has no header" in init(tmp_path / "bare.data").errors


def test_leaks_are_left_out_and_noise_is_not(init):
    bad, rng = loans()["bad"], np.random.default_rng(1)
    drafted = init(loans(recovered=np.where(bad, rng.random(ROWS), np.nan), calls=rng.normal(2 * bad)))
    assert "recovered" not in drafted.inputs
    assert "calls" not in drafted.inputs
    assert "away: 'recovered'" in drafted.errors
    assert "leak: 'calls'" in drafted.errors
    assert "leak" not in init(loans(zone=[f"z{n}" for n in rng.integers(150, size=ROWS)])).errors


def test_proxies_are_flagged_by_name_and_by_association_and_stay_inputs(init):
    rng = np.random.default_rng(2)
    sex = rng.choice(["F", "M"], ROWS)
    height = rng.normal(165 + 14 * (sex == "M"), 6).round()
    drafted = init(loans(sex=sex, height=height, PostCode=rng.choice(["N1", "E2", "W3"], ROWS)))
    assert {"height", "PostCode"} <= set(drafted.inputs)
    assert "'PostCode', by name; 'height', for going closely with 'sex'." in " ".join(drafted.errors.split())
    assert "proxies" not in init(loans(sex=sex)).errors


def test_unreadable_cells_cannot_trip_the_gate(init):
    rows = np.arange(ROWS)
    drafted = init(
        loans(cards=np.where(rows % 25, rows % 5, "5+"), rent=np.where(rows % 25, rows * 3, "ask"))
    )
    assert drafted.spec.categorical == ("cards",)
    assert "rent" not in drafted.inputs
    assert "such as 'ask'" in drafted.errors


def test_any_name_stays_that_name(init, tmp_path):
    names = [
        "no",
        "007",
        "a: b",
        "#1",
        'say "hi"',
        "it's",
        "two\nlines",
        "[x], {y}",
        "é\\😀",
        "null",
        "a\x85b",
        "<<",
    ]
    frame = loans(**dict.fromkeys([*names, "*", "LIMIT"], np.arange(ROWS) % 11 / 2), **{"x\ny: 1": 0})
    frame.assign(nested=[[1]] * ROWS, exact=[Decimal(n % 7) for n in range(ROWS)]).to_parquet(
        tmp_path / "odd"
    )
    drafted = init(tmp_path / "odd")
    assert drafted.inputs == {*names, "limit", "score", "late", "ldl", "hdl", "exact"}
    older_yaml = yaml.safe_load(drafted.text)
    assert {*older_yaml["observed"], *older_yaml["costs"], *older_yaml["products"]} == drafted.inputs


def test_the_text_format_goes_into_the_draft(init, tmp_path):
    loans(durée=np.arange(ROWS) % 7).to_csv(tmp_path / "fr.csv", sep=";", decimal=",", encoding="cp1252")
    assert "encoding" in init(tmp_path / "fr.csv").errors
    drafted = init(tmp_path / "fr.csv", "--set", "encoding=windows-1252", "--set", "decimal=,")
    assert "durée" in drafted.inputs
    assert (drafted.operations.text.encoding, drafted.operations.text.decimal) == ("windows-1252", ",")


def test_a_wide_table_keeps_its_strongest_columns_within_the_limit(init):
    rng = np.random.default_rng(2)
    columns = {f"x{n}": rng.integers(9, size=ROWS) for n in range(220)}
    drafted = init(loans(**columns, last=rng.normal(loans()["bad"])), prices="column,price\nscore,2")
    assert len(drafted.spec.observed) == 200
    assert "last" in drafted.spec.observed


def test_a_left_out_column_is_not_taken_for_a_products_status(init):
    spec = init(loans(hdl_status="active")).spec
    assert "hdl" in spec.priced_columns
    assert "hdl_status" not in spec.marker_columns("status").values()


@pytest.mark.parametrize(
    "prices",
    [
        "column,product,price,group,fee\nscore,bureau,1.85,,\nlate,bureau,1.85,,\nldl,,7,lab,2.1\nhdl,,1200,lab,2.1",
        "Feature;Bundle;Cost (EUR);Fee;Fee amount\nSCORE;bureau;1,85 €;;\nLate;Bureau.;;-;\n"
        "ldl;;7,00 €;lab;2,10\nhdl;;1.200,00 €;lab;\nlimit;;free;;",
        'Price list 2025\n\nName,Fields,Unit Price,Discounted,Group\nbureau,"score, late",$1.85,,\n'
        'ldl,ldl,$9.10,$7.00,lab\nhdl,hdl,"$1,202.10","$1,200",lab\n',
    ],
)
def test_price_lists_in_any_layout_give_the_same_products(init, prices):
    spec = init(loans(), prices=prices).spec
    assert (spec.observed, spec.fees) == (("limit",), {"lab": 2_100_000})
    assert spec.products == (
        Product("bureau", 1_850_000, ("score", "late")),
        Product("ldl", 7_000_000, ("ldl",), "lab"),
        Product("hdl", 1_200_000_000, ("hdl",), "lab"),
    )


def test_a_listed_name_that_the_table_lacks_gets_its_nearest_match(init):
    drafted = init(loans(), prices="test,fee\nscores,2\nlate,1\nweather,3")
    assert set(drafted.spec.priced_columns) == {"score", "late"}
    assert "nearest match, 'score'" in drafted.errors
    assert "'weather', which the table lacks" in drafted.errors


def test_where_everything_has_a_price_the_cheapest_are_observed(init):
    drafted = init(loans(), prices="column,price\nlimit,9\nscore,1\nlate,1\nldl,4\nhdl,5")
    assert drafted.spec.observed == ("score", "late")
    assert "Every column has a price" in drafted.errors


@pytest.mark.parametrize(
    ("prices", "message"),
    [
        ("column,weight\nscore,1", "no heading such as `price`"),
        ("column,price\nscore,1\nldl,2\nlate,ask", "'ask' under 'price' is not an amount"),
        ("column,price\nscore,-1", "zero or more"),
        ("column,price\nscore,1\nlate,", "the price of 'late' is not given"),
        ("column,product,price\nscore,b,1\nlate,b,2", "is both 1.00 and 2.00"),
        ("column,product,price\nscore,a,1\nlate,a,1\nscore,b,2", "in both 'a' and 'b'"),
        ("column,price,fee\nscore,1,visit", "the shared fee of 'visit' is not given"),
        ("column,price\nweather,1", "which the table lacks"),
        ("column,price\nscore,0", "nothing to buy"),
        ("column,price\n", "rows of prices"),
    ],
)
def test_a_price_list_in_doubt_is_refused(init, prices, message):
    drafted = init(loans(), prices=prices)
    assert drafted.code == 3
    assert message in drafted.errors


def test_the_heart_tests_share_their_groups_fees(init, public_data):
    prices = public_data / "paper" / "heart_prices.csv"
    spec = init(public_data / "paper" / "heart.csv", "--prices", prices, label="num").spec
    listed = pd.read_csv(prices, index_col="column")
    assert len(spec.fees) == listed["group"].nunique()
    for product in spec.products:
        assert product.price / 1e6 == listed["discounted_cost"][product.name]
        assert (product.price + spec.fees.get(product.fee, 0)) / 1e6 == listed["full_cost"][product.name]


@pytest.mark.parametrize(
    ("low", "high", "codes"),
    [(0, 90, (-9, -8, -7)), (0, 3, (-9,)), (0, 800, (-1,)), (0, 30, (999,)), (0, 13, (96, 98)),
     (-9000, 0, (365243,)), (-500, 500, (-9999,)), (300, 850, (-1, 9999)),
     (0, 100, ()), (0, 1000, ()), (-2, 3, ()), (-1, 2, ()), (-50, 50, ()), (1990, 2000, ())],
)  # fmt: skip
def test_special_codes_are_told_from_quantities(low, high, codes):
    quantities = np.random.default_rng(0).integers(low, high, 2000)
    assert special_codes(np.concatenate([quantities, codes * 20, [np.nan]])) == codes


@pytest.mark.parametrize("seed", range(10))
def test_a_heavy_tail_or_a_heap_of_zeros_is_no_code(seed):
    rng = np.random.default_rng(seed)
    assert special_codes(rng.lognormal(8, 2, 3000).round() * (rng.random(3000) < 0.6)) == ()


def test_protected_attributes_are_told_by_whole_words():
    assert all(map(is_protected, ["AGE", "applicantAge", "CODE_GENDER", "Date of birth", "family.status"]))
    assert not any(map(is_protected, ["mortgage", "vehicle_age", "essex", "trace_count", "loan_status"]))


def test_a_repeated_name_is_named(init):
    drafted = init(loans().rename(columns={"hdl": "ldl"}))
    assert "ldl" not in drafted.inputs
    assert all("repeated name are left out: 'ldl'" in text for text in (drafted.errors, drafted.text))


def test_another_programs_format_is_named(init, tmp_path):
    (tmp_path / "loans.sas7bdat").write_bytes(bytes(12) + b"\xc2\xea\x81\x60")
    drafted = init(tmp_path / "loans.sas7bdat")
    assert (drafted.code, "SAS format" in drafted.errors) == (3, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"index": False, "sep": " "}, "separated by spaces"),
        ({"index_label": False}, "has 6 cells, but its rows have 7"),
        ({"index_label": False, "sep": "\t"}, "has 6 cells, but its rows have 7"),
    ],
)
def test_spaces_and_a_short_header_are_named(init, tmp_path, options, cause):
    loans().to_csv(tmp_path / "loans.txt", **options)
    drafted = init(tmp_path / "loans.txt")
    assert (drafted.code, cause in drafted.errors) == (3, True)


def test_rows_that_are_left_out_are_counted_with_their_cause(init, tmp_path):
    (tmp_path / "t.csv").write_text(loans().to_csv(index=False) + "1,2\n3,4\n")
    drafted = init(tmp_path / "t.csv")
    assert drafted.code == 0
    assert "the row starting '1,2' has 2. Rows that were left out: 2." in drafted.errors


def test_names_that_differ_only_in_case_get_a_warning(init):
    assert "'LDL' is left out" in init(loans().rename(columns={"hdl": "LDL"})).errors


def test_merged_cells_of_a_price_workbook_give_one_product_or_a_message(init, tmp_path):
    def drafted(second_row, *merged):
        table = [["product", "column", "price"], ["bureau", "score", 3], second_row]
        merges = "".join(f'<mergeCell ref="{cells}"/>' for cells in merged)
        (tmp_path / "p.xlsx").write_bytes(workbook(after=f"<mergeCells>{merges}</mergeCells>", Prices=table))
        return init(loans(), "--prices", tmp_path / "p.xlsx")

    one = (Product("bureau", 3_000_000, ("score", "late")),)
    assert drafted(["", "late", 3], "A2:A3").spec.products == one
    assert drafted(["", "late", ""], "A2:A3", "C2:C3").spec.products == one
    assert drafted(["bureau", "late", ""], "C2:C3").spec.products == one
    assert "is both 3.00 and 4.00" in drafted(["", "late", 4], "A2:A3").errors
    assert "If cells are merged" in drafted(["", "late", ""], "C2:C3").errors


def limits_of(drafted, frame):
    """What `train` says of this history under the draft. It raises where `train` would refuse."""
    history = history_of(frame, yaml.safe_load(drafted.text))
    check = trainer_for(history.spec).check_history
    return check(history, Encoder.fit(history.spec, history.cells), Gates())


@pytest.mark.parametrize(
    ("values", "positive", "kind"),
    [
        (["0", "1", "2", "3+"], (1, 2, "3+"), None),
        ([0] * 30 + [1] * 7 + [2, 2, 3], (), "count"),
        ([0, 1, 2, 3], (), "classes"),
        (["a", "b", "c", "c"], (), None),
    ],
)
def test_a_label_that_may_be_a_count_is_drafted_so_that_it_trains(init, values, positive, kind):
    drafted = init(frame := loans(bad=values * (ROWS // len(values))))
    assert (drafted.spec.positive, drafted.spec.label_kind) == (positive, kind)
    assert ("a count" in " ".join(drafted.errors.split())) == bool(positive or kind)
    assert limits_of(drafted, frame) == []


def test_a_count_with_too_many_values_gets_advice(init):
    assert "If it is a count" in init(loans(bad=np.arange(ROWS) % 40)).errors


def test_blank_is_drafted_where_train_would_ask_for_it(init):
    frame, at_random = loans(), np.random.default_rng(1).random(ROWS) < 0.3
    is_rich = frame.limit > 55
    frame = frame.assign(late=frame.late.mask(is_rich), ldl=frame.ldl.mask(at_random))
    frame = frame.assign(hdl=frame.hdl.mask(is_rich), hdl_status=np.where(is_rich, "no_hit", "hit"))
    drafted = init(frame)
    assert {p.name: p.blank for p in drafted.spec.products if p.blank} == {"late": "no_hit"}
    assert "not_bought" in drafted.errors
    assert limits_of(drafted, frame) == []


@pytest.mark.parametrize("source", ["table", "column"])
@pytest.mark.parametrize("higher_is_worse", [False, True])
@pytest.mark.parametrize("cutoffs", [[], [490, 540], [490, 510, 540]])
def test_the_bands_run_the_way_that_the_label_shows(init, tmp_path, source, higher_is_worse, cutoffs):
    frame = applicants(600)
    risk = expit((frame.score - 520) / (20 if higher_is_worse else -20) - 1)
    frame["bad"] = np.random.default_rng(0).binomial(1, risk)
    flags = ["--scorecard", write_points(tmp_path)] if source == "table" else ["--score-column", "score"]
    drafted = init(frame, *flags, *(f"--cutoff={each}" for each in cutoffs))
    bands = drafted.spec.bands
    assert drafted.spec.best_band == bands.labels[0 if higher_is_worse else -1]
    assert (bands.best is None) == ("approve" in bands.labels)
    assert limits_of(drafted, frame) == []


def test_without_a_label_a_probability_is_taken_as_risk_and_the_draft_says_so(init):
    frame = applicants(600).assign(score=lambda frame: expit((300 - frame.score) / 30))
    drafted = init(frame, "--score-column", "score", label=None)
    assert drafted.spec.bands.labels == ("approve", "decline")
    assert "taken as worse" in " ".join(drafted.errors.split())
    assert limits_of(drafted, frame) == []


def test_the_date_format_and_escape_go_into_the_draft(init):
    text = init(loans(), "--set", "date_format=%d/%m/%Y", "--set", "escape=\\").operations.text
    assert (text.date_format, text.escape) == ("%d/%m/%Y", "\\")


def test_a_product_name_that_was_merged_before_saving_gets_a_warning(init):
    drafted = init(loans(), prices="product,column,price\nbureau,score,3\n,late,3\n")
    assert "bought apart from 'bureau'" in drafted.errors


@pytest.mark.parametrize(
    ("count", "time", "amount"),
    [
        ("claims", "years", "incurred"),
        ("ClaimNb", "Exposure", "ClaimAmount"),
        ("numclaims", "days_on_risk", "claimcst0"),
    ],
)
def test_an_insurers_outcomes_are_never_inputs(init, count, time, amount):
    table = policies(3000).drop(columns="truth")
    past = np.random.default_rng(0).poisson(0.3, len(table))
    table = table.assign(had_claim=table.claims.clip(0, 1), prior_claims=past, years_licensed=table.age - 18)
    table["years"] = (table.years * 365).round() if "days" in time else table.years
    table = table.rename(columns={"claims": count, "years": time, "incurred": amount})
    drafted = init(table, label=count)
    assert (drafted.spec.label_kind, drafted.spec.time_on_risk, drafted.spec.amount) == (
        "count",
        time,
        amount,
    )
    assert drafted.inputs == {"use", "points", "power", "colour", "prior_claims", "years_licensed"}
    assert limits_of(drafted, table) == []


def test_claims_of_0_and_1_are_a_count_only_beside_a_time_on_risk(init):
    table = policies(2000).drop(columns="truth").assign(claims=lambda own: own.claims.clip(0, 1))
    assert init(table, label="claims").spec.time_on_risk == "years"
    assert init(table.drop(columns="years"), label="claims").spec.label_kind is None


@pytest.mark.parametrize(("label", "is_input"), [("has_claim", False), ("defaulted", True)])
def test_exposure_is_no_input_for_the_chance_of_a_claim(init, label, is_input):
    table = policies(2000).rename(columns={"years": "exposure"})
    table[label] = table.pop("claims").clip(0, 1)
    drafted = init(table.drop(columns=["truth", "incurred"]), label=label)
    assert (drafted.spec.label_kind, "exposure" in drafted.inputs) == (None, is_input)


def test_later_sellers_of_the_same_columns_are_drafted_as_backups(init):
    prices = (
        "product,columns,price,group,fee\n"
        "first,score;late,3,,\nlipids,ldl,1,,\nsecond,LATE;score,2.5,setup,0.5\nthird,score;late,4,,"
    )
    drafted = init(loans(first_status=[f"note {row} of many words" for row in range(ROWS)]), prices=prices)
    assert [(each.name, each.backs_up, each.price, each.fee) for each in drafted.spec.backups] == [
        ("second", "first data", 2_500_000, "setup"),
        ("third", "second", 4_000_000, None),
    ]
    assert drafted.spec.products[0].columns == ("score", "late")
    assert "'second' sells the same columns as 'first'" in drafted.errors


def test_a_rating_plans_draft_names_the_columns_that_look_declared(init, tmp_path):
    plan = rating_plan.config(tmp_path)["incumbent"]["rating_plan"]
    prices = "product,columns,price\nmvr,violations,9\nclue,prior_claims,3.5\nvin,title_brand,1.5"
    quotes = rating_plan.records(ROWS, 0).astype({"stated_claims": float})
    drafted = init(quotes, "--rating-plan", plan, "--base-rate", 400, label=None, prices=prices)
    key = "{violations: {declared: stated_violations}, prior_claims: {declared: stated_claims}}"
    assert f"`if_not_ordered: {key}`" in " ".join(drafted.errors.split())
    assert not drafted.spec.incumbent.if_not_ordered  # it would set premiums, so it is never guessed


def draft_of_kind(init, kind, folder):
    if kind == "count":
        return init(policies(2000, 0, base=1.0), label="claims")
    if kind == "plan":
        plan = rating_plan.config(folder)["incumbent"]["rating_plan"]
        return init(rating_plan.records(ROWS, 0), "--rating-plan", plan, "--base-rate", 400, label=None)
    if kind == "table":
        return init(applicants(ROWS), "--scorecard", write_points(folder), "--cutoff", 520, label=None)
    if kind == "scores":
        tiers = "--cutoff", 500, "--cutoff", 520, "--cutoff", 540
        return init(applicants(ROWS), "--score-column", "score", *tiers, label=None)
    labels = np.resize(["a", "b", "c"] if kind == "several" else [0, 1], ROWS)
    return init(loans(bad=labels), prices='product,columns,price\n"a: `b`, #c",score,3\nlipids,ldl,1')


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("two", "required_for decision bands reasons overrides"),
        ("several", ""),
        ("count", "required_for pricing bands reasons overrides"),
        ("table", "required_for decision reasons overrides"),
        ("scores", "required_for decision overrides"),
        ("plan", "required_for bands overrides"),
    ],
)
def test_each_example_is_valid_once_uncommented(init, tmp_path, kind, keys):
    drafted, keys = draft_of_kind(init, kind, tmp_path), [*keys.split(), "budget", "rules", "explore"]

    def uncommented(*names):
        text = drafted.text
        for name in names:
            text, found = re.subn(rf"(?m)^( *)# ({name}:.*)$", r"\1\2", text)
            assert found == 1
        return re.sub(r"(?m)^#(   - )", r"\1", text) if "overrides" in names else text

    def loaded(*names):
        (tmp_path / "draft.yaml").write_text(uncommented(*names), encoding="utf-8")
        config = load_config(str(tmp_path / "draft.yaml"))
        check_operations(spec := config.training_spec(), operations := config.operations_for(spec))
        return spec, operations

    # What the comments above an example say that it needs.
    needs = {"bands": ["decision"], "required_for": ["bands", "decision"]}
    for key in keys:
        assert (
            loaded(key, *(each for each in needs.get(key, ()) if each in keys and "bands" in keys))
            != loaded()
        )
    _, operations = loaded(*keys)
    assert (operations.nightly_cap, operations.explore.share, len(operations.rules)) == (
        5000 * 10**6,
        0.02,
        1,
    )
