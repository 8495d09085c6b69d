"""Decides whether a command starts a run or continues one, with which settings, in which folder.

Nothing here imports torch, so that a mistake is reported at once.
"""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from revgen import schema
from revgen.data import sources
from revgen.errors import RevgenError
from revgen.settings import LIMITS, TrainSettings
from revgen.storage import built_in, hub, output
from revgen.storage.output import as_path, command_line, unused_folder
from revgen.storage.runs import CONFIG, RECORD, Record, flatten, nest, read_config, read_record
from revgen.training import ranks

PATHS = ("data.path", "data.given", "data.root", "data.cache", "init")
SOURCE = ("data.name", "data.path")
FIXED = (
    *("seed", "init", "model.", "data.size", "data.channels", "data.labels", "data.flip"),
    *("data.fit", "data.split", "data.crop"),
)
"""The keys, and the group, that a resumed run cannot change."""
FORMAT_1 = {"model.dropout": 0.0, "optimizer.weight_decay": 0.0}
"""What runs of format 1 used for keys that they did not record, whatever the defaults are now."""


@dataclasses.dataclass
class Run:
    """A run that is about to start or to continue.

    Attributes:
        settings: All the settings of the run. An automatic choice is None until it is made.
        explicit: The settings that the caller chose, by dotted key, without defaults or saved ones.
        kept: False if the folder is temporary, in which case messages do not mention it.
    """

    folder: Path
    record: Record
    settings: TrainSettings
    explicit: dict[str, Any]
    kept: bool = True

    @property
    def batch_size(self) -> int:
        """The batch size over all devices, or 0 until it has been chosen."""
        return self.settings.data.batch_size or 0

    def resume_command(self, *keys: str) -> str:
        """What to type to continue the run, with these further `key=value` arguments."""
        if self.settings.data.name or self.settings.data.path:
            return command_line(
                "revgen", "train", f"resume={self.folder}", *self.network_keys(), *keys
            )
        arguments = "".join(f", {key.partition('.')[2] or key}" for key in keys)
        return f"the same call in Python, with resume={str(self.folder)!r}{arguments}"

    def network_keys(self) -> list[str]:
        """The arguments that every command on this model needs, if it has a user's own network."""
        network = self.settings.model.network or {}
        return [f"model.network.{key}={_as_override(value)}" for key, value in network.items()]

    def public_config(self) -> dict[str, Any]:
        """The nested settings for a dashboard, with each path cut to its last name."""
        return without_paths(nest(_recorded(self.settings)))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep every other run out of the folder."""
        with output.locked(self.folder, doing="training"):
            if (record := read_record(self.folder)) and record != self.record:
                raise RevgenError(f"Another run has just used {self.folder}. Name a new folder.")
            if record is None:
                unused_folder(self.folder)  # Another command may have filled it meanwhile.
            yield

    def save(self) -> None:
        """Write `run.json`, and then `config.yaml`."""
        config = yaml.safe_dump(nest(_recorded(self.settings)), allow_unicode=True, sort_keys=False)
        output.write_json(self.folder / RECORD, dataclasses.asdict(self.record))
        output.write_whole(self.folder / CONFIG, config.encode())


def plan(settings: TrainSettings, explicit_keys: Collection[str], sweep: bool = False) -> Run:
    """The run that the settings ask for. Nothing is written yet.

    Args:
        settings: All of them, as for a new run.
        explicit_keys: The keys that the caller chose. Only these replace a resumed run's values.
        sweep: Whether this is a job of a sweep, for which a finished run is no error.
    """
    out, resume, data = settings.out, settings.resume, settings.data
    command = _with_absolute_paths(_recorded(settings))
    explicit = {key: value for key, value in command.items() if key in explicit_keys}
    if data.path is not None:
        sources.from_keys(data.name, data.path)  # Refuses a name together with a path.
    if "init" in explicit and resume is None and data.name and "data.name" not in explicit:
        raise RevgenError("Fine-tune on which images? Name them, as with data.path= or data=demo.")
    named = out if resume is None else resume
    folder = unused_folder(None, settings.PARENT) if named is None else as_path(named)
    if re.search(r"[\ud800-\udfff]", str(folder)):  # Python decodes invalid bytes to surrogates.
        raise RevgenError(
            f"{folder} has a byte that is not UTF-8, and TensorBoard cannot write there. "
            "Give the folder another name."
        )
    record = read_record(folder)
    if ranks.is_first() and (folder / output.LOCK).exists():
        output.locked(folder, doing="training").lock.release()  # Fails if a process trains there.

    if resume is None and record is None:
        if ranks.is_first():  # The other ranks may find the files that the first has written.
            unused_folder(folder)
        return Run(folder, Record(command), schema.build(TrainSettings, nest(command)), explicit)
    if record is None:
        raise RevgenError(
            f"There is no run at {folder}: it has no {RECORD}. Give the folder that `revgen train` "
            "printed. To train on from a model alone, use init=."
        )
    if resume is None:
        _check_same_command(folder, record, command, explicit, sweep)
        explicit = {key: value for key, value in explicit.items() if names_code(value)}
    elif out is not None and as_path(out).resolve() != folder.resolve():
        raise RevgenError("A resumed run stays in its folder. Leave out `out`, or resume a copy.")
    saved = flatten(written) if (written := read_config(folder)) else record.command
    amended = _amended(_completed(_with_absolute_paths(saved)), explicit)
    return Run(folder, record, schema.build(TrainSettings, nest(amended)), explicit)


def init_key(folder: Path) -> str:
    """The argument that fine-tunes this run's model in a new run, quoted for a shell."""
    return command_line(f"init={folder}")


