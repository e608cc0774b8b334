"""The config's keys and what each may hold. Defaults live with the dataclasses in spec/."""

from __future__ import annotations

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from cate_spark.config.money import to_micros
from cate_spark.data.cells import PLAIN_NUMBER
from cate_spark.errors import ConfigError, did_you_mean, listing
from cate_spark.readers.text_format import check_date_format, check_encoding

MAX_PRODUCTS = 10_000
MAX_OBSERVED = 200
MAX_CLUSTERS = 64
MAX_BANDS = 20
MAX_REASONS = 20
MAX_PRICES = 50_000  # of one product
MAX_MONEY = 10**11


def _money(value: Any) -> int:
    if not re.fullmatch(PLAIN_NUMBER, digits := str(value).strip().replace("_", "")):
        raise ValueError("must be a plain amount such as 1.85, with no currency sign or commas")
    if not 0 <= Decimal(digits) < MAX_MONEY:
        raise ValueError(f"must be from 0 to below {MAX_MONEY:,}")
    # Binary floats that were computed, such as 0.1 * 3, are not held to their last digits.
    if abs(to_micros(digits) - Decimal(digits).scaleb(6)) > Decimal("0.001"):
        raise ValueError("must have at most six decimals")
    return to_micros(digits)


def _name(value: Any) -> str:
    if isinstance(value, dict | list | bool) or value is None or not str(value).strip():
        raise ValueError("must be a name; put it in quotes if it holds punctuation")
    return str(value).strip()


def _value_name(value: Any) -> str:
    return _name(str(value).lower() if isinstance(value, bool) else value)


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_names(value: Any) -> Any:
    if isinstance(value, str) and "," in value:
        raise ValueError("must be a list in square brackets, such as [a, b]")
    return _as_list(value)


