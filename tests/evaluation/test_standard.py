"""The standard protocol, saved samples and the table of images, through `revgen evaluate`."""

import csv
import hashlib
import json
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import linalg, stats

import revgen
from revgen.cli import main
from revgen.evaluation import features, standard
from tests.models import random_images, random_model

SHAPE = (3, 6, 6)


def evaluate(*arguments, out="report"):
    main(["evaluate", *arguments, "device=cpu", f"out={out}"])
    return json.loads(Path(out, "scores.json").read_bytes())


def save(folder, images, names=None):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for i, image in enumerate(images):
        picture = Image.fromarray(image.transpose(1, 2, 0).squeeze())
        picture.save(Path(folder, names[i] if names else f"{i:03d}.png"))
    return images


def corner(images):
    return torch.as_tensor(images)[:, :, 0, :2].flatten(1) / 255


@pytest.fixture
def seen(monkeypatch):
    """Every network is replaced by two pixels of the image. This lists the batches they get."""
    sizes, classifier = [], torch.randn(5, 6)

    def forward(images):
        sizes.append(len(images))
        return corner(images)

    def load(name, _, device):
        logits = classifier if name == "inception" else None
        return features.FeatureNetwork(name, forward, 8, device, "weights", logits)

    monkeypatch.setattr(features, "load", load)
    return sizes


@pytest.fixture
def train():
    """A data set in `real`. One training image is a copy of a test image."""
    images = save("real/train", random_images(30, SHAPE))
    save("real/test", np.concatenate([images[:1], random_images(14, SHAPE, seed=1)]))
    return images


