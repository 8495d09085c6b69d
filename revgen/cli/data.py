"""Show a set of images as the model gets them, with its counts, classes and skipped files.

Usage: revgen data [key=value ...]

Examples:
  revgen data
  revgen data data.path=~/photos data.size=64

Training with the same keys then starts from the cache.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from revgen.cli.shared import OutputSettings
from revgen.data import sources
from revgen.data.image_set import ImageSet
from revgen.data.listing import REPORT, printable, summarise_skipped
from revgen.data.prepared import evenly_spaced
from revgen.data.spec import Request
from revgen.evaluation.display import beside, grid, grid_capacity, visible, write_png
from revgen.schema import setting
from revgen.settings import DEFAULT_MINUTES, DataSettings
from revgen.storage.output import whole_folder, write_json
from revgen.values import Values

LISTED, PAIRS_SHOWN = 20, 12


@dataclasses.dataclass
class Settings(OutputSettings):
    PARENT = "reports"
    data: DataSettings = dataclasses.field(default_factory=DataSettings)
    minutes: float = setting(
        DEFAULT_MINUTES, "The planned training time, which the default size depends on.", 0, 10**6
    )


def run(settings: Settings) -> None:
    """Write `grid.png` and `revgen_data.json`, and print a summary."""
    data = settings.data
    source, folder = sources.from_keys(data.name, data.path), settings.folder()
    names = "size", "channels", "fit", "split", "labels", "crop", "root", "cache"
    area = functools.partial(_area, settings.minutes)
    request = Request(**{name: getattr(data, name) for name in names}, area=area)
    images = sources.read(source, request, given=data.given)

    report, train = _report(images, data.labels), images.train.fixed_crops(request.crop_size)
    some = train.where(evenly_spaced(len(train), grid_capacity(train.shape[1:])))
    columns = []
    for rows, spec in (some.given, images.given_spec), (some, images.spec):
        if rows is not None and spec is not None:
            shown = rows[:]
            if data.flip:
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
    """The image area that training would choose. It imports torch, so only large images ask."""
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
