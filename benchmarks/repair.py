"""Inpainting and upscaling of held-out images, beside classical methods and RePaint.

    python -m benchmarks.repair DATA MODEL [MODEL ...] [--unet FOLDER --minutes 40]

DATA is a folder, a .npy file or a named set of 8-bit images. With `--unet`, a diffusers UNet is
trained there once, and RePaint runs on it with ten times revgen's four passes.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import diffusers
import numpy as np
import torch
import torch.nn.functional as F
from skimage.restoration import inpaint_biharmonic
from torch import Tensor

import revgen
from benchmarks.contenders import trained_unet
from benchmarks.judge import NETWORKS
from benchmarks.pixels import as_bytes, as_states
from benchmarks.unet import CPU_PIXELS, PROCESS, UNet
from revgen.core.devices import choose_device, reuse_freed_memory
from revgen.data.prepared import evenly_spaced
from revgen.evaluation import features, quality
from revgen.evaluation.display import beside
from revgen.evaluation.tasks import DRAWS, INTERVAL_DRAWS, coverage
from revgen.images import masks

SAMPLES, REFERENCE, AVERAGED, COVERED, TUNED_ON = 2000, 10_000, 256, 64, 256
FACTOR = 4
REPAINT = [(40, 1, 1, 1.0), (40, 1, 1, 0.0), (21, 2, 2, 1.0), (14, 1, 3, 1.0), (10, 1, 4, 0.0)]
"""Steps, jump length, resamplings and eta. None of them takes over 40 passes."""


@torch.inference_mode()
def repaint(unet: UNet, images: Tensor, holes: Tensor, setting: tuple[Any, ...]) -> Tensor:
    """diffusers' scheduler, which takes the noise where this UNet predicts v."""
    scheduler = diffusers.RePaintScheduler(beta_schedule=PROCESS["beta_schedule"], eta=setting[3])
    scheduler.set_timesteps(*setting[:3])
    size, device, drawn = CPU_PIXELS // images[0, 0].numel(), unet.network.device, []
    for known, hole in zip(images.split(size), holes.split(size), strict=True):
        known, kept = as_states(known.to(device)), (~hole).float().to(device)
        x, last = torch.randn_like(known), scheduler.timesteps[0] + 1
        for t in scheduler.timesteps:
            if t < last:
                share = scheduler.alphas_cumprod[t]
                noise = share.sqrt() * unet(x, t) + (1 - share).sqrt() * x
                x = scheduler.step(noise, t, x, known, kept).prev_sample
            else:
                x = scheduler.undo_step(x, last)
            last = t
        drawn.append(as_bytes(x.lerp(known, kept)))
    return torch.cat(drawn)


