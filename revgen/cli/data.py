"""Show a set of images as the model gets them, with its counts, classes and skipped files.

Usage: revgen data [key=value ...]

  data=demo           or fashion_mnist, mnist, cifar10 (data.root=FOLDER uses a copy on disk)
  data.path=FOLDER    your own images, or a .npy file
  data.size=32        a side, or [height,width]; by default it follows the images
  data.channels=3     1 or 3; by default it follows the images
  data.labels=true    false ignores the classes
  data.flip=false     true mirrors half of the images
  data.cache=FOLDER   where prepared images are kept; by default ~/.cache/revgen
  out=FOLDER          new or empty; by default a new folder under reports/

Examples:
  revgen data
  revgen data data.path=~/photos data.size=64

Training with the same keys then starts from the cache.
"""

from typing import Any

import numpy as np

from revgen.data import sources
from revgen.data.folder import summarise
from revgen.data.images import ImageSet
from revgen.data.listing import REPORT, printable
from revgen.data.pixels import evenly
from revgen.errors import check_choice
from revgen.evaluation.pictures import grid, grid_capacity, write_png
from revgen.storage.output import unused_folder, whole_folder, write_json

LISTED = 20


def run(config: dict[str, Any]) -> None:
    """Write `grid.png` and `revgen_data.json`, and print a summary."""
    keys = config["data"]
    source = sources.from_keys(keys["name"], keys["path"])
    for key in ("labels", "flip"):
        check_choice(f"data.{key}", keys[key], (True, False))
    folder = unused_folder(config["out"], "reports")
    images = sources.read(source, **{k: keys[k] for k in ("root", "size", "channels", "cache")})

    report = _report(images, keys["labels"])
    shown = images.train[evenly(len(images.train), grid_capacity(images.train.shape[1:]))]
    if keys["flip"]:
        shown[1::2] = shown[1::2, ..., ::-1]
    with whole_folder(folder) as scratch:
        write_json(scratch / REPORT, report)
        write_png(scratch / "grid.png", grid(shown))
    print(f"{_summary(report)}\nGrid: {folder / 'grid.png'}\nFull lists: {folder / REPORT}")


def _report(images: ImageSet, with_classes: bool) -> dict[str, Any]:
    classes = images.classes if with_classes else ()
    train, val = (
        np.bincount(labels[labels >= 0], minlength=len(classes)).tolist()
        for labels in (images.train.labels, images.val.labels)
    )
    return {
        "shape": images.train.shape[1:],
        "train": len(images.train),
        "val": len(images.val),
        "classes": {name: {"train": train[i], "val": val[i]} for i, name in enumerate(classes)},
        "skipped": images.skipped,
    }


def _summary(report: dict[str, Any]) -> str:
    (channels, height, width), classes = report["shape"], report["classes"]
    lines = [
        f"Images: {report['train']:,} to train on and {report['val']:,} held out, "
        f"{height}x{width} pixels, {'grey' if channels == 1 else 'colour'}",
        f"Classes: {len(classes):,}" if classes else "Classes: none",
    ]
    for name, counts in list(classes.items())[:LISTED]:
        lines.append(f"  {printable(name)}: {counts['train']:,} and {counts['val']:,} held out")
    if len(classes) > LISTED:
        lines.append("  ...")
    if report["skipped"]:
        lines.append(summarise(report["skipped"], LISTED))
    return "\n".join(lines)
