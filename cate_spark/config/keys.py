"""The markers with which a dataclass's field declares a config key, and the functions that read them.

Each field of `Spec` (training settings) and `Operations` (run settings) is a key, which its comment describes. Its type
says what it may hold: a `str` is a name, a `Literal` a choice, a tuple a list, and a dataclass a section of more keys.
Validation, error hints, the mapping back to a config and the effects of a change all follow from that declaration:

    rounds: Annotated[int, Range(ge=1, le=3), DECIDES, SPENDS] = 1  # How often a record may go to vendors.

A marker that is text, such as "money", names the value's validator in config_file/schema.py.

The comments above and beside a field are its entry in docs/reference/config.md, so they are written for users.
"""

from __future__ import annotations

from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from types import NoneType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin, get_type_hints

# These markers say what happens if a key's value differs from the one stored with a trained model. A marker can go on a
# section or its keys, but not on keys in a list of sections. Spec and config_file/config.py special-case a few keys.
REFITS = object()  # the `replan` command cannot reuse the stored fit, and trains in full
DECIDES = object()  # decisions or orders for data would change, so a scoring run refuses the config
WARNS = object()  # the key bears only on training and reports, so a run goes on with a warning
SPENDS = object()  # the change would explain why a new model spends more or less than the live one

NO_KEY = object()  # Not a key: it is derived, or built by config/mapping.py and config_file/translate.py.
Money = Annotated[int, "money"]  # in millionths of the currency unit


@dataclass(frozen=True)
class Range:
    """The limits of a number, or of the length of a list or a mapping."""

    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None
    min_length: int | None = None
    max_length: int | None = None


@dataclass(frozen=True)
class At:
    """A marker that gives a key's path in the config (`name` or `section.name`), where it is not the field's name."""

    path: str


class Key(NamedTuple):
    """One config key, as a field declares it."""

    field: str
    section: str  # empty, unless `At` moves the key into one
    name: str
    annotation: Any
    is_required: bool


@cache
def keys_of(section: type) -> tuple[Key, ...]:
    """Returns the keys that a dataclass declares, in the order of its fields."""
    annotations, keys = get_type_hints(section, include_extras=True), []
    for field in fields(section):
        _, markers = split_annotation(annotations[field.name])
        path = next((marker.path for marker in markers if isinstance(marker, At)), field.name)
        parent, _, name = path.rpartition(".")
        is_required = field.default is MISSING and field.default_factory is MISSING
        if NO_KEY not in markers:
            keys.append(Key(field.name, parent, name, annotations[field.name], is_required))
    return tuple(keys)


@cache
def split_annotation(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """Returns an annotation's type, without any `| None`, and its markers."""
    arguments = get_args(annotation)
    if get_origin(annotation) is Annotated:
        kind, markers = split_annotation(arguments[0])
        return kind, (*markers, *arguments[1:])
    if NoneType in arguments:
        return split_annotation(Union[tuple(each for each in arguments if each is not NoneType)])  # noqa: UP007
    return annotation, ()


def values_marked(marker: object, section: Any, values: Any) -> dict[str, Any]:
    """Returns the keys with this marker, as in {"budget.average": None}. `values` is a `section` instance, or None."""
    found = {}
    for key in keys_of(section):
        kind, markers = split_annotation(key.annotation)
        path, value = f"{key.section}.{key.name}".lstrip("."), values and getattr(values, key.field)
        if marker in markers:
            found[path] = value
        elif is_dataclass(kind):
            found |= {f"{path}.{name}": inner for name, inner in values_marked(marker, kind, value).items()}
    return found
