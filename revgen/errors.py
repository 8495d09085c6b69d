"""The error that a user's mistake raises, the checks that raise it, and failures with a cure."""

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
    """A mistake that the user can put right. The message names the cause and the cure."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python, NumPy, torch or the system has failed to allocate memory, on any device."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    lack = r"OutOfMemory|out of memory|can't allocate memory|not enough memory|bad_alloc"
    said = isinstance(error, RuntimeError) and re.search(lack, f"{type(error).__name__} {error}")
    return isinstance(error, MemoryError) or bool(said)


def is_disk_full(error: BaseException) -> bool:
    """Whether a write has failed for lack of space or of quota."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_integer(key: str, value: object, low: int, high: float = math.inf) -> None:
    """Refuse anything but a whole number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise RevgenError(f"{key}={value!r} is not possible. Give a whole number {allowed}.")


def check_number(key: str, value: object, low: float, high: float) -> None:
    """Refuse anything but a number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise RevgenError(
            f"{key}={value!r} is not possible. Give a number from {low:g} to {high:g}."
        )


def check_choice(key: str, value: object, choices: Collection[object]) -> None:
    """Refuse anything but one of `choices`."""
    if not any(value == choice for choice in choices):
        allowed = ", ".join(str(choice) for choice in choices)
        raise RevgenError(f"{key}={value!r} is not possible. Choose from: {allowed}.")


def check_keys(keys: Iterable[str], known: Collection[str], prefix: str = "") -> None:
    """Refuse a key that is not `known`, and suggest the nearest one that is."""
    for key in keys:
        if key not in known:
            near = difflib.get_close_matches(key, known, n=1)
            near += [name for name in known if name.endswith(f".{key}")]
            listed = ", ".join(prefix + name for name in known if "." not in name)
            cure = f"Did you mean {prefix}{near[-1]}?" if near else f"The keys are: {listed}."
            raise RevgenError(f"There is no key {prefix}{key}. {cure}")


def check_layers(widths: Sequence[int], components: int) -> None:
    """Refuse widths of a network, or a number of Gaussians in a mixture, that cannot be built."""
    if not isinstance(widths, list | tuple) or not widths:
        raise RevgenError(f"widths={widths!r} is not possible. Give a list such as [32,64].")
    for width in widths:
        check_integer("widths", width, 4, 2048)
    check_integer("components", components, 1, 32)


def import_extra(module: str, name: str, purpose: str) -> Any:
    """A module that only one of revgen's extras installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise RevgenError(
            f"{purpose} needs {error.name}, from revgen's extra `{name}`. Run: pip install {module}"
        ) from error


def qualified_name(code: Any) -> str:
    """The dotted name of a function or a class, or of the class of any other object."""
    code = code.func if isinstance(code, functools.partial) else code
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}.{named.__qualname__}"


def class_index(label: str | None, classes: Sequence[str], owner: object = "the model") -> int:
    """The place of a label among the classes, or -1 for no label. Any other is refused."""
    if label is None:
        return -1
    if isinstance(label, list | tuple):
        raise RevgenError("label names one class for all the images. Call once for each class.")
    name, *names = (unicodedata.normalize("NFC", text) for text in (str(label), *classes))
    if name not in names:
        near = difflib.get_close_matches(name, classes, 10, cutoff=0)
        more = ", ..." if len(classes) > len(near) else "."
        cure = f"Choose from: {', '.join(map(repr, near))}{more}" if near else "Leave it out."
        raise RevgenError(
            f"label={label!r} is not one of the {len(classes)} classes of {owner}. {cure}"
        )
    return names.index(name)


def check_version(path: object, found: object, latest: int) -> None:
    """Refuse a file of a format that this release does not know."""
    if found not in range(1, latest + 1):
        raise RevgenError(
            f"{path} has format {found}, and this revgen reads formats up to {latest}. "
            "Upgrade revgen."
        )
