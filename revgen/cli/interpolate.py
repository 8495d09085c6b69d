"""Draw a strip that leads from each image to the next.

Usage: revgen interpolate model=RUN images=PATH [key=value ...]

  images=PATH         a folder, taken in the order of its names, or the first image file
  to=PATH             the last image, or a folder of further ones
  n=8                 frames from one image to the next, both included
  label=NAME          a class; by default none
  steps=4  seed=0     of the forward path
  device=cpu          or cuda; by default a GPU, if there is one
  out=FOLDER          new or empty; by default a new folder under samples/

Examples:
  revgen interpolate model=runs/photos images=cat.jpg to=dog.jpg
"""

from typing import Any

from revgen.cli import shared
from revgen.storage.output import unused_folder


def run(config: dict[str, Any]) -> None:
    """Write `images/`, `strip.png` and `samples.json`."""
    folder, model = unused_folder(config["out"], "samples"), shared.image_model(config)

    import numpy as np

    from revgen.images.editing import interpolate

    images, files = shared.read_pictures(config["images"], model)
    if config["to"] is not None:
        more, names = shared.read_pictures(config["to"], model)
        images, files = np.concatenate([images, more]), files + names
    settings = {key: config[key] for key in ("n", "seed", "steps", "label")}
    frames = interpolate(model, images, **settings)
    shared.write_pictures(
        folder, model, frames, settings | {"files": files}, "strip.png", len(frames)
    )
