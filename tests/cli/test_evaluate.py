import json
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from huggingface_hub import constants
from PIL import Image, ImageDraw

import revgen
from revgen.cli import main
from revgen.evaluation import features, inputs, report, subsets
from tests.data.folders import noise, read, save
from tests.models import random_images, random_model

NAME = "$\\x$ ${oc.env:HOME} été, [1].npy"
SHAPE = (1, 6, 6)


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def pixel_features(monkeypatch):
    network = features.FeatureNetwork(
        "pixels", lambda x: x[:, 0].flatten(1) / 255, 8, torch.device("cpu")
    )
    monkeypatch.setattr(features, "load", lambda *_: network)


@pytest.fixture
def run(tmp_path):
    """The files of a run on noise."""
    np.save(NAME, random_images(400, SHAPE))
    random_model(SHAPE).save("run/model")
    keys = {"name": None, "path": str(tmp_path / NAME)}
    Path("run/config.yaml").write_text(yaml.safe_dump({"data": keys}))
    record = {"command": {}, "data": read(NAME).fingerprint}
    Path("run/run.json").write_text(json.dumps(record))
    return "model=run"


def evaluate(*arguments):
    main(["evaluate", *arguments, "device=cpu", "out=report"])
    return json.loads(Path("report/scores.json").read_bytes())


def scores_of(model, held_out, train=None, n=200):
    settings = report.Scoring(steps=4, guidance=None, seed=0, n=n, batch_size=50, features="none")
    return report.of_model(model, inputs.RealImages("", held_out, train, True), settings).scores


def rows(images):
    found = read(images)
    return found.rows


def test_a_run_is_scored_on_its_own_held_out_images(trained_run, trained, pixel_features, capsys):
    data = read("demo", size=12)
    scores = evaluate(f"model={trained_run / 'model'}", f"n={len(data.val)}")
    assert scores["data"]["is_the_runs_own"]
    assert scores["bits_per_dim"]["images"] == scores["quality"]["reference"] == len(data.val)
    bound = float(trained.bits_per_dim(data.val[:]).mean())
    assert scores["bits_per_dim"]["bound"] == pytest.approx(bound, abs=1e-4)
    assert scores["quality"]["model"]["frechet"] > scores["quality"]["floor"]["frechet"] > 0
    assert scores["warnings"] == scores["left_out"] == {}
    assert {path.stem for path in Path("report").glob("*.png")} == {
        "bits",
        "calibration",
        "nearest",
    }
    printed = capsys.readouterr().out
    assert f"{bound:.3f}" in printed
    assert "FID" not in printed


def test_an_untrained_model_is_flagged(capsys):
    revgen.ImageModel.for_images(read("demo", size=12).train, [8], 2).save("untrained")
    assert (
        "kolmogorov"
        in evaluate("model=untrained", "data=demo", "n=50", "features=none")["warnings"]
    )
    assert "WARNING: In the row" in capsys.readouterr().out


def test_digits_are_flagged_by_a_model_of_clothes(trained):
    digits = np.zeros((200, 1, 12, 12), np.uint8)
    for i, digit in enumerate(digits):
        picture = Image.new("L", (12, 12))
        ImageDraw.Draw(picture).text((1 + i / 50, 0), str(i % 10), fill=255)
        digit[0] = picture
    flagged = scores_of(trained, rows(digits))["warnings"]
    assert flagged.keys() >= {"kolmogorov_by_scale", "dependence_on_state"}


def test_a_model_that_copies_is_flagged_unless_held_out_images_match_as_well(monkeypatch):
    model, train = random_model(SHAPE), random_images(20, SHAPE)
    unseen = rows(random_images(20, SHAPE, seed=1))
    assert scores_of(model, unseen, rows(train), n=20)["memorisation"]["copies"] == 0
    monkeypatch.setattr(model, "sample", lambda n, **_: torch.tensor(train ^ 15))
    assert "100%" in scores_of(model, unseen, rows(train), n=20)["warnings"]["memorisation"]
    alike = rows(np.concatenate([train[:10] ^ 7, unseen[:10]]))
    assert "memorisation" in scores_of(model, alike, rows(train), n=20)["warnings"]
    monkeypatch.setattr(model, "sample", lambda n, **_: torch.tensor(alike[:] ^ 1))
    assert "memorisation" not in scores_of(model, alike, rows(train), n=20)["warnings"]


def test_training_images_that_cost_far_fewer_bits_are_flagged_before_any_copy():
    model, noise = random_model(SHAPE), random_images(20, SHAPE)
    faint = noise // 8 + 112
    scores = scores_of(model, rows(noise), rows(faint), n=20)
    gap = float((model.bits_per_dim(noise) - model.bits_per_dim(faint)).mean())
    assert scores["memorisation"]["gap"] == pytest.approx(gap, abs=1e-4)
    assert "is memorising" in scores["warnings"]["memorisation"]


def test_offline_the_rest_is_scored_and_a_strange_path_stays_text(run, capsys):
    shutil.copytree("run/model", "run/checkpoints/last")
    scores = evaluate(f"model={Path.cwd()}/run/checkpoints/last", "steps=12")
    assert scores["quality"] is None
    assert scores["memorisation"]["train"] + scores["bits_per_dim"]["images"] == 400
    assert (scores["model"], scores["data"]["source"]) == ("run/checkpoints/last", NAME)
    assert Path.cwd().name not in json.dumps(scores)
    printed = capsys.readouterr().out
    assert NAME in printed
    assert "Left out quality: timm/resnet18" in printed