def test_fid_and_inception_score_are_those_of_torch_fidelitys_command(monkeypatch, capsys):
    """Inception has random weights. To save time, its input is small and most features are 0."""
    from torch_fidelity import FeatureExtractorInceptionV3, fidelity

    monkeypatch.setattr(FeatureExtractorInceptionV3, "INPUT_IMAGE_SIZE", 75)
    torch.save({}, "empty.pth")
    with monkeypatch.context() as patch:
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        network = FeatureExtractorInceptionV3("random", ["2048"], "empty.pth")
    for name, weight in (weights := network.state_dict()).items():
        if name.endswith("conv.weight"):
            torch.nn.init.kaiming_normal_(weight)
        if name.startswith("Mixed_7c") and name.endswith("bn.weight"):
            weight[4:] = 0
    weights["fc.weight"].normal_(std=3 / network(torch.tensor(random_images(1, SHAPE)))[0].norm())
    weights["fc.bias"].normal_(std=3)
    torch.save(weights, "random.pth")
    digest = hashlib.sha256(Path("random.pth").read_bytes()).hexdigest()
    monkeypatch.setattr(features, "INCEPTION_SHA256", digest)
    monkeypatch.setattr(standard, "SAMPLES", 20)
    save("drawn", random_images(20, SHAPE) // np.arange(1, 21, dtype=np.uint8)[:, None, None, None])
    save("real", random_images(10, SHAPE, seed=1))

    scores = evaluate("samples=drawn", "data.path=real", "protocol=standard", "features=random.pth")
    printed = capsys.readouterr().out
    command = "fidelity --input1 drawn --input2 real --fid --isc --json --silent --no-cache --cpu "
    monkeypatch.setattr(
        sys, "argv", f"{command}--feature-extractor-weights-path random.pth".split()
    )
    monkeypatch.setattr("torch_fidelity.utils.multiprocessing.cpu_count", lambda: 0)
    fidelity.main()
    expected = json.loads(capsys.readouterr().out)

    assert expected["inception_score_mean"] > 1.01
    assert scores["standard"]["scores"] == pytest.approx(
        {
            "fid": expected["frechet_inception_distance"],
            "inception_score": expected["inception_score_mean"],
            "inception_score_std": expected["inception_score_std"],
        },
        rel=1e-4,
    )
    assert list(scores["left_out"]) == ["dinov2_large"]
    assert "FID" in printed


def test_a_model_and_its_saved_samples_score_alike_against_the_whole_training_set(
    seen, train, monkeypatch
):
    monkeypatch.setattr(standard, "SAMPLES", 40)
    (model := random_model(SHAPE)).save("model")
    main(["sample", "model=model", "n=40", "device=cpu", "out=drawn"])
    common = "data.path=real", "protocol=standard", "batch_size=16"
    of_model = evaluate("model=model", *common)
    of_folder = evaluate("samples=drawn", *common, out="other")

    a, b = (corner(x).double().numpy() for x in (model.sample(40), train))
    p, q = np.cov(a.T), np.cov(b.T)
    expected = ((a.mean(0) - b.mean(0)) ** 2).sum() + np.trace(p + q - 2 * linalg.sqrtm(p @ q))
    found = of_model["standard"]["scores"]
    assert [found["fid"], found["fd_dinov2"]] == pytest.approx([expected] * 2, rel=1e-3)
    assert of_folder["standard"]["scores"] == pytest.approx(found, rel=1e-3)
    assert (of_folder["standard"]["samples"], of_folder["standard"]["reference"]) == (40, 30)
    assert of_model["bits_per_dim"] and not of_folder["bits_per_dim"]  # noqa: PT018


def test_the_quick_protocol_scores_a_model_and_its_saved_samples_alike(seen, train):
    (model := random_model(SHAPE)).save("model")
    np.save("drawn.npy", model.sample(12).numpy())
    of_model = evaluate("model=model", "data.path=real", "n=12")
    of_array = evaluate(f"samples={Path.cwd()}/drawn.npy", "data.path=real", out="other")
    for side in "model", "floor":
        assert of_array["quality"][side] == pytest.approx(of_model["quality"][side])
    assert of_array["channels"] == of_model["channels"]
    assert of_array["samples"] == "drawn.npy"


def test_saved_copies_are_flagged_and_grey_samples_are_compared_in_colour(train):
    save("copies", train[1:13] ^ 3)
    scores = evaluate("samples=copies", "data.path=real", "features=none")
    assert scores["memorisation"]["copies"] == 1
    assert "memorisation" in scores["warnings"]
    save("grey", train[:, :1])
    scores = evaluate("samples=grey", "data.path=real", "features=none", out="other")
    assert len(set(scores["channels"]["samples"]["mean"])) == 1
    assert len(set(scores["channels"]["data"]["mean"])) == 3


def test_another_number_of_samples_does_not_get_the_published_names(seen, train, capsys):
    scores = evaluate("samples=real/test", "data.path=real", "protocol=standard")
    assert scores["standard"]["samples"] == 15
    assert len(scores["standard"]["scores"]) == 4
    assert not {"fid", "inception_score", "fd_dinov2"} & scores["standard"]["scores"].keys()
    printed = capsys.readouterr().out
    assert not [name for name in ("FID", "Inception score", "FD-DINOv2") if name in printed]


def test_statistics_are_cached_by_pixels_network_and_weights_and_damage_is_noticed(tmp_path):
    passes, images = [], random_images(12, SHAPE)

    def passes_over(reference, name="a", sha256="1", cache="cache"):
        def forward(x):
            passes.append(len(x))
            return corner(x)

        passes.clear()
        network = features.FeatureNetwork(name, forward, 8, torch.device("cpu"), sha256)
        found = standard.score({"inception": network}, [torch.tensor(images)], 12, reference, cache)
        assert found["scores"]["frechet_inception"] == pytest.approx(0, abs=1e-6)
        return sum(passes) // 12 - 1

    assert [passes_over(images), passes_over(images)] == [1, 0]
    (path,) = Path("cache/statistics").glob("*.safetensors")
    changed = images.copy()
    changed[-1, -1, -1, -1] ^= 1
    assert passes_over(changed) == passes_over(images, "b") == passes_over(images, sha256="2") == 1
    content = path.read_bytes()
    for damaged in content[:50], content[:-100] + bytes([content[-100] ^ 64]) + content[-99:]:
        path.write_bytes(damaged)
        assert [passes_over(images), passes_over(images)] == [1, 0]
    assert passes_over(images, cache=path) == 1  # A cache that cannot be written stops nothing.


def test_no_batch_of_samples_is_kept():
    alive, counts = weakref.WeakValueDictionary(), []

    def batches():
        for seed in range(6):
            alive[seed] = batch = torch.tensor(random_images(10, SHAPE, seed))
            counts.append(len(alive))
            yield batch

    network = features.FeatureNetwork("a", corner, 8, torch.device("cpu"), "1", torch.eye(6))
    standard.score({"inception": network}, batches(), 60, random_images(10, SHAPE))
    assert counts == [1, 2, 2, 2, 2, 2]


def test_each_file_has_its_bits_and_calibration_and_its_name_stays_text():
    names = ["=1+1.png", "@a, b.png", "-2.png", "été.png", "007.png"]
    images = random_images(5, SHAPE)
    images[3] = 255
    save("photos", images, names)
    (model := random_model(SHAPE)).save("model")
    evaluate("model=model", "data.path=photos", "split=all", "features=none", "batch_size=2")
    with Path("report/images.csv").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))

    assert sorted(row["file"] for row in table) == sorted(f"./{name}" for name in names)
    assert table == sorted(table, key=lambda row: -float(row["kolmogorov"]))
    for row in table:  # The noise of an image depends on its place in the set.
        image = images[names.index(row["file"][2:])][None]
        traces = [model.trace(image, first=place) for place in range(5)]
        trace = min(traces, key=lambda x: abs(x.bits.sum() - float(row["bits_per_dim"])))
        z = trace.z.flatten().numpy()
        expected = [
            float(trace.bits.sum()),
            stats.kstest(z, "norm").statistic,
            (z**2).mean() ** 0.5,
        ]
        assert [float(x) for x in list(row.values())[1:]] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("samples=real", "Which real images"),
        ("samples=absent data.path=real", "no folder absent"),
        ("samples=real model=real", "Give only one"),
        ("samples=real data.path=real factor=2", "leave them out"),
        ("samples=real protocol=full", "Choose from: quick, standard"),
        ("samples=real protocol=standard label=a", "Leave out label"),
        ("samples=real protocol=standard features=dinov2", "always uses"),
        ("samples=real data.path=real protocol=standard n=5", "at least 10"),
        ("samples=deep.npy data.path=deep.npy protocol=standard", "defined for 8-bit"),
        ("samples=real data.path=real protocol=standard", "could not be downloaded"),
    ],
)
def test_a_mistake_gets_a_message_and_writes_nothing(train, arguments, message):
    np.save("deep.npy", train * np.uint16(200))
    with pytest.raises(SystemExit, match=message):
        main(["evaluate", *arguments.split()])
    assert not Path("reports").exists()


