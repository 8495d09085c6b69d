"""Turn images into latent codes, from which `revgen decode` recovers every pixel.

Usage: revgen encode model=RUN images=PATH [key=value ...]

Examples:
  revgen encode model=runs/photos images=~/holiday out=holiday
"""

import dataclasses

from revgen.cli import shared
from revgen.settings import StepSettings


@dataclasses.dataclass
class Settings(shared.ImageSettings, shared.ConditionSettings, StepSettings, shared.BatchSettings):
    PARENT = "codes"


def run(settings: Settings) -> None:
    """Write `codes.safetensors`, and a copy of the model."""
    folder, model = settings.folder(), settings.load_model()

    import torch

    from revgen.images import codebook

    images, files = shared.read_pictures(settings.images, model)
    codebook.check_size(model, len(images), settings.steps)
    label, given = settings.labels(model), settings.paired_inputs(model, files)
    options = {key: getattr(settings, key) for key in ("steps", "seed", "batch_size")}
    z = model.encode(images, label=label, given=given, **options)
    origin = model.digest(), shared.run_id(settings.model.path), codebook.checksum(model, images, z)
    inputs = None if given is None else torch.from_numpy(given)
    codes = codebook.Codes(z, files, settings.steps, label, *origin, inputs)
    print(f"Wrote the codes of {len(z):,} images to {codebook.write(folder, codes, model)}")
