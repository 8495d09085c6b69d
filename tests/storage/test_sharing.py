"""Models on the hub and in the package, their cards, and weights in float16."""

import json
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from huggingface_hub import ModelCard, constants

import revgen
from revgen import RevgenError
from revgen.cli import main
from revgen.storage import built_in, files
from tests.models import levels_apart, random_images, random_model
from tests.servers import COMMIT, serving

SHAPE = (3, 4, 6)


@pytest.fixture(autouse=True)
def _own_hub_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_TOKEN", "mine")


def uploaded(model, commit=COMMIT, branch="main", folder=""):
    """What the hub would serve for the repository me/cats."""
    model.save(saved := Path(f"upload_{commit}"))
    return {"commit": commit} | {
        f"/me/cats/resolve/{revision}/{folder}{path.name}": path.read_bytes()
        for path in saved.iterdir()
        for revision in (branch, commit)
    }


def test_a_private_model_is_loaded_from_the_hub_kept_current_and_cached(monkeypatch):
    first, second = random_model(SHAPE), random_model(SHAPE, seed=1)
    with serving(monkeypatch, served := uploaded(first), token="mine") as (_, requests):
        assert [revgen.load("hf://me/cats").digest() for _ in "12"] == [first.digest()] * 2
        downloads = [Path(path).name for method, path, _ in requests if method == "GET"]
        assert downloads == ["model.json", "model.safetensors"]
        served |= uploaded(second, "d" * 40)
        assert revgen.load("hf://me/cats").digest() == second.digest() != first.digest()
    assert revgen.load("hf://me/cats").digest() == second.digest()
    assert revgen.load(f"hf://me/cats@{COMMIT}").digest() == first.digest()


def test_the_commands_take_an_address_with_a_revision_and_a_folder(monkeypatch):
    model, address = random_model(SHAPE), "hf://me/cats@v1.0/models/small"
    with serving(monkeypatch, uploaded(model, branch="v1.0", folder="models/small/")):
        main(["sample", f"model={address}", "n=2", "out=drawn"])
        options = {"max_steps": 1, "previews": 0, "accelerator": "cpu"}
        tuned = revgen.train(random_images(16, SHAPE), init=address, out="run", **options)
    assert json.loads(Path("drawn/samples.json").read_bytes())["weights"] == model.digest()
    torch.testing.assert_close(
        *(dict(x.network.state_dict()) for x in (tuned, model)), atol=0.01, rtol=0
    )


@pytest.mark.parametrize(
    ("address", "token", "message"),
    [
        ("hf://me/cats", "other", "hf auth login"),
        ("hf://me/dogs", None, "model.json could not be fetched.*Check the name"),
        ("hf://cats", None, "Write hf://OWNER/NAME"),
        ("hf://me/cats/../dogs", None, "Write hf://OWNER/NAME"),
    ],
)
def test_a_wrong_address_or_token_gets_a_message(monkeypatch, address, token, message):
    served = uploaded(random_model(SHAPE))
    with serving(monkeypatch, served, token), pytest.raises(RevgenError, match=message):
        revgen.load(address)


def test_a_bare_name_is_a_built_in_model_unless_a_local_path_has_it(monkeypatch, tmp_path):
    monkeypatch.setattr(built_in, "FOLDER", tmp_path / "package")
    (shipped := random_model(SHAPE)).save("package/cats")
    assert revgen.load("cats").digest() == shipped.digest()
    for other in "./cats", "dogs":
        with pytest.raises(RevgenError, match="built-in models are: cats"):
            revgen.load(other)
    Path("cats").mkdir()
    with pytest.raises(RevgenError, match="hides the built-in model"):
        revgen.load("cats")
    (local := random_model(SHAPE, seed=1)).save("cats")
    assert revgen.load("cats").digest() == local.digest() != shipped.digest()


def test_the_card_has_front_matter_keeps_names_as_text_and_its_example_runs(tmp_path):
    classes = ["a'\n```\n# title", "---\nlicense: mit", "<b>[été](x)", "no"]
    random_model(SHAPE, classes=classes).save(tmp_path / "model")
    card = ModelCard.load(Path("model/README.md"))
    assert card.data.to_dict() == {
        "library_name": "revgen",
        "pipeline_tag": "unconditional-image-generation",
        "tags": ["revgen", "diffusion"],
    }
    assert "colour images of 4x6 pixels" in card.text
    assert tmp_path.name not in card.content
    blocks = dict(re.findall(r"(?ms)^```(\w+)\n(.*?)^ *```", card.text))
    assert json.loads(blocks["json"]) == classes
    exec(blocks["python"].replace("hf://OWNER/NAME", "model"), names := {})
    assert names["images"].shape == (16, *SHAPE)


def test_the_card_follows_the_model_until_it_is_edited_and_is_not_part_of_the_hash():
    card, first, second = Path("model/README.md"), random_model((1, 4, 4)), random_model(SHAPE)
    first.save("model")
    files.write(card.parent, second.describe(), second.state_dict())
    assert "4x6" in card.read_text()
    card.write_text("My own words")
    files.write(card.parent, first.describe(), first.state_dict())
    assert card.read_text() == "My own words"
    assert revgen.load("model").digest() == first.digest()
    card.unlink()
    assert revgen.load("model").digest() == first.digest()


def test_float16_weights_halve_the_file_and_load_as_float32_with_a_stable_hash():
    model = random_model(SHAPE, widths=(32, 32))
    files.write(Path("half"), model.describe(), model.state_dict(), float16=True)
    (loaded := revgen.load("half", "cpu")).save("again")
    half, full = Path("half/model.safetensors"), Path("again/model.safetensors")
    assert half.stat().st_size < 0.55 * full.stat().st_size
    stored = bytes(safetensors.torch.load_file(half)["sha256"].tolist()).hex()
    assert stored == loaded.digest() == revgen.load("again").digest() != model.digest()
    # float16 has 11 significant bits, and steps of 2^-24 near zero.
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=2**-11, atol=2**-25)
    torch.testing.assert_close(loaded.basis.state_dict(), model.basis.state_dict(), rtol=0, atol=0)
    assert levels_apart(loaded.sample(4), model.sample(4)) <= 1


def test_a_weight_that_float16_cannot_hold_stays_in_float32():
    model = random_model(SHAPE)
    name, weight = next((k, x) for k, x in model.network.named_parameters() if x.ndim > 1)
    weight.fill_(1e6)
    files.write(Path("half"), model.describe(), model.state_dict(), float16=True)
    assert revgen.load("half", "cpu").network.get_parameter(name).equal(weight)
