"""Draw images from a trained model.

Usage: revgen sample model=RUN [key=value ...]

  model=FOLDER        a run's folder, or the model/ inside it
  n=64                how many images
  seed=0  first=0     image i of a seed is always the same image; these are first, first+1, ...
  shard=0/8           draw only this part of them; parts and ranges may share one out
  label=NAME          a class; by default images come from all
  class_guidance=0    more, such as 1, pushes images towards that class, at twice the time
  steps=4             network passes; training covers 2 to 16
  guidance=1.5        1 is the calibrated model; more is cleaner and less varied
  exact=false         true runs the unmodified chain down to the image
  strip=false         true adds chain.png, the way from noise to the first eight images
  device=cpu          or cuda; by default a GPU, if there is one
  precision=float32   or bfloat16
  batch_size=100      by default it follows the device and the size
  out=FOLDER          new or empty; by default a new folder under samples/

Examples:
  revgen sample model=runs/photos
  revgen sample model=runs/photos n=10000 steps=8 seed=1 out=many
"""

import dataclasses
import itertools
import re
from typing import Any

import revgen
from revgen.cli import ranges, shared
from revgen.errors import RevgenError, check_choice, check_integer
from revgen.storage.runs import public_name


def run(config: dict[str, Any]) -> None:
    """Write `images/`, `grid.png` and `samples.json`, a batch at a time."""
    indices, folder = _indices(config), ranges.choose(config["out"])
    ranges.check_room(folder, indices)
    check_choice("strip", config["strip"], (True, False))
    model, source = shared.image_model(config), public_name(config["model"]["path"])

    from tqdm import tqdm

    from revgen.core.threads import in_thread
    from revgen.evaluation.pictures import grid, grid_capacity, picture, write_png
    from revgen.images.sampling import Sampling

    keys = [field.name for field in dataclasses.fields(Sampling)]
    settings = dataclasses.asdict(Sampling(**{key: config[key] for key in keys}))
    settings["seed"] = config["seed"]
    batches = model.batches(
        len(indices), first=indices.start, batch_size=config["batch_size"], **settings
    )
    origin = {"revgen": revgen.__version__, "model": source, "device": str(model.device)}

    def write(numbered: tuple[int, Any]) -> Any:
        first, batch = numbered
        for index, image in enumerate(images := batch.numpy(), first):
            if not (path := folder / "images" / f"{index:06d}.png").exists():
                write_png(path, picture(image))
        return images

    with ranges.adding(folder, indices, settings | {"weights": model.digest()}, origin):
        shown: list[Any] = []
        with tqdm(total=len(indices), unit="image", delay=1, mininterval=1) as progress:
            firsts = itertools.count(indices.start, config["batch_size"] or model.batch_size)
            for images in in_thread(write, zip(firsts, batches, strict=False)):
                shown += list(images[: grid_capacity(model.shape) - len(shown)])
                progress.update(len(images))
        with ranges.locked(folder):
            if not (folder / "grid.png").exists():
                write_png(folder / "grid.png", grid(shown))
            if config["strip"] and not (folder / "chain.png").exists():
                states = model.states(min(8, len(indices)), first=indices.start, **settings)
                write_png(folder / "chain.png", grid(states.flatten(0, 1), states.shape[1]))
    print(f"Wrote {len(indices):,} images to {folder / 'images'}\nGrid: {folder / 'grid.png'}")


def _indices(config: dict[str, Any]) -> range:
    n, first, shard = config["n"], config["first"], config["shard"]
    check_integer("n", n, 1, 2**62)
    check_integer("first", first, 0, 2**62)
    found = re.fullmatch(r"(\d+)/(\d+)", "0/1" if shard is None else str(shard))
    part, parts = map(int, found.groups()) if found else (0, 0)
    if not part < parts <= n:
        raise RevgenError(
            f"shard={shard} is not possible. Give I/N, such as 0/8, with I below N and N at most n."
        )
    return range(first + n * part // parts, first + n * (part + 1) // parts)
