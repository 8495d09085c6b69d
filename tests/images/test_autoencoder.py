"""A model of a tiny random autoencoder's latents."""

import json
import shutil
from pathlib import Path
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch

import revgen
from revgen.images import autoencoder
from revgen.storage.output import cache_folder
from tests.models import levels_apart, random_images

IMAGES = random_images(24, (3, 8, 8))


@pytest.fixture
def vae(monkeypatch):
    monkeypatch.setattr(autoencoder, "has_fast_bfloat16", lambda _: False)
    autoencoder._network.cache_clear()
    network = diffusers.AutoencoderKL(
        down_block_types=2 * ["DownEncoderBlock2D"],
        up_block_types=2 * ["UpDecoderBlock2D"],
        block_out_channels=[4, 4],
        norm_num_groups=2,
    )
    network.save_pretrained("my vae")
    return network.requires_grad_(False)


def latents(vae, images):
    return vae.encode(torch.tensor(images.copy()) / 127.5 - 1).latent_dist.mean


def test_images_and_their_mirror_images_are_encoded_once(vae):
    def epoch():
        data = revgen.ImageDataModule(IMAGES, autoencoder="my vae", flip=True, batch_size=8)
        return torch.cat(list(data.train_dataloader()))

    seen = epoch()
    both = torch.cat([latents(vae, IMAGES), latents(vae, IMAGES[..., ::-1])])
    distance, nearest = torch.cdist(seen.flatten(1).double(), both.flatten(1).double()).min(1)
    assert distance.max() < 1e-4
    assert 0.3 < (nearest >= 24).float().mean() < 0.7
    with mock.patch.object(autoencoder.Autoencoder, "encode", side_effect=AssertionError):
        assert epoch().equal(seen)


def test_a_model_draws_latents_and_finds_its_autoencoder_by_its_hash(vae):
    revgen.train(IMAGES, autoencoder=Path("my vae").absolute(), widths=[8], max_steps=2, out="run")
    record = json.loads(Path("run/model/model.json").read_bytes())["autoencoder"]
    assert record["name"] == "my vae"
    shutil.rmtree("my vae")
    model = revgen.train(IMAGES, resume="run", max_steps=3)
    assert (model.shape, model.noise_shape()[1:]) == ((3, 8, 8), (4, 4, 4))

    def decoded(z):
        return (127.5 * (vae.decode(z).sample + 1)).round().clamp(0, 255)

    assert levels_apart(model.sample(2), decoded(model.on_latents().sample(2))) <= 1
    assert (
        levels_apart(model.decode(model.encode(IMAGES[:2])), decoded(latents(vae, IMAGES[:2]))) <= 1
    )
    hole = np.eye(8, dtype=bool)
    assert np.array_equal(
        revgen.inpaint(model, IMAGES[:1], hole).numpy()[..., ~hole], IMAGES[:1, :, ~hole]
    )
    assert revgen.upscale(model, IMAGES[:1, :, :4, :4]).shape == (1, 3, 8, 8)

    autoencoder._network.cache_clear()
    with (cache_folder() / "autoencoders" / record["sha256"] / "config.json").open("a") as file:
        file.write(" ")
    with pytest.raises(revgen.RevgenError, match="not the autoencoder that the model was trained"):
        revgen.load("run").sample(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 7}, "multiple of 2"),
        ({"crop": 4}, "takes whole images"),
        ({"autoencoder": "./absent"}, "no autoencoder's folder"),
        ({"autoencoder": "."}, "not a diffusers AutoencoderKL"),
    ],
)
def test_mistakes_are_refused(vae, options, message):
    with pytest.raises(revgen.RevgenError, match=message):
        revgen.ImageDataModule(IMAGES, **{"autoencoder": "my vae"} | options)