def _label_value(value: Any) -> Any:
    if value is None or isinstance(value, dict | list):
        raise ValueError("must be a value of the label, or a list of them")
    return value if isinstance(value, int | float) else str(value)


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _keyword(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _auto_or_count(least: int, most: int) -> BeforeValidator:
    def check(value: Any) -> Any:
        if _keyword(value) == "auto":
            return "auto"
        if not (str(value).isdecimal() and least <= int(value) <= most):
            raise ValueError(f"must be auto, or a whole number from {least} to {most:,}")
        return int(value)

    return BeforeValidator(check)


def _shorthand_for(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: value if isinstance(value, dict) else {key: value})


def _condition(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


Money = Annotated[int, BeforeValidator(_money)]
Name = Annotated[str, BeforeValidator(_name)]
Names = Annotated[list[Name], BeforeValidator(_as_names)]
Whole = Annotated[int, BeforeValidator(_no_boolean)]
Number = Annotated[pydantic.FiniteFloat, BeforeValidator(_no_boolean)]
Share = Annotated[Number, Field(ge=0, le=1)]
Positive = Annotated[Number, Field(gt=0)]
Days = Annotated[Whole, Field(ge=1, le=36_500)]
FailOrWarn = Annotated[Literal["fail", "warn"], BeforeValidator(_keyword)]
Condition = Annotated[str, BeforeValidator(_condition), Field(min_length=1)]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, keys: Any) -> Any:
        """`key: null` is the same as leaving a known key out."""
        if not isinstance(keys, dict):
            return keys
        return {key: value for key, value in keys.items() if value is not None or key not in cls.key_names()}

    @classmethod
    def key_names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    def given(self, *names: str) -> dict[str, Any]:
        """The keys that were set, of `names` or of all."""
        return {name: getattr(self, name) for name in self.model_fields_set if name in names or not names}


class LabelSettings(Section):
    column: Name
    positive: Annotated[list[Annotated[Any, BeforeValidator(_label_value)]], BeforeValidator(_as_list)] = []
    kind: Annotated[Literal["classes"], BeforeValidator(_keyword)] | None = None


class PriceBySettings(Section):
    column: Name
    prices: Annotated[dict[Annotated[str, BeforeValidator(_value_name)], Money], Field(max_length=MAX_PRICES)]


class ProductSettings(Section):
    price: Money
    columns: Names = []
    price_by: PriceBySettings | None = None
    no_hit_price: Money | None = None
    backs_up: Name | None = None
    fee: Name | None = None
    required_for: Names = []
    blank: Annotated[Literal["no_hit", "not_bought"], BeforeValidator(_keyword)] | None = None


class BudgetSettings(Section):
    per_record: Money | None = None
    max_products: Annotated[Any, _auto_or_count(0, MAX_PRODUCTS)] = None
    average: Money | None = None
    nightly: Money | None = None


class DecisionSettings(Section):
    false_negative: Positive
    false_positive: Positive
    exposure: Name | None = None


class BandSettings(Section):
    labels: Annotated[Names, Field(min_length=2, max_length=MAX_BANDS)]
    cutoffs: Annotated[list[Number], BeforeValidator(_as_list)]
    best: Name | None = None


def _bound_or_bounds(value: Any) -> float | dict[str, float]:
    """Validates one form or the other, since a union's error would speak of both."""
    bound: Any = Annotated[Number, Field(ge=0, le=0.5)]
    if not isinstance(value, dict):
        return pydantic.TypeAdapter(bound).validate_python(value)
    given = {label: limit for label, limit in value.items() if limit is not None}
    return pydantic.TypeAdapter(dict[Name, bound]).validate_python(given)


class IncumbentSettings(Section):
    scorecard: Name | None = None
    score_column: Name | None = None
    max_disagreement: Annotated[Any, AfterValidator(_bound_or_bounds)] = None
    confidence: Annotated[Number, Field(ge=0.5, lt=1)] | None = None


class ReasonSettings(Section):
    top: Annotated[Whole, Field(ge=1, le=MAX_REASONS)] | None = None
    decisions: Names = Field([], alias="for")
    codes: dict[Name, Name] = {}


class SpecSettings(Section):
    id: Name | None = None
    label: Annotated[LabelSettings, _shorthand_for("column")] | None = None
    incumbent: IncumbentSettings | None = None
    bands: BandSettings | None = None
    observed: Annotated[Names, Field(min_length=1, max_length=MAX_OBSERVED)]
    categorical: Names = []
    exact_text: Names = []
    special_values: dict[Name, Annotated[list[Number], BeforeValidator(_as_list), Field(max_length=32)]] = {}
    audit_only: Names = []
    fees: dict[Name, Money] = {}
    products: Annotated[dict[Name, ProductSettings], Field(max_length=MAX_PRODUCTS)] = {}
    costs: Annotated[dict[Name, Money], Field(max_length=MAX_PRODUCTS)] = {}
    budget: BudgetSettings = BudgetSettings()
    decision: DecisionSettings | None = None
    exposure: Name | None = None
    clusters: Annotated[Any, _auto_or_count(1, MAX_CLUSTERS)] = None
    selector: Annotated[dict[str, Any], _shorthand_for("name")] = {}
    classifier: Annotated[dict[str, Any], _shorthand_for("name")] = {}
    fill: Annotated[Literal["missing", "zero", "mean"], BeforeValidator(_keyword)] | None = None
    rounds: Annotated[Whole, Field(ge=1, le=3)] | None = None
    seed: Annotated[Whole, Field(ge=0, lt=2**31)] | None = None
    sample_rows: Annotated[Whole, Field(ge=100, le=2_000_000)] | None = None
    max_columns: Annotated[Whole, Field(ge=1, le=300)] | None = None
    weight: Name | None = None
    random_sample: Name | None = None
    reasons: Annotated[ReasonSettings, _shorthand_for("top")] | None = None
    monotone: dict[Name, Annotated[Literal["up", "down"], BeforeValidator(_keyword)]] = {}


class Paths(Section):
    history: Name | None = None
    incoming: Name | None = None
    responses: Annotated[list[Name], BeforeValidator(_as_list)] = []
    vendor_files: dict[Name, Annotated[list[Name], BeforeValidator(_as_list)]] = {}
    model: Name | None = None
    output: Name | None = None

    @property
    def vendor_locations(self) -> list[tuple[str, str]]:
        return [(product, location) for product, own in self.vendor_files.items() for location in own]


class OrderSettings(Section):
    review_days: Days | None = None
    pending_days: Days | None = None
    retries: Annotated[Whole, Field(ge=0, le=100)] | None = None
    carry_open: bool | None = None
    ledger: bool | None = None


class RuleSettings(Section):
    eligible: Condition | None = None
    required: Condition | None = None
    max_age_days: Days | None = None
    available: bool | None = None


class GateSettings(Section):
    max_reject_share: Share | None = None
    max_missing_share: Share | None = None
    dead_feeds: FailOrWarn | None = None
    max_drift: Positive | None = None
    max_change: Positive | None = None
    selective_history: FailOrWarn | None = None


class ExploreSettings(Section):
    share: Share


class PublishSettings(Section):
    plans: Name | None = None
    predictions: Name | None = None
    rejects: Name | None = None
    ledger: Name | None = None
    records: Name | None = None


class OperationSettings(Section):
    paths: Paths = Paths()
    encoding: Annotated[str, AfterValidator(check_encoding)] | None = None
    decimal: Literal[".", ","] | None = None
    date_format: Annotated[str, AfterValidator(check_date_format)] | None = None
    escape: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    budget: BudgetSettings = BudgetSettings()
    orders: OrderSettings = OrderSettings()
    rules: dict[Name, RuleSettings] = {}
    gates: GateSettings = GateSettings()
    explore: Annotated[ExploreSettings, _shorthand_for("share")] | None = None
    keep_records: bool = False
    publish: PublishSettings = PublishSettings()


TARGET_KEYS = ("label", "incumbent")  # what a model is to match; a config with neither is partial
Settings = TypeVar("Settings", SpecSettings, OperationSettings)
_TOP_LEVEL_KEYS = [*SpecSettings.model_fields, *OperationSettings.model_fields]


def validate(settings: type[Settings], mapping: Mapping[str, Any]) -> Settings:
    """One half of a config. Every fault is listed at once."""
    faults = [unknown_key((key,), _TOP_LEVEL_KEYS) for key in mapping if key not in _TOP_LEVEL_KEYS]
    if settings is SpecSettings and all(mapping.get(key) is None for key in TARGET_KEYS):
        faults.append(
            "The config lacks the key label, or else incumbent. Give --config FILE; `init` drafts one."
        )
    try:
        validated = settings.model_validate({k: v for k, v in mapping.items() if k in settings.model_fields})
    except pydantic.ValidationError as error:
        faults += [explain(fault, settings) for fault in error.errors()]
    if faults:
        raise ConfigError("\n".join(faults[:10]))
    return validated


def explain(fault: Mapping[str, Any], root: type, prefix: tuple[str, ...] = ()) -> str:
    path = (*prefix, *fault["loc"])
    key = ".".join(map(str, path))
    if fault["type"] == "extra_forbidden":
        return unknown_key(path, _section_at(root, fault["loc"][:-1]).key_names())
    if fault["type"] == "missing":
        advice = ""
        if path[0] == "products" and len(path) == 3:
            advice = " A product that is new, or misspelt, needs both price and columns."
        return f"The config lacks the key {key}.{advice}"
    if fault["type"] == "too_long":
        return f"{key}: has {len(fault['input']):,} entries, and the limit is {fault['ctx']['max_length']:,}."
    if fault["type"] == "too_short":
        return f"{key}: must name {'two labels' if path[0] == 'bands' else 'a column'} or more."
    if fault["input"] is None and (slip := _slip(str(path[-1]))) and isinstance(path[-1], str):
        return f"{key}: has no value.{slip}"
    if fault["type"] in ("model_type", "dict_type"):
        return f"{key}: must hold keys and values (it is {fault['input']!r:.60})."
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return f"{key}: {reason} (it is {fault['input']!r:.60})."


def unknown_key(path: tuple[Any, ...], known: list[str]) -> str:
    key = str(path[-1])
    hint = _slip(key) or _home_of(key) or did_you_mean(key, known)
    hint = hint or f" The keys here are {listing(dict.fromkeys(known), 30)}."
    return f"Unknown config key {'.'.join(map(str, path))}.{hint}"


def _slip(key: str) -> str:
    """Between braces, YAML reads `1,85` as two entries, and `price:1` as one key."""
    if re.fullmatch(r"[0-9.]+", key):
        return " If it is the end of an amount, write that with no commas, as in 1200.85."
    return " Put a space after the colon." if ":" in key else ""


def _home_of(key: str) -> str:
    """For a key that is known, but at another level."""
    for settings in (SpecSettings, OperationSettings):
        for name in settings.model_fields:
            if key in getattr(_section_at(settings, (name,)), "model_fields", ()):
                return f" It belongs under `{name}`, indented."
    return " It belongs at the top level, with no indent." if key in _TOP_LEVEL_KEYS else ""


def _section_at(annotation: Any, path: tuple[Any, ...]) -> type[Section]:
    """The section that a path of keys leads to, through optional values and mappings of names."""
    for key in path:
        is_section = hasattr(annotation, "model_fields")
        annotation = annotation.model_fields[key].annotation if is_section else get_args(annotation)[1]
        if type(None) in get_args(annotation):
            annotation = get_args(annotation)[0]
        if get_origin(annotation) is Annotated:
            annotation = get_args(annotation)[0]
    return annotation
