"""Train a model on images, or on one of the paper's systems.

Usage: revgen train [key=value ...]

  data=demo           or fashion_mnist, mnist, cifar10 (data.root=FOLDER uses a copy on disk)
  data.path=FOLDER    your own images
  data.size=32        a side, or [height,width]; by default it follows the images
  data.channels=3     1 or 3; by default it follows the images
  minutes=3           the time limit; or give trainer.max_steps=N
  trainer.KEY=VALUE   any argument of Lightning's Trainer
  logger=wandb        add Weights & Biases (logger.project, .entity, .name, .tags, .group)
  experiment=NAME     a preset; section8, nonlinear and moons learn a system's reversal
  seed=0
  out=FOLDER          new or empty; by default a new folder under runs/

Examples:
  revgen train
  revgen train data.path=~/photos data.size=64 minutes=30
  revgen train -m optimizer.lr=0.002,0.004 minutes=1

--cfg job prints every key, and --config-dir FOLDER adds your own configs.
"""

from pathlib import Path
from typing import Any

from revgen.errors import RevgenError, check_choice

TEXT_KEYS = (
    *("out", "data.path", "data.root", "trainer.default_root_dir"),
    *("logger.project", "logger.entity", "logger.name", "logger.group"),
)


def run(config: dict[str, Any]) -> float:
    """Train, and return the held-out loss for a sweeper to minimise."""
    source = dict(config["data"])
    name, path = source.pop("name"), source.pop("path")
    if path is not None and name not in ("demo", None):
        raise RevgenError(f"data={name} and data.path name two sets of images. Give only one.")

    from hydra.utils import instantiate

    from revgen.data.named import NAMES
    from revgen.experiments.examples import EXAMPLES
    from revgen.training import run as training
    from revgen.training.datamodule import ImageDataModule
    from revgen.training.paths import PathDataModule

    data: ImageDataModule | PathDataModule
    if path is None:
        check_choice("data.name", name, (*NAMES, *EXAMPLES))
    if name in EXAMPLES:
        batch_size = source.pop("batch_size")
        if given := [key for key, value in source.items() if value is not None]:
            raise RevgenError(
                f"data.{given[0]} is for images, and {name} is a system. Leave it out."
            )
        data = PathDataModule(*EXAMPLES[name](), batch_size=batch_size, seed=config["seed"])
    else:
        images = name if path is None else Path(str(path))
        data = ImageDataModule(images, seed=config["seed"], **source)
    trainer = instantiate(config["trainer"], _convert_="all")  # builds any callback's `_target_`
    return training.run(data, {**config, "trainer": trainer}).loss
