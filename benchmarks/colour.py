"""Colour images for benchmarks, from Debian's packages.

    apt-get install mate-backgrounds plasma-workspace-wallpapers
    apt-get install {gnome,lxde,mate,oxygen,tango}-icon-theme

Each package's copyright file gives the authors and their licences.
"""

import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

SHARE = Path("/usr/share")
PHOTOGRAPHS = ("backgrounds/mate/nature/*.jpg", "wallpapers/*/contents/images/2560x1600.jpg")
THEMES = ("gnome", "mate", "nuoveXT2", "oxygen/base", "Tango")
HELD_OUT = 3
"""One photograph in so many is held out whole, and one icon's name with all its themes."""
CROPS = {"train": 2000, "val": 250}
SHARES = (1 / 8, 1 / 2)
"""A crop's side is log-uniform between these shares of its photograph's height."""


def photographs(folder: Path, side: int) -> None:
    """Write crops into train/ and val/, with a folder for each photograph."""
    random = np.random.default_rng(0)
    for number, file in enumerate(_installed(PHOTOGRAPHS)):
        split = "val" if number % HELD_OUT == 1 else "train"
        (place := folder / split / str(number)).mkdir(parents=True)
        image = Image.open(file).convert("RGB")
        image.thumbnail((image.width, round(side / SHARES[0])), Image.Resampling.LANCZOS)
        lengths = image.height * np.exp(random.uniform(*np.log(SHARES), CROPS[split]))
        for i, length in enumerate(lengths):
            left, top = random.uniform(0, np.array(image.size) - length)
            box = left, top, left + length, top + length
            image.resize((side, side), Image.Resampling.LANCZOS, box).save(place / f"{i}.bmp")


def icons(folder: Path, side: int) -> None:
    """Copy the icons of this side into train/ and val/, with a folder for each kind."""
    files = _installed(f"icons/{theme}/{side}x{side}/*/*.png" for theme in THEMES)
    for number, file in enumerate(file for file in files if not file.is_symlink()):
        split = "val" if zlib.crc32(file.name.encode()) % HELD_OUT == 1 else "train"
        (place := folder / split / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, place / f"{number}.png")


SETS = {"photographs": photographs, "icons": icons}


def _installed(patterns: Iterable[str]) -> list[Path]:
    if not (files := [file for pattern in patterns for file in sorted(SHARE.glob(pattern))]):
        raise SystemExit(__doc__)
    return files
