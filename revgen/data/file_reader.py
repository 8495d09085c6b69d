"""The reader for folders, archives, TIFF stacks and tables, which are decoded into the cache."""

import array
import dataclasses
import functools
import json
import math
import posixpath
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from revgen.data import decoding, file_sources, labels
from revgen.data.cache import Cache, CacheEntry, check_room
from revgen.data.decoding import Decoded, File
from revgen.data.file_sources import MAX_STRAY_PICTURES, FileSource, Survey
from revgen.data.layout import splits_and_classes
from revgen.data.listing import skip_note, summarise_skipped
from revgen.data.pillow_frames import pixel_art_notes
from revgen.data.prepared import with_channels
from revgen.data.spec import Header, ImageSpec, Request, choose_spec, usual_height
from revgen.data.splitting import LoadedImages
from revgen.data.workers import in_parallel
from revgen.errors import RevgenError

UNSUPPORTED_DATA = decoding.ARRAYS, decoding.ARCHIVE, decoding.INSTRUMENT
PIXEL_ART_SAMPLE = 8
"""How many files are examined for pixel art."""


def read_files(source: Path | str, request: Request) -> LoadedImages:
    """Load the images at a path or a hub address, in the order of their files."""
    files = file_sources.open_source(source, loose_only=request.format_1)
    cache = Cache.of(source, (files.version, request.format_1), request.cache)
    with decoding.decoder_settings(long_text=not request.format_1):
        bands = None if request.channels in (1, 3) else request.channels
        survey = Survey(*cache.survey(bands, lambda: files.survey(bands)))
        headers = Counter({Header(*h): n for h, n in survey.headers})
        spec, notes = choose_spec(request, headers)
        if spec.fit == "tiles":  # Estimate the number of tiles, for the check of free disk space.
            area = sum(n * h.height * h.width for h, n in headers.items()) / max(1, headers.total())
            tiles = round(survey.images * area * spec.zoom**2 / math.prod(spec.size))
            survey = survey._replace(images=tiles)
        build = functools.partial(_build, source, files, survey, spec, request.format_1)
        entry = cache.images((*spec, request.format_1), build)

    metadata, counts = json.loads(entry.index["metadata"].tobytes()), entry.index["counts"]
    names = metadata["names"]
    held_out, classes = splits_and_classes(
        names, request.split, metadata["classes"] is not None, survey.is_packed
    )
    classes = classes if metadata["classes"] is None else metadata["classes"]
    if (counts > 1).any():  # Some files have several pages or tiles.
        classes = np.array(classes, object).repeat(counts).tolist()
        pages = zip(names, counts, strict=True)
        names = [f"{name}#{i + 1}" if n > 1 else name for name, n in pages for i in range(n)]
    return LoadedImages(
        entry.pixels,
        spec,
        entry.index["stats"],
        entry.index["groups"],
        classes,
        held_out.repeat(counts),
        files=names,
        skipped=metadata["skipped"],
        notes=notes + metadata["notes"],
        label_error=metadata["label_error"],
        sizes=entry.index["sizes"].repeat(counts, 0),
        usual_height=usual_height(headers),
    )


@dataclasses.dataclass
class _BuildLog:
    """What a build of the cache has found so far. Compact arrays keep this small for many files.

    Attributes:
        names, counts, sizes, stamps, converted, labels: One entry for each file that gave images.
        label_files: The content of each label file, by name.
        skipped: The files that could not be read, each with the reason.
        examined: A few image files from across the set, to check for pixel art.
        other_suffixes: The number of files that gave no image, by suffix.
        lengths: Total bytes of the image files ("images") and of UNSUPPORTED_DATA ("arrays").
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
    other_suffixes: Counter[str] = dataclasses.field(default_factory=Counter)
    lengths: Counter[str] = dataclasses.field(default_factory=Counter)

    def add(self, file: File, result: Decoded | str, expected: int) -> None:
        """Record one file's result. `expected` estimates the number of images in the source."""
        if isinstance(result, Decoded):
            if len(self.names) * PIXEL_ART_SAMPLE >= len(self.examined) * expected:
                self.examined = [*self.examined[: PIXEL_ART_SAMPLE - 1], file]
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
            self.other_suffixes[file.suffix or "without a suffix"] += 1
            self.skipped += [skip_note(file.name, result)] if result else []
            self.lengths["arrays"] += file.length * (result in UNSUPPORTED_DATA)