def names_code(value: Any) -> bool:
    """Whether a setting stands for an object, such as a callback. A file never rebuilds one."""
    if isinstance(value, dict):
        return "_target_" in value or names_code(list(value.values()))
    return isinstance(value, list) and any(map(names_code, value))


def without_paths(value: Any) -> Any:
    """Settings with only the last name of each path, because a full path shows the user's name."""
    if isinstance(value, dict):
        return {without_paths(key): without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item) for item in value]
    if isinstance(value, str) and re.match(r"[/\\~]|\.\.[/\\]|[A-Za-z]:[/\\]|file:/", value):
        return PureWindowsPath(value).name  # It splits at both kinds of slash.
    return value


def _recorded(settings: TrainSettings) -> dict[str, Any]:
    """The settings that a run's files hold, by dotted key. They omit its folder, which may move."""
    values = flatten(dataclasses.asdict(settings))
    return {key: value for key, value in values.items() if key not in ("out", "resume")}


def _completed(saved: dict[str, Any]) -> dict[str, Any]:
    """A run's saved settings, with values for the keys that were added after it started."""
    return _recorded(TrainSettings()) | FORMAT_1 | saved


def _with_absolute_paths(values: dict[str, Any]) -> dict[str, Any]:
    """Absolute paths let a run resume from any directory. Built-in and hub names are not paths."""
    paths = [key for key in PATHS if isinstance(values.get(key), str)]
    paths = [key for key in paths if not values[key].startswith(hub.PREFIX)]
    if "init" in paths and built_in.is_named(values["init"]):
        paths.remove("init")
    return values | {key: str(as_path(values[key]).absolute()) for key in paths}


def _amended(saved: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A run's saved settings, with the changes that were given on resuming it."""
    for key, value in changes.items():
        # A network is code, which is given anew each time. Its weights show whether it is the same.
        if key.startswith(FIXED) and key != "model.network" and value != saved[key]:
            raise RevgenError(
                f"The run has {key}={saved[key]}, which resume cannot change. Leave it out, "
                "or start a new run."
            )
    replaced = [key for keys in (LIMITS, SOURCE) if changes.keys() & set(keys) for key in keys]
    if "data.path" in changes:
        replaced.append("data.root")
    settings = saved | {key: None for key in replaced if key in saved}
    if changes.get("logger.kind") not in (None, saved["logger.kind"]):
        settings = {key: x for key, x in settings.items() if not key.startswith("logger.")}
    return settings | changes


def _check_same_command(
    folder: Path, record: Record, command: dict[str, Any], explicit: Collection[str], sweep: bool
) -> None:
    """Only the command that started an unfinished run may continue it without `resume`."""
    first = _completed(record.command)
    if first.get("model.components") == 2 and "model.components" not in explicit:
        first["model.components"] = command.get("model.components")  # 2 was format 1's default.
    others = [key for key in (*record.command, *explicit) if command.get(key) != first.get(key)]
    if others or (record.finished and not sweep):
        kind = f"a run with another {others[0]}" if others else "a finished run"
        raise RevgenError(
            f"{folder} is not empty: it holds {kind}, and revgen overwrites nothing. Name a new "
            f"folder, or {'extend' if record.finished else 'continue'} that run with resume=."
        )


def _as_override(value: object) -> str:
    """The value in Hydra's grammar, which YAML's flow style also satisfies."""
    return yaml.safe_dump([value], default_flow_style=True, width=10**6).strip()[1:-1]