def test_the_slow_libraries_are_imported_only_when_used():
    code = "import sys, revgen.evaluation.command; print(*sys.modules)"
    root = Path(__file__).parents[2]
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).split()
    assert not {"torch_fidelity", "timm", "diffusers"} & set(modules)


def sweep(*arguments):
    main(["evaluate", "-m", *arguments, "device=cpu", "out=sweep"])
    with Path("sweep/sweep.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("protocol", ["quick", "standard"])
def test_a_sweep_ranks_saved_samples_of_one_count_by_their_distance(seen, train, protocol):
    images = random_images(14, SHAPE, seed=2)
    for name, each in ("dark", images // 2), ("right", images), ("few", train[1:11]):
        np.save(f"{name}.npy", each)
    rows = sweep("samples=dark.npy,right.npy,few.npy", "data.path=real", f"protocol={protocol}")
    assert [row["note"] for row in rows] == ["", "best", ""]
    scores = json.loads(Path("sweep/0/scores.json").read_bytes())
    if protocol == "quick":
        assert float(rows[0]["Frechet distance"]) == scores["quality"]["model"]["frechet"]
    else:
        assert (
            float(rows[0]["Frechet distance"]) == scores["standard"]["scores"]["frechet_inception"]
        )


def test_a_sweep_does_not_rank_the_bits_of_images_of_different_shapes(train):
    for name, shape in ("small", (3, 2, 2)), ("large", (3, 4, 4)):
        random_model(shape).save(name)
    rows = sweep("model=small,large", "data.path=real", "features=none", "n=4")
    assert len({float(row["bits per dimension"]) for row in rows}) == 2
    assert [row["note"] for row in rows] == ["", ""]


def test_a_report_on_samples_is_not_read_as_data(train):
    save("drawn", random_images(4, SHAPE, seed=2))
    evaluate("samples=drawn", "data.path=real", "features=none", out="real/report")
    assert Path("real/report/nearest.png").exists()
    assert len(revgen.read_images("real", labels=False).files) == 45
