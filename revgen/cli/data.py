"""Show a set of images as the model gets them, with its counts, classes and skipped files.

Usage: revgen data [key=value ...]

  data=demo           or fashion_mnist, mnist, cifar10 (data.root=FOLDER uses a copy on disk)
  data.path=FOLDER    your own images: a folder, an archive, a .npy file or hf://OWNER/NAME
  data.given=FOLDER   their inputs, if they are pairs
  data.size=32        a side, or [height,width]; by default it follows the images
  data.channels=3     by default it follows the images; 1 or 3 lays transparent ones on white
  data.fit=crop       or pad, for images of other proportions; or tiles, to cut them up
  data.crop=32        random crops of this size
  data.split=folders  or content: whether folders such as test/ are held out, or are classes
  data.labels=true    false ignores the classes
  data.flip=false     true mirrors half of the images
  data.cache=FOLDER   where prepared images are kept; by default ~/.cache/revgen
  minutes=3           of the training to come, which the default size follows
  out=FOLDER          new or empty; by default a new folder under reports/

Examples:
  revgen data
  revgen data data.path=~/photos data.size=64

Training with the same keys then starts from the cache.
"""

import functools
from typing import Any

import numpy as np

from revgen.data import sources
from revgen.data.image_set import ImageSet
from revgen.data.listing import REPORT, printable, summarise_skipped
from revgen.data.prepared import evenly_spaced
from revgen.data.spec import Request
from revgen.errors import check_choice, check_number
from revgen.evaluation.display import beside, grid, grid_capacity, visible, write_png
from revgen.storage.output import unused_folder, whole_folder, write_json
from revgen.values import Values

LISTED, PAIRS_SHOWN = 20, 12


def run(config: dict[str, Any]) -> None:
    """Write `grid.png` and `revgen_data.json`, and print a summary."""
    keys = config["data"]
    source = sources.from_keys(keys["name"], keys["path"])
    check_choice("data.flip", keys["flip"], (True, False))
    check_number("minutes", config["minutes"], 0, 10**6)
    folder = unused_folder(config["out"], "reports")
    names = "size", "channels", "fit", "split", "labels", "crop", "root", "cache"
    area = functools.partial(_area, config["minutes"])
    request = Request(**{name: keys[name] for name in names}, area=area)
    images = sources.read(source, request, given=keys["given"])

    report, train = _report(images, keys["labels"]), images.train.fixed_crops(request.crop_size)
    some = train.where(evenly_spaced(len(train), grid_capacity(train.shape[1:])))
    columns = []
    for rows, spec in (some.given, images.given_spec), (some, images.spec):
        if rows is not None and spec is not None:
            shown = rows[:]
            if keys["flip"]:
                shown[1::2] = shown[1::2, ..., ::-1]
            columns.append((shown, Values.of(shown, spec.alpha)))
    sheet = grid(columns[0][0], None, columns[0][1])
    if len(columns) > 1:
        sheet = beside(*(visible(x[:PAIRS_SHOWN], values) for x, values in columns))
    with whole_folder(folder) as scratch:
        write_json(scratch / REPORT, report)
        write_png(scratch / "grid.png", sheet)
    print(f"{_summary(report)}\nGrid: {folder / 'grid.png'}\nFull lists: {folder / REPORT}")


def _area(minutes: float) -> int:
    """That which training would choose. Only large images need it, and so the import of torch."""
    from revgen.core.devices import choose_device
    from revgen.networks.sizes import area_for

    return area_for(choose_device().type, minutes)


def _report(images: ImageSet, with_classes: bool) -> dict[str, Any]:
    classes = images.classes if with_classes else ()
    train, val = (
        np.bincount(labels[labels >= 0], minlength=len(classes)).tolist()
        for labels in (images.train.labels, images.val.labels)
    )
    return {
        "shape": images.train.shape[1:],
        "dtype": images.spec.dtype,
        "alpha": images.spec.alpha,
        "train": len(images.train),
        "val": len(images.val),
        "classes": {name: {"train": train[i], "val": val[i]} for i, name in enumerate(classes)},
        "skipped": images.skipped,
    }


def _summary(report: dict[str, Any]) -> str:
    (channels, height, width), classes = report["shape"], report["classes"]
    kind = Values(report["dtype"], alpha=report["alpha"]).summary(channels)
    lines = [
        f"Images: {report['train']:,} to train on and {report['val']:,} held out, "
        f"{height}x{width} pixels, {kind}",
        f"Classes: {len(classes):,}" if classes else "Classes: none",
    ]
    for name, counts in list(classes.items())[:LISTED]:
        lines.append(f"  {printable(name)}: {counts['train']:,} and {counts['val']:,} held out")
    if len(classes) > LISTED:
        lines.append("  ...")
    if report["skipped"]:
        lines.append(summarise_skipped(report["skipped"], LISTED))
    return "\n".join(lines)
