"""Turn images into codes, from which `revgen decode` returns every pixel.

Usage: revgen encode model=RUN images=PATH [key=value ...]

  images=PATH         an image file or a folder, prepared as in training
  given=PATH          their inputs, for a model of pairs
  label=NAME          a class, or a list with one for each image; by default none
  steps=4  seed=0     of the forward path
  device=cpu          or cuda; by default a GPU, if there is one
  batch_size=100      by default it follows the device and the size
  out=FOLDER          new or empty; by default a new folder under codes/

Examples:
  revgen encode model=runs/photos images=~/holiday out=holiday
"""

from typing import Any

from revgen.cli import shared
from revgen.storage.output import unused_folder


def run(config: dict[str, Any]) -> None:
    """Write `codes.safetensors`, and a copy of the model."""
    folder, model = unused_folder(config["out"], "codes"), shared.image_model(config)

    import torch

    from revgen.images import codebook

    images, files = shared.read_pictures(config["images"], model)
    codebook.check_size(model, len(images), config["steps"])
    label, given = shared.label_of(config, model), shared.inputs_of(config, model, files)
    options = {key: config[key] for key in ("steps", "seed", "batch_size")}
    z = model.encode(images, label=label, given=given, **options)
    origin = (
        model.digest(),
        shared.run_id(config["model"]["path"]),
        codebook.checksum(model, images, z),
    )
    inputs = None if given is None else torch.from_numpy(given)
    codes = codebook.Codes(z, files, config["steps"], label, *origin, inputs)
    print(f"Wrote the codes of {len(z):,} images to {codebook.write(folder, codes, model)}")
