"""How time and memory grow with the image's size, and what each preset needs.

    python -m benchmarks.scaling

Memory is that of the tensors which an update keeps for its backward pass, in float32.
"""

import functools
from pathlib import Path

import torch
import yaml

import revgen
from benchmarks.timing import report, seconds
from revgen.core.devices import choose_device, reuse_freed_memory
from revgen.training.optimizer import MuonAdam

PRESETS = Path(__file__).parents[1] / "configs/experiment"
BATCH = 8


def measure(side: int, **architecture: object) -> tuple[float, float, float]:
    """Seconds to train on a colour image and to draw one, and the bytes that training keeps."""
    device = choose_device()
    images = torch.randint(256, (BATCH, 3, side, side), dtype=torch.uint8)
    model = revgen.ImageModel.for_images(images, **architecture).to(device)
    optimizer, generator, kept = MuonAdam(model, 1e-6), torch.Generator(device), {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def update() -> None:
        model.loss(images, generator).backward()
        optimizer.step()
        optimizer.zero_grad()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.loss(images, generator)
    memory = sum(kept.values()) - sum(weight.nbytes for weight in model.parameters())
    drawing = seconds(functools.partial(model.sample, BATCH), 1)
    return seconds(update, 2) / BATCH, drawing / BATCH, memory / BATCH


def main() -> None:
    print(f"For each pixel, in batches of {BATCH}. The target is that none of them grows.")
    for side in 32, 64, 128, 256:
        training, drawing, memory = (figure / side**2 for figure in measure(side))
        figures = (
            f"{training * 1e6:.1f} us to train, {drawing * 1e6:.1f} us to draw, {memory:.0f} B"
        )
        report(f"{side} pixels", figures)
    for name in "laptop", "gpu_32", "gpu_64", "gpu_128":
        preset = yaml.safe_load((PRESETS / f"{name}.yaml").read_text())
        training, _, memory = measure(preset["data"]["size"], **preset.get("model", {}))
        batch = preset["data"].get("batch_size", 64)
        report(f"experiment={name}", f"{1 / training:.0f} images/s, {batch * memory / 1e9:.1f} GB")


if __name__ == "__main__":
    reuse_freed_memory()  # as the commands do
    main()
