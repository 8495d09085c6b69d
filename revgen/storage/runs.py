"""What a run's folder says of the run: `run.json` and `config.yaml`."""

import contextlib
import dataclasses
import json
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from revgen.errors import RevgenError
from revgen.storage.output import PathLike, as_path
from revgen.storage.typed_yaml import parse

CONFIG, RECORD = "config.yaml", "run.json"
GROUPS = ("data", "model", "optimizer", "trainer", "logger")
TEXT_SETTINGS = {
    *("out", "resume", "init", "data.path", "data.root", "data.cache", "trainer.default_root_dir"),
    *("data.given", "model.autoencoder"),
    *("logger.project", "logger.entity", "logger.name", "logger.group", "logger.tags"),
}
"""Paths and names, which are text even if they look like numbers."""


@dataclasses.dataclass
class Record:
    """What `run.json` holds.

    Attributes:
        command: The settings that the run was started with, before any automatic choice.
        data: The fingerprint of its data.
        id: Its name on dashboards and in codes.
    """

    command: dict[str, Any]
    data: str | None = None
    id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))
    finished: bool = False


def run_of(model: PathLike) -> Path | None:
    """The run's folder, given that or one of the models that the run wrote."""
    path = as_path(model).resolve()
    part = path.parent if path.parent.name == "checkpoints" else path
    places = [path, part.parent] if part.name.startswith(("model", "checkpoints")) else [path]
    return next((place for place in places if (place / RECORD).is_file()), None)


def public_name(path: PathLike) -> str:
    """A path for a file that may be shared, without the folders above, which may name the user.

    A path below the working directory that was given as such stays as it is. Of any other, only the
    last name is left, and before it the name of the run that it is part of.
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
    """The settings in force, laid out as `configs/train.yaml`, if the run has written them."""
    if run is None or not (run / CONFIG).is_file():
        return None
    with _reading(run / CONFIG):
        config = parse((run / CONFIG).read_bytes(), TEXT_SETTINGS)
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
