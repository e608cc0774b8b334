"""Config text as nested dicts: a YAML 1.2 file, and `dotted.key=VALUE` overrides."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import webencodings
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError

from cate_spark.core.spec import Spec
from cate_spark.errors import ConfigError
from cate_spark.store.files import Folder

MAX_CONFIG_BYTES = 1 << 20
_MAX_VALUES = 500_000  # YAML's aliases can make a small file a vast document

# Under these keys come the user's own names, which may hold dots.
_NAME_TO_VALUE = ("costs", "fees", "special_values")
_NAME_TO_SETTINGS = ("products", "rules")


def read_document(path: str) -> dict[str, Any]:
    folder, name = Folder.containing(path)
    try:
        data = folder.read(name, most=MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror or 'no such file'}.") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise ConfigError(
            f'{path} is over the 1 MiB limit for a config. `costs: {{"*": 1}}` prices many columns.'
        )
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None
    document = _parse(text, path)
    if not isinstance(document, dict | None):
        raise ConfigError(f"{path} must hold keys and values, such as `label: defaulted`.")
    return document or {}


def apply_override(mapping: Mapping[str, Any], override: str) -> dict[str, Any]:
    dotted, equals, text = override.partition("=")
    if not equals or not dotted.strip():
        raise ConfigError(f"--set {override}: write it as dotted.key=VALUE, such as budget.per_record=3.")
    return _with_value(mapping, _split(dotted.strip()), _parse(text, f"--set {dotted}"))


def _split(dotted: str) -> list[str]:
    top, _, rest = dotted.partition(".")
    if rest and top in _NAME_TO_VALUE:
        return [top, rest]
    if rest and top in _NAME_TO_SETTINGS:
        return [top, *rest.rsplit(".", 1)]
    return dotted.split(".")


def _with_value(mapping: Mapping[str, Any], keys: list[str], value: Any, top: bool = True) -> dict[str, Any]:
    key, *deeper = keys
    if not deeper:
        return {**mapping, key: value}
    section = mapping.get(key)
    if top and key in ("selector", "classifier") and not isinstance(section, dict):
        section = {"name": section or getattr(Spec("", (), ()), key).name}
    elif top and key == "label" and isinstance(section, str):
        section = {"column": section}
    return {**mapping, key: _with_value(section if isinstance(section, dict) else {}, deeper, value, False)}


def _parse(text: str, where: str) -> Any:
    try:
        parsed = YAML(typ="safe", pure=True).load(text)
        return _with_text_keys(parsed, iter(range(_MAX_VALUES)))
    except (RecursionError, StopIteration):
        raise ConfigError(f"{where} is nested too deeply, or has over {_MAX_VALUES:,} values.") from None
    except (YAMLError, ValueError, TypeError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        line = f", line {mark.line + 1}" if mark else ""
        if isinstance(error, DuplicateKeyError):
            key = str(problem).split('"')[1]
            raise ConfigError(f"{where}{line}: the key {key!r} is repeated. Keep one of them.") from None
        raise ConfigError(
            f'{where}{line} is not valid YAML: {problem}. Indent with spaces, and quote names such as "*".'
        ) from None


def _with_text_keys(value: Any, allowance: Any) -> Any:
    """A column may be named 2024, which YAML reads as a number."""
    next(allowance)
    if isinstance(value, dict):
        return {str(key): _with_text_keys(inner, allowance) for key, inner in value.items()}
    return [_with_text_keys(inner, allowance) for inner in value] if isinstance(value, list) else value
