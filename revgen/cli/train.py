"""Train a model on images, or on one of the paper's systems.

Usage: revgen train [key=value ...]

  data=demo           or fashion_mnist, mnist, cifar10 (data.root=FOLDER uses a copy on disk)
  data.path=FOLDER    your own images: a folder, an archive, a .npy file or hf://OWNER/NAME
  data.given=FOLDER   their inputs, to train on pairs
  data.size=32        a side, or [height,width]; by default it follows the images
  data.channels=3     by default it follows the images; 1 or 3 lays transparent ones on white
  data.fit=crop       or pad, for images of other proportions; or tiles, to cut them up
  data.crop=32        train on random crops of this size, to repair or enlarge whole pictures
  data.split=folders  or content: whether folders such as test/ are held out, or are classes
  data.labels=true    learn the classes, if the data have any
  data.flip=false     mirror half of the images
  data.batch_size=64  of all devices together; by default it follows the devices and the size
  model.size=base     tiny, small, base, medium or large; by default it follows device, time, data
  model.repair=0.3    the share of images that teach it to inpaint and upscale; by default none
  model.autoencoder=stabilityai/sd-vae-ft-mse   train on its latents, for 256 pixels and more
  minutes=3           the time limit, over all resumes; or give trainer.max_steps=N
  resume=RUN          continue a run, or with a higher limit extend it; needs no other key
  init=MODEL          fine-tune a model
  trainer.devices=2   several GPUs
  trainer.KEY=VALUE   any argument of Lightning's Trainer
  logger=wandb        add Weights & Biases (logger.project, .entity, .name, .tags, .group)
  experiment=NAME     a preset; section8, nonlinear and moons learn a system's reversal
  seed=0
  out=FOLDER          new, empty, or this command's own unfinished run; by default under runs/

Examples:
  revgen train
  revgen train data.path=~/photos data.size=64 minutes=30
  revgen train resume=runs/photos minutes=60
  revgen train -m optimizer.lr=0.002,0.004 minutes=1

-m runs a job for each combination of the listed values, and ends with a table of them.
--cfg job prints every key, and --config-dir FOLDER adds your own configs.
"""

import sys
from typing import Any, cast
from unittest import mock

from revgen.cli.shared import own_network
from revgen.errors import RevgenError, check_choice
from revgen.training.settings import Settings, flatten

COMMAND_LINE = list(sys.argv)
"""As typed, before it is rewritten for Hydra."""


def run(config: dict[str, Any]) -> float:
    """Train, and return the held-out loss for a sweeper to minimise."""
    import hydra
    from hydra.core.hydra_config import HydraConfig
    from hydra.types import RunMode

    from revgen.training.folder import plan

    sweep = HydraConfig.get().mode == RunMode.MULTIRUN
    run = plan(settings := flatten(config), _given(settings), sweep)
    if sweep and run.settings.get("trainer.devices") not in (None, 1):
        raise RevgenError(
            "Under -m, the process of each device would start the whole sweep. Leave out "
            "trainer.devices, or start each job with a command of its own."
        )

    from revgen.core.devices import reuse_freed_memory
    from revgen.data.named import NAMES
    from revgen.systems.examples import EXAMPLES
    from revgen.training.fit import DataModule, fit
    from revgen.training.run import image_data, path_data

    reuse_freed_memory()
    data: DataModule
    if (name := run.settings.get("data.name")) is not None:
        check_choice("data.name", name, (*NAMES, *EXAMPLES))
    if name in EXAMPLES:
        keys = [key for key in run.given if key.startswith("data.")]
        if keys := [key for key in keys if key not in ("data.name", "data.batch_size")]:
            raise RevgenError(f"{keys[0]} is for images, and {name} is a system. Leave it out.")
        data = path_data(run, *EXAMPLES[name]())
    else:
        data = image_data(run)
    # Only what was typed is built or interpolated, and never what a run's folder holds.
    objects = hydra.utils.instantiate(config["trainer"], _convert_="all")
    network = own_network(config)
    # Lightning starts the other devices' processes from sys.argv, and adds to it if it sees Hydra.
    with (
        mock.patch.object(sys, "argv", COMMAND_LINE),
        mock.patch.object(HydraConfig, "initialized", return_value=False),
    ):
        return fit(run, data, objects, network).loss


def _given(settings: Settings) -> Settings:
    """The settings that were typed, or that a preset or a file moved from their defaults."""
    import hydra
    from omegaconf import OmegaConf

    from revgen.cli.config import typed_keys

    defaults = flatten(cast(dict[str, Any], OmegaConf.to_container(hydra.compose("train"))))
    typed = typed_keys()

    def is_given(key: str, value: Any) -> bool:
        if value is None:  # A typed null takes a saved trainer key back.
            return key in typed and key.startswith("trainer.")
        return value != defaults.get(key) or bool({key, key.partition(".")[0]} & typed)

    return {key: value for key, value in settings.items() if is_given(key, value)}
