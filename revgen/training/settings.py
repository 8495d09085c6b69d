"""A run's settings: plain values under dotted keys, and those that a resumed run may change."""

import os
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import PureWindowsPath
from typing import Any

from revgen.data.tables import HUB
from revgen.errors import RevgenError, qualified_name
from revgen.storage.output import as_path
from revgen.storage.runs import GROUPS

Settings = dict[str, Any]

PATHS = ("data.path", "data.given", "data.root", "data.cache", "init")
SOURCE = ("data.name", "data.path")
LIMITS = ("minutes", "trainer.max_steps", "trainer.max_epochs", "trainer.max_time")
FIXED = (
    *("seed", "init", "model.", "data.size", "data.channels", "data.labels", "data.flip"),
    *("data.fit", "data.split", "data.crop"),
)


def flatten(config: Mapping[str, Any]) -> Settings:
    """The settings of a config that is laid out as `configs/train.yaml`, with absolute paths."""
    settings: Settings = {}
    for key, value in config.items():
        inner = {f"{key}.{k}": v for k, v in value.items()} if key in GROUPS else {key: value}
        settings |= _plain(inner)
    for key in PATHS:
        if isinstance(path := settings.get(key), str):
            settings[key] = path if path.startswith(HUB) else str(as_path(path).absolute())
        elif path is not None:
            raise RevgenError(f"{key} must be the path of a folder.")
    return settings


def nest(settings: Settings) -> dict[str, Any]:
    """The config that `flatten` was given."""
    top = {key: value for key, value in settings.items() if "." not in key}
    return {name: group(settings, name) for name in GROUPS} | top


def without_paths(value: Any) -> Any:
    """Settings with only the last name of each path, because a whole one shows the user's name."""
    if isinstance(value, dict):
        return {without_paths(key): without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item) for item in value]
    if isinstance(value, str) and re.match(r"[/\\~]|\.\.[/\\]|[A-Za-z]:[/\\]|file:/", value):
        return PureWindowsPath(value).name  # It splits at both kinds of slash.
    return value


def group(settings: Settings, name: str) -> dict[str, Any]:
    """The settings under `name`."""
    return {k.partition(".")[2]: v for k, v in settings.items() if k.startswith(f"{name}.")}


def limits(settings: Settings) -> Settings:
    """The settings that end the run."""
    return {key: settings[key] for key in LIMITS if settings.get(key) is not None}


def names_code(value: Any) -> bool:
    """Whether a setting stands for an object, such as a callback, which no file may rebuild."""
    if isinstance(value, dict):
        return "_target_" in value or names_code(list(value.values()))
    return isinstance(value, list) and any(map(names_code, value))


def amend(saved: Settings, changes: Settings) -> Settings:
    """A run's saved settings, with the changes that were given on resuming it."""
    for key, value in changes.items():
        # A network is code, which is given anew each time. Its weights show whether it is the same.
        if key.startswith(FIXED) and key != "model.network" and value != saved.get(key):
            raise RevgenError(
                f"The run has {key}={saved.get(key)}, which resume cannot change. Leave it out, "
                "or start a new run."
            )
    replaced = [key for keys in (LIMITS, SOURCE) if changes.keys() & set(keys) for key in keys]
    if "data.path" in changes:
        replaced.append("data.root")
    settings = saved | {key: None for key in replaced if key in saved}
    if changes.get("logger.kind") not in (None, saved.get("logger.kind")):
        settings = {k: v for k, v in settings.items() if not k.startswith("logger.")}
    return settings | changes


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):  # NumPy's numbers, some of which pass for Python's
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Sequence):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, timedelta):
        return {"seconds": value.total_seconds()}
    return {"_target_": qualified_name(value)}