def classical(images: Tensor, holes: Tensor) -> dict[str, Tensor]:
    """OpenCV's two methods, and scikit-image's."""
    methods: dict[str, Callable[..., Any]] = {
        "OpenCV, Telea": lambda x, m: cv2.inpaint(x, m, 3, cv2.INPAINT_TELEA),
        "OpenCV, Navier-Stokes": lambda x, m: cv2.inpaint(x, m, 3, cv2.INPAINT_NS),
        "scikit-image, biharmonic": lambda x, m: 255 * inpaint_biharmonic(x, m, channel_axis=-1),
    }
    pixels = (images * ~holes).permute(0, 2, 3, 1).contiguous().numpy()
    pairs = list(zip(pixels, holes[:, 0].byte().numpy(), strict=True))
    filled = {name: np.stack([np.atleast_3d(f(*x)) for x in pairs]) for name, f in methods.items()}
    return {name: torch.tensor(x).permute(0, 3, 1, 2) for name, x in filled.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("models", nargs="*")
    parser.add_argument("--unet", type=Path)
    parser.add_argument("--minutes", type=float, default=40)
    parser.add_argument("--guidance", nargs="+", type=float, default=[None])
    parser.add_argument("--picture", type=Path, help="where to save the first model's examples")
    options = parser.parse_args()
    reuse_freed_memory()
    data = revgen.ImageDataModule(options.data).images
    truth = torch.tensor(data.val[evenly_spaced(len(data.val), SAMPLES)])
    known = torch.tensor(data.train[evenly_spaced(len(data.train), REFERENCE)])
    networks = [features.from_hub(name, side, choose_device()) for name, side in NETWORKS.items()]
    targets = [network.features([known], len(known)) for network in networks]
    models = {folder: revgen.load(folder) for folder in options.models}
    unet = options.unet and trained_unet(
        {"data": options.data, "flip": True, "labels": False}, options.minutes, options.unet
    )

    def distances(images: Tensor, count: int = len(networks)) -> list[float]:
        found = (network.features([images], len(images)) for network in networks[:count])
        return [quality.frechet(*pair) for pair in zip(found, targets, strict=False)]

    def row(
        name: str, unknown: Tensor, mean: Any = None, draws: Any = None, more: str = " | |"
    ) -> None:
        cells = ["", ""] if draws is None else [f"{x:.1f}" for x in distances(draws)]
        error = ["", ""]
        if mean is not None:
            gaps = (mean.float() - truth[: len(mean)]).masked_select(unknown[: len(mean)])
            rms = float(gaps.square().mean().sqrt())
            error = [f"{rms:.2f}", f"{20 * np.log10(255 / rms):.2f}"]
        print(f"| {name} | {' | '.join(error + cells)} |{more}", flush=True)

    size, everywhere = truth.shape[2:], torch.ones_like(truth[:, :1], dtype=torch.bool)
    small = F.avg_pool2d(truth.float(), FACTOR).round().byte()
    strokes = masks.strokes(len(truth), size, {"generator": torch.Generator(), "device": "cpu"})
    tasks = {"Enlarging": everywhere, "Hole": everywhere & masks.centre(size), "Strokes": strokes}
    print("| Method | RMS error | PSNR | ResNet-18 | DINOv2 | Coverage | Time over sampling |")
    row("The true images", everywhere, draws=truth)
    shown: list[Tensor] = []
    for task, unknown in tasks.items():
        if task == "Enlarging":
            bicubic = (
                F.interpolate(small.float(), size, mode="bicubic").round().clamp(0, 255).byte()
            )
            row("Enlarging: bicubic", unknown, bicubic[:AVERAGED], bicubic)
        else:
            for name, filled in classical(truth[:AVERAGED], unknown[:AVERAGED]).items():
                row(f"{task}: {name}", unknown, filled)
        if unet and task != "Enlarging":
            some = functools.partial(repaint, unet, known[:TUNED_ON], unknown[:TUNED_ON])
            best = min(REPAINT, key=lambda setting: distances(some(setting), 1))
            row(f"{task}: RePaint {best}", unknown, draws=repaint(unet, truth, unknown, best))
        for folder, model in models.items():

            def draw(count: int, model: Any = model, unknown: Tensor = unknown, **keys: Any) -> Any:
                if unknown is everywhere:
                    return revgen.upscale(model, small[:count], **keys)
                return revgen.inpaint(model, truth[:count], unknown[:count], **keys)

            for guidance in options.guidance:
                start = time.process_time()
                model.sample(SAMPLES // 4, guidance=guidance)
                middle = time.process_time()
                single = draw(SAMPLES, guidance=guidance)
                ratio = (time.process_time() - middle) / (4 * (middle - start))
                mean = draw(AVERAGED, n=DRAWS, guidance=guidance).float().mean(1)
                covered = []
                for exact in False, True:
                    many = draw(COVERED, n=INTERVAL_DRAWS, guidance=1, exact=exact).numpy()
                    inside = torch.tensor(coverage(many.swapaxes(0, 1), truth[:COVERED].numpy()))
                    covered.append(f"{inside.masked_select(unknown[:COVERED]).mean():.1%}")
                more = f" {covered[0]}, exact {covered[1]} | {ratio:.2f} |"
                row(
                    f"{task}: {folder}, guidance {guidance or 'default'}",
                    unknown,
                    mean,
                    single,
                    more,
                )
            if folder == options.models[0]:
                blocks = masks.enlarged(small, FACTOR, size)
                given = blocks if task == "Enlarging" else truth.masked_fill(unknown, 128)
                shown += [given[:12], single[:12], mean[:12].round().byte()]
    if options.picture:
        beside(*np.stack([x.numpy() for x in (*shown, truth[:12])], 1)).save(options.picture)


if __name__ == "__main__":
    main()
