"""Draw variations of images, which keep their coarse steps.

Usage: revgen vary model=RUN images=PATH [key=value ...]

  images=PATH         an image file or a folder, prepared as in training
  given=PATH          their inputs, for a model of pairs
  strength=0.5        from 0, which returns the image, to 1, which forgets it
  n=8                 variations of each image
  guidance=1.5        in the steps that are redrawn
  label=NAME          a class, or a list with one for each image; by default none
  class_guidance=0    more pushes the redrawn steps towards that class
  steps=4  seed=0     of the forward path
  device=cpu          or cuda; by default a GPU, if there is one
  out=FOLDER          new or empty; by default a new folder under samples/

Examples:
  revgen vary model=runs/photos images=cat.jpg strength=0.6
"""

from typing import Any

from revgen.cli import shared
from revgen.errors import check_integer
from revgen.storage.output import unused_folder


def run(config: dict[str, Any]) -> None:
    """Write `images/`, `samples.json` and `grid.png`, which has a row for each given image."""
    check_integer("n", config["n"], 1, 1024)
    folder, model = unused_folder(config["out"], "samples"), shared.image_model(config)

    from revgen.images.editing import vary

    images, files = shared.read_pictures(config["images"], model)
    keys = "strength", "seed", "steps", "guidance", "label", "class_guidance"
    settings = {key: config[key] for key in keys}
    given = shared.inputs_of(config, model, files)
    given = given.repeat(config["n"], 0) if model.given_space and given is not None else given
    label = shared.label_of(config, model)
    if isinstance(label, list) and len(label) > 1:
        label = [name for name in label for _ in range(config["n"])]
    varied = vary(model, images.repeat(config["n"], 0), given=given, **settings | {"label": label})
    record = settings | {"n": config["n"], "files": files}
    shared.write_pictures(folder, model, varied, record, "grid.png", config["n"])
