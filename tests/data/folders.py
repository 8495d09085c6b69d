"""Small folders of images, written from pixels that the tests know."""

import struct
from pathlib import Path

import numpy as np
from PIL import Image

from revgen.data import sources
from revgen.data.spec import Request


def noise(seed=0, shape=(6, 10, 3)):
    """uint8 (H, W, ...), different for each seed."""
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def ramps(height, width):
    """Smooth colour (H, W, 3) that any flip, turn, stretch or swap of channels would change."""
    y, x = ((np.arange(side) + 0.5) / side for side in (height, width))
    red, green = np.meshgrid(x, y)
    return np.rint(30 + 200 * np.dstack([red, green, 1 - red * green])).astype(np.uint8)


def save(name, pixels=None, folder="pics", **options):
    """Write an array or a picture. By default it is noise that depends on the name."""
    path = Path(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if pixels is None:
        pixels = noise(list(name.encode(errors="replace")))
    if isinstance(pixels, bytes):
        path.write_bytes(pixels)
    else:
        (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(
            path, **options
        )
    return path


def linear_profile(space):
    """An ICC profile whose values are linear light. As "RGB ", it also swaps red and blue."""

    def xyz(*values):
        return b"XYZ " + bytes(4) + struct.pack(">3i", *(round(v * 2**16) for v in values))

    white, identity = xyz(0.9642, 1, 0.8249), b"curv" + bytes(8)
    tags = {"wtpt": white, "kTRC": identity}
    if space == "RGB ":
        tags = {"wtpt": white, "rTRC": identity, "gTRC": identity, "bTRC": identity}
        tags["bXYZ"] = xyz(0.4361, 0.2225, 0.0139)  # sRGB's primaries under D50
        tags["gXYZ"] = xyz(0.3851, 0.7169, 0.0971)
        tags["rXYZ"] = xyz(0.1431, 0.0606, 0.7141)
    table, body, start = b"", b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        table += name.encode() + struct.pack(">2I", start + len(body), len(content))
        body += content
    header = struct.pack(">I4xI", start + len(body), 0x02100000) + f"mntr{space}XYZ ".encode()
    header = (header.ljust(36, b"\0") + b"acsp").ljust(68, b"\0") + white[8:]
    return header.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


def read(data, **keys):
    """The set that training would get with these `data` keys."""
    return sources.read(data, Request(**keys))
