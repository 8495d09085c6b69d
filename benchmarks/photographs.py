"""Colour images for benchmarks: crops of the photographs in two of Debian's packages.

    apt-get install mate-backgrounds plasma-workspace-wallpapers

Each package's copyright file gives the photographers and their licences (GPL, LGPL and CC BY-SA).
"""

from pathlib import Path

import numpy as np
from PIL import Image

from revgen.output import whole_file

PATTERNS = ("backgrounds/mate/nature/*.jpg", "wallpapers/*/contents/images/2560x1600.jpg")
HELD_OUT = 3
"""Every third photograph is held out whole."""
CROPS = {"train": 2000, "val": 250}
SHARES = (1 / 8, 1 / 2)
"""A crop's side is log-uniform between these shares of its photograph's height."""


def write(folder: Path, side: int, root: Path = Path("/usr/share")) -> None:
    """Write the crops into train/ and val/, with a folder for each photograph."""
    files = [file for pattern in PATTERNS for file in sorted(root.glob(pattern))]
    if not files:
        raise SystemExit(__doc__)
    random = np.random.default_rng(0)
    with whole_file(folder) as scratch:
        for number, file in enumerate(files):
            split = "val" if number % HELD_OUT == 1 else "train"
            (place := scratch / split / str(number)).mkdir(parents=True)
            image = Image.open(file).convert("RGB")
            image.thumbnail((image.width, round(side / SHARES[0])), Image.Resampling.LANCZOS)
            lengths = image.height * np.exp(random.uniform(*np.log(SHARES), CROPS[split]))
            for i, length in enumerate(lengths):
                left, top = random.uniform(0, np.array(image.size) - length)
                box = left, top, left + length, top + length
                image.resize((side, side), Image.Resampling.LANCZOS, box).save(place / f"{i}.bmp")
