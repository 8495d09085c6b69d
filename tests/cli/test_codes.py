"""encode, decode, vary and interpolate."""

import errno
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import revgen
from revgen.cli import main
from tests.models import perturb, random_images, random_model

pytest.importorskip("hydra")


def pixels(folder):
    return np.stack([Image.open(path) for path in sorted(Path(folder, "images").iterdir())])


@pytest.fixture
def prepared():
    """A folder of colour images of several sizes, as a grey model of 6 pixels gets them."""
    Path("mine, (1)").mkdir()
    for side in 6, 9, 20:
        Image.fromarray(random_images(1, (side, 9, 3))[0]).save(f"mine, (1)/={side}.png")
    return revgen.read_images("mine, (1)", 6, 1).images[:, 0]


def test_codes_decode_after_their_run_has_trained_further(prepared):
    revgen.train(random_images(20, (1, 6, 6)), widths=[8], max_steps=2, previews=0, out="run")
    main(["encode", "model=run", "images=mine, (1)", "steps=3", "out=codes"])
    before = revgen.load("run").digest()
    revgen.train(random_images(20, (1, 6, 6)), max_steps=4, resume="run")
    assert revgen.load("run").digest() != before
    main(["decode", "codes=codes/codes.safetensors", "model=run", "batch_size=2", "out=a"])
    main(["decode", "codes=codes", "out=b"])
    assert np.array_equal(pixels("a"), prepared)
    assert np.array_equal(pixels("b"), prepared)
    assert json.loads(Path("a/samples.json").read_text())["files"] == [
        "=20.png",
        "=6.png",
        "=9.png",
    ]


@pytest.mark.parametrize(
    ("damage", "model", "message"),
    [
        (lambda data: data, "other", "other weights"),
        (lambda data: data[:-8] + np.float64(3).tobytes(), "saved", "checksum"),
        (lambda data: data[:-100], "saved", "damaged"),
        (
            lambda data: data.replace(b'"format_version":"2"', b'"format_version":"9"'),
            "saved",
            "Upgrade",
        ),
    ],
)
def test_decode_never_writes_a_wrong_image(damage, model, message, prepared, saved_model):
    random_model((1, 6, 6), widths=[8]).save("other")
    main(["encode", "model=saved", "images=mine, (1)", "out=codes"])
    file = Path("codes/codes.safetensors")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(SystemExit, match=message):
        main(["decode", "codes=codes", f"model={model}", "out=decoded"])
    assert not Path("decoded").exists()


def test_single_files_are_varied_and_interpolated(prepared, saved_model):
    shutil.copy("mine, (1)/=9.png", "last")
    first = "images=mine, (1)/=20.png"
    main(["vary", "model=saved", first, "n=2", "strength=0", "out=same"])
    assert np.array_equal(pixels("same"), prepared[[0, 0]])
    main(["vary", "model=saved", first, "n=2", "out=varied"])
    assert not np.array_equal(*pixels("varied"))
    main(["interpolate", "model=saved", first, "to=last", "n=4", "out=strip"])
    assert np.array_equal(pixels("strip")[::3], prepared[[0, 2]])
    strip = Image.open("strip/strip.png")
    assert strip.width == 4 * strip.height


def test_a_path_may_hold_a_byte_that_is_not_utf_8(prepared, saved_model, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "utf-8", "strict"))
    main(["encode", "model=saved", "images=mine, (1)", "out=cod\udce9s"])
    main(["decode", "codes=cod\udce9s", "out=caf\udce9"])
    assert np.array_equal(pixels("caf\udce9"), prepared)


def test_a_full_disk_does_not_block_the_retry(prepared, saved_model, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    command = ["encode", "model=saved", "images=mine, (1)", "out=codes"]
    with monkeypatch.context() as patch:
        patch.setattr("revgen.images.codebook.write_whole", full)
        with pytest.raises(SystemExit, match="disk is full"):
            main(command)
    main(command)
    assert {path.name for path in Path("codes").iterdir()} == {"codes.safetensors", "model"}


def test_of_two_commands_with_one_out_the_slower_is_refused(prepared, saved_model, monkeypatch):
    def overtaken(model, images, **_):
        Path("same/images").mkdir(parents=True)
        Path("same/images/000000.png").write_text("the other's")
        return images

    monkeypatch.setattr("revgen.images.editing.vary", overtaken)
    with pytest.raises(SystemExit, match="not empty"):
        main(["vary", "model=saved", "images=mine, (1)", "out=same"])
    assert Path("same/images/000000.png").read_text() == "the other's"


def test_sample_draws_the_chain(saved_model):
    main(["sample", "model=saved", "n=2", "strip=true", "out=drawn"])
    chain = Image.open("drawn/chain.png")
    assert chain.width == 3 * chain.height


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("encode model=saved", "Add images=PATH"),
        ("encode model=saved images=nowhere", "no folder nowhere"),
        ("vary model=saved images=saved/model.json", "no images in saved/model.json"),
        ("decode", "Add codes=PATH"),
        ("decode codes=saved", "no codes at saved"),
        ("decode codes=saved/model.safetensors", "holds no codes"),
        ("interpolate model=saved images=saved out=saved", "not empty"),
    ],
)
def test_a_mistake_gets_a_short_message(arguments, message, saved_model):
    with pytest.raises(SystemExit, match=message):
        main(arguments.split())


@pytest.mark.parametrize(
    ("dtype", "channels", "suffix"), [("u2", 1, ".png"), ("i2", 3, ".tif"), ("f4", 5, ".tif")]
)
def test_measurements_come_back_in_their_own_type_and_units(dtype, channels, suffix):
    images = (29_000 + random_images(12, (channels, 4, 4)) / 0.7).astype(dtype)
    images[0, 0, 0, 0] = 0
    np.save("field.npy", images)
    perturb(revgen.ImageModel.for_images(images, [8])).save("saved")
    main(["encode", "model=saved", "images=field.npy", "steps=1", "out=codes"])
    main(["decode", "codes=codes", "out=same"])
    assert {path.suffix for path in Path("same/images").iterdir()} == {suffix}
    found = revgen.read_images("same").images
    assert found.dtype == images.dtype
    np.testing.assert_allclose(found, images, rtol=0, atol=1e-4)


def test_a_damaged_record_of_the_run_does_not_stop_encoding(prepared):
    random_model((1, 6, 6)).save("run/model")
    Path("run/run.json").write_text("{")
    main(["encode", "model=run", "images=mine, (1)", "out=codes"])
    main(["decode", "codes=codes", "model=run", "out=a"])
    assert np.array_equal(pixels("a"), prepared)
