"""The exception for mistakes by the user, and the argument checks that raise it."""

import difflib
import errno
import functools
import importlib
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from numbers import Integral, Real
from typing import Any


class RevgenError(Exception):
    """A mistake that the user can fix. The message says what is wrong and what to do."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python, NumPy, torch or the system has failed to allocate memory, on any device."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    pattern = r"OutOfMemory|out of memory|can't allocate memory|not enough memory|bad_alloc"
    matches = isinstance(error, RuntimeError) and re.search(
        pattern, f"{type(error).__name__} {error}"
    )
    return isinstance(error, MemoryError) or bool(matches)


def is_disk_full(error: BaseException) -> bool:
    """Whether a write has failed for lack of space or of quota."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_integer(key: str, value: object, low: int, high: float = math.inf) -> None:
    """Raise a RevgenError unless `value` is an integer from `low` to `high`. `key` names it."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise RevgenError(f"{key}={value!r} is not possible. Give a whole number {allowed}.")


def check_number(key: str, value: object, low: float, high: float) -> None:
    """Raise a RevgenError unless `value` is a real number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise RevgenError(
            f"{key}={value!r} is not possible. Give a number from {low:g} to {high:g}."
        )


def check_choice(key: str, value: object, choices: Collection[object]) -> None:
    """Raise a RevgenError unless `value` is one of `choices`."""
    if not any(value == choice for choice in choices):
        allowed = ", ".join(str(choice) for choice in choices)
        raise RevgenError(f"{key}={value!r} is not possible. Choose from: {allowed}.")


def check_keys(keys: Iterable[str], known: Collection[str], prefix: str = "") -> None:
    """Raise a RevgenError for a key that is not in `known`, suggesting the closest one."""
    for key in keys:
        if key not in known:
            near = difflib.get_close_matches(key, known, n=1)
            near += [name for name in known if name.endswith(f".{key}")]
            listed = ", ".join(prefix + name for name in known if "." not in name)
            advice = f"Did you mean {prefix}{near[-1]}?" if near else f"The keys are: {listed}."
            raise RevgenError(f"There is no key {prefix}{key}. {advice}")


def check_layers(widths: Sequence[int], components: int) -> None:
    """Validate a network's layer widths and its number of mixture components."""
    if not isinstance(widths, list | tuple) or not widths:
        raise RevgenError(f"widths={widths!r} is not possible. Give a list such as [32,64].")
    for width in widths:
        check_integer("widths", width, 4, 2048)
    check_integer("components", components, 1, 32)


def import_extra(module: str, name: str, purpose: str) -> Any:
    """Import an optional dependency, or say that `purpose` needs revgen's extra called `name`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise RevgenError(
            f"{purpose} needs {error.name}, from revgen's extra `{name}`. Run: pip install {module}"
        ) from error


def qualified_name(code: Any) -> str:
    """Return the dotted name of a function or a class. For an instance, that of its class."""
    code = code.func if isinstance(code, functools.partial) else code
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}.{named.__qualname__}"


def class_index(label: str | None, classes: Sequence[str], owner: object = "the model") -> int:
    """Return the index of `label` in `classes`, or -1 for None. An unknown label is an error."""
    if label is None:
        return -1
    if isinstance(label, list | tuple):
        raise RevgenError("label names one class for all the images. Call once for each class.")
    name, *names = (unicodedata.normalize("NFC", text) for text in (str(label), *classes))
    if name not in names:
        near = difflib.get_close_matches(name, classes, 10, cutoff=0)
        more = ", ..." if len(classes) > len(near) else "."
        advice = f"Choose from: {', '.join(map(repr, near))}{more}" if near else "Leave it out."
        raise RevgenError(
            f"label={label!r} is not one of the {len(classes)} classes of {owner}. {advice}"
        )
    return names.index(name)


def check_version(path: object, found: object, latest: int) -> None:
    """Raise a RevgenError for a file whose format version this release cannot read."""
    if found not in range(1, latest + 1):
        raise RevgenError(
            f"{path} has format {found}, and this revgen reads formats up to {latest}. "
            "Upgrade revgen."
        )
