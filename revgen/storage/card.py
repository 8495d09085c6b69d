"""A model's card: the README.md in its folder, with the front matter of the Hugging Face hub.

The card is made from the model's description alone, so it holds no paths. Names that come from the
user appear only as quoted strings in code blocks, where they cannot become Markdown or YAML.
"""

import json
from typing import Any

from revgen.values import Values

MOST_CLASSES = 100


def text(description: dict[str, Any]) -> bytes:
    """The contents of the card, for the description of an image model or a vector model."""
    if description["kind"] == "vectors":
        front, lines = [], _vectors(description)
    else:
        task = "image-to-image" if description["given"] else "unconditional-image-generation"
        front, lines = [f"pipeline_tag: {task}"], _images(description)
    header = ["---", "library_name: revgen", *front, "tags:", "- revgen", "- diffusion", "---", ""]
    return "\n".join([*header, *lines, ""]).encode(errors="backslashreplace")


def _images(description: dict[str, Any]) -> list[str]:
    (channels, height, width), classes = description["shape"], description["classes"]
    values, arguments, notes = Values(**description["values"]), "16", []
    if autoencoder := description["autoencoder"]:
        channels, values = autoencoder["channels"], Values()
        height, width = height * autoencoder["factor"], width * autoencoder["factor"]
        notes += ["", "It works on the latents of this autoencoder, and needs it:"]
        notes += _block("json", json.dumps(autoencoder["name"], ensure_ascii=False))
    if given := description["given"]:
        kind = Values(**given["values"]).summary(given["channels"])
        notes += ["", f"It draws each image from a paired input image, which is {kind}."]
        arguments += ", given=inputs"
    if description["repair"]:
        notes += ["", "It was also trained to inpaint and to upscale."]
    if classes:
        arguments += f", label={classes[0]!r}"
        rest = f" The first {MOST_CLASSES} are:" if len(classes) > MOST_CLASSES else ""
        notes += ["", "## Classes", "", f"`label` takes one of {len(classes):,} classes.{rest}"]
        notes += _block("json", json.dumps(classes[:MOST_CLASSES], ensure_ascii=False, indent=2))
    return [
        "# A revgen image model",
        "",
        f"This model generates {values.summary(channels)} images of {height}x{width} pixels "
        "(height x width) in a few steps of exact reverse diffusion.",
        *notes,
        *_usage(f"images = model.sample({arguments})", description["network"]["name"] == "own"),
    ]


def _vectors(description: dict[str, Any]) -> list[str]:
    return [
        "# A revgen vector model",
        "",
        f"This model reverses {len(description['sizes'])} steps of a stochastic system on vectors "
        f"of size {description['n']}. It needs the systems that it was trained on.",
        *_usage("chain = model.chain(systems)"),
    ]


def _usage(example: str, needs_network: bool = False) -> list[str]:
    network = ", network=build_network" * needs_network
    load = f'model = revgen.load("hf://OWNER/NAME"{network})  # or the path of this folder'
    return [
        *("", "## Usage"),
        *_block("python", f"import revgen\n\n{load}\n{example}"),
        "",
        "Loading reads `model.json` and `model.safetensors`, and runs no code from them."
        + " `build_network` is the function that the model was trained with." * needs_network,
    ]


def _block(language: str, code: str) -> list[str]:
    return ["", f"```{language}", code, "```"]
