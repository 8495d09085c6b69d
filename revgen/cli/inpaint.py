"""Fill in holes in pictures of any size, or extend them. All other pixels stay as they are.

Usage: revgen inpaint model=RUN images=PATH [key=value ...]

  images=PATH         an image file or a folder, taken at its own size
  mask=PATH           white where to draw: one file for all, or a folder with each image's name;
                      by default, the images' clear pixels
  extend=0            pixels to draw beyond each edge, or [top,bottom,left,right]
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
  revgen inpaint model=runs/photos images=scratched.jpg mask=scratches.png n=8
"""

import functools
from typing import Any

import numpy as np

from revgen.cli import draws, shared
from revgen.errors import RevgenError
from revgen.storage.output import unused_folder


def run(config: dict[str, Any]) -> None:
    """Write the draws for each image."""
    images = shared.required(config["images"], "images=PATH", "an image file or a folder of them")
    folder, model = unused_folder(config["out"], "samples"), shared.image_model(config)

    from revgen import restoration
    from revgen.evaluation.display import visible, with_grey_holes

    top, bottom, left, right = edges = restoration.edges_of(config["extend"])
    shares = [mask.mean() for *_, mask in restoration.with_holes(model, images, config["mask"])]
    if not any([*shares, *edges]):
        raise RevgenError(restoration.NOTHING_TO_DRAW)
    without = f" {shares.count(0):,} of the images have none." * (0 in shares and any(shares))
    print(f"The holes are {np.mean(shares):.1%} of the pixels.{without}")

    def show(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
        margins = (0, 0), (0, 0), (top, bottom), (left, right)
        image, mask = np.pad(image[None], margins), np.pad(mask, margins[2:], constant_values=True)
        return visible(with_grey_holes(image, mask, model.values), model.values)

    cases = functools.partial(restoration.with_holes, model, images, config["mask"])
    draws.write(config, folder, model, cases, restoration.inpaint, show, extend=config["extend"])
