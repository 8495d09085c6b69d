"""The scores as a short table for the terminal."""

import textwrap
from typing import Any

from revgen.data.listing import printable
from revgen.evaluation.standard import PUBLISHED_NAMES, SAMPLES

WRAPPER = textwrap.TextWrapper(96, subsequent_indent="  ", break_on_hyphens=False)
MOST_BLOCKS = 10
QUALITY = {
    "fid": "FID",
    "frechet": "Frechet distance",
    "kid": "KID",
    "precision": "Precision",
    "recall": "Recall",
}
STANDARD = {
    "fid": "FID",
    "inception_score": "Inception score",
    "fd_dinov2": "FD-DINOv2",
    "frechet_inception": "Frechet distance in Inception",
    "exp_kl": "exp(KL) of Inception's classes",
    "frechet_dinov2_large": "Frechet distance in DINOv2 ViT-L",
}


def table(scores: dict[str, Any]) -> str:
    """Format the contents of `scores.json`: the scores, what was left out, and the warnings."""
    label = scores["settings"]["label"]
    parts = [] if label is None else [f"Only the class {printable(label)}"]
    if scores["bits_per_dim"]:
        parts.append(_held_out(scores))
    if scores["autoencoder"]:
        parts.append("The bits and the calibration are those of the autoencoder's latents.")
    if scores["quality"]:
        parts.append(_quality(scores["quality"]))
    if scores["standard"]:
        parts.append(_standard(scores["standard"], scores["data"]["source"]))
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
            f"{copies['held_out']} held out"
        )
        if "gap" in copies:
            parts[-1] += (
                f"\nBits per dimension, held out less trained on: {copies['gap']:.3f} "
                f"(limit {copies['gap_limit']:.3f})"
            )
    remarks = [f"Left out {key}: {cause}" for key, cause in scores["left_out"].items()]
    if scores["model"] and not scores["data"]["training_is_known"]:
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
    note = "  These scores depend on both counts, so compare only runs with the same counts."
    return "\n".join([title, _row("", ["samples", "real (floor)"]), *rows, note])


def _standard(standard: dict[str, Any], source: str) -> str:
    found, (_, height, width) = standard["scores"], standard["shape"]
    lines = [
        f"{standard['samples']:,} samples against all {standard['reference']:,} training images of "
        f"{printable(source)}, at {height}x{width} pixels"
    ]
    for key in (key for key in found if key in STANDARD):
        spread = f" +- {found[f'{key}_std']:.3f}" if f"{key}_std" in found else ""
        lines.append(f"  {STANDARD[key]:<34}{found[key]:>12.3f}{spread}")
    if not found.keys() & PUBLISHED_NAMES.values():
        lines.append(f"  Published scores use {SAMPLES:,} samples, so these are not comparable.")
    return "\n".join(lines)


def _row(name: str, cells: list[str]) -> str:
    return f"  {name:<16}" + "".join(f"{cell:>15}" for cell in cells)
