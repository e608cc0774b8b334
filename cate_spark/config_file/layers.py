"""Reads a config from YAML 1.2 into nested dicts, keeping the spelling of every name, and merges its layers.

The layers, from the bottom up, are a stored model's config, the file, and each `--set dotted.key=VALUE`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import webencodings
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor

from cate_spark.config.names import name_key
from cate_spark.config.spec import EVERY_COLUMN
from cate_spark.config_file.controls import SECTIONS, require_value
from cate_spark.config_file.schema import written_out
from cate_spark.errors import ConfigError, did_you_mean
from cate_spark.storage.folder import Folder

_MAX_BYTES = 1 << 20
_MAX_VALUES = 200_000  # YAML's aliases can make a small file a vast document
_BLANK = object()  # the value of a key that has none, as opposed to `null`
# Under these keys come the user's own names, which may hold dots.
_NAME_TO_VALUE = ("costs", "fees", "special_values", "monotone")
_NAME_TO_SETTINGS = ("products", "rules")
_INNER_NAME_TO_VALUE = (
    ("reasons", "codes"),
    ("paths", "vendor_files"),
    ("incumbent", "max_disagreement"),
    ("incumbent", "if_not_ordered"),
)


def read_document(path: str) -> dict[str, Any]:
    """Returns the keys and values of a YAML file, or raises ConfigError."""
    folder, name = Folder.containing(path)
    try:
        data = folder.read(name, most=_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror or 'no such file'}.") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(
            f'{path} is over the 1 MiB limit for a config. `costs: {{"*": 1}}` prices many columns.'
        )
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None
    document = _parse_yaml(text.replace("\N{NO-BREAK SPACE}", " "), path)  # as pasted from a web page
    if not isinstance(document, dict | None):
        raise ConfigError(f"{path} must hold keys and values, such as `label: defaulted`.")
    return document or {}


def _parse_yaml(text: str, where: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        return _plain(yaml.load(text), iter(range(_MAX_VALUES)))
    except ConfigError:
        raise
    except (RecursionError, StopIteration):
        raise ConfigError(f"{where} is nested too deeply, or has over {_MAX_VALUES:,} values.") from None
    except (YAMLError, ValueError, TypeError, AssertionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        line = f", line {mark.line + 1}" if mark else ""
        if isinstance(error, DuplicateKeyError):
            key = str(problem).split('"')[1]
            raise ConfigError(f"{where}{line}: the key {key!r} is repeated. Keep one of them.") from None
        raise ConfigError(
            f"{where}{line} is not valid YAML: {str(problem).splitlines()[0]}. Indent with spaces, put a space "
            'after each colon, and quote text that holds punctuation, such as "*".'
        ) from None


def _plain(value: Any, allowance: Iterator[int], path: tuple[str, ...] = ()) -> Any:
    """Returns the value with every key as text, since a column may be named 2024, and with None for a blank."""
    next(allowance)
    if isinstance(value, dict):
        # A blank section of controls, such as `rules` with its lines commented out, counts as omitted.
        given = {
            key: inner for key, inner in value.items() if inner is not _BLANK or path or key not in SECTIONS
        }
        return {str(key): _plain(inner, allowance, (*path, str(key))) for key, inner in given.items()}
    if value is _BLANK and path:
        require_value(path)
    if isinstance(value, list):
        return [_plain(inner, allowance, path) for inner in value]
    return None if value is _BLANK else value


class _Constructor(SafeConstructor):
    """A reader of YAML values that keeps `007` and `2024.10` as text, since they may be names."""


def _unless_respelt(construct: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a YAML constructor that keeps a number as text if parsing would change its spelling, as for `007`."""
    return lambda self, node: value if str(value := construct(self, node)) == node.value else node.value


_Constructor.add_constructor("tag:yaml.org,2002:int", _unless_respelt(SafeConstructor.construct_yaml_int))
_Constructor.add_constructor("tag:yaml.org,2002:float", _unless_respelt(SafeConstructor.construct_yaml_float))
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)
_Constructor.add_constructor("tag:yaml.org,2002:null", lambda _, node: None if node.value else _BLANK)


