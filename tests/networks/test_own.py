"""A user's own network gets all that revgen's has, and no file can name code to run."""

import functools
import json
import shlex
from pathlib import Path

import pytest
import torch

import revgen
from revgen import RevgenError
from revgen.cli import main
from revgen.storage import files
from tests.models import random_images
from tests.networks.own import Gaussians, with_encoder
from tests.training.runs import same, stopped_run, train

IMAGES = random_images(100, (3, 3, 4))
OWN = {"data": IMAGES, "widths": None, "previews": 1, "max_steps": 4}


@pytest.mark.parametrize("network", [with_encoder, Gaussians])
def test_it_trains_resumes_saves_samples_and_codes(network):
    model = train(**OWN, network=network, out="whole")
    first = revgen.ImageModel.for_images(IMAGES, network=network).network.state_dict()
    own = [name for name in first if name.startswith(("encoder.layers.0.w", "log_snr"))]
    assert not model.network.state_dict()[own[0]].equal(first[own[0]])

    stopped_run(2, **OWN, network=network)
    with pytest.raises(RevgenError, match="network= in Python"):
        revgen.train(IMAGES, resume="run")
    assert same(revgen.train(IMAGES, resume="run", network=network), model)

    model.save("saved")
    loaded = revgen.load("saved", "cpu", network)
    assert loaded.sample(3).equal(model.sample(3))
    assert loaded.decode(model.encode(IMAGES[:3])).equal(torch.tensor(IMAGES[:3]))
    assert loaded.bits_per_dim(IMAGES[:3]).isfinite().all()


def test_fine_tuning_gives_its_class_embeddings_the_new_classes():
    train(**OWN, network=Gaussians)
    labelled = torch.utils.data.TensorDataset(torch.tensor(IMAGES), torch.arange(100) % 2)
    model = train(**OWN | {"data": labelled}, network=Gaussians, init="run", out="tuned")
    assert model.network.means.weight.shape == (2, 3)
    assert model.network.means.weight.all()


def test_the_commands_take_it_by_its_target(capsys):
    network = ["model.network._target_=tests.networks.own.with_encoder", "model.network.width=6"]
    main(["train", *network, "data.size=4", "trainer.max_steps=2", "previews=0", "out=run"])
    main(["train", *network, "resume=run", "trainer.max_steps=3"])
    _, *printed = shlex.split(capsys.readouterr().out.split("Draw more:")[-1])
    main([*printed, "n=2", "out=drawn"])
    with pytest.raises(RevgenError, match="do not fit the network"):
        revgen.train(resume="run", network=with_encoder, max_steps=4)
    revgen.train(resume="run", network=functools.partial(with_encoder, width=6), max_steps=4)
    main(["evaluate", "model=run", *network, "n=20", "features=none", "out=report"])
    main(["encode", "model=run", *network, "images=drawn/images", "out=codes"])
    main(["decode", "codes=codes", *network, "out=back"])
    assert json.loads(Path("report/scores.json").read_text())["weights"]
    back, drawn = (Path(folder, "images/000001.png").read_bytes() for folder in ("back", "drawn"))
    assert back == drawn
    with pytest.raises(SystemExit, match="do not fit the network"):
        main(["sample", "model=run", network[0]])
    for command in ["sample", "model=run"], ["train", "resume=run", "trainer.max_steps=5"]:
        with pytest.raises(SystemExit, match=r"own\.with_encoder.*model\.network\._target_="):
            main(command)


def test_a_file_that_names_code_does_not_run_it():
    Path("trap.py").write_text("open('ran', 'w')")
    model = revgen.ImageModel.for_images(IMAGES, network=Gaussians)
    network = {"name": "own", "made_by": "trap.run", "_target_": "trap.run"}
    files.write(Path("model"), model.describe() | {"network": network}, model.state_dict())
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(".")
        with pytest.raises(SystemExit, match="runs no code"):
            main(["sample", "model=model"])
    assert not Path("ran").exists()


class Reordered(Gaussians):
    def forward(self, inputs):
        index, p = next(super().forward(inputs))
        yield (..., slice(None), *index[2:]), p


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": torch.nn.Identity()}, "not an instance of Identity"),
        ({"network": Gaussians, "model_size": "base"}, "leave them out"),
        ({"network": Gaussians, "dropout": 0.1}, "takes no dropout"),
        ({"network": lambda spec: None}, "must return a torch.nn.Module"),
        ({"network": torch.nn.Identity}, "must be a generator"),
        ({"network": Reordered}, r"basis\.groups"),
        (
            {"network": functools.partial(revgen.Ladder, encoder=torch.nn.Bilinear(1, 1, 1))},
            "features=",
        ),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(RevgenError, match=message):
        train(**OWN | options)
    assert not Path("run").exists()


class Flat(Gaussians):
    def forward(self, inputs):
        index, p = next(super().forward(inputs))
        yield index, revgen.Prediction(p.mean, *(part[0] for part in p[1:4]))


class Counted(Gaussians):
    def __init__(self, spec):
        super().__init__(spec)
        self.table = torch.nn.Parameter(torch.zeros(spec.classes + 1))


def test_a_prediction_without_its_axis_of_components_is_refused():
    with pytest.raises(RevgenError, match="an axis of components"):
        train(**OWN, network=Flat)


def test_fine_tuning_that_could_not_be_loaded_is_refused_before_it_starts():
    revgen.ImageModel.for_images(IMAGES, network=Counted, classes=["a"]).save("first")
    with pytest.raises(RevgenError, match="ClassEmbedding"):
        train(**OWN, network=Counted, init="first")
    assert not Path("run").exists()


def test_layers_that_were_built_frozen_stay_so_in_fine_tuning():
    def network(spec):
        ladder = with_encoder(spec)
        ladder.encoder.shift.requires_grad_(False)
        return ladder

    first = train(**OWN, network=network, out="first").network.encoder
    second = train(**OWN, network=network, init="first").network.encoder
    assert second.shift.weight.equal(first.shift.weight)
    assert not second.layers[0].weight.equal(first.layers[0].weight)


def test_the_printed_command_samples_from_a_partial_function(capsys):
    train(**OWN, network=functools.partial(with_encoder, width=6))
    _, *printed = shlex.split(capsys.readouterr().out.split("Draw more:")[-1])
    main([*printed, "n=1", "out=drawn"])
    assert Path("drawn/grid.png").exists()


def test_a_module_that_cannot_be_imported_gets_a_cure(saved_model):
    with pytest.raises(SystemExit, match=r"No module named 'mine'.*PYTHONPATH=\."):
        main(["sample", f"model={saved_model}", "model.network._target_=mine.net"])
