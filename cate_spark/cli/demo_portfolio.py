"""The demo's made-up data: a portfolio of small loans, its configs, a scorecard and the vendors' files.

Three segments of applicants need different products (paid data). The bureau predicts default for established
borrowers, a bank feed for the self-employed, and the rent history for those with a thin file. The identity check
catches a few frauds in every segment, and the social score is noise.
"""

from __future__ import annotations

import json
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Floats, Ints, sigmoid
from cate_spark.config.spec import Spec

_ESTABLISHED, _THIN_FILE, _SELF_EMPLOYED = range(3)
SEGMENTS = ("established", "thin file", "self-employed")

_PRODUCTS = """\
# A lender of small instalment loans. The portfolio and its prices are made up.
id: application_id
label: {column: defaulted, positive: 1}

# On the application form, and so free.
observed: [employment, years_of_credit, stated_income, loan_amount, years_at_address]
special_values:
  months_since_late: [-7]     # never late: a level of its own, not a quantity
audit_only: [sex]             # reported on, and never an input

fees:
  bank_link: 1.50             # paid once, whichever of its two products is bought
products:
  bureau: {price: 3.50, columns: [bureau_score, months_since_late, card_utilisation]}
  cash_flow: {price: 3.00, columns: [income_volatility, overdraft_days], fee: bank_link}
  income_check: {price: 1.25, columns: [verified_income_share], fee: bank_link}
  rent_history: {price: 2.75, columns: [late_rent_payments, phone_plan]}
  identity: {price: 0.80, columns: [identity_risk]}
  social_score: {price: 2.50, columns: [social_rank]}
"""
CONFIG = f"""{_PRODUCTS}
budget:
  per_record: 16.00           # never exceeded; exploring needs room for everything
decision:
  exposure: loan_amount       # the two costs are per unit of this column
  false_negative: 0.60        # lent, and not repaid
  false_positive: 0.12        # the margin on a good loan that was declined

classifier: {{name: boosting, trees: 60, leaves: 15, learning_rate: 0.3}}   # a small one, for a small table
"""
WATERFALL = """\
selector: waterfall           # buy more only where it could change the decision
rounds: 2
"""

_NEVER_LATE = -7  # the bureau's code, in `months_since_late`, for someone who never paid late
_BASE_POINTS = 600
# The lender's approved scorecard: each numeric column's bin edges, and each bin's score from the lowest bin up.
_NUMBER_POINTS: dict[str, tuple[list[float], list[int]]] = {
    "years_of_credit": ([2, 8], [-25, 15, 25]),
    "years_at_address": ([2, 4, 7], [-12, 0, 8, 18]),
    "bureau_score": ([620, 660, 700, 740], [-45, -18, 5, 22, 35]),
    "months_since_late": ([12, 36], [-14, -6, 0]),
    "card_utilisation": ([0.25, 0.5, 0.75], [9, 2, -6, -15]),
    "income_volatility": ([0.2, 0.35, 0.5], [12, 2, -10, -22]),
    "overdraft_days": ([3, 8], [6, -2, -14]),
    "verified_income_share": ([0.75, 0.9], [-12, -2, 6]),
    "late_rent_payments": ([3, 7, 12], [18, 0, -20, -42]),
    "identity_risk": ([50, 80], [4, -40, -110]),
    "social_rank": ([50], [-2, 2]),
}
_OTHER_POINTS = {  # of categories, special values and blanks
    "employment": {"salaried": 20, "student": 0, "self-employed": -5},
    "phone_plan": {"contract": 3, "prepaid": -6},
    "bureau_score": {"missing": -10},
    "months_since_late": {str(_NEVER_LATE): 8, "missing": 0},
    "card_utilisation": {"missing": 0},
}


def incumbent_config(points_file: str) -> str:
    """Returns the YAML config under which the scorecard in `points_file` keeps making the decisions."""
    return f"""{_PRODUCTS}
incumbent:
  scorecard: {json.dumps(points_file, ensure_ascii=False)}
  max_disagreement: 0.01      # certified at 95% confidence
bands: {{labels: [decline, approve], cutoffs: [600]}}
rounds: 3
"""


def points_table() -> str:
    """Returns the lender's scorecard as CSV text, in the form that scorecardpy writes."""
    bins = {name: dict(others) for name, others in _OTHER_POINTS.items()}
    for name, (cuts, points) in _NUMBER_POINTS.items():
        intervals = (f"[{low},{high})" for low, high in pairwise([-np.inf, *cuts, np.inf]))
        bins[name] = dict(zip(intervals, points, strict=True)) | bins.get(name, {})
    rows = (f'{name},"{each}",{points}\n' for name, own in bins.items() for each, points in own.items())
    return f"variable,bin,points\nbasepoints,,{_BASE_POINTS}\n" + "".join(rows)


