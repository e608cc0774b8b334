"""The YAML text of a draft config, with comments that explain its guesses. Each section is a generator of lines."""

from __future__ import annotations

import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator

from cate_spark.cli.drafting.draft import Draft
from cate_spark.cli.drafting.label import LabelGuess
from cate_spark.config.money import format_money
from cate_spark.config.operations import TextFormat
from cate_spark.config.spec import Product, Spec
from cate_spark.errors import listing

_WIDTH = 110
_PLAIN = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_KEYWORDS = {"true", "false", "null", "yes", "no", "y", "n", "on", "off"}  # in YAML 1.1 or 1.2
_EXAMPLES = """\
# With no budget, CATE buys whatever adds information. These are examples:
# budget: {per_record: 6.00, average: 2.50}
# What a wrong decision costs. With it, `selector: waterfall` buys only what pays for itself.
# decision: {false_negative: 300, false_positive: 100}"""


def to_yaml(draft: Draft) -> str:
    """Returns the draft as a config file, with a blank line between its sections."""
    target, examples = (_incumbent(draft.spec), []) if draft.spec.incumbent else (iter(()), [_EXAMPLES])
    sections = (
        _opening(draft),
        _id_and_label(draft),
        target,
        _prices(draft),
        _column_formats(draft),
        examples,
        _left_out(draft),
    )
    return "\n\n".join(filter(None, map("\n".join, sections))) + "\n"


def _opening(draft: Draft) -> Iterator[str]:
    rows = f"{draft.rows:,} rows of " if draft.rows else ""
    yield _comment(f"A draft config, from {rows}{draft.location}. Read it before you rely on it.")
    yield from (_comment(f"WARNING: {warning}") for warning in draft.warnings)


def _id_and_label(draft: Draft) -> Iterator[str]:
    spec, label = draft.spec, draft.label
    if spec.id:
        yield f"id: {_quoted(spec.id)}"
    else:
        yield "# No column looks like an id. Without `id: COLUMN`, orders are not followed across nights."
    if label:
        yield f"label: {{{', '.join(_label_keys(label))}}}"
        yield _comment(label.reason)
    if spec.audit_only:
        yield _wrapped_list("audit_only", spec.audit_only)
        yield "# Likely protected attributes: reported on, and never inputs."


def _label_keys(label: LabelGuess) -> Iterator[str]:
    yield f"column: {_quoted(label.name)}"
    values = [each if re.fullmatch(r"0|-?[1-9][0-9]*", each) else _quoted(each) for each in label.positive]
    if values:
        yield f"positive: {values[0]}" if len(values) == 1 else f"positive: [{', '.join(values)}]"
    if label.needs_kind:
        yield "kind: classes"


def _incumbent(spec: Spec) -> Iterator[str]:
    """Yields the keys for the user's own model (the incumbent), and the score ranges (bands) of its decisions."""
    assert spec.incumbent
    assert spec.bands
    incumbent = spec.incumbent
    yield "incumbent:  # your approved model, which keeps making the decisions"
    for key in ("scorecard", "score_column"):
        if value := getattr(incumbent, key):
            yield f"  {key}: {_quoted(value)}"
    yield f"  max_disagreement: {incumbent.max_disagreement}  # the share of decisions that may differ"
    yield "bands:  # from the lowest score up; a score on a cut-off takes the upper label"
    yield f"  labels: [{', '.join(spec.bands.labels)}]"
    yield f"  cutoffs: [{', '.join(f'{cutoff:.15g}' for cutoff in spec.bands.cutoffs)}]"
    if spec.bands.best:
        yield f"  best: {spec.bands.best}"
    yield "rounds: 3  # how often one record may go to vendors: more rounds save more, and take longer"


