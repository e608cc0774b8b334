"""Generates the reference of the config's keys and of the commands, from the code's comments and docstrings."""

import ast
import inspect
import re
import textwrap
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from importlib import import_module
from itertools import takewhile
from typing import Literal, NamedTuple, get_args, get_origin

import typer.main

from cate_spark import cli
from cate_spark.config.keys import Range, keys_of, split_annotation
from cate_spark.config.operations import Controls, Operations, TextFormat
from cate_spark.config.sections import Method
from cate_spark.config.spec import Spec
from cate_spark.config_file.config import Config
from cate_spark.config_file.schema import Paths
from cate_spark.learners import CLASSIFIERS
from cate_spark.selection import SELECTORS
from tests.manual.method_options import METHODS, OPTIONS

_NOTICE = "<!-- Generated from the code by `python -m tests.manual`. Edit the code's comments, and not this page. -->"
# The order in which a reader meets the keys. Any other comes after these.
_FIRST = [
    *("id", "label", "observed", "categorical", "exact_text", "special_values", "audit_only", "weight"),
    *("random_sample", "products", "fees", "costs", "budget", "decision", "pricing", "bands", "incumbent"),
    *("reasons", "monotone", "rounds", "selector", "classifier"),
]
_PLACEHOLDERS = {"products": "NAME", "rules": "PRODUCT", "if_not_ordered": "FACTOR"}
_COSTS = (
    'Products of one column, as in `{income: 4.00}`. `{"*": 1}` prices every column that has no other role.'
)


class Entry(NamedTuple):
    key: str
    facts: str  # its default and its limits
    description: str


def pages():
    """Returns the text of each generated page, by its path."""
    return {"docs/reference/config.md": config_page(), "docs/reference/commands.md": commands_page()}


def config_entries():
    """Returns every key, by the class whose docstring introduces it."""
    controls = list(_entries(Controls))
    paths = [Entry(f"paths.{name}", "", _comments(Paths)[name]) for name in Paths.model_fields]
    cap = [each for each in controls if each.key.startswith("budget.")]
    return {
        Spec: [*_entries(Spec), *cap, Entry("costs", "", _COSTS)],
        Controls: [each for each in controls if each not in cap],
        Operations: [
            Entry("paths", "", " ".join(inspect.getdoc(Paths).split())),
            *paths,
            *_entries(TextFormat),
            *(each for each in _entries(Operations) if each not in controls),
        ],
    }


def option_entries(name, module):
    options = import_module(module).Options
    annotations = {key.name: key.annotation for key in keys_of(options)}
    for field in fields(options):
        comment = _comments(options)[field.name]
        own = comment and f"{comment[0].upper()}{comment[1:].rstrip('.')}."
        yield Entry(
            field.name, _facts(field, annotations[field.name]), OPTIONS.get(f"{name}.{field.name}", own)
        )


def config_page():
    titles = {Spec: "Keys that a model is trained on", Controls: "Controls", Operations: "Keys of one run"}
    parts, contents = [], []
    for section, entries in config_entries().items():
        names = list(dict.fromkeys(entry.key.partition(".")[0].removesuffix("[]") for entry in entries))
        names.sort(key=lambda name: _FIRST.index(name) if name in _FIRST else len(_FIRST))
        contents.append(f"- {titles[section]}: " + ", ".join(f"[`{name}`](#{name})" for name in names))
        parts += [f"## {titles[section]}", inspect.getdoc(section)]
        for name in names:
            parts.append(f"### `{name}`")
            parts += [_with_facts(each) for each in entries if each.key == name]
            parts.append(_bullets(each for each in entries if re.match(rf"{name}[.\[]", each.key)))
    for title, registry in {"Selectors": SELECTORS, "Classifiers": CLASSIFIERS}.items():
        contents.append(f"- {title}: " + ", ".join(f"[`{name}`](#{name})" for name in registry))
        parts.append(f"## {title}")
        for name, module in registry.items():
            summary = METHODS.get(name) or inspect.getdoc(import_module(module)).partition("\n")[0]
            parts += [f"### `{name}`", summary, _bullets(option_entries(name, module))]
    return _page("Config keys", inspect.getdoc(Config), "## Contents", "\n".join(contents), *parts)


