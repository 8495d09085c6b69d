"""Images in files, decoded once into the cache: a folder, an archive, a stack or a table."""

import array
import dataclasses
import functools
import json
import math
import posixpath
from collections import Counter
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from revgen.data import decoding, file_sources, labels
from revgen.data.cache import Cache, Entry, check_room
from revgen.data.decoding import Decoded, File
from revgen.data.file_sources import ODD_PICTURES, Contents, Survey
from revgen.data.layout import splits_and_classes
from revgen.data.listing import complaint, summarise_skipped
from revgen.data.pillow_frames import pixel_art_notes
from revgen.data.prepared import with_channels
from revgen.data.spec import Header, ImageSpec, Request, choose_spec, usual_height
from revgen.data.splitting import Collection
from revgen.data.workers import in_parallel
from revgen.errors import RevgenError

UNREAD_DATA = decoding.ARRAYS, decoding.ARCHIVE, decoding.INSTRUMENT
LOOKED_AT = 8
"""How many files are examined for pixel art."""


def read_files(source: Path | str, request: Request) -> Collection:
    """The images at a path, in the order of their files, or at an address on the hub."""
    found = file_sources.of(source, loose_only=request.format_1)
    cache = Cache.of(source, (found.version, request.format_1), request.cache)
    with decoding.decoder_settings(long_text=not request.format_1):
        bands = None if request.channels in (1, 3) else request.channels
        survey = Survey(*cache.survey(bands, lambda: found.survey(bands)))
        headers = Counter({Header(*h): n for h, n in survey.headers})
        spec, notes = choose_spec(request, headers)
        if spec.fit == "tiles":
            area = sum(n * h.height * h.width for h, n in headers.items()) / max(1, headers.total())
            survey = survey._replace(
                images=round(survey.images * area * spec.zoom**2 / math.prod(spec.size))
            )
        build = functools.partial(_build, source, found, survey, spec, request.format_1)
        entry = cache.images((*spec, request.format_1), build)

    told, counts = json.loads(entry.facts["told"].tobytes()), entry.facts["counts"]
    names = told["names"]
    held_out, classes = splits_and_classes(
        names, request.split, told["classes"] is not None, survey.is_packed
    )
    classes = classes if told["classes"] is None else told["classes"]
    if (counts > 1).any():
        classes = np.array(classes, object).repeat(counts).tolist()
        pages = zip(names, counts, strict=True)
        names = [f"{name}#{i + 1}" if n > 1 else name for name, n in pages for i in range(n)]
    return Collection(
        entry.pixels,
        spec,
        entry.facts["traits"],
        entry.facts["groups"],
        classes,
        held_out.repeat(counts),
        files=names,
        skipped=told["skipped"],
        notes=notes + told["notes"],
        label_fault=told["label_fault"],
        sizes=entry.facts["sizes"].repeat(counts, 0),
        usual_height=usual_height(headers),
    )


@dataclasses.dataclass
class _Tally:
    """What a build has met so far.

    Attributes:
        names, counts, sizes, stamps, converted, labels: Of each file that gave images.
        label_files: The content of each, by its name.
        examined: A few of the files that gave images, from all over the set.
        kinds: How many files of each suffix gave no image.
        lengths: The bytes of the files that gave images, and of those of UNREAD_DATA, as "arrays".
    """

    names: list[str] = dataclasses.field(default_factory=list)
    counts: array.array = dataclasses.field(default_factory=lambda: array.array("i"))
    sizes: array.array = dataclasses.field(default_factory=lambda: array.array("i"))
    stamps: array.array = dataclasses.field(default_factory=lambda: array.array("Q"))
    converted: bytearray = dataclasses.field(default_factory=bytearray)
    labels: list[object] = dataclasses.field(default_factory=list)
    label_files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    skipped: list[str] = dataclasses.field(default_factory=list)
    examined: list[File] = dataclasses.field(default_factory=list)
    kinds: Counter[str] = dataclasses.field(default_factory=Counter)
    lengths: Counter[str] = dataclasses.field(default_factory=Counter)

    def add(self, file: File, result: Decoded | str, expected: int) -> None:
        if isinstance(result, Decoded):
            if len(self.names) * LOOKED_AT >= len(self.examined) * expected:
                self.examined = [*self.examined[: LOOKED_AT - 1], file]
            self.names.append(file.name)
            self.counts.append(len(result.images))
            self.sizes.extend(result.size)
            self.stamps.append(file.stamp)
            self.converted.append(result.converted)
            self.labels.append(file.label)
            self.lengths["images"] += file.length
        elif posixpath.basename(file.name) in labels.LABEL_FILES or file.suffix == ".cls":
            with file.open() as opened:
                self.label_files[file.name] = opened.read()
        else:
            self.kinds[file.suffix or "unmarked"] += 1
            self.skipped += [complaint(file.name, result)] if result else []
            self.lengths["arrays"] += file.length * (result in UNREAD_DATA)