def credit_portfolio(rows: int, seed: int = 0, first_id: int = 1) -> pa.Table:
    """Returns applications with all products' columns and the outcome. No config uses their `segment` column."""
    rng = np.random.default_rng(seed)
    segment = rng.choice(len(SEGMENTS), rows, p=[0.45, 0.30, 0.25])
    # The hidden risk factors, of which each product's columns are a noisy measure.
    debts, cash, overstating, rent, stability = rng.standard_normal((5, rows))
    fraud = rng.random(rows) < 0.02

    own_risk = np.choose(segment, [2.0 * debts - 4.6, 2.0 * rent - 1.5, 1.9 * cash + 1.2 * overstating - 3.0])
    defaulted = rng.random(rows) < sigmoid(own_risk - 0.4 * stability + 4.5 * fraud)
    numbers = pc.utf8_lpad(pa.array(np.arange(first_id, first_id + rows)).cast(pa.string()), 9, "0")
    return pa.table(
        {
            "application_id": pc.binary_join_element_wise("APP", numbers, "-"),
            **_application(rng, segment, stability),
            **_bureau(rng, debts, found=rng.random(rows) < np.choose(segment, [0.99, 0.35, 0.95])),
            "income_volatility": (0.25 * np.exp(0.5 * rng.normal(cash, 0.35))).round(3),
            "overdraft_days": rng.poisson(3 * np.exp(0.7 * cash)).clip(0, 90),
            "verified_income_share": (0.9 * np.exp(-0.15 * rng.normal(overstating, 0.2))).round(2),
            "late_rent_payments": rng.binomial(24, sigmoid(1.3 * rent - 1.8)),
            "phone_plan": pc.if_else(rng.normal(rent, 1.0) > 0.6, "prepaid", "contract"),
            "identity_risk": (100 * sigmoid(rng.normal(5.0 * fraud - 2.5, 0.8))).round().astype(int),
            "social_rank": rng.integers(1, 101, rows),
            "sex": pc.if_else(rng.random(rows) < 0.5, "F", "M"),
            "segment": pa.array(SEGMENTS).take(segment),
            "defaulted": defaulted.astype(np.int32),
        }
    )


def vendor_files(portfolio: pa.Table, spec: Spec, orders: pa.Table) -> dict[str, pa.Table]:
    """Returns a table of vendor data for each product in `orders`. An empty row means nothing was on file."""
    files = {}
    for product in spec.products:
        if len(own := orders.filter(pc.field("product") == product.name)):
            records = portfolio.take(pc.index_in(own[spec.id_column], portfolio[spec.id_column]))
            files[product.name] = records.select(product.columns).add_column(0, "order_id", own["order_id"])
    return files


def _application(rng: np.random.Generator, segment: Ints, stability: Floats) -> dict[str, object]:
    """Returns the free columns, which are on the application form."""
    rows = len(segment)
    is_student = (segment == _THIN_FILE) & (rng.random(rows) < 0.3)
    employment = np.where(segment == _SELF_EMPLOYED, 2, is_student)
    years_of_credit = np.where(segment == _THIN_FILE, rng.uniform(0, 2, rows), 4 + rng.gamma(6, 1.5, rows))
    income = np.choose(segment, [58_000, 29_000, 51_000]) * rng.lognormal(0, 0.3, rows)
    amount = np.choose(segment, [500, 250, 900]) * rng.lognormal(0, 0.8, rows)
    return {
        "employment": pa.array(["salaried", "student", "self-employed"]).take(employment),
        "years_of_credit": years_of_credit.round(1),
        "stated_income": income.round(-2),
        "loan_amount": amount.clip(50, 5_000).round(2),
        "years_at_address": (np.choose(segment, [6, 1.5, 5]) * np.exp(0.4 * stability)).round(1),
    }


def _bureau(rng: np.random.Generator, debts: Floats, found: Flags) -> dict[str, object]:
    """Returns the credit bureau's columns, which are empty for the applicants whom it has not `found`."""
    was_late = rng.normal(debts, 0.8) > 0
    months_since_late = (24 * np.exp(-0.6 * rng.normal(debts, 1.0))).clip(1, 84)
    columns = {
        "bureau_score": (690 - 55 * rng.normal(debts, 0.3)).clip(300, 850).astype(int),
        "months_since_late": np.where(was_late, months_since_late, _NEVER_LATE).astype(int),
        "card_utilisation": sigmoid(rng.normal(debts, 0.8) - 0.6).round(2),
    }
    answers = {name: pa.array(values, mask=~found) for name, values in columns.items()}
    return {"bureau_status": pc.if_else(found, "hit", "no_hit"), **answers}