def over_stored(stored: Mapping[str, Any], partial: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `partial` merged over `stored`. Naming another selector or classifier drops the stored one's options."""
    merged = dict(stored)
    for written, value in partial.items():
        key = _spelling(written, stored)
        below = stored.get(key)
        if isinstance(value, dict) and isinstance(below, dict):
            is_renamed = value.get("name") not in (None, below.get("name"))
            value = value if is_renamed and key in ("selector", "classifier") else over_stored(below, value)
        merged[key] = value
    return merged


def with_stored_costs(mapping: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the config with each `costs` entry that names an existing product moved into that product's `price`."""
    products, costs = mapping.get("products"), mapping.get("costs")
    if not (isinstance(products, dict) and isinstance(costs, dict)):
        return mapping
    products, new_costs = dict(products), {}
    for column, price in costs.items():
        name = _spelling(column, products)
        if isinstance(products.get(name), dict):
            products[name] = products[name] | {"price": price}
        elif column == EVERY_COLUMN:
            raise ConfigError(
                'costs: "*" needs the whole config, with its `label` or `incumbent`. Give that as --config.'
            )
        else:
            new_costs[column] = price
    return {**mapping, "products": products, "costs": new_costs}


def apply_override(mapping: Mapping[str, Any], override: str) -> dict[str, Any]:
    """Returns the config with one `dotted.key=VALUE` set."""
    dotted, equals, text = (part.strip() for part in override.partition("="))
    if not (equals and dotted):
        raise ConfigError(f"--set {override}: write it as dotted.key=VALUE, such as budget.per_record=3.")
    if not text:
        require_value(dotted.split("."))
    value = _value(text, f"--set {dotted}")
    top, _, rest = dotted.partition(".")
    if not rest:
        return {**mapping, top: value}
    section = _section(top, mapping.get(top))
    if top not in (*_NAME_TO_VALUE, *_NAME_TO_SETTINGS):
        inner, dot, name = rest.partition(".")
        if dot and (top, inner) in _INNER_NAME_TO_VALUE:
            rest, value = inner, _with_entry(_section(inner, section.get(inner)), name, value, dotted)
        return {**mapping, top: section | {rest: value}}

    name = _spelling(rest, section)
    if top in _NAME_TO_SETTINGS and "." in name and name not in section and not isinstance(value, dict):
        owner, key = name.rsplit(".", 1)
        if inner_price := re.fullmatch(r"(.+?)\.price_by\.(?:column|prices\.(.+))", name):
            owner, key, level = inner_price[1], "price_by", inner_price[2]
            by = _section(key, _section(top, section.get(_spelling(owner, section))).get(key))
            prices = {str(each): price for each, price in _section("prices", by.get("prices")).items()}
            value = by | (
                {"prices": _with_entry(prices, level, value, dotted)} if level else {"column": value}
            )
        name = _spelling(owner, section)
        value = _section(top, section.get(name)) | {key: value}
    if top == "rules":  # A null is kept, since it must later remove the stored model's rule.
        return {**mapping, top: section | {name: value}}
    return {**mapping, top: _with_entry(section, name, value, dotted)}


def _with_entry(section: dict[str, Any], name: str, value: Any, dotted: str) -> dict[str, Any]:
    """Returns the section with this entry set, or removed if the value is null."""
    name = _spelling(name, section)
    if value is not None:
        return section | {name: value}
    if section and name not in section:
        raise ConfigError(f"--set {dotted}: there is no {name!r} to remove.{did_you_mean(name, section)}")
    return {other: kept for other, kept in section.items() if other != name}


def _value(text: str, where: str) -> Any:
    """Returns an override's value. Unquoted invalid YAML is taken as text, since the shell strips quotes."""
    try:
        return _parse_yaml(text, where)
    except ConfigError:
        if text.startswith(tuple("[{\"'")):
            raise
        return text


def _section(key: str, value: Any) -> dict[str, Any]:
    """Returns a key's value as a dict, with shorthand such as `selector: cate` expanded. Other values give {}."""
    section = written_out(key, value)
    return section if isinstance(section, dict) else {}


def _spelling(name: str, section: Mapping[str, Any]) -> str:
    """Returns the name as the section spells it, or as it is if the section lacks it."""
    alike = (key for key in section if name_key(key) == name_key(name))
    return name if name in section else next(alike, name)
