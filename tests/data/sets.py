"""Small sets of the kinds that release 0.1.0 read in another way, written from known pixels."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from tests.data.folders import noise, save


def twelve_bits():
    for i in range(30):
        save(f"{i}.png", noise(i, (6, 10)).astype(np.uint16) * 16)


def sprites():
    for i in range(30):
        save(f"{i}.png", noise(i, (6, 10, 4)))


def saved_again():
    for i in range(200):
        save(f"{i}.png", noise(i // 10, (6, 10)) // 2 + noise(1000 + i, (6, 10)) // 128)


def stacks():
    for i in range(12):
        pages = [Image.fromarray(noise([i, page], (6, 10))) for page in range(3)]
        save(f"{i}.tif", pages[0], save_all=True, append_images=pages[1:])


def labelled():
    names = [f"{('cat', 'dog', 'test')[i % 3]}/{i}.png" for i in range(30)]
    for name in names:
        save(name)
    labels = [[name, i % 2] for i, name in enumerate(names)]
    Path("pics/dataset.json").write_text(json.dumps({"labels": labels}))


def long_text():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("workflow", "node " * 400_000, zip=True)
    for i in range(12):
        save(f"{i}.png", pnginfo=notes if i < 2 else None)


SETS = {
    make.__name__: make for make in (twelve_bits, sprites, saved_again, stacks, labelled, long_text)
}