def test_other_images_are_prepared_for_the_model_and_vouched_for_by_its_run(
    run, pixel_features, capsys
):
    np.save("other.npy", random_images(25, (3, 9, 9)))
    scores = evaluate(run, "data.path=other.npy", "split=all")
    assert scores["bits_per_dim"]["images"] == 25
    assert (scores["quality"]["samples"], scores["quality"]["reference"]) == (12, 13)
    assert list(scores["left_out"]) == ["memorisation"]
    assert "cannot tell" not in capsys.readouterr().out
    revgen.load(run.removeprefix("model=")).save("handed on")
    main(["evaluate", "model=handed on", "data.path=other.npy", "split=all", "features=none"])
    assert "cannot tell" in capsys.readouterr().out


def test_no_batch_is_kept_and_progress_is_shown(monkeypatch, capsys):
    model, alive, counts = random_model(SHAPE), weakref.WeakValueDictionary(), []
    trace, tqdm = model.trace, subsets.tqdm

    def watched(images, **options):
        found = trace(images, **options)
        alive.update({id(part): part for part in (images, *found)})
        counts.append(len(alive))
        return found

    monkeypatch.setattr(model, "trace", watched)
    monkeypatch.setattr(subsets, "tqdm", lambda **options: tqdm(**options | {"delay": 0}))
    scores_of(model, rows(random_images(300, SHAPE)), n=300)
    assert len(counts) == 6
    assert max(counts) == counts[1]
    assert "300/300" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Which model"),
        (["model=bare"], "Which images"),
        (["model=run", "split=all"], "was trained on"),
        (["model=run", "split=train"], "Choose from: held_out, all"),
        (["model=run", "data.size=8"], "prepared in that shape"),
        (["model=run", "data=demo", "data.path=x"], "two sets"),
        (["model=run", "data.path=few.npy"], "too small"),
        (["model=run", "features=vgg"], "Choose from: resnet18"),
        (["model=run", "n=0"], "n=0 is not possible"),
        (["model=run", "out=run"], "overwrites nothing"),
    ],
)
@pytest.mark.usefixtures("run")
def test_a_mistake_gets_a_message_and_writes_nothing(arguments, message):
    shutil.copytree("run/model", "bare")
    np.save("few.npy", random_images(2, SHAPE))
    with pytest.raises(SystemExit, match=message):
        main(["evaluate", *arguments])
    assert not Path("reports").exists()


def test_a_runs_data_that_have_changed_or_gone_are_refused(run):
    np.save(NAME, random_images(401, SHAPE))
    with pytest.raises(SystemExit, match="changed since training"):
        evaluate(run)
    Path(NAME).unlink()
    with pytest.raises(SystemExit, match="no longer at"):
        evaluate(run)


def test_a_label_scores_that_class_on_its_own_images():
    images = random_images(7, SHAPE)
    for i, image in enumerate(images):
        folder = Path("photos", "train" if i < 4 else "val", "ab"[i % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0]).save(folder / f"{i}.png")
    (model := random_model(SHAPE, classes=["b", "z"])).save("model")

    scores = evaluate("model=model", "data.path=photos", "label=b", "features=none")
    expected = float(model.bits_per_dim(images[5:6], label="b").mean())
    assert scores["bits_per_dim"]["bound"] == pytest.approx(expected, rel=1e-5)
    assert expected != pytest.approx(float(model.bits_per_dim(images[5:6]).mean()), rel=1e-4)
    assert scores["memorisation"]["train"] == 2
    with pytest.raises(SystemExit, match="'z' is not one of the 2 classes of photos"):
        main(["evaluate", "model=model", "data.path=photos", "label=z"])


def test_16_bit_files_that_were_trained_on_and_their_near_duplicates_are_not_scored():
    pixels = np.random.default_rng(0).integers(1000, 2000, (25, 4, 4), np.uint16)
    for i in range(24):
        save(f"{i}.png", pixels[i], folder="all")
        save(f"{i}.png", pixels[i], folder="new")
        save(f"again/{i}.png", pixels[i] + np.eye(4, dtype=np.uint16), folder="new")
    save("other.png", pixels[24], folder="new")
    unseen = revgen.read_images("all").splits.count("val")
    revgen.train("all", widths=[4], max_steps=1, previews=0, out="run")
    scores = evaluate("model=run", "data.path=new", "split=all", "features=none")
    assert scores["bits_per_dim"]["images"] == 2 * unseen + 1
    assert scores["channels"]["samples"]["mean"][0] == pytest.approx(1500, abs=100)


def test_a_config_without_its_data_is_damaged(run):
    Path("run/config.yaml").write_text("seed: 0")
    with pytest.raises(SystemExit, match=r"config\.yaml is damaged"):
        evaluate(run)


def test_a_run_on_tiles_resumes_and_is_scored_on_its_held_out_tiles():
    for i in range(40):
        save(f"{i}.png", noise(i, (4, 6)))
    options = {"size": 2, "fit": "tiles", "widths": [4], "batch_size": 4, "previews": 0}
    revgen.train("pics", max_steps=1, out="tiled", **options)
    revgen.train(resume="tiled", max_steps=2)
    scores = evaluate("model=tiled", "features=none")
    assert scores["data"]["is_the_runs_own"]
    assert scores["bits_per_dim"]["images"] + scores["memorisation"]["train"] == 40 * 6
