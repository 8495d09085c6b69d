"""The settings of an evaluation. Nothing here imports torch."""

from dataclasses import dataclass
from typing import Literal

from revgen.errors import RevgenError
from revgen.schema import NameText, setting
from revgen.settings import GuidanceSettings

DEFAULT_FEATURES = "resnet18"


@dataclass
class Scoring(GuidanceSettings):
    """Which scores are computed, and how. `scores.json` records these settings."""

    protocol: Literal["quick", "standard"] = setting(
        "quick", "standard gives FID, Inception score and FD-DINOv2 of 50,000 samples."
    )
    n: int | None = setting(
        None, "The most images for each score. By default chosen for the device and the size.", 1
    )
    features: NameText = setting(
        DEFAULT_FEATURES,
        "The feature network: resnet18, dinov2, dinov2_large, inception or Inception's .pth file. "
        "none skips those scores, and downloads nothing.",
    )
    label: NameText | None = setting(None, "Score one class, against its own images.")
    mask: NameText | None = setting(None, "Score inpainting: centre, strokes, or a mask's file.")
    factor: Literal[2, 4, 8] | None = setting(None, "Score upscaling by this factor.")
    seed: int = setting(0, "Seeds the noise, and the choice of images to score.", 0, 2**64 - 1)
    batch_size: int | None = setting(
        None, "Images at a time. By default chosen for the device and the size.", 1
    )

    def __post_init__(self) -> None:
        self.features = "none" if self.features is None else self.features  # features=null
        super().__post_init__()
        if self.mask is not None and self.factor is not None:
            raise RevgenError("mask scores inpainting and factor upscaling. Give one at a time.")
        if self.protocol != "standard":
            return
        for key in ("label", "mask", "factor"):
            if getattr(self, key) is not None:
                raise RevgenError(
                    f"protocol=standard scores samples of the whole data set. Leave out {key}."
                )
        if self.features != DEFAULT_FEATURES and not self.features.endswith(".pth"):
            raise RevgenError(
                "protocol=standard always uses Inception and DINOv2 ViT-L/14. Leave out features, "
                "or give the path of Inception's weights."
            )
