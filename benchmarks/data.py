"""How fast a folder of photos is read, each figure beside its target.

    python -m benchmarks.data FOLDER [--photos 10000] [--only write|first|step|scaling]

Synthetic photos are written to FOLDER on the first run (1.5 GB), and kept for the next.
Every reading is timed in a new process. The memory figures need Linux.
"""

import argparse
import contextlib
import multiprocessing
import os
import shutil
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import revgen
from revgen.data.sources import read
from revgen.data.spec import Request
from revgen.data.workers import WORKERS

SIDE = 64
DISTINCT = 200
PHOTO, THUMBNAIL = (864, 1152), (96, 128)


def photo(seed: int, height: int, width: int) -> Image.Image:
    """Noise with a power-law spectrum. As JPEG it takes 4 bits a pixel, like a detailed photo."""
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    white = np.random.default_rng(seed).standard_normal((3, height, width))
    planes = np.fft.irfft2(np.fft.rfft2(white) / (frequency + 1 / width) ** 1.2)
    planes /= planes.std()
    rgb = 128 + 50 * planes[0] + 12 * np.stack([planes[1], -planes[2], planes[2] - planes[1]])
    return Image.fromarray(rgb.clip(0, 255).astype(np.uint8).transpose(1, 2, 0))


def write_folder(parent: Path, count: int, size: tuple[int, int]) -> Path:
    """`count` JPEG files in ten classes. All but the first few are hard links to those."""
    folder = parent / f"{count}_of_{size[0]}x{size[1]}"
    paths = [folder / str(i % 10) / f"{i:06}.jpg" for i in range(count)]
    for i, path in enumerate(paths if not paths[-1].exists() else ()):
        path.parent.mkdir(parents=True, exist_ok=True)
        if i < DISTINCT:
            photo(i, *size).save(path, quality=90)
        elif not path.exists():
            os.link(paths[i % DISTINCT], path)
    return folder


def archived(folder: Path, kind: str) -> Path:
    """The folder as a zip or a tar file, with its links stored as files."""
    if not (path := folder.with_suffix(f".{kind}")).exists():
        if kind == "zip":
            shutil.make_archive(str(folder), kind, folder)
        else:
            with tarfile.open(path, "w", dereference=True) as archive:
                archive.add(folder, ".")
    return path


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextlib.contextmanager
def unmapped_memory() -> Iterator[list[float]]:
    """Samples, in MB, of the resident memory that no file backs."""
    samples, done, status = [0.0], threading.Event(), Path("/proc/self/status")

    def watch() -> None:
        while status.exists() and not done.wait(0.02):
            samples.append(int(status.read_text().split("RssAnon:")[1].split()[0]) / 1e3)

    threading.Thread(target=watch, daemon=True).start()
    yield samples
    done.set()


def clocks() -> np.ndarray:
    """Seconds on the wall, and on the processors, ended workers included."""
    return np.array([time.perf_counter(), sum(os.times()[:4])])


def time_revgen(folder: Path, cache: str) -> tuple[np.ndarray, float]:
    """The seconds until there is a first batch, and the most memory."""
    with unmapped_memory() as samples:
        start = clocks()
        read(folder, Request(SIDE, cache=cache)).train[:64]
        return clocks() - start, max(samples)


def time_torchvision(folder: Path) -> np.ndarray:
    """The seconds for one pass, with the transforms that give the same crop as bytes."""
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    steps = [transforms.Resize(SIDE), transforms.CenterCrop(SIDE), transforms.PILToTensor()]
    start = clocks()
    images = datasets.ImageFolder(folder, transforms.Compose(steps))
    context = multiprocessing.get_all_start_methods()[0]  # the system's default, not our "spawn"
    for _ in DataLoader(images, 64, num_workers=WORKERS, multiprocessing_context=context):
        pass
    return clocks() - start


def report(*columns: str) -> None:
    from benchmarks import timing  # It imports torch, which the timed processes must not pay for.

    timing.report(*columns)


def first_pass(folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as cache:
        first, _ = in_new_process(time_revgen, folder, cache)
        start = time.perf_counter()
        second, _ = in_new_process(time_revgen, folder, cache)
        whole = time.perf_counter() - start
    report("Second start", f"{second[0]:.2f} s")
    report("Second start, with Python's own and the imports", f"{whole:.2f} s", "under 2 s")
    report(f"First pass, {WORKERS} workers (processor time)", "{:.1f} s ({:.1f})".format(*first))
    peer = in_new_process(time_torchvision, folder)
    report("torchvision's ImageFolder, as many workers", "{:.1f} s ({:.1f})".format(*peer))
    report("Ratio", "{:.2f} ({:.2f})".format(*peer / first), "at least 2")


def share_of_step(folder: Path) -> None:
    """Data is all the time between steps: fetching a batch, moving it, and Lightning's loop."""
    from lightning.pytorch import Callback, Trainer

    times: list[float] = []

    class Clock(Callback):
        def on_train_batch_start(self, *_: Any) -> None:
            times.append(time.perf_counter())

        on_train_batch_end = on_train_batch_start

    with tempfile.TemporaryDirectory(dir=folder.parent) as cache:
        data = revgen.ImageDataModule(folder, size=32, cache=cache, flip=True)
        quiet = {f"enable_{x}": False for x in ("checkpointing", "progress_bar", "model_summary")}
        trainer = Trainer(
            devices=1, max_steps=40, limit_val_batches=0, logger=False, callbacks=Clock(), **quiet
        )
        trainer.fit(revgen.ReversalModule(data.new_model()), data)
    steps, gaps = np.diff(times)[10:-1].reshape(-1, 2).mean(0)
    figure = f"{100 * gaps / (steps + gaps):.2f}%"
    report(
        f"Data in a step at 32 pixels: {1e3 * gaps:.1f} ms beside {1e3 * steps:.0f} ms",
        figure,
        "under 3%",
    )


def scaling(folders: list[Path]) -> None:
    for folder in folders:
        with tempfile.TemporaryDirectory(dir=folder.parent) as cache:
            for name in ("first pass", "second start"):
                seconds, memory = in_new_process(time_revgen, folder, cache)
                figure = f"{seconds[0]:.2f} s, {memory:.0f} MB"
                report(f"{folder.name}, {name}", figure, "time linear, memory flat")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", type=int, default=10_000)
    parser.add_argument("--only", choices=("first", "step", "scaling", "write"))
    options = parser.parse_args()
    photos = write_folder(options.folder, options.photos, PHOTO)
    small = [write_folder(options.folder, k * options.photos, THUMBNAIL) for k in (1, 10)]
    if options.only in (None, "first"):
        first_pass(photos)
    if options.only in (None, "step"):
        share_of_step(small[0])
    if options.only in (None, "scaling"):
        scaling([*small, *(archived(folder, kind) for kind in ("zip", "tar") for folder in small)])


if __name__ == "__main__":
    main()
