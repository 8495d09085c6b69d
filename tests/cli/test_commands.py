import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import revgen
from revgen.cli import main
from tests.models import random_images
from tests.training.runs import column, config

pytest.importorskip("hydra")
SMOKE = ["train", "experiment=smoke", "data.size=4", "trainer.max_steps=2", "previews=0"]
AWKWARD = ["café (1), [a]=b #&'", "2024_01", "null", "${oc.env:HOME}", "a\\${b}\\", 'say "hi"']


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


def interrupt(*_):
    signal.raise_signal(signal.SIGINT)


def test_a_run_prints_a_command_that_samples_from_it(capsys):
    main([*SMOKE, "out=my run, (1)"])
    _, *command = shlex.split(capsys.readouterr().out.split("Draw more:")[1])
    main([*command, "n=3", "first=5", "seed=2", "steps=3", "out=drawn"])

    files = sorted(Path("drawn/images").iterdir())
    assert [file.name for file in files] == ["000005.png", "000006.png", "000007.png"]
    expected = revgen.load("my run, (1)").sample(3, first=5, seed=2, steps=3)
    assert np.array_equal([np.asarray(Image.open(file)) for file in files], expected[:, 0])
    record = json.loads(Path("drawn/samples.json").read_text())
    assert record.items() >= {"seed": 2, "first": 5, "steps": 3, "precision": "float32"}.items()
    assert Path("drawn/grid.png").is_file()
    assert sorted(path.name for path in Path().iterdir()) == ["drawn", "my run, (1)"]


@pytest.mark.parametrize("name", AWKWARD)
def test_paths_are_taken_literally(name, saved_model):
    saved_model.rename(name)
    main(["sample", f"model={name}", "n=1", "exact=true", f"out=~/{name}"])
    assert (Path.home() / name / "grid.png").is_file()


def test_the_printed_command_resumes_and_builds_nothing_from_the_folder(capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(revgen.ReversalModule, "on_train_batch_start", interrupt)
        with pytest.raises(SystemExit):
            main([*SMOKE, "previews=5", "optimizer.lr=0.001", "out=my run, (1)"])
    _, *command = shlex.split(capsys.readouterr().out.split("Resume:")[1])
    saved = config("my run, (1)")
    saved["trainer"]["callbacks"] = [{"_target_": "os.mkdir", "path": "ran"}]
    saved["trainer"]["default_root_dir"] = "${oc.env:NOT_SET}"
    Path("my run, (1)/config.yaml").write_text(yaml.safe_dump(saved))

    main([*command, "optimizer.lr=0.006"])
    assert "trainer.callbacks, which is code" in capsys.readouterr().out
    assert not Path("ran").exists()
    assert config("my run, (1)") == saved | {"optimizer": saved["optimizer"] | {"lr": 0.006}}
    assert list(column("my run, (1)", "val/loss")) == [0, 1]


def test_a_systems_run_is_extended_from_its_folder_alone():
    main(["train", "experiment=moons", "trainer.max_steps=2", "previews=0", "out=run"])
    main(["train", "resume=run", "trainer.max_steps=4"])
    assert list(column("run", "val/loss")) == [1, 3]


def test_looking_at_data_needs_no_torch():
    done = python("-X", "importtime", "-m", "revgen", "data", "out=report", check=True)
    assert Path("report/grid.png").is_file()
    assert "torch" not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_a_finished_run_is_refused_before_torch_is_imported():
    Path("run").mkdir()
    Path("run/run.json").write_text(json.dumps({"command": {}, "finished": True}))
    done = python("-X", "importtime", "-m", "revgen", "train", "out=run")
    assert done.returncode == 1
    assert "a finished run" in done.stderr
    assert "torch" not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_a_folder_of_colour_images_trains():
    Path("été, 2024").mkdir()
    for i, pixels in enumerate(random_images(3, (5, 7, 3))):
        Image.fromarray(pixels).save(f"été, 2024/{i}.png")
    main(["train", "experiment=smoke", "trainer.max_steps=1", "data.path=été, 2024", "out=run"])
    assert revgen.load("run").shape == (3, 5, 7)


def test_the_command_and_python_have_the_same_defaults():
    main(["train", "data.size=4", "trainer=cpu", "+trainer.max_steps=2", "previews=0", "out=a"])
    expected = revgen.train(size=4, accelerator="cpu", max_steps=2, previews=0).state_dict()
    assert all(torch.equal(w, expected[k]) for k, w in revgen.load("a", "cpu").state_dict().items())


def test_any_trainer_argument_and_your_own_configs_work():
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/short.yaml").write_text(
        "data: {size: 4}\nmodel: {widths: [8]}\npreviews: 0\ntrainer:\n  max_epochs: 2\n"
        "  callbacks: [{_target_: lightning.pytorch.callbacks.ModelCheckpoint, dirpath: kept}]\n"
    )
    main(
        [
            "train",
            "--config-dir",
            "mine",
            "experiment=short",
            "trainer.limit_train_batches=3",
            "out=run",
        ]
    )
    assert [path.name for path in Path("kept").iterdir()] == ["epoch=1-step=6.ckpt"]