def _build(
    source: Path | str,
    found: Contents,
    survey: Survey,
    spec: ImageSpec,
    format_1: bool,
    output: BinaryIO,
    earlier: Entry | None,
) -> dict[str, ArrayLike]:
    check_room(output, (survey.images, *spec.shape), spec.dtype)
    known = (
        {} if earlier is None else {x: i for i, x in enumerate(earlier.facts["stamps"].tolist())}
    )
    ends = None if earlier is None else earlier.facts["counts"].cumsum()

    def fetch(file: File) -> Decoded | str:
        """A file that has not changed is copied from the earlier entry."""
        if (
            earlier is None
            or ends is None
            or not file.stamp
            or (i := known.get(file.stamp)) is None
        ):
            return decoding.decode(file, spec, format_1)
        images = earlier.pixels.array[ends[i] - earlier.facts["counts"][i] : ends[i]]
        return Decoded(
            list(with_channels(images, spec.channels)),
            tuple(earlier.facts["sizes"][i]),
            bool(earlier.facts["converted"][i]),
        )

    tally = _Tally()
    with tqdm(None, "Reading", survey.images, unit="image", delay=2, mininterval=1) as progress:
        for file, result in in_parallel(fetch, found.files(survey.is_packed, tally.skipped)):
            tally.add(file, result, survey.images)
            if isinstance(result, Decoded):
                output.writelines(image.tobytes() for image in result.images)
                progress.update(len(result.images))
    tally.skipped.sort()
    _check_enough(source, tally, format_1)

    notes = pixel_art_notes(filter(None, map(decoding.picture, tally.examined)), spec.size)
    if (converted := sum(tally.converted)) and not format_1:
        notes.append(
            f"The set is read as {spec.dtype}, so {converted:,} of {len(tally.names):,} files were "
            "converted from another type. Between 8 and 16 bits, 255 is 65535."
        )
    told: dict[str, Any] = {
        "names": tally.names,
        "skipped": tally.skipped,
        "classes": None,
        "label_fault": "",
    }
    try:
        told["classes"] = None if format_1 else _classes(tally, notes)
    except labels.LabelError as error:
        told["label_fault"] = str(error)
    return {
        "shape": (sum(tally.counts), *spec.shape),
        "dtype": spec.dtype,
        "counts": tally.counts,
        "sizes": np.reshape(tally.sizes, (-1, 2)),
        "stamps": tally.stamps,
        "converted": np.frombuffer(tally.converted, np.uint8),
        "told": np.frombuffer(json.dumps(told | {"notes": notes}).encode(), np.uint8),
    }


def _classes(tally: _Tally, notes: list[str]) -> list[str | None] | None:
    """Each file's class by its row or by a label file, or None if folders are to give them."""
    if any(label is not None for label in tally.labels):
        return [labels.class_name(label) for label in tally.labels]
    classes = labels.from_files(tally.label_files, tally.names, notes)
    if classes and 0 < (unlabelled := classes.count(None)) < len(classes):
        notes.append(f"The label files give no class to {unlabelled:,} of {len(classes):,} images.")
    return classes


def _check_enough(source: Path | str, tally: _Tally, format_1: bool) -> None:
    """Refuse a source that has no images, or only odd ones beside data that cannot be read."""
    count, skipped = sum(tally.counts), tally.skipped
    if count == 0 and skipped:
        raise RevgenError(f"There are no readable images in {source}. {summarise_skipped(skipped)}")
    if count == 0:
        holds = ", ".join(f"{n:,} {kind}" for kind, n in tally.kinds.most_common(3))
        raise RevgenError(
            f"There are no images in {source}{f', only other files ({holds})' if holds else ''}. "
            "Give a folder or an archive of image files, or the path of one .npy file."
        )
    is_outweighed = count <= ODD_PICTURES and tally.lengths["arrays"] > tally.lengths["images"]
    if (is_outweighed or len(skipped) > 4 * count) and not format_1:
        raise RevgenError(
            f"Most of {source} cannot be read, and only {count:,} images can, such as "
            f"{tally.names[0]!r}. If those are the data, give them a folder of their own. "
            f"{summarise_skipped(skipped)}"
        )
