"""The validation of a config with pydantic, and the error messages for its faults.

The pydantic classes, called "settings" here, are generated from the dataclasses Spec (for training) and Operations (for
a nightly run). Only "reshaped" keys, which a config writes in another shape than their field, are declared by hand.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal, get_args, get_origin

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from cate_spark.config.keys import Range, keys_of, split_annotation
from cate_spark.config.money import to_micros
from cate_spark.config.operations import Operations, TextFormat
from cate_spark.config.sections import MAX_PRODUCTS, Budget, CountOrAuto, Default, Method, Names, Product
from cate_spark.config.spec import MAX_OBSERVED as MAX_OBSERVED
from cate_spark.config.spec import Spec
from cate_spark.data.cells import PLAIN_NUMBER
from cate_spark.errors import ConfigError, did_you_mean, listing
from cate_spark.readers.text_format import check_date_format, check_encoding

MAX_MONEY = 10**11
TARGET_KEYS = ("label", "incumbent")  # what a model predicts: an outcome, or an existing model's decisions
# Sections that may be written as one value, and the key that it sets: `label: y` means `label: {column: y}`.
_SHORTHANDS = dict(label="column", selector="name", classifier="name", explore="share", reasons="top")  # noqa: C408


def _parse_money_to_micros(value: Any) -> int:
    if not re.fullmatch(PLAIN_NUMBER, digits := str(value).strip().replace("_", "")):
        raise ValueError("must be a plain amount such as 1.85, with no currency sign or commas")
    if not 0 <= Decimal(digits) < MAX_MONEY:
        raise ValueError(f"must be from 0 to below {MAX_MONEY:,}")
    # The tolerance accepts floating-point error, as in 0.1 * 3 = 0.30000000000000004.
    if abs(to_micros(digits) - Decimal(digits).scaleb(6)) > Decimal("0.001"):
        raise ValueError("must have at most six decimals")
    return to_micros(digits)


def _to_stripped_name(value: Any) -> str:
    if isinstance(value, dict | list | bool) or value is None or not str(value).strip():
        raise ValueError("must be a name; put it in quotes if it holds punctuation")
    return str(value).strip()


def _wrap_in_list_if_single(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def _to_list_refusing_commas(value: Any) -> Any:
    """Returns the value as a list. Text such as `a, b` is refused, as it is a list that lacks its brackets."""
    if isinstance(value, str) and "," in value:
        raise ValueError("must be a list in square brackets, such as [a, b]")
    return _wrap_in_list_if_single(value)


def _to_number_or_text(value: Any) -> Any:
    if value is None or isinstance(value, dict | list):
        raise ValueError("must be a value of the label, or a list of them")
    return value if isinstance(value, int | float) else str(value)


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _level_as_section(value: Any) -> Any:
    """Returns `clean` as `{level: clean}`, and a section as it is."""
    return value if isinstance(value, dict) else {"level": value}


def _lowercase_if_text(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _boolean_as_text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


def _parse_count_or_auto(value: Any, limits: Any) -> int | str:
    if _lowercase_if_text(value) == "auto":
        return "auto"
    if not (str(value).isdecimal() and limits.ge <= int(value) <= limits.le):
        raise ValueError(f"must be auto, or a whole number from {limits.ge} to {limits.le:,}")
    return int(value)


def _share_or_column(value: Any) -> float | str:
    """Returns a share above 0 and up to 1, or else the name of a column. A percentage is neither."""
    text = _to_stripped_name(value)
    if not re.fullmatch(PLAIN_NUMBER, number := text.removesuffix("%").strip().replace(",", ".")):
        return text
    if number != text or not 0 < float(number) <= 1:
        raise ValueError("must be a share above 0 and up to 1, such as 0.15, or the name of a column")
    return float(number)


def _number_or_numbers(value: Any, limits: Range) -> float | dict[str, float]:
    """Returns a validated number, or a dict of them by name. A pydantic union would report errors for both forms."""
    number = _validator(Annotated[float, limits])
    if not isinstance(value, dict):
        return pydantic.TypeAdapter(number).validate_python(value)
    given = {name: each for name, each in value.items() if each is not None}
    return pydantic.TypeAdapter(dict[Name, number]).validate_python(given)  # type: ignore[valid-type]


Name = Annotated[str, BeforeValidator(_to_stripped_name)]
Money = Annotated[int, BeforeValidator(_parse_money_to_micros)]
Locations = Annotated[list[Name], BeforeValidator(_wrap_in_list_if_single)]
# The pydantic type for a single value, by the string in its field's `Annotated[...]`, or else by the field's type.
_VALIDATORS: dict[Any, Any] = {
    str: Name,
    int: Annotated[int, BeforeValidator(_refuse_boolean)],
    float: Annotated[pydantic.FiniteFloat, BeforeValidator(_refuse_boolean)],
    bool: bool,
    Method: dict[str, Any],  # translate.py checks the options, which depend on the name
    "money": Money,
    "cell": Annotated[Name, BeforeValidator(_boolean_as_text)],
    "label value": Annotated[Any, BeforeValidator(_to_number_or_text)],
    "share or column": Annotated[Any, BeforeValidator(_share_or_column)],
    "sql": Annotated[str, BeforeValidator(_boolean_as_text), Field(min_length=1)],
    "encoding": Annotated[str, AfterValidator(check_encoding)],
    "date format": Annotated[str, AfterValidator(check_date_format)],
    "decimal mark": Literal[".", ","],
    "character": Annotated[str, Field(min_length=1, max_length=1)],
}


class Section(pydantic.BaseModel):
    """The base of all settings. It refuses unknown keys, and treats a known key set to null as omitted."""

    model_config = pydantic.ConfigDict(extra="forbid")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_known_null_keys(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        return {key: value for key, value in keys.items() if value is not None or key not in cls.model_fields}


class Paths(Section):
    """Locations to use in place of the flags, which win. Relative ones start at the current folder.

    No model stores them.
    """

    history: Name | None = None  # Stands in for `--history`.
    incoming: Name | None = None  # Stands in for `--incoming`.
    responses: Locations = []  # One table or a list, for `--responses`.
    vendor_files: dict[Name, Locations] = {}  # For each product, one table or a list, for `--vendor-file`.
    model: Name | None = None  # Stands in for `--model`.
    output: Name | None = None  # Stands in for `--output`, and for `--runs`.

    @property
    def vendor_locations(self) -> list[tuple[str, str]]:
        """A (product name, location) pair for each location under `vendor_files`."""
        return [(product, location) for product, own in self.vendor_files.items() for location in own]


def build(section: Any, settings: Any, **reshaped: Any) -> Any:
    """Instantiates the dataclass `section`, taking each field from `reshaped`, else `settings`, else its default."""
    given = {}
    for key in keys_of(section):
        value = getattr(getattr(settings, key.section) if key.section else settings, key.name, None)
        if value is not None or key.is_required:
            given[key.field] = value
    return section(**given | reshaped)


def _validator(annotation: Any) -> Any:
    """Returns the pydantic type that checks what a config says for a field, and turns it into the field's value."""
    kind, markers = split_annotation(annotation)
    origin, arguments = get_origin(kind), get_args(kind)
    limits = next((marker for marker in markers if isinstance(marker, Range)), Range())
    within = Field(**vars(limits))
    if single := _VALIDATORS.get(next((marker for marker in markers if isinstance(marker, str)), kind)):
        return Annotated[single, within]
    if kind == CountOrAuto:
        return Annotated[Any, AfterValidator(lambda value: _parse_count_or_auto(value, limits))]
    if kind == float | dict[str, float]:
        return Annotated[Any, AfterValidator(lambda value: _number_or_numbers(value, limits))]
    if origin is Literal:
        return Annotated[kind, BeforeValidator(_lowercase_if_text)]
    if origin is dict:
        return Annotated[origin[tuple(map(_validator, arguments))], within]
    if origin is tuple:
        items: Any = list[_validator(arguments[0])]  # type: ignore[misc]
        as_list = _to_list_refusing_commas if kind == Names else _wrap_in_list_if_single
        return Annotated[items, BeforeValidator(as_list), within, AfterValidator(tuple)]
    assert is_dataclass(kind), f"A config key cannot be of the type {annotation}."
    section: Any = Annotated[_settings(_fields(kind)), AfterValidator(lambda settings: build(kind, settings))]
    return Annotated[section, BeforeValidator(_level_as_section)] if kind is Default else section


