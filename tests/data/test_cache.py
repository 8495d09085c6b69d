import errno
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import revgen
from revgen import RevgenError, read_images
from revgen.data import decoding
from tests.data.folders import noise, read, save

PIXELS = noise(0, (12, 16, 16, 3))
READER = """
import os, sys, revgen
from revgen.data import decoding

def decode(path, *arguments, decode=decoding.decode):
    if path.name == sys.argv[1]:
        os._exit(9)
    os.write(1, b"x")
    return decode(path, *arguments)

decoding.decode = decode
revgen.read_images("pics", cache="kept")
"""


@pytest.fixture(autouse=True)
def _folder(_isolated):
    for i, pixels in enumerate(PIXELS):
        save(f"{i:02}.bmp", pixels)


@pytest.fixture
def decode():
    with mock.patch.object(decoding, "decode", wraps=decoding.decode) as spy:
        yield spy


def images():
    return read_images("pics", cache="kept").images.transpose(0, 2, 3, 1)


def stored():
    return [path.stat().st_size for path in Path("kept").glob("*/*/*.pixels*")]


def reader(dies_at=""):
    """A process with no `__main__` guard, which prints an x for each file that it decodes."""
    environment = os.environ | {"PYTHONPATH": str(Path(revgen.__file__).parents[1])}
    command = [sys.executable, "-c", READER, dies_at]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)


def test_each_file_is_decoded_once(decode):
    assert np.array_equal(images(), PIXELS)
    images()[:] = 0
    assert np.array_equal(images(), PIXELS)
    assert read("pics", size=16, channels=1, cache="kept").train.shape[1] == 1
    assert decode.call_count == 12


def test_only_changed_files_are_decoded_again_and_the_old_version_is_dropped(decode):
    before = images()
    Path("pics/00.bmp").unlink()
    save("12.bmp", PIXELS[0])
    save("05.png", PIXELS[5])
    Path("pics/05.bmp").unlink()
    assert np.array_equal(images(), np.roll(PIXELS, -1, 0))
    assert decode.call_count == 14
    assert np.array_equal(before, PIXELS)  # A run that has begun keeps its images.
    del before
    images()
    assert stored() == [PIXELS.size]


@pytest.mark.skipif(os.name != "posix", reason="Windows keeps no time of the last change")
def test_an_edit_that_keeps_the_length_and_the_date_is_noticed():
    images()
    old = Path("pics/03.bmp").stat()
    os.utime(save("03.bmp", PIXELS[0]), ns=(old.st_atime_ns, old.st_mtime_ns))
    assert np.array_equal(images()[3], PIXELS[0])


def test_grey_is_stored_in_one_channel_until_colour_is_added():
    for i, pixels in enumerate(PIXELS):
        save(f"{i:02}.bmp", pixels[..., 0])
    assert np.array_equal(images(), PIXELS[..., :1])
    save("12.bmp", PIXELS[0])
    assert np.array_equal(images(), [*PIXELS[..., :1].repeat(3, 3), PIXELS[0]])


def test_a_killed_build_leaves_nothing_in_the_way():
    with reader(dies_at="09.bmp") as process:
        assert process.wait() == 9
    assert np.array_equal(images(), PIXELS)
    assert stored() == [PIXELS.size]


def test_two_runs_at_once_decode_once():
    with reader() as first, reader() as second:
        assert len(first.communicate()[0] + second.communicate()[0]) == 12
    assert (first.returncode, second.returncode) == (0, 0)
    assert np.array_equal(images(), PIXELS)


@pytest.mark.parametrize("pattern", ["*/*/*.pixels", "*/*/index.npz", "*/survey*"])
@pytest.mark.parametrize("length", [0, 100])
def test_a_damaged_cache_is_built_again(pattern, length):
    images()
    os.truncate(next(Path("kept").glob(pattern)), length)
    assert np.array_equal(images(), PIXELS)


@pytest.mark.parametrize("row", [0, 1, 40])
def test_a_cache_that_has_lost_any_image_to_zeros_is_built_again(row):
    pixels = noise(1, (50, 4, 4, 3))
    np.save("a.npy", pixels)
    read("a.npy", cache="kept")
    with next(Path("kept").glob("*/*/*.pixels")).open("r+b") as file:
        file.seek(48 * row)
        file.write(bytes(48))
    assert np.array_equal(read("a.npy", cache="kept").rows, pixels.transpose(0, 3, 1, 2))


def test_a_passing_failure_is_not_remembered():
    with (
        mock.patch("PIL.Image.open", side_effect=OSError(errno.EIO, "Input/output error")),
        pytest.raises(RevgenError, match=r"\d\d\.bmp: Input/output error"),
    ):
        images()
    assert np.array_equal(images(), PIXELS)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_the_cache_is_private_and_the_folder_untouched():
    before = sorted(Path().rglob("*"))
    read("pics")
    assert sorted(Path().rglob("*")) == before
    home = Path(os.environ["XDG_CACHE_HOME"], "revgen")
    assert [path for path in (home, *home.rglob("*")) if path.stat().st_mode & 0o077] == []


@pytest.mark.parametrize(("cache", "message"), [("pics/c", "inside"), ("file/c", "Cannot use")])
def test_a_cache_in_the_wrong_place_is_refused(cache, message):
    Path("file").touch()
    with pytest.raises(RevgenError, match=f"{message}.*data.cache="):
        read("pics", cache=cache)
    assert not Path("pics/c").exists()


def test_too_little_disk_is_found_before_decoding(decode, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=PIXELS.size - 1))
    with pytest.raises(RevgenError, match=r"12 images of 16x16.*Lower data\.size"):
        images()
    assert decode.call_count == 0


def test_a_set_is_pickled_without_its_pixels():
    found = read("pics", size=64)
    pickled = pickle.dumps(found)
    assert len(pickled) < 3 * 64 * 64
    assert np.array_equal(pickle.loads(pickled).train, found.train)
