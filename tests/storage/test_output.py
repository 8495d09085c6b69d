"""Folders that one writer fills whole, or leaves free."""

import errno
import shutil
from pathlib import Path

import pytest

from revgen import RevgenError
from revgen.storage.output import whole_folder
from tests.models import random_model


def write(folder, *names):
    with whole_folder(Path(folder)) as scratch:
        for name in names:
            (scratch / name).touch()


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize("out", [".", "new/folder"])
def test_only_one_writer_gets_a_folder(out):
    with whole_folder(Path(out)) as scratch:
        (scratch / "first").touch()
        with pytest.raises(RevgenError, match="Another process is writing"):
            write(out, "second")
    with pytest.raises(RevgenError, match="not empty"):
        write(out, "third")
    assert names_in(out) == ["first"]


def test_a_model_is_not_saved_into_a_folder_that_another_writer_has():
    with whole_folder(Path("out")), pytest.raises(RevgenError, match="Another process"):
        random_model((1, 2, 2)).save("out")


def test_a_file_system_without_locks_is_written_to(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("filelock.FileLock.acquire", refuse)
    write("out", "a")
    assert names_in("out") == ["a"]


@pytest.fixture(params=[0, 1], ids=["before the moves", "between the moves"])
def _killed(request, monkeypatch):
    """`killed` is a write's folder as it was at that moment, and `out` is that after a failure."""
    rename, moved = Path.rename, []

    def stop(path, target):
        if len(moved) == request.param:
            shutil.copytree("out", "killed")
            raise KeyboardInterrupt
        moved.append(rename(path, target))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", stop)
        with pytest.raises(KeyboardInterrupt):
            write("out", "a", "b")


@pytest.mark.usefixtures("_killed")
def test_a_write_that_fails_or_is_killed_does_not_block_the_next():
    assert not Path("out").exists()
    write("killed", "c")
    assert names_in("killed") == ["c"]


@pytest.mark.usefixtures("_killed")
def test_a_users_file_among_leftovers_is_kept():
    Path("killed/notes.txt").touch()
    with pytest.raises(RevgenError, match="not empty"):
        write("killed", "c")
    assert "notes.txt" in names_in("killed")