def _fields(section: Any, under: str = "") -> dict[str, Any]:
    """Returns {key: (pydantic type, default)} for a dataclass's keys in the subsection `under` ("" for none)."""
    keys = (key for key in keys_of(section) if key.section == under)
    return {key.name: (_validator(key.annotation), ... if key.is_required else None) for key in keys}


def _settings(fields: dict[str, Any], first: str = "", **reshaped: Any) -> Any:
    """Returns a Section subclass with `fields` and the optional keys `reshaped`. Messages list `first` keys first."""
    fields = dict.fromkeys(first.split()) | fields | {name: (kind, None) for name, kind in reshaped.items()}
    return pydantic.create_model("Settings", __base__=Section, **fields)


def written_out(key: str, value: Any) -> Any:
    """Returns a top-level key's value with any shorthand, such as `selector: cate`, expanded to a section."""
    return {_SHORTHANDS[key]: value} if key in _SHORTHANDS and not isinstance(value, dict | None) else value


_BudgetSettings = _settings(_fields(Budget) | _fields(Operations, under="budget"))
_ProductSettings: Any = _settings(
    _fields(Product),
    first="price columns price_by no_hit_price backs_up",
    columns=_validator(Names),  # optional, as a backup has none
)
SpecSettings = _settings(
    _fields(Spec),
    first="id label incumbent bands observed categorical exact_text special_values audit_only fees products costs "
    "budget decision exposure",
    label=_settings(_fields(Spec, under="label")),
    products=Annotated[dict[Name, _ProductSettings], Field(max_length=MAX_PRODUCTS)],
    costs=Annotated[dict[Name, Money], Field(max_length=MAX_PRODUCTS)],
    budget=_BudgetSettings,
    exposure=Name,
)
OperationSettings = _settings(
    {"paths": (Paths, Paths()), **_fields(TextFormat), **_fields(Operations)},
    first="paths encoding decimal date_format escape budget",
    budget=_BudgetSettings,
    publish=_settings({}, plans=Name, predictions=Name, rejects=Name, ledger=Name, records=Name),
)
_TOP_LEVEL_KEYS = [*SpecSettings.model_fields, *OperationSettings.model_fields]


