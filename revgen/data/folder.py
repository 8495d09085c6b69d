"""A folder of image files, at any depth."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from revgen.data.images import ImageSet, Size, choose_size, hold_out, prepare
from revgen.errors import RevgenError

HELD_OUT_NAMES = {"val", "valid", "validation", "test"}
UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def read_folder(folder: Path, size: Size) -> ImageSet:
    """Decode the images. Those under a folder named as in HELD_OUT_NAMES are the held-out part."""
    if not folder.is_dir():
        raise RevgenError(f"There is no folder {folder}. Give a folder that holds image files.")
    names = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    names = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    target = choose_size(size, filter(None, (_upright_size(folder / name) for name in names)))

    def decode(name: Path) -> np.ndarray | str:
        try:
            with Image.open(folder / name) as picture:
                picture.draft(None, (2 * max(target),) * 2)  # JPEG decodes faster when reduced.
                return prepare(ImageOps.exif_transpose(picture), target)
        except Image.UnidentifiedImageError:
            return f"{name} (not an image that Pillow reads)"
        except UNREADABLE as error:
            return f"{name} ({error})"

    with ThreadPoolExecutor() as pool:
        results = dict(zip(names, pool.map(decode, names), strict=True))
    found = {name: image for name, image in results.items() if not isinstance(image, str)}
    skipped = tuple(reason for reason in results.values() if isinstance(reason, str))
    if not found:
        example = f" Skipped {len(skipped)} files, such as {skipped[0]}." if skipped else ""
        raise RevgenError(
            f"There are no readable images in {folder}.{example} Use PNG or JPEG files."
        )

    images = np.stack(list(found.values()))
    held = np.array([any(p.lower() in HELD_OUT_NAMES for p in name.parent.parts) for name in found])
    if not held.any():
        held = hold_out(images)
    return ImageSet(images[~held], images[held], skipped)


def _upright_size(path: Path) -> tuple[int, int] | None:
    try:
        with Image.open(path) as picture:
            sideways = picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return picture.size if sideways else picture.size[::-1]
    except UNREADABLE:
        return None  # Decoding reports it.