def _prices(draft: Draft) -> Iterator[str]:
    """Yields the free (`observed`) columns, the shared fees, and the products: columns that are sold together."""
    spec = draft.spec
    yield "# Free on every record." if draft.has_prices else "# PLACEHOLDER: list what you have for free."
    yield _wrapped_list("observed", spec.observed)
    if spec.fees:
        yield "fees:  # each is paid once by a record that buys any product naming it"
        yield from (f"  {_quoted(name)}: {_money(fee)}" for name, fee in spec.fees.items())
    if not draft.has_prices:
        yield "# PLACEHOLDER: put your prices here. Columns that are sold together go under `products`, as in"
        yield "#   products: {bureau: {price: 1.85, columns: [score, months_since_late]}}"
    alone = {p.name: p.price for p in spec.products if p == Product(p.name, p.price, (p.name,))}
    if bundles := [product for product in spec.products if product.name not in alone]:
        yield "products:  # one price buys all of a product's columns"
        for product in bundles:
            yield f"  {_quoted(product.name)}: {{{', '.join(_product_keys(product))}}}"
    if alone:
        yield "costs:  # products of one column"
        yield from (f"  {_quoted(name)}: {_money(price)}" for name, price in alone.items())


def _product_keys(product: Product) -> Iterator[str]:
    yield f"price: {_money(product.price)}"
    yield f"columns: [{', '.join(map(_quoted, product.columns))}]"
    if product.fee:
        yield f"fee: {_quoted(product.fee)}"
    if product.no_hit_price is not None:
        yield f"no_hit_price: {_money(product.no_hit_price)}"
    if product.blank:
        yield f"blank: {product.blank}"
    if by := product.price_by:
        prices = ", ".join(f"{_quoted(value)}: {_money(price)}" for value, price in by.prices.items())
        yield f"price_by: {{column: {_quoted(by.column)}, prices: {{{prices}}}}}"


def _column_formats(draft: Draft) -> Iterator[str]:
    spec, text = draft.spec, draft.text
    if spec.categorical:
        yield "# Numbers that are codes, not quantities. Text columns need no listing."
        yield _wrapped_list("categorical", spec.categorical)
    if draft.perhaps_codes:
        columns = listing(draft.perhaps_codes, 20)
        yield _comment(f"Read as quantities; list any codes under `categorical`: {columns}.")
    if spec.special_values:
        yield 'special_values:  # these sit apart from their column, and so look like codes for "no answer"'
        yield from (f"  {_quoted(name)}: {list(codes)}" for name, codes in spec.special_values.items())
    if spec.max_columns != Spec.max_columns:
        yield f"max_columns: {spec.max_columns}  # the most relevant priced columns are kept"
    if text.encoding != TextFormat.encoding:
        yield f"encoding: {_quoted(text.encoding)}"
    for key in ("decimal", "date_format", "escape"):
        if value := getattr(text, key):
            yield f"{key}: {_quoted(value)}"


def _left_out(draft: Draft) -> Iterator[str]:
    by_reason = defaultdict(list)
    for name, reason in draft.left_out.items():
        by_reason[reason].append(name)
    yield from (_comment(f"Left out ({reason}): {listing(names, 40)}") for reason, names in by_reason.items())


def _wrapped_list(key: str, names: Iterable[str]) -> str:
    """Returns `key: [a, b, ...]`, on as many lines as it needs."""
    lines = [f"{key}: ["]
    for name in map(_quoted, names):
        if len(lines[-1]) + len(name) >= _WIDTH:
            lines.append("  ")
        lines[-1] += f"{name}, "
    return "\n".join(map(str.rstrip, lines)).removesuffix(",") + "]"


def _quoted(name: str) -> str:
    """Returns the name as YAML, in quotes wherever a parser could read it as anything but that text."""
    if _PLAIN.fullmatch(name) and name.lower() not in _KEYWORDS and not name.startswith("_"):
        return name
    return _printable(json.dumps(name, ensure_ascii=False))


def _money(millionths: int) -> str:
    return format_money(millionths).replace(",", "")


def _comment(text: str) -> str:
    lines = textwrap.wrap(_printable(text), _WIDTH - 4, break_long_words=False, break_on_hyphens=False)
    return "# " + "\n#   ".join(lines)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
