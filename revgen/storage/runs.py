"""The files that describe a run: `run.json` has dotted keys, and `config.yaml` nested ones."""

import contextlib
import dataclasses
import json
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from revgen import schema
from revgen.errors import RevgenError
from revgen.settings import TrainSettings
from revgen.storage.output import PathLike, as_path
from revgen.storage.typed_yaml import parse

CONFIG, RECORD = "config.yaml", "run.json"
GROUPS = ("data", "model", "optimizer", "trainer", "logger")
TEXT_KEYS = {*schema.text_keys(TrainSettings), "trainer.default_root_dir"}
"""Paths and names, which are text even if they look like numbers."""


@dataclasses.dataclass
class Record:
    """What `run.json` holds.

    Attributes:
        command: The settings that the run was started with, before any automatic choice.
        data: The fingerprint of its data.
        id: Identifies the run on dashboards and in codes.
    """

    command: dict[str, Any]
    data: str | None = None
    id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))
    finished: bool = False


def flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """Nested settings under dotted keys, such as `data.size`."""
    grouped = {f"{name}.{key}": x for name in GROUPS for key, x in config.get(name, {}).items()}
    return grouped | {key: value for key, value in config.items() if key not in GROUPS}


def nest(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    config: dict[str, Any] = {name: {} for name in GROUPS}
    for key, value in settings.items():
        name, dot, inner = key.partition(".")
        (config[name] if dot else config)[inner or name] = value
    return config


def run_of(model: PathLike) -> Path | None:
    """The folder of a run, given that folder or one of the models in it. Otherwise None."""
    path = as_path(model).resolve()
    part = path.parent if path.parent.name == "checkpoints" else path
    places = [path, part.parent] if part.name.startswith(("model", "checkpoints")) else [path]
    return next((place for place in places if (place / RECORD).is_file()), None)


def public_name(path: PathLike) -> str:
    """A path that is safe to write into a shared file, since a full path may show the user's name.

    A relative path below the working directory stays as it is. Any other is cut to its last name,
    preceded by the name of its run if it lies inside one.
    """
    given = as_path(path)
    if not given.anchor and ".." not in given.parts:
        return str(path)
    full = given.resolve()
    return full.relative_to((run_of(full) or full).parent).as_posix()


def read_record(run: Path | None) -> Record | None:
    """The record, if this is a run's folder."""
    if run is None or not (run / RECORD).is_file():
        return None
    with _reading(run / RECORD):
        record = Record(**json.loads((run / RECORD).read_bytes()))
        return dataclasses.replace(record, command=dict(record.command))


def read_config(run: Path | None) -> dict[str, Any] | None:
    """The run's current settings, nested as in `TrainSettings`, if it has written them."""
    if run is None or not (run / CONFIG).is_file():
        return None
    with _reading(run / CONFIG):
        config = parse((run / CONFIG).read_bytes(), TEXT_KEYS)
        groups = {group: dict(config.get(group, {})) for group in GROUPS}
        return config | groups | {"data": dict(config["data"])}  # Every run names its data.


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError, yaml.YAMLError) as error:
        raise RevgenError(
            f"{path} is damaged, or this revgen did not write it. Copy it again, or name another "
            "folder."
        ) from error
