"""The commented examples in a draft config: costs, budgets, consent, reasons, overrides and exploring.

Each is valid once it is uncommented, and uses the draft's own product and decisions. An example that the draft's kind
of model would refuse is left out.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from cate_spark.cli.drafting.yaml_text import quoted, sql_name
from cate_spark.config.sections import Method, Product, Reasons
from cate_spark.config.spec import Spec
from cate_spark.errors import ConfigError
from cate_spark.model.target import target_for, target_name

_DECISION = "# decision: {false_negative: 300, false_positive: 100}"
# By target, the lines on what a mistake costs.
_COSTS = {
    "classes": (
        "# What a wrong decision costs. With it, every selector buys only what pays for itself.",
        _DECISION,
    ),
    "counts": (
        "# What a better price is worth, which needs `label.amount`. With it, every selector buys only what pays.",
        "# pricing: {price_elasticity: 4, conversion: 0.15}",
    ),
    "scorecard": (
        "# What a bad approval and a good decline cost. With a `label`, `evaluate` prices the changed decisions.",
        _DECISION,
    ),
}
_CAP = ("# The most that a night may spend. Orders beyond it wait for the next.", "# budget: {nightly: 5000}")
_AVERAGE_AND_CAP = (
    "# The mean spend on a record, and the most that a night may spend. `per_record` limits each record.",
    "# With neither a budget nor a cost of mistakes, CATE buys whatever adds information.",
    "# budget: {average: 2.50, nightly: 5000}",
)
_BUDGETS = {
    "classes": _AVERAGE_AND_CAP,
    "counts": _AVERAGE_AND_CAP,
}  # with an incumbent, its bound sets the mean
# By target, for a draft that has no bands: what they would cut, the best, the worst, and a cut-off.
_BANDS = {
    "classes": ("probability, which need `decision`", "approve", "decline", 0.25),
    "counts": ("frequency", "accept", "decline", 0.25),
    "rating_plan": ("premium", "accept", "decline", 2000),
}


def example_product(spec: Spec) -> Product:
    """Returns the product that the examples name, which is the dearest."""
    return max(spec.products, key=lambda product: product.price)


def required_for_lines(spec: Spec, classes: int) -> Iterator[str]:
    """Yields the lines that go among the keys of the example product."""
    if classes == 2:
        needs = "" if spec.bands else " It needs `bands`, below."
        yield f"# Nobody gets this decision without this product.{needs}"
        yield f"# required_for: [{_best_and_worst(spec)[0]}]"


def example_lines(spec: Spec, classes: int) -> Iterator[str]:
    """Yields the examples at the top level. `classes` is the number that a learnt label has, and otherwise 2."""
    target, product, worst = target_name(spec), example_product(spec), _best_and_worst(spec)[1]
    yield "# Examples, with made-up values. Uncomment and edit those that you need."
    if classes == 2:
        yield from _COSTS.get(target, ())
    if classes == 2 and not spec.bands:
        score, best, worst, cutoff = _BANDS[target]
        yield f"# Decisions by ranges of the {score}."
        yield f"# bands: {{labels: [{best}, {worst}], cutoffs: [{cutoff}]}}"
    yield from _BUDGETS.get(target, _CAP)
    yield "# The product is ordered only where this SQL condition holds. Name your own column of consent."
    yield f"""# rules: {{{quoted(product.name)}: {{eligible: "consent = 'Y'"}}}}"""
    if classes == 2:
        no_hit = quoted(f"{sql_name(f'{product.name}_status')} = 'no_hit'")
        yield "# The first of these that is true decides, whatever the score. Name your own column of ages."
        yield "# overrides:"
        yield f'#   - {{when: "age < 18", decision: {worst}, reason: "R20 Under age"}}'
        yield f"#   - {{when: {no_hit}, decision: refer}}"
    if classes == 2 and _takes_reasons(spec):
        yield "# The reasons for an adverse decision. A column that has no code is given by its name."
        yield f'# reasons: {{top: 4, codes: {{{quoted(product.columns[0])}: "R01 Your wording"}}}}'
    yield "# A small random share buys everything, so that later training and checks have a fair sample."
    yield "# explore: {share: 0.02}"
    if spec.id:
        yield "# keep_records: true"
        yield "# Open records are remembered, so that a night needs only the new ones and the vendors' files."
        yield "# orders: {carry_open: true}"
        yield f"""# paths: {{vendor_files: {{{quoted(product.name)}: "answers/*.csv"}}}}"""


def _takes_reasons(spec: Spec) -> bool:
    try:
        target_for(replace(spec, reasons=Reasons(), selector=Method("waterfall"))).check_spec()
    except ConfigError:
        return False
    return True


def _best_and_worst(spec: Spec) -> tuple[str, str]:
    """Returns the best and the worst of the draft's bands, or of those that its example suggests."""
    if not spec.bands:
        return _BANDS[target_name(spec)][1:3]
    labels = spec.bands.labels
    return labels[len(labels) - 1 - spec.worst_decision], labels[spec.worst_decision]
