"""A run's folder: whether a command starts a run there or continues one, and who may write.

Nothing here imports torch, so that a refusal comes at once.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from revgen.data import sources
from revgen.errors import RevgenError
from revgen.storage.output import (
    LOCK,
    as_path,
    command_line,
    locked,
    unused_folder,
    write_json,
    write_whole,
)
from revgen.storage.runs import CONFIG, RECORD, Record, read_config, read_record
from revgen.training import ranks
from revgen.training.settings import Settings, amend, flatten, names_code, nest


@dataclasses.dataclass
class Run:
    """A run that is about to start or to continue.

    Attributes:
        settings: Those in force. Automatic choices are None until they are made.
        given: The settings that the caller chose, as against defaults and saved ones.
        kept: Whether the folder outlives the run. If not, the run does not name it.
    """

    folder: Path
    record: Record
    settings: Settings
    given: Settings
    kept: bool = True

    def resume_command(self, *keys: str) -> str:
        """What to type to continue the run."""
        if self.settings.get("data.name") or self.settings.get("data.path"):
            return command_line(
                "revgen", "train", f"resume={self.folder}", *self.network_keys(), *keys
            )
        arguments = "".join(f", {key.partition('.')[2] or key}" for key in keys)
        return f"the same call in Python, with resume={str(self.folder)!r}{arguments}"

    def network_keys(self) -> list[str]:
        """What every command on this run's model needs, if it has a user's own network."""
        network = self.settings.get("model.network") or {}
        return [f"model.network.{key}={_as_typed(value)}" for key, value in network.items()]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep every other run out of the folder."""
        with locked(self.folder, doing="training"):
            if (record := read_record(self.folder)) and record != self.record:
                raise RevgenError(f"Another run has just used {self.folder}. Name a new folder.")
            if record is None:
                unused_folder(self.folder)  # Another command may have filled it meanwhile.
            yield

    def save(self) -> None:
        """Write the record, and then the settings."""
        config = yaml.safe_dump(nest(self.settings), allow_unicode=True, sort_keys=False)
        write_json(self.folder / RECORD, dataclasses.asdict(self.record))
        write_whole(self.folder / CONFIG, config.encode())


def init_key(folder: Path) -> str:
    """The key that starts a new run from this one's model, as it must be typed in a shell."""
    return command_line(f"init={folder}")


def plan(settings: Settings, given: Settings, sweep: bool = False) -> Run:
    """The run that the settings ask for. Nothing is written yet.

    Args:
        settings: All of them, as for a new run.
        given: Those that the caller chose, which replace a resumed run's own.
        sweep: Whether this is a job of a sweep, which goes on past the jobs that are finished.
    """
    out, resume = settings["out"], settings["resume"]
    settings, given = (
        {key: value for key, value in each.items() if key not in ("out", "resume")}
        for each in (settings, given)
    )
    if settings["data.path"] is not None:
        sources.from_keys(settings["data.name"], settings["data.path"])  # Refuses two sets.
    by_default = resume is None and settings["data.name"] and "data.name" not in given
    if by_default and "init" in given:
        raise RevgenError("Fine-tune on which images? Name them, as with data.path= or data=demo.")
    named = out if resume is None else resume
    folder = unused_folder(None, "runs") if named is None else as_path(str(named))
    if re.search(r"[\ud800-\udfff]", str(folder)):  # Python's stand-ins for such bytes
        raise RevgenError(
            f"{folder} has a byte that is not UTF-8, and TensorBoard cannot write there. "
            "Give the folder another name."
        )
    record = read_record(folder)
    if ranks.is_first() and (folder / LOCK).exists():
        locked(folder, doing="training").lock.release()

    if resume is None and record is None:
        if ranks.is_first():  # The others may find the first one's files.
            unused_folder(folder)
        return Run(folder, Record(dict(settings)), settings, given)
    if record is None:
        raise RevgenError(
            f"There is no run at {folder}: it has no {RECORD}. Give the folder that `revgen train` "
            "printed. To train on from a model alone, use init=."
        )
    if resume is None:
        _check_same_command(folder, record, settings, given, sweep)
        given = {key: value for key, value in given.items() if names_code(value)}
    elif out is not None and as_path(out).resolve() != folder.resolve():
        raise RevgenError("A resumed run stays in its folder. Leave out `out`, or resume a copy.")
    saved = flatten(written) if (written := read_config(folder)) else record.command
    return Run(folder, record, amend(settings | _unset(settings) | saved, given), given)


def _as_typed(value: object) -> str:
    """YAML's flow style is also Hydra's grammar."""
    return yaml.safe_dump([value], default_flow_style=True, width=10**6).strip()[1:-1]


def _unset(settings: Settings) -> Settings:
    """The values of the model's keys in a run that is older than they are."""
    return {k: v for k, v in {"model.size": None, "model.dropout": 0.0}.items() if k in settings}


def _check_same_command(
    folder: Path, record: Record, settings: Settings, given: Settings, sweep: bool
) -> None:
    # A key that is newer than the run counts only if it turns something on.
    keys = record.command | {k: v for k, v in given.items() if v or k.startswith("trainer.")}
    others = [key for key in keys if settings.get(key) != record.command.get(key)]
    if others or (record.finished and not sweep):
        kind = f"a run with another {others[0]}" if others else "a finished run"
        raise RevgenError(
            f"{folder} is not empty: it holds {kind}, and revgen overwrites nothing. Name a new "
            f"folder, or {'extend' if record.finished else 'continue'} that run with resume=."
        )
