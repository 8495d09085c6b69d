"""`images.csv`: the likelihood and the calibration of each image, for finding odd ones."""

import csv
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from revgen.data.image_set import Rows
from revgen.data.listing import printable
from revgen.evaluation.inputs import RealImages
from revgen.images.codes import Trace

COLUMNS = ("bits_per_dim", "kolmogorov", "z_rms")


def score(trace: Trace) -> Tensor:
    """The COLUMNS of each image of a batch, (N, 3), on the CPU.

    The last two pool the image's latent z over all blocks. `kolmogorov` is the Kolmogorov distance
    of v = Phi(z) from uniform, and `z_rms` is the root mean square of z, which should be 1.
    """
    z = trace.z.flatten(1)
    v = torch.special.ndtr(z).sort().values
    midpoints = (torch.arange(v.shape[1], device=v.device) + 0.5) / v.shape[1]
    distance = (v - midpoints).abs().amax(1) + 0.5 / v.shape[1]
    return torch.stack([trace.bits.sum(1), distance, z.square().mean(1).sqrt()], 1).cpu()


def write_csv(path: Path, data: RealImages, rows: Rows, scores: np.ndarray) -> None:
    """Write a line for each of the rows, the worst calibrated first.

    File names start with "./", so that no spreadsheet reads one as a formula, a number or a date.
    """
    corners = np.zeros((len(rows), 0), int) if rows.corners is None else rows.corners
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the BOM.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(["file", *("top", "left")[: corners.shape[1]], *COLUMNS])
        for i in np.argsort(-scores[:, 1], kind="stable"):
            index = rows.indices[i]
            name = data.files[index] if data.files else f"{Path(data.source).name}#{index + 1}"
            numbers = [round(x, 5) for x in scores[i].tolist()]
            writer.writerow([f"./{printable(name)}", *corners[i].tolist(), *numbers])
