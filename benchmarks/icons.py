"""A small colour set that is unlike photographs: icons from five of Debian's themes.

    apt-get install {gnome,lxde,mate,oxygen,tango}-icon-theme

Each package's copyright file gives the authors and their licences.
"""

import shutil
import zlib
from pathlib import Path

SHARE = Path("/usr/share")
THEMES = ("gnome", "mate", "nuoveXT2", "oxygen/base", "Tango")
HELD_OUT = 3
"""One name in so many is held out, with its icons from all the themes."""


def copy_to(folder: Path, side: int) -> None:
    """Copy the icons of this side into train/ and val/, with a folder for each kind."""
    patterns = (f"icons/{theme}/{side}x{side}/*/*.png" for theme in THEMES)
    if not (files := [file for pattern in patterns for file in sorted(SHARE.glob(pattern))]):
        raise SystemExit(__doc__)
    for number, file in enumerate(file for file in files if not file.is_symlink()):
        split = "val" if zlib.crc32(file.name.encode()) % HELD_OUT == 1 else "train"
        (place := folder / split / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, place / f"{number}.png")
