"""The scores as a short table for the terminal."""

import textwrap
from typing import Any

from revgen.data.listing import printable

WRAPPER = textwrap.TextWrapper(96, subsequent_indent="  ", break_on_hyphens=False)
MOST_BLOCKS = 10
QUALITY = {
    "fid": "FID",
    "frechet": "Frechet distance",
    "kid": "KID",
    "precision": "Precision",
    "recall": "Recall",
}


def table(scores: dict[str, Any]) -> str:
    """Paragraphs of figures, then what was left out, then the warnings."""
    label = scores["settings"]["label"]
    parts = [] if label is None else [f"Only the class {printable(label)}"]
    parts.append(_held_out(scores))
    if scores["autoencoder"]:
        parts.append("The bits and the calibration are those of the autoencoder's latents.")
    if scores["quality"]:
        parts.append(_quality(scores["quality"]))
    if task := scores["task"]:
        parts.append(
            f"{task['name'].capitalize()}, on the unknown values of {task['images']:,} images\n"
            f"  PSNR of one draw: {task['psnr_of_one']:.2f} dB, and of the mean of "
            f"{task['draws']}: {task['psnr_of_mean']:.2f} dB\n"
            f"  The truth lies in the exact chain's 90% interval for {task['coverage']:.1%} of them"
        )
    parts.append(_channels(scores["channels"]))
    if copies := scores["memorisation"]:
        parts.append(
            f"Copies of the {copies['train']:,} training images: {copies['copies']:.1%} of "
            f"{copies['samples']} samples, and {copies['held_out_copies']:.1%} of "
            f"{copies['held_out']} held out\n"
            f"Bits per dimension, held out less trained on: {copies['gap']:.3f} "
            f"(limit {copies['gap_limit']:.3f})"
        )
    remarks = [f"Left out {key}: {cause}" for key, cause in scores["left_out"].items()]
    if not scores["data"]["training_is_known"]:
        remarks.append(
            "Note: outside its run's folder, revgen cannot tell what the model was trained on."
        )
    remarks += [f"WARNING: {text}" for text in scores["warnings"].values()] or ["No warnings."]
    parts.append("\n".join(map(WRAPPER.fill, remarks)))
    return "\n\n".join(parts)


def _held_out(scores: dict[str, Any]) -> str:
    bits, calibration, data = scores["bits_per_dim"], scores["calibration"], scores["data"]
    error = "" if bits["standard_error"] is None else f" +- {bits['standard_error']:.3f}"
    kind = "held-out " * (data["split"] == "held_out") + "image" + "s" * (bits["images"] > 1)
    columns = {
        "bits/dim": bits["by_block"],
        "v from uniform": calibration["kolmogorov"],
        "v with x'": calibration["dependence_on_state"],
        "group: side": calibration["dependence_within_groups"]["side"],
        "group: size": calibration["dependence_within_groups"]["size"],
    }
    rows = [
        _row(name, [f"{round(column[i], 4) + 0:.4f}" for column in columns.values()])
        for i, name in enumerate(scores["blocks"])
    ]
    if len(rows) > MOST_BLOCKS:
        rows[MOST_BLOCKS // 2 : -MOST_BLOCKS // 2] = ["  ..."]
    title = (
        f"Bits per dimension: at most {bits['bound']:.3f}{error}, on {bits['images']:,} {kind} "
        f"of {printable(data['source'])}"
    )
    return "\n".join([title, _row("", list(columns)), *rows])


def _channels(channels: dict[str, Any]) -> str:
    columns = [channels[side][key] for key in ("mean", "spread") for side in ("samples", "data")]
    rows = [
        _row(str(i), [f"{x:.7g}" for x in row]) for i, row in enumerate(zip(*columns, strict=True))
    ]
    titles = ["mean: samples", "mean: data", "s.d.: samples", "s.d.: data"]
    more = ["  ..."] * (len(rows) > MOST_BLOCKS)
    return "\n".join(
        ["Each channel, in the data's units", _row("", titles), *rows[:MOST_BLOCKS], *more]
    )


def _quality(quality: dict[str, Any]) -> str:
    title = (
        f"{quality['samples']:,} samples against {quality['reference']:,} real images, in "
        f"{quality['network']} at {quality['side']} pixels"
    )
    rows = [
        _row(QUALITY[key], [f"{value:.4f}", f"{quality['floor'][key]:.4f}"])
        for key, value in quality["model"].items()
    ]
    return "\n".join([title, _row("", ["samples", "real (floor)"]), *rows])


def _row(name: str, cells: list[str]) -> str:
    return f"  {name:<16}" + "".join(f"{cell:>15}" for cell in cells)
