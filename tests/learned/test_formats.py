"""A tiny model and codes of each format, which every later release must still open."""

import shutil
from pathlib import Path

import pytest
import torch

import revgen
from revgen.learned import codebook, files
from tests.models import random_images

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    "version", range(1, max(files.FORMAT_VERSION, codebook.FORMAT_VERSION) + 1)
)
def test_codes_of_each_format_decode_with_their_model(version):
    folder = FIXTURES / f"codes_v{version}"
    images = codebook.read(codebook.find(folder)).decode(revgen.load(folder))
    assert images.equal(torch.tensor(random_images(2, (3, 3, 4), seed=1)))


@pytest.mark.parametrize("version", range(1, files.FORMAT_VERSION + 1))
def test_a_vector_model_of_each_format_gives_what_it_gave(version):
    chain = revgen.load(FIXTURES / f"vectors_v{version}").chain([revgen.LinearSystem(0.8, 1)])
    assert float(chain([[0.3], [0.6]])) == pytest.approx(0.402508488090, abs=1e-9)


def test_one_changed_byte_of_the_weights_is_noticed():
    weights = Path(shutil.copytree(FIXTURES / "codes_v1/model", "model"), "model.safetensors")
    content = bytearray(weights.read_bytes())
    content[-100] ^= 1
    weights.write_bytes(content)
    with pytest.raises(revgen.RevgenError, match=r"damaged.*checksum"):
        revgen.load("model")