@pytest.mark.parametrize("group", ["data", "model", "optimizer", "trainer", "logger", "experiment"])
def test_every_shipped_config_composes(group, pytestconfig, capsys):
    options = list((pytestconfig.rootpath / "configs" / group).glob("*.yaml"))
    assert options
    for option in options:
        main(["train", f"{group}={option.stem}", "seed=7", "--cfg", "job"])
        assert yaml.safe_load(capsys.readouterr().out)["seed"] == 7
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Choose from: train, sample"),
        ("train minuts=1", "Did you mean minutes?"),
        ("train +minuts=1", "Did you mean minutes?"),
        ("train data.szie=8", "Did you mean data.size?"),
        ("train +data.szie=8", "Did you mean data.size?"),
        ("train lr=0.1", "Did you mean optimizer.lr?"),
        ("train trainer.max_step=1", "Did you mean trainer.max_steps?"),
        ("train data=photos", "use data.path="),
        ("train data=./my/photos", "use data.path="),
        ("train data=~/photos", "use data.path="),
        ("train photos", "Write key=value"),
        ("train logger.project=x", "Add logger=wandb"),
        ("train minutes=-1", "minutes=-1 is not possible"),
        ("train minutes=1:30", "minutes=90 or minutes=1.5"),
        ("train out=caf\udce9", "not UTF-8"),
        ("train -m trainer.devices=2", "would start the whole sweep"),
        ("sample -m model=saved,", "is empty"),
        ("sample -m model=saved step=1,2", "Did you mean steps?"),
        ("sample model=saved n=1000000000000", "Lower n"),
        ("train minutes=soon", "minutes='soon' is not possible"),
        ("train trainer.max_steps=0", "max_steps=0 is not possible"),
        ("train seed=-1", "seed=-1 is not possible"),
        ("train data.size=5000", "from 1 to 1024"),
        ("train data.channels=0", "from 1 to 256"),
        ("train model.widths=32", "Give a list"),
        ("train optimizer.lr=0", "optimizer.lr=0 is not possible"),
        ("train trainer.precision=8", "Lightning refused"),
        ("train trainer.precision=bf16-true", "Use bf16-mixed"),
        ("train trainer.accelerator=mps", "Choose cpu or cuda"),
        ("train trainer=cpu trainer.devices=2 trainer.strategy=ddp_spawn", "trainer.strategy=ddp"),
        ("train trainer=cpu trainer.devices=2 data.batch_size=1", "shared by 2 devices"),
        ("train resume=saved", "use init="),
        ("train init=saved", "on which images"),
        ("train data.path=~photos", "no folder"),
        ("sample model=~draft", "no model at"),
        ("train data=demo init=nowhere", "no model at"),
        ("train data=demo init=saved model.widths=[4]", "has model.widths=[8, 12]"),
        ("train init=saved experiment=moons", "image model on images"),
        ("train experiment=moons data.flip=true", "data.flip is for images"),
        ("train save_minutes=0", "save_minutes=0 is not possible"),
        ("train data.path=nowhere", "nowhere"),
        ("train data.path=", "is empty"),
        ("train data=mnist data.path=saved", "Give only one"),
        ("train data.root=saved", "Add data=fashion_mnist"),
        ("train data=mnist data.root=saved", "no copy of mnist"),
        ("train out=saved", "not empty"),
        ("train out=saved/model.json/run", "is a file"),
        ("sample", "Add model=RUN"),
        ("sample model=nowhere", "no model at nowhere"),
        ("sample model=saved step=2", "Did you mean steps?"),
        ("sample model=saved n=-3", "n=-3 is not possible"),
        (f"sample model=saved n={2**64}", "is not possible"),
        ("sample model=saved device=tpu", "Choose cpu or cuda"),
        ("sample model=saved out=saved", "not empty"),
    ],
)
def test_a_mistake_gets_a_short_message_and_writes_nothing(arguments, message, saved_model):
    before = sorted(Path().rglob("*"))
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    assert message in stop.value.code
    assert len(stop.value.code) < 300
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        ("train --help", {"torch", "hydra"}),
        ("sample --help", {"torch", "hydra"}),
        ("sample model=saved n=1", {"lightning", "matplotlib", "wandb", "torchvision"}),
    ],
)
def test_root_scripts_run_and_import_only_what_they_need(
    arguments, unwanted, saved_model, pytestconfig
):
    name, *rest = arguments.split()
    done = python("-X", "importtime", pytestconfig.rootpath / f"{name}.py", *rest, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "revgen.cli" in imported
    assert not imported & unwanted
    assert ("Examples:" if "--help" in rest else "Wrote 1") in done.stdout


def test_wandb_without_a_key_records_offline_and_never_prompts():
    from wandb.proto.wandb_internal_pb2 import Record

    environment = {k: v for k, v in os.environ.items() if not k.startswith("WANDB_")}
    environment["WANDB_BASE_URL"] = "http://127.0.0.1:9"
    names = ["project=shoes", "entity=team", "name=007", "tags=[a,1]", "group=été, 2024"]
    arguments = [
        *SMOKE,
        "previews=1",
        "logger=wandb",
        *(f"logger.{name}" for name in names),
        "out=run",
    ]
    done = python("-m", "revgen", *arguments, env=environment, stdin=subprocess.DEVNULL, check=True)
    assert "recorded offline" in done.stdout

    (log,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    data, at, records = log.read_bytes(), 7, []
    while at < min(len(data), 2**15) and data[at + 6] == 1:  # whole records of the first block
        length = int.from_bytes(data[at + 4 : at + 6], "little")
        records.append(Record.FromString(data[at + 7 : at + 7 + length]))
        at += 7 + length
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, run.entity, run.display_name) == ("shoes", "team", "007")
    assert run.run_id == json.loads(Path("run/run.json").read_text())["id"]
    assert (list(run.tags), run.run_group) == (["a", "1"], "été, 2024")
    keys = {(item.nested_key or [item.key])[0] for r in records for item in r.history.item}
    assert keys >= {"train/loss", "val/loss", "samples"}
    assert not any(record.HasField("output_raw") for record in records)
    assert Path("run/metrics.csv").is_file()
    assert list(Path("run/tensorboard").glob("events.*"))


def test_a_path_replaces_the_set_of_a_preset_but_not_a_typed_one():
    np.save("own.npy", random_images(4, (1, 2, 2)))
    arguments = ["train", "experiment=likelihood", "data.path=own.npy", "trainer.max_steps=1"]
    with pytest.raises(SystemExit, match="two sets"):
        main([*arguments, "data=demo"])
    main([*arguments, "model.widths=[4]", "previews=0", "out=run"])
    assert revgen.load("run").shape == (1, 2, 2)
