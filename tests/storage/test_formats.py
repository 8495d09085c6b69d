"""Files that a release wrote must open in every later one. `tests/fixtures/pin.py` made them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.utils.data import TensorDataset

import revgen
from revgen.data import leakage, sources
from revgen.data.spec import Request
from revgen.images import codebook
from tests.data.folders import read, save
from tests.data.sets import SETS
from tests.fixtures.cases import (
    CASES,
    RUN,
    images_of,
    own_trainer_fit,
    results,
    run_data,
    vector_results,
)
from tests.models import levels_apart
from tests.training.runs import checkpoint, stop_after, train

AS_RELEASED = {
    "twelve_bits": (1, 4095, "660b1860988f237f"),
    "sprites": (3, 0, "093cdcac4ae7a4d1"),
    "saved_again": (1, 0, "bb58d060ea86ce3a"),
    "stacks": (1, 0, "56c4e312ae614ebd"),
    "labelled": (3, 0, "7209247c489a3f3a"),
    "long_text": (3, 0, "637839999153bfe3"),
}
"""The channels, the white and the start of the fingerprint that release 0.1.0 gave each set."""
each_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture(
    params=sorted(Path(__file__).parents[1].glob("fixtures/format_*")), ids=lambda p: p.name
)
def pinned(request):
    return Path(shutil.copytree(request.param, "pinned"))


def expected(folder):
    return safetensors.torch.load_file(folder / "results.safetensors")


@each_case
def test_a_model_computes_what_it_did(pinned, case):
    found = results(revgen.load(pinned / case, "cpu"), images_of(case))
    before = expected(pinned / case)
    torch.testing.assert_close(found.pop("bits"), before.pop("bits"), rtol=1e-4, atol=0)
    assert found.keys() == before.keys()
    for name, images in found.items():  # Another CPU may round a few pixels the other way.
        assert levels_apart(images, before[name]) <= 1, name
        assert (images != before[name]).float().mean() < 0.01, name


def test_a_model_keeps_its_white_and_its_classes(pinned):
    model = revgen.load(pinned / "12_bit")
    save("a.png", np.full(model.shape[1:], 1000, np.uint16))
    assert (revgen.read_images("pics", like=model).images == round(255 * 1000 / 4095)).all()
    assert revgen.load(pinned / "colour").classes == ("cat", "dog")


@each_case
def test_codes_decode_with_their_model_and_with_a_copy_saved_today(pinned, case):
    codes = codebook.read(codebook.find(pinned / case))
    revgen.load(pinned / case).save("copy")
    for folder in pinned / case, "copy":
        assert codes.decode(revgen.load(folder)).equal(torch.tensor(images_of(case)[:1]))


def test_codes_are_refused_once_their_model_has_changed(pinned):
    model = revgen.load(pinned / "colour")
    next(model.parameters()).add_(0.1)
    model.save("changed")
    for changed in model, revgen.load("changed"):
        with pytest.raises(revgen.RevgenError, match="other weights"):
            codebook.read(codebook.find(pinned / "colour")).decode(changed)


def test_a_vector_model_computes_what_it_did(pinned):
    found = vector_results(revgen.load(pinned / "vectors"))
    torch.testing.assert_close(found, expected(pinned / "vectors"), rtol=0, atol=1e-9)


def test_an_unfinished_run_ends_where_the_release_ended_it(pinned):
    """The two updates move weights by 1e-3, so lost momenta or other noise would show."""
    before = revgen.load(pinned / "unfinished", "cpu").state_dict()
    resumed = revgen.train(run_data(), resume=pinned / "unfinished").state_dict()
    finished = revgen.load(pinned / "finished", "cpu").state_dict()
    torch.testing.assert_close(resumed, finished, rtol=0, atol=2e-5)
    assert max((resumed[name] - before[name]).abs().max() for name in before) > 5e-4


@pytest.mark.parametrize("name", SETS)
def test_a_run_of_format_1_gets_the_pixels_classes_and_split_that_it_had(name):
    SETS[name]()
    channels, white, fingerprint = AS_RELEASED[name]
    request = Request((6, 10), channels, dtype="uint8", alpha=False, white_level=white)
    assert (
        sources.read("pics", leakage.with_run_split(request, Path("run"))).fingerprint[:16]
        == fingerprint
    )
    assert read("pics", split="content").fingerprint[:16] != fingerprint


def test_a_finished_run_stays_as_it_is_or_is_extended(pinned):
    run = pinned / "finished"
    images, digest = expected(run)["sample"], revgen.load(run).digest()
    assert levels_apart(revgen.train(run_data(), resume=run).sample(2, label="1"), images) <= 1
    revgen.train(run_data(), resume=run, max_steps=6)
    assert checkpoint(run)["global_step"] == 6
    assert revgen.load(run / "model_step4").digest() == digest != revgen.load(run).digest()


def test_a_checkpoint_of_a_users_own_trainer_resumes(pinned):
    model = own_trainer_fit(ckpt_path=pinned / "own_trainer/step=2.ckpt")
    model.save("resumed")
    before = expected(pinned / "own_trainer")["sample"]
    assert levels_apart(revgen.load("resumed", "cpu").sample(2), before) <= 1


def test_the_first_command_again_continues_its_run(pinned):
    """Today's settings have keys that it did not."""
    options = {"callbacks": [stop_after(99)], "max_steps": 4, "out": pinned / "unfinished"}
    train(run_data(), **RUN, **options)
    assert checkpoint(pinned / "unfinished")["global_step"] == 4


@each_case
def test_a_model_is_fine_tuned(pinned, case):
    before = revgen.load(pinned / case, "cpu")
    options = {"max_steps": 2, "batch_size": 4, "previews": 0, "accelerator": "cpu"}
    labelled = TensorDataset(torch.tensor(images_of(case)), torch.arange(16) % 2)
    after = revgen.train(labelled, init=pinned / case, **options)
    weights = dict(before.with_classes(after.classes).named_parameters())
    moves = [(w - weights[name]).abs().max() for name, w in after.named_parameters()]
    assert max(moves) < 2e-3
    assert sum(move > 0 for move in moves) > 0.8 * len(moves)


@pytest.mark.parametrize("change", [{"model_size": "base"}, {"dropout": 0.1}], ids=str)
def test_resuming_cannot_change_the_network_by_a_newer_key(pinned, change):
    with pytest.raises(revgen.RevgenError, match="resume cannot change"):
        revgen.train(run_data(), resume=pinned / "unfinished", **change)


def test_one_changed_byte_of_the_weights_is_noticed(pinned):
    weights = pinned / "colour/model/model.safetensors"
    content = bytearray(weights.read_bytes())
    content[-100] ^= 1
    weights.write_bytes(content)
    with pytest.raises(revgen.RevgenError, match=r"damaged.*checksum"):
        revgen.load(pinned / "colour")