def validate(settings: Any, mapping: Mapping[str, Any]) -> Any:
    """Returns the config as an instance of the class `settings`, or raises ConfigError with up to ten faults."""
    faults = [unknown_key((key,), _TOP_LEVEL_KEYS) for key in mapping if key not in _TOP_LEVEL_KEYS]
    if settings is SpecSettings and all(mapping.get(key) is None for key in TARGET_KEYS):
        faults.append(
            "The config lacks the key label, or else incumbent. Give --config FILE; `init` drafts one."
        )
    own = {key: written_out(key, value) for key, value in mapping.items() if key in settings.model_fields}
    try:
        validated = settings.model_validate(own)
    except pydantic.ValidationError as error:
        faults += [explain(fault, settings) for fault in error.errors()]
    if faults:
        raise ConfigError("\n".join(faults[:10]))
    return validated


def explain(fault: Mapping[str, Any], root: type, prefix: tuple[str, ...] = ()) -> str:
    """Returns the message for a fault that pydantic found in the section `root`, whose key path is `prefix`."""
    path = (*prefix, *fault["loc"])
    key = ".".join(map(str, path))
    if fault["type"] == "extra_forbidden":
        return unknown_key(path, _keys_at(root, fault["loc"][:-1]))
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
    """Returns the message for a key that is not among the `known` ones, with the likeliest fix."""
    key = str(path[-1])
    hint = _slip(key) or _home_of(key) or did_you_mean(key, known)
    hint = hint or f" The keys here are {listing(dict.fromkeys(known), 30)}."
    return f"Unknown config key {'.'.join(map(str, path))}.{hint}"


def _slip(key: str) -> str:
    """Returns a hint on a YAML typo, or ''. Between braces, `1,85` is read as two entries, and `price:1` as one key."""
    if re.fullmatch(r"[0-9.]+", key):
        return " If it is the end of an amount, write that with no commas, as in 1200.85."
    return " Put a space after the colon." if ":" in key else ""


def _home_of(key: str) -> str:
    """Returns a hint on where a key belongs, or '' if it is not known at any level."""
    for settings in (SpecSettings, OperationSettings):
        for name in settings.model_fields:
            if key in _keys_at(settings, (name,)):
                return f" It belongs under `{name}`, indented."
    return " It belongs at the top level, with no indent." if key in _TOP_LEVEL_KEYS else ""


def _keys_at(kind: Any, path: tuple[Any, ...]) -> list[str]:
    """Returns the keys allowed at `path` inside the settings class `kind`, or [] if no section is there."""
    for step in path:
        inner = kind.model_fields[step].annotation if hasattr(kind, "model_fields") else get_args(kind)[-1]
        kind, _ = split_annotation(inner)
    return list(getattr(kind, "model_fields", ()))