def _build(
    source: Path | str,
    files: FileSource,
    survey: Survey,
    spec: ImageSpec,
    format_1: bool,
    output: BinaryIO,
    previous: CacheEntry | None,
) -> dict[str, ArrayLike]:
    """Write every image of the source to `output`. This is the cache's `Build` function."""
    check_room(output, (survey.images, *spec.shape), spec.dtype)
    cached = _cached_files(previous, spec.channels) if previous else lambda _: None

    def decode(file: File) -> Decoded | str:
        return cached(file) or decoding.decode(file, spec, format_1)

    log = _BuildLog()
    with tqdm(None, "Reading", survey.images, unit="image", delay=2, mininterval=1) as progress:
        for file, result in in_parallel(decode, files.files(survey.is_packed, log.skipped)):
            log.add(file, result, survey.images)
            if isinstance(result, Decoded):
                output.writelines(image.tobytes() for image in result.images)
                progress.update(len(result.images))
    log.skipped.sort()
    _check_enough(source, log, format_1)

    notes = pixel_art_notes(filter(None, map(decoding.picture, log.examined)), spec.size)
    if (converted := sum(log.converted)) and not format_1:
        notes.append(
            f"The set is read as {spec.dtype}, so {converted:,} of {len(log.names):,} files were "
            "converted from another type. Between 8 and 16 bits, white stays white."
        )
    if not spec.alpha and any(Header(*header).uses_alpha for header, _ in survey.headers):
        notes.append("Transparent pixels are put on white. To train on them, set data.channels=4.")
    try:
        classes, label_error = None if format_1 else _classes(log, notes), ""
    except labels.LabelError as error:
        classes, label_error = None, str(error)
    metadata: dict[str, Any] = {"names": log.names, "skipped": log.skipped, "notes": notes}
    metadata |= {"classes": classes, "label_error": label_error}
    return {
        "shape": (sum(log.counts), *spec.shape),
        "dtype": spec.dtype,
        "counts": log.counts,
        "sizes": np.reshape(log.sizes, (-1, 2)),
        "stamps": log.stamps,
        "converted": np.frombuffer(log.converted, np.uint8),
        "metadata": np.frombuffer(json.dumps(metadata).encode(), np.uint8),
    }


def _cached_files(entry: CacheEntry, channels: int) -> Callable[[File], Decoded | None]:
    """Make a function that looks a file up in an outdated entry, and finds it if unchanged."""
    index, ends = entry.index, entry.index["counts"].cumsum()
    by_stamp = {stamp: i for i, stamp in enumerate(index["stamps"].tolist()) if stamp}

    def look_up(file: File) -> Decoded | None:
        if (i := by_stamp.get(file.stamp)) is None:
            return None
        images = with_channels(entry.pixels.array[ends[i] - index["counts"][i] : ends[i]], channels)
        return Decoded(list(images), tuple(index["sizes"][i]), bool(index["converted"][i]))

    return look_up


def _classes(log: _BuildLog, notes: list[str]) -> list[str | None] | None:
    """Return each file's class from its table row or a label file, or None to use the folders."""
    if any(label is not None for label in log.labels):
        return [labels.class_name(label) for label in log.labels]
    classes = labels.from_files(log.label_files, log.names, notes)
    if classes and 0 < (unlabelled := classes.count(None)) < len(classes):
        notes.append(f"The label files give no class to {unlabelled:,} of {len(classes):,} images.")
    return classes


def _check_enough(source: Path | str, log: _BuildLog, format_1: bool) -> None:
    """Refuse a source with no images, or with only a few beside data that cannot be read."""
    count, skipped = sum(log.counts), log.skipped
    if count == 0 and skipped:
        raise RevgenError(f"There are no readable images in {source}. {summarise_skipped(skipped)}")
    if count == 0:
        holds = ", ".join(f"{n:,} {kind}" for kind, n in log.other_suffixes.most_common(3))
        raise RevgenError(
            f"There are no images in {source}{f', only other files ({holds})' if holds else ''}. "
            "Give a folder or an archive of image files, or the path of one .npy file."
        )
    is_outweighed = count <= MAX_STRAY_PICTURES and log.lengths["arrays"] > log.lengths["images"]
    if (is_outweighed or len(skipped) > 4 * count) and not format_1:
        raise RevgenError(
            f"Most of {source} cannot be read, and only {count:,} images can, such as "
            f"{log.names[0]!r}. If those are the data, give them a folder of their own. "
            f"{summarise_skipped(skipped)}"
        )
