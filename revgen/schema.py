"""Dataclasses as the one description of settings. Checks, help and Hydra's config follow from them.

A field's annotation is its type, and `setting` gives its default, description and range:

    n: int = setting(8, "The number of frames.", 2, 1024)

The types are `bool`, `int`, `float`, `str`, `dict`, a `Literal` of choices, `list[int]`,
`int | list[int]` and `Any`, each with or without `| None`. `Annotated[str, "PATH"]` is text that is
taken as typed even if it looks like a number, and "PATH" stands for it in the help. A field whose
type is another `Settings` class is a group, with keys such as `data.size`.
"""

import dataclasses
import math
import textwrap
import types
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Union, get_args, get_origin

from revgen.errors import RevgenError, check_choice, check_integer, check_keys, check_number

PathText = Annotated[str, "PATH"]
NameText = Annotated[str, "NAME"]
REQUIRED: Any = dataclasses.MISSING
"""The default of a setting that the user must give."""


def setting(default: Any, description: str, low: float = 0, high: float = math.inf) -> Any:
    """A dataclass field. A number, or each number in a list, must lie from `low` to `high`."""
    metadata = {"description": description, "range": (low, high)}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, kw_only=default is REQUIRED, metadata=metadata)


@dataclasses.dataclass
class Settings:
    """The base of all settings. Creating an instance checks each field's type and range."""

    PREFIX: ClassVar[str] = ""
    """What precedes a group's keys, such as "data."."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.metadata:
                _check(self.PREFIX + field.name, getattr(self, field.name), field)

    def subset(self, cls: type) -> dict[str, Any]:
        """The values of the fields that the dataclass `cls` has, as keyword arguments."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(cls)}


def fields_of(cls: type[Settings]) -> dict[str, dataclasses.Field]:
    """Every setting, including those in groups, by its dotted key."""
    found: dict[str, dataclasses.Field] = {}
    for field in dataclasses.fields(cls):
        found |= fields_of(group) if (group := _group(field)) else {cls.PREFIX + field.name: field}
    return found


def defaults_of(cls: type[Settings]) -> dict[str, Any]:
    """The defaults as nested dicts, with None for a required setting."""
    return {
        field.name: defaults_of(group) if (group := _group(field)) else _default(field)
        for field in dataclasses.fields(cls)
    }


def text_keys(cls: type[Settings]) -> set[str]:
    """The keys whose values are taken as typed."""
    return {key for key, field in fields_of(cls).items() if _placeholder(field)}


def build[S: Settings](cls: type[S], values: Mapping[str, Any]) -> S:
    """Checked settings from nested dicts. A key that is left out takes its default."""
    fields, values = {field.name: field for field in dataclasses.fields(cls)}, dict(values)
    known = [*(cls.PREFIX + name for name in fields), *fields_of(cls)]
    check_keys([f"{cls.PREFIX}{name}" for name in values], dict.fromkeys(known))
    for name, value in values.items():
        if group := _group(fields[name]):
            _check_group(name, value)
            values[name] = build(group, value)
    return cls(**values)


def describe(cls: type[Settings], names: Mapping[str, str], python: bool = False) -> str:
    """A help entry for each key in `names`, which maps it to the name that the user types."""
    entries, fields = [], fields_of(cls)
    for key, name in names.items():
        value = repr(_default(fields[key])) if python else _example(fields[key])
        example = f"  {name}={value}"
        start = example.ljust(26) if len(example) < 25 else f"{example}\n{'':26}"
        text = fields[key].metadata["description"].format(cls=cls)
        entries.append(start + f"\n{'':26}".join(textwrap.wrap(text, 74)))
    return "\n".join(entries)


def _check(key: str, value: Any, field: dataclasses.Field) -> None:
    kind, *others = (get_args(x)[0] if get_origin(x) is Annotated else x for x in _types(field))
    if value is None and type(None) in others:
        return
    if value is None and field.default is field.default_factory is REQUIRED:
        raise RevgenError(f"Add {key}={_example(field)}. {field.metadata['description']}")
    if list[int] in (kind, *others) and isinstance(value, list | tuple) and value:
        for item in value:
            check_integer(key, item, *field.metadata["range"])
    elif kind == list[int]:
        raise RevgenError(f"{key}={value!r} is not possible. Give a list such as [32,64].")
    elif kind in (int, float):
        (check_integer if kind is int else check_number)(key, value, *field.metadata["range"])
    elif kind is bool or get_origin(kind) is Literal:
        check_choice(key, value, get_args(kind) or (True, False))
    elif kind is dict:
        _check_group(key, value)
    elif kind is str and not isinstance(value, str):
        raise RevgenError(f"{key} must be text, but was read as {value!r}. Put it in quotes.")


def _check_group(key: str, value: Any) -> None:
    if not isinstance(value, dict):
        raise RevgenError(f"{key} is a group of keys. Set one of them, as {key}.KEY=VALUE.")


def _example(field: dataclasses.Field) -> str:
    """The default as it would be typed, or else a placeholder for the value."""
    if (default := _default(field)) not in (None, {}):
        return str(default).lower() if isinstance(default, bool) else str(default)
    if get_origin(kind := _types(field)[0]) is Literal:
        return "|".join(map(str, get_args(kind)))
    placeholders = {int: "N", float: "X", bool: "true|false", str: "NAME", list[int]: "[N,...]"}
    return _placeholder(field) or placeholders.get(kind, "VALUE")


def _types(field: dataclasses.Field) -> tuple[Any, ...]:
    is_union = get_origin(field.type) in (Union, types.UnionType)
    return get_args(field.type) if is_union else (field.type,)


def _placeholder(field: dataclasses.Field) -> str | None:
    return get_args(kind)[1] if get_origin(kind := _types(field)[0]) is Annotated else None


def _group(field: dataclasses.Field) -> Any:
    return field.type if dataclasses.is_dataclass(field.type) else None


def _default(field: dataclasses.Field) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return None if field.default is REQUIRED else field.default
