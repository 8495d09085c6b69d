"""Draw images from a trained model.

Usage: revgen sample model=RUN [key=value ...]

  model=FOLDER        a run's folder, or the model/ inside it
  n=64                how many images
  seed=0  first=0     image i of a seed is always the same image; these are first, first+1, ...
  steps=4             network passes; training covers 2 to 16
  guidance=1.5        1 is the calibrated model; more is cleaner and less varied
  exact=false         true runs the unmodified chain down to the image
  device=cpu          or cuda; by default a GPU, if there is one
  precision=float32   or bfloat16
  batch_size=100      by default it follows the device and the size
  out=FOLDER          new or empty; by default a new folder under samples/

Examples:
  revgen sample model=runs/photos
  revgen sample model=runs/photos n=10000 steps=8 seed=1 out=many
"""

import dataclasses
import json
from typing import Any

import revgen
from revgen.errors import RevgenError
from revgen.output import unused_folder, whole_file

TEXT_KEYS = ("model.path", "out")


def run(config: dict[str, Any]) -> None:
    """Write `images/`, `grid.png` and `samples.json`, a batch at a time."""
    if (source := config["model"]["path"]) is None:
        raise RevgenError(
            "Which model? Add model=RUN, with the folder that `revgen train` printed."
        )

    import torch
    from tqdm import tqdm

    from revgen.evaluation.pictures import grid, grid_capacity, picture
    from revgen.learned.model import Sampling

    sampling = Sampling(
        **{field.name: config[field.name] for field in dataclasses.fields(Sampling)}
    )
    settings = {key: config[key] for key in ("n", "seed", "first")} | dataclasses.asdict(sampling)
    model = revgen.load(source, config["device"])
    if not isinstance(model, revgen.ImageModel):
        raise RevgenError(
            f"{source} reverses systems on vectors, and draws no images. In Python, use "
            "revgen.load(RUN).chain(systems)."
        )
    batches = model.batches(batch_size=config["batch_size"], **settings)
    folder = unused_folder(config["out"], "samples")
    (folder / "images").mkdir(parents=True)

    shown: list[torch.Tensor] = []
    images = (image for batch in batches for image in batch)
    progress = tqdm(images, total=config["n"], unit="image", delay=1, mininterval=1)
    for index, image in enumerate(progress, config["first"]):
        picture(image).save(folder / "images" / f"{index:06d}.png")
        if len(shown) < grid_capacity(model.shape):
            shown.append(image)
    grid(torch.stack(shown)).save(folder / "grid.png")

    record = {"revgen": revgen.__version__, "model": source, "device": str(model.device)}
    with whole_file(folder / "samples.json") as path:
        path.write_text(json.dumps(record | settings, indent=2) + "\n", encoding="utf-8")
    print(f"Wrote {config['n']:,} images to {folder / 'images'}\nGrid: {folder / 'grid.png'}")
