"""Draw images from a trained model.

Usage: revgen sample model=RUN [key=value ...]

  model=FOLDER        a run's folder, or the model/ inside it
  n=64                how many images
  seed=0  first=0     image i of a seed is always the same image; these are first, first+1, ...
  shard=0/8           draw only this part of them; parts and ranges may share one out
  label=NAME          a class, or a list such as [cat,dog] that repeats; by default each image's
                      class is drawn by its frequency in the data
  given=PATH          for a model of pairs, the inputs; n is then the draws for each, by default 1
  class_guidance=0    more, such as 1, pushes images towards their class, at twice the time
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
import functools
import itertools
import re
from typing import Any

import revgen
from revgen.cli import draws, ranges, shared
from revgen.errors import RevgenError, check_choice, check_integer
from revgen.storage.output import unused_folder
from revgen.storage.runs import public_name


def run(config: dict[str, Any]) -> None:
    """Write `images/`, `grid.png` and `samples.json`, a batch at a time."""
    if config["given"] is not None:
        return _from_inputs(config)
    indices, folder = _indices(config), ranges.choose(config["out"])
    ranges.check_room(folder, indices)
    check_choice("strip", config["strip"], (True, False))
    model, source = shared.image_model(config), public_name(config["model"]["path"])

    from tqdm import tqdm

    from revgen.core.threads import in_thread
    from revgen.evaluation.display import grid, grid_capacity, suffix_of, write_image, write_png
    from revgen.images.sampling import Sampling

    keys = [field.name for field in dataclasses.fields(Sampling)]
    settings = dataclasses.asdict(Sampling(**{key: config[key] for key in keys}))
    settings |= {"label": (label := shared.label_of(config, model)), "seed": config["seed"]}
    options = settings | {"first": indices.start}
    if isinstance(label, list):  # Image i has label i of the repeated list, in any range.
        options["label"] = label[(turn := indices.start % len(label)) :] + label[:turn]
    batches = model.batches(len(indices), batch_size=config["batch_size"], **options)
    values, suffix = model.values, suffix_of(model.shape[0], model.values)
    origin = {"revgen": revgen.__version__, "model": source, "device": str(model.device)}

    def write(numbered: tuple[int, Any]) -> Any:
        first, batch = numbered
        for index, image in enumerate(images := batch.numpy(), first):
            if not (stem := folder / "images" / f"{index:06d}").with_suffix(suffix).exists():
                write_image(stem, image, values)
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
                write_png(folder / "grid.png", grid(shown, None, values))
            if config["strip"] and not (folder / "chain.png").exists():
                states = model.states(min(8, len(indices)), **options)
                write_png(folder / "chain.png", grid(states.flatten(0, 1), states.shape[1], values))
    print(f"Wrote {len(indices):,} images to {folder / 'images'}\nGrid: {folder / 'grid.png'}")


def _from_inputs(config: dict[str, Any]) -> None:
    for key, default in {"first": 0, "shard": None, "strip": False}.items():
        if config[key] != default:
            raise RevgenError(f"{key} is for images that are drawn from nothing. Leave it out.")

    folder, model = unused_folder(config["out"], "samples"), shared.image_model(config)

    from revgen.data.full_size import each_input
    from revgen.evaluation.display import visible
    from revgen.restoration import from_inputs

    if (space := model.given_space) is None:
        raise RevgenError("The model was not trained on pairs, with data.given. Leave out given.")
    cases = functools.partial(each_input, config["given"], model)
    keys = config | {"given": None, "n": 1 if config["n"] is None else config["n"]}
    draws.write(keys, folder, model, cases, from_inputs, lambda x: visible(x[None], space.values))


def _indices(config: dict[str, Any]) -> range:
    n, first, shard = 64 if config["n"] is None else config["n"], config["first"], config["shard"]
    check_integer("n", n, 1, 2**62)
    check_integer("first", first, 0, 2**62)
    found = re.fullmatch(r"(\d+)/(\d+)", "0/1" if shard is None else str(shard))
    part, parts = map(int, found.groups()) if found else (0, 0)
    if not part < parts <= n:
        raise RevgenError(
            f"shard={shard} is not possible. Give I/N, such as 0/8, with I below N and N at most n."
        )
    return range(first + n * part // parts, first + n * (part + 1) // parts)