def commands_page():
    group = typer.main.get_command(cli._app)
    verbs = {verb.__name__: inspect.getdoc(verb).replace("\f", "") for verb in cli._VERBS}
    contents = (f"- [`{name}`](#{name}): {text.splitlines()[0]}" for name, text in verbs.items())
    parts = [inspect.cleandoc(group.help), "\n".join(contents)]
    for name, text in verbs.items():
        summary, _, details = text.partition("\n\n")
        parameters = group.commands[name].params
        usage = [
            "cate-spark",
            name,
            *(_argument(each) for each in parameters if not _is_flag(each)),
            "[OPTIONS]",
        ]
        parts += [f"## `{name}`", f"```text\n{' '.join(usage)}\n```", summary]
        parts += [_bullets(map(_parameter_entry, parameters)), details]
    return _page("Commands", *map(_with_flags_as_code, parts))


def _entries(section, prefix=""):
    declared = {field.name: field for field in fields(section)}
    for key in keys_of(section):
        path = f"{prefix}{key.section}.{key.name}" if key.section else f"{prefix}{key.name}"
        yield Entry(path, _facts(declared[key.field], key.annotation), _comments(section)[key.field])
        kind, _ = split_annotation(key.annotation)
        inner = next(filter(is_dataclass, [kind, *get_args(kind)]), None)
        if inner not in (None, Method):
            step = (
                "" if inner is kind else f".{_PLACEHOLDERS[key.name]}" if key.name in _PLACEHOLDERS else "[]"
            )
            yield from _entries(inner, f"{path}{step}.")


@cache
def _comments(section):
    """Returns the comments above and beside each field of a class and of its bases, by the field's name."""
    found = {}
    for owner in reversed(section.__mro__):
        if not owner.__module__.startswith("cate_spark"):
            continue
        lines = inspect.getsource(owner).splitlines()
        for node in ast.parse("\n".join(lines)).body[0].body:
            if isinstance(node, ast.AnnAssign):
                above = takewhile(lambda line: line.lstrip()[:1] == "#", reversed(lines[: node.lineno - 1]))
                beside = lines[node.end_lineno - 1].encode()[node.end_col_offset :].decode()
                own = [*reversed(list(above)), beside]
                found[node.target.id] = "\n".join(line.lstrip()[2:] for line in own).strip()
    return found


def _facts(field, annotation):
    """Returns a key's default and its limits, as in "default `3`; from 1 to 20"."""
    kind, markers = split_annotation(annotation)
    default = field.default if field.default_factory is MISSING else field.default_factory()
    default, facts = default.name if isinstance(default, Method) else default, []
    if default is MISSING and field.name not in (
        "label",
        "products",
        "columns",
    ):  # others may stand in for these
        facts.append("required")
    elif isinstance(default, str | int | float):
        facts.append(f"default `{str(default).lower()}`")
    if get_origin(kind) is Literal:
        facts.append(" or ".join(f"`{choice}`" for choice in get_args(kind)))
    for limits in (marker for marker in markers if isinstance(marker, Range)):
        words = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
        words |= {"min_length": "at least", "max_length": "at most"}
        bounds = (f"{words[name]} {value:,.12g}" for name, value in vars(limits).items() if value is not None)
        facts.append(" and ".join(bounds) + (" entries" if limits.max_length else ""))
    return "; ".join(facts)


def _is_flag(parameter):
    return parameter.opts[0].startswith("-")


def _argument(parameter):
    return parameter.metavar or parameter.name.upper()


def _parameter_entry(parameter):
    if not _is_flag(parameter):
        return Entry(_argument(parameter), "", parameter.help)
    facts = (
        "required" if parameter.required else f"default `{parameter.default}`" if parameter.default else ""
    )
    return Entry(" ".join(filter(None, [parameter.opts[0], parameter.metavar])), facts, parameter.help)


def _with_flags_as_code(text):
    """Returns the text with backticks around each flag that stands bare, as it does in `--help`."""
    return re.sub(r"`[^`]*`|(--[a-z][a-z-]*)", lambda found: f"`{found[1]}`" if found[1] else found[0], text)


def _with_facts(entry):
    return (
        f"{entry.description}\n\n*{entry.facts[0].upper()}{entry.facts[1:]}.*"
        if entry.facts
        else entry.description
    )


def _bullets(entries):
    lines = (f"**`{key}`**{f' ({facts})' if facts else ''}: {text}" for key, facts, text in entries)
    return "\n".join(f"- {textwrap.indent(line, '  ').lstrip()}" for line in lines)


def _page(title, *parts):
    return "\n\n".join(filter(None, [_NOTICE, f"# {title}", *parts])) + "\n"
