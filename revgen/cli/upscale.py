"""Enlarge pictures of any size, with new detail. Reduced again, each result is its input.

Usage: revgen upscale model=RUN images=PATH [key=value ...]

  images=PATH         an image file or a folder, taken at its own size
  factor=4            2, 4 or 8; by default the one that gives the model's size
  given=PATH          their inputs, for a model of pairs
  n=1                 draws for each image; with more, their mean and spread are written too
  guidance=1.5        1 is the unguided model; more is sharper
  exact=false         true runs the unmodified chain, whose spread is calibrated
  label=NAME          a class, or a list with one for each image; by default none
  class_guidance=0    more pushes the new pixels towards that class
  steps=4  seed=0     network passes, and which draws
  device=cpu          or cuda; by default a GPU, if there is one
  precision=float32   or bfloat16
  batch_size=100      tiles at a time; by default it follows the device and the size
  out=FOLDER          new or empty; by default a new folder under samples/

Examples:
  revgen upscale model=runs/photos images=small.png factor=4
"""

from typing import Any

from revgen.cli import draws, shared
from revgen.storage.output import unused_folder


def run(config: dict[str, Any]) -> None:
    """Write the draws for each image."""
    images = shared.required(config["images"], "images=PATH", "an image file or a folder of them")
    folder, model = unused_folder(config["out"], "samples"), shared.image_model(config)

    from revgen.data.full_size import each_image
    from revgen.evaluation.display import visible
    from revgen.restoration import upscale

    def cases() -> Any:
        return (case[:2] for case in each_image(images, model))

    def show(image: Any) -> Any:
        return visible(image[None], model.values)

    draws.write(config, folder, model, cases, upscale, show, factor=config["factor"])
