"""Train a model on images, or on one of the paper's systems.

Usage: revgen train [key=value ...]

Without data= or data.path=, it trains on the demo images. experiment=NAME applies a preset; those
called section8, nonlinear and moons learn the reversal of a system.

Examples:
  revgen train
  revgen train data.path=~/photos data.size=64 minutes=30
  revgen train resume=runs/photos minutes=60
  revgen train trainer.devices=2 logger=wandb
  revgen train -m optimizer.lr=0.002,0.004 minutes=1

-m runs a job for each combination of the listed values, and ends with a table of them.
--cfg job prints the composed config, and --config-dir FOLDER adds your own configs.
"""

import dataclasses
from typing import Any

from revgen.cli.shared import instantiate, network_factory
from revgen.errors import RevgenError, check_choice
from revgen.settings import TrainSettings as Settings
from revgen.storage.runs import flatten


def run(settings: Settings) -> float:
    """Train, and return the held-out loss for a sweeper to minimise."""
    from revgen.cli.config import is_sweep
    from revgen.training.folder import plan

    run = plan(settings, _explicit_keys(settings), is_sweep())
    if is_sweep() and run.settings.trainer.get("devices") not in (None, 1):
        raise RevgenError(
            "Under -m, the process of each device would start the whole sweep. Leave out "
            "trainer.devices, or start each job with a command of its own."
        )

    from revgen.core.devices import reuse_freed_memory
    from revgen.data.named import NAMES
    from revgen.systems.examples import EXAMPLES
    from revgen.training.fit import fit
    from revgen.training.run import image_data, path_data

    reuse_freed_memory()
    if (name := run.settings.data.name) is not None:
        check_choice("data.name", name, (*NAMES, *EXAMPLES))
    data = path_data(run, *EXAMPLES[name]()) if name in EXAMPLES else image_data(run)
    # Objects are built from `settings`, and never from `run.settings`, which a folder may supply.
    objects = instantiate(settings.trainer)
    return fit(run, data, objects, network_factory(settings.model)).loss


def _explicit_keys(settings: Settings) -> set[str]:
    """The keys that were typed, or that a preset or a config file changed from their defaults."""
    import hydra
    from omegaconf import OmegaConf

    from revgen.cli.config import typed_keys

    composed: Any = OmegaConf.to_container(hydra.compose("train"))
    defaults, typed = flatten(composed), typed_keys()

    def is_explicit(key: str, value: Any) -> bool:
        if value is None:  # trainer.KEY=null removes that key from a resumed run.
            return key in typed and key.startswith("trainer.")
        return value != defaults.get(key) or bool({key, key.partition(".")[0]} & typed)

    return {key for key, x in flatten(dataclasses.asdict(settings)).items() if is_explicit(key, x)}
