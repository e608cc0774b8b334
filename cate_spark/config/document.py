"""Config text as nested dicts: YAML 1.2, in which every name keeps its spelling."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import webencodings
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor

from cate_spark.config.controls import SECTIONS, require_value
from cate_spark.errors import ConfigError
from cate_spark.io.files import Folder

MAX_CONFIG_BYTES = 1 << 20
_MAX_VALUES = 200_000  # YAML's aliases can make a small file a vast document
_BLANK = object()  # the value of a key that has none, as opposed to `null`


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
    document = parse(text.replace("\N{NO-BREAK SPACE}", " "), path)  # as pasted from a web page
    if not isinstance(document, dict | None):
        raise ConfigError(f"{path} must hold keys and values, such as `label: defaulted`.")
    return document or {}


def parse(text: str, where: str) -> Any:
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
    """The value with every key as text, since a column may be named 2024, and with None for what was left blank."""
    next(allowance)
    if isinstance(value, dict):
        # A section whose lines are all commented out has been left out.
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
    """`007` and `2024.10` stay text, since they may be names. The schema reads them where it wants a number."""


def _unless_respelt(construct: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, node: value if str(value := construct(self, node)) == node.value else node.value


_Constructor.add_constructor("tag:yaml.org,2002:int", _unless_respelt(SafeConstructor.construct_yaml_int))
_Constructor.add_constructor("tag:yaml.org,2002:float", _unless_respelt(SafeConstructor.construct_yaml_float))
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)
_Constructor.add_constructor("tag:yaml.org,2002:null", lambda _, node: None if node.value else _BLANK)
