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

from typing import Any

from revgen.cli import draws, shared


def run(config: dict[str, Any]) -> None:
    """Write the draws for each image."""
    images = shared.required(config["images"], "images=PATH", "an image file or a folder of them")

    def cases(model: Any) -> Any:
        from revgen.restoration import with_holes

        return with_holes(model, images, config["mask"])

    draws.write(config, cases, "inpaint", extend=config["extend"])
