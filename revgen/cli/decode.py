"""Turn codes back into the images that were encoded.

Usage: revgen decode codes=PATH [key=value ...]

  codes=PATH          the folder or the file that `revgen encode` wrote
  model=RUN           by default the copy beside the codes
  device=cpu          or cuda; by default a GPU, if there is one
  batch_size=100      by default it follows the device and the size
  out=FOLDER          new or empty; by default a new folder under samples/

Examples:
  revgen decode codes=holiday
"""

from typing import Any

from revgen.cli import shared
from revgen.storage.output import unused_folder


def run(config: dict[str, Any]) -> None:
    """Write `images/`, `grid.png` and `samples.json`, which has each image's first name."""
    folder = unused_folder(config["out"], "samples")
    given = shared.required(config["codes"], "codes=PATH", "what `revgen encode` printed")

    from revgen.images import codebook

    codes = codebook.read(path := codebook.find(given))
    source, copy = config["model"]["path"], path.with_name("model")
    # A run may have trained further since, but the copy still has the weights of that time.
    if source is None or (copy.is_dir() and codes.run and codes.run == shared.run_id(source)):
        source = copy
    model = shared.image_model(config | {"model": config["model"] | {"path": source}})
    images = codes.decode(model, config["batch_size"])
    shared.write_pictures(folder, model, images, {"files": codes.files}, "grid.png")
