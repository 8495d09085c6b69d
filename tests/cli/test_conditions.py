"""The commands for holes, small images, pairs and transparent pictures."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import revgen
from revgen.cli import main
from revgen.data import decoding
from revgen.evaluation.tasks import coverage
from tests.data.folders import noise, save
from tests.models import random_model

TINY = ["model.widths=[8]", "trainer.max_steps=2", "data.batch_size=8"]


def images_in(folder):
    return [revgen.read_images(path).images[0] for path in sorted(Path(folder).iterdir())]


def test_inpaint_takes_each_picture_at_its_own_size_with_the_mask_of_its_name():
    random_model((3, 4, 4), repair=0.5).save("saved")
    pictures = {"a.png": noise(0, (7, 9, 3)), "sub/b.bmp": noise(1, (4, 4, 3))}
    holes = {name: noise(2, x.shape[:2]) > 128 for name, x in pictures.items()}
    for name, pixels in pictures.items():
        save(name, pixels)
        save(Path(name).with_suffix(".png").as_posix(), holes[name], folder="masks")
    main(["inpaint", "model=saved", "images=pics", "mask=masks", "n=3", "steps=1", "out=filled"])
    drawn, means, spreads = (images_in(f"filled/{part}") for part in ("images", "mean", "spread"))
    assert json.loads(Path("filled/samples.json").read_bytes())["files"] == list(pictures)
    for i, (name, pixels) in enumerate(pictures.items()):
        draws, known = np.stack(drawn[3 * i : 3 * i + 3]), ~holes[name]
        assert (draws[..., known] == pixels[known].T).all()
        assert abs(means[i] - draws.mean(0)).max() <= 0.5
        between_pairs = (draws[[0, 2]].var(0, ddof=1) + draws[[1, 2]].var(0, ddof=1)) / 2
        np.testing.assert_allclose(spreads[i], np.sqrt(between_pairs), atol=1e-4)
        assert spreads[i][:, ~known].mean() > 1
    Path("masks/sub/b.png").unlink()
    with pytest.raises(SystemExit, match=r"sub/b\.bmp has no partner in masks"):
        main(["inpaint", "model=saved", "images=pics", "mask=masks", "steps=1", "out=again"])
    assert not Path("again").exists()


def test_the_spread_of_a_few_draws_is_that_of_many_independent_ones(trained_run, trained):
    image = trained.sample(1)
    for i in range(24):
        save(f"{i}.png", image[0, 0].numpy())
    save("hole.png", hole := noise(0, (12, 12)) > 64, folder="masks")
    keys = [f"model={trained_run}", "images=pics", "mask=masks/hole.png", "exact=true", "n=4"]
    main(["inpaint", *keys, "out=filled"])
    independent = trained.sample(800, known=image, mask=hole, exact=True).float().var(0)
    variance = np.square(images_in("filled/spread")).mean(0)
    assert variance.sum() == pytest.approx(float(independent.sum()), rel=0.06)
    record = json.loads(Path("filled/samples.json").read_bytes())
    assert (record["guidance"], record["weights"]) == (1, trained.digest())


def test_inpaint_decodes_each_file_once_and_warns_once_of_skipped_ones(monkeypatch, capsys):
    random_model((3, 4, 4)).save("saved")
    save("a.png")
    save("cut.png", b"")
    names, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda x, *a: names.append(x.name) or decode(x, *a))
    main(["inpaint", "model=saved", "images=pics", "extend=1", "steps=1", "out=wider"])
    assert names.count("a.png") == 1
    assert capsys.readouterr().out.count("cut.png") == 1
    assert len(images_in("wider/images")) == 1


def test_a_model_without_pairs_refuses_inputs(saved_model):
    with pytest.raises(SystemExit, match="not trained on pairs"):
        main(["sample", "model=saved", f"given={save('a.png')}"])


def test_upscale_writes_what_the_function_returns():
    random_model((3, 4, 4)).save("saved")
    main(["upscale", "model=saved", f"images={save('a.png')}", "factor=2", "steps=1", "out=large"])
    expected = revgen.upscale(revgen.load("saved"), "pics/a.png", 2, steps=1)
    assert np.array_equal(images_in("large/images"), expected)


def test_pairs_are_trained_on_crops_resumed_drawn_encoded_and_scored():
    for i in range(30):
        target = noise(i, (6, 6)).astype(np.uint16) * 10
        save(f"{i}.png", target, folder="clean")
        save(f"{i}.tif", np.float32(target + 0.2 * noise(99 + i, (6, 6))), folder="noisy")
    main(["train", "data.path=clean", "data.given=noisy", "data.crop=4", *TINY, "out=run"])
    main(["train", "resume=run", "trainer.max_steps=3"])
    main(["sample", "model=run", "given=noisy/0.tif", "n=2", "out=drawn"])
    (mean,) = images_in("drawn/mean")
    assert (mean.dtype, mean.shape) == (np.uint16, (1, 6, 6))
    assert abs(mean[0] - 10.0 * noise(0, (6, 6))).mean() < 100  # The data's spread is 740.
    main(["encode", "model=run", "images=clean/0.png", "given=noisy/0.tif", "steps=1", "out=codes"])
    main(["decode", "codes=codes", "out=same"])
    main(["evaluate", "model=run", "features=none", "steps=1", "out=report"])
    assert json.loads(Path("report/scores.json").read_bytes())["task"]["psnr_of_mean"] > 25
    with pytest.raises(SystemExit, match="trained on pairs"):
        main(["sample", "model=run"])


def scores_of_noise(task):
    """Untrained, a model is right for Gaussian noise, whose unknown values nothing predicts."""
    np.save("noise.npy", x := np.random.default_rng(0).normal(size=(200, 1, 4, 4)))
    revgen.ImageModel.for_images(x, [4], 1, repair=0.5).save("saved")
    keys = "data.path=noise.npy", "split=all", "features=none", "steps=1", "out=report"
    main(["evaluate", "model=saved", task, *keys])
    assert Path("report/task.png").exists()
    return json.loads(Path("report/scores.json").read_bytes())["task"]


def test_a_right_model_covers_nine_in_ten_and_has_the_psnr_of_its_noise():
    """The peak is four spreads, a block's mean tells a quarter, and eight draws add an eighth."""
    scores = scores_of_noise("factor=2")
    assert scores["coverage"] == pytest.approx(0.9, abs=0.03)
    assert scores["psnr_of_mean"] == pytest.approx(10 * np.log10(16 / (3 / 4) / (9 / 8)), abs=0.5)
    assert scores["psnr_of_one"] < scores["psnr_of_mean"] - 1


@pytest.mark.parametrize("mask", ["centre", "strokes"])
def test_only_the_hole_is_scored(mask):
    assert 8 < scores_of_noise(f"mask={mask}")["psnr_of_mean"] < 10 * np.log10(16)


def test_coverage_is_nine_in_ten_even_when_values_tie():
    truth, *draws = np.random.default_rng(0).integers(0, 3, (20, 20_000))
    assert coverage(draws, truth).mean() == pytest.approx(0.9, abs=0.005)


def test_sprites_give_rgba_files_and_labels_may_be_listed():
    for i in range(24):
        save(f"{'ab'[i % 2]}/{i}.png", noise(i, (4, 4, 4)))
    main(["train", "data.path=pics", *TINY, "model.repair=0.3", "out=run"])
    main(["sample", "model=run", "label=[b,a]", "n=2", "first=1", "out=drawn"])
    expected = revgen.load("run").sample(3, label=["b", "a"])[1:].permute(0, 2, 3, 1)
    found = [np.asarray(Image.open(f"drawn/images/{i:06d}.png")) for i in (1, 2)]
    assert found[0].shape == (4, 4, 4)
    assert abs(np.int16(found) - expected.numpy()).max() <= 1
