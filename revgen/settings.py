"""The settings of sampling and training, which the commands and the Python functions share.

Each default, range and description is written here once. See `revgen.schema` for the notation.
A setting that only one command has is in that command's file. Nothing here imports torch.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from revgen.errors import RevgenError
from revgen.schema import NameText, PathText, Settings, setting
from revgen.values import MAX_CHANNELS

DEFAULT_MINUTES = 3
LIMITS = ("minutes", "trainer.max_steps", "trainer.max_epochs", "trainer.max_time")
"""The keys that end a run."""


@dataclass
class StepSettings(Settings):
    """How finely the diffusion is discretised."""

    steps: int = setting(4, "The number of network passes. Training covers 2 to 16.", 1, 256)


@dataclass
class GuidanceSettings(StepSettings):
    """What every way of drawing images takes."""

    guidance: float | None = setting(
        None,
        "1 is unguided, and more is cleaner and less varied. The model has a default.",
        0,
        10,
    )
    temperature: float | None = setting(
        None, "Less than 1 lowers the contrast. By default it offsets what guidance adds.", 0.5, 2
    )
    class_guidance: float = setting(
        0.0, "More, such as 1, pushes images towards their class. It doubles the time.", 0, 10
    )


@dataclass
class SamplingSettings(GuidanceSettings):
    """How noise becomes images."""

    exact: bool = setting(
        False, "true runs the unguided chain down to the image, so that its spread is calibrated."
    )
    precision: Literal["float32", "bfloat16"] = setting(
        "float32", "The network's precision, which may be bfloat16. The cdf stays in float32."
    )


@dataclass
class SourceSettings(Settings):
    """Where images come from."""

    PREFIX = "data."
    name: str | None = setting(None, "A named data set: demo, fashion_mnist, mnist or cifar10.")
    path: PathText | None = setting(
        None, "Your own images: a folder, an archive, a .npy file or hf://OWNER/NAME."
    )
    given: PathText | None = setting(None, "For paired data, the input that goes with each image.")
    root: PathText | None = setting(None, "A local copy of the named set, in place of a download.")
    cache: PathText | None = setting(
        None, "Where prepared images are kept. By default ~/.cache/revgen."
    )
    size: int | list[int] | None = setting(
        None, "A side, or [height,width]. By default the model's, or inferred from the images.", 1
    )
    channels: int | None = setting(
        None,
        "The number of channels: by default the model's, or inferred from the images. With 1 or 3, "
        "transparent pictures are put on white.",
        1,
        MAX_CHANNELS,
    )
    split: Literal["folders", "content"] | None = setting(
        None, "Whether folders such as test/ are held out, or are classes like any other."
    )


@dataclass
class DataSettings(SourceSettings):
    """Where images come from, and how they are prepared for training."""

    fit: Literal["crop", "pad", "tiles"] | None = setting(
        None, "Crop or pad images of another aspect ratio, or cut them into tiles at full scale."
    )
    crop: int | list[int] | None = setting(
        None, "Train on random crops of this size, to inpaint or upscale larger pictures.", 1
    )
    labels: bool = setting(True, "Learn the classes, if the data have any.")
    flip: bool = setting(False, "Mirror half of the training images.")


@dataclass
class LoaderSettings(DataSettings):
    """The training data and its batches."""

    batch_size: int | None = setting(
        None, "The total over all devices. By default chosen for the devices and image size.", 1
    )


@dataclass
class NetworkSettings(Settings):
    """A user's own network. A model's files never name code to run, so every command needs it."""

    PREFIX = "model."
    network: dict | None = setting(None, "The function that builds your own network.")


@dataclass
class ModelSettings(NetworkSettings):
    """The architecture and the loss of a new model."""

    size: Literal["tiny", "small", "base", "medium", "large"] | None = setting(
        None, "The size of the network. By default chosen for the device, the time and the data."
    )
    widths: list[int] | None = setting(
        None, "The width at each resolution, finest first, in place of the size's own.", 4, 2048
    )
    components: int | None = setting(
        None,
        "The number of Gaussians in each mixture: by default 1 for photographs, else 2 or 3.",
        1,
        32,
    )
    autoregressive: bool = setting(True, "Condition each group of coefficients on earlier groups.")
    objective: Literal["samples", "likelihood"] = setting(
        "samples", "likelihood trains for the lowest bits per dimension, not the best samples."
    )
    dropout: float = setting(0.0, "The dropout rate of each block's hidden channels.", 0, 0.9)
    repair: float | None = setting(
        None,
        "The share of images that train inpainting and upscaling. By default 0, or that of init.",
        0,
        1,
    )
    autoencoder: NameText | None = setting(
        None, "Train on the latents of this diffusers AutoencoderKL, for 256 pixels and more."
    )


@dataclass
class MlpSettings(Settings):
    """The network that learns to reverse a system on vectors."""

    PREFIX = "model."
    widths: list[int] = setting(lambda: [32, 32, 32], "The widths of the hidden layers.", 4, 2048)
    components: int = setting(8, "The number of Gaussians in each mixture.", 1, 32)


@dataclass
class OptimizerSettings(Settings):
    """Muon trains the wide matrices, and Adam the other weights."""

    PREFIX = "optimizer."
    lr: float = setting(0.006, "The peak learning rate.", 1e-8, 1)
    weight_decay: float = setting(0.0, "Decoupled weight decay of the wide matrices.", 0, 1)
    replay: bool = setting(True, "On a GPU, replay each update as CUDA graphs.")
    compile_blocks: bool | None = setting(
        None, "Compile the network's blocks in those graphs. By default only in long runs."
    )


@dataclass
class LoggerSettings(Settings):
    """Every run writes TensorBoard events and `metrics.csv`. Weights & Biases is optional."""

    PREFIX = "logger."
    kind: Literal["tensorboard", "wandb"] = setting(
        "tensorboard",
        "wandb adds Weights & Biases (W&B), which records offline without an API key.",
    )
    project: NameText | None = setting(
        None, "The W&B project. By default WANDB_PROJECT, or revgen."
    )
    entity: NameText | None = setting(None, "The user or team that owns the W&B project.")
    name: NameText | None = setting(None, "The run's name in W&B.")
    tags: Annotated[Any, "[NAME,...]"] | None = setting(None, "The run's tags in W&B.")
    group: NameText | None = setting(None, "The run's group in W&B.")
    artifact: bool = setting(False, "true uploads the finished model to W&B.")

    def __post_init__(self) -> None:
        super().__post_init__()
        used = [name for name, value in vars(self).items() if value and name != "kind"]
        if used and self.kind != "wandb":
            raise RevgenError(f"logger.{used[0]} belongs to Weights & Biases. Add logger=wandb.")


@dataclass
class TrainSettings(Settings):
    """A training run. Its `config.yaml` has this layout, with the automatic choices filled in."""

    PARENT = "runs"
    minutes: float | None = setting(
        None,
        f"The time limit, over all resumes. It is {DEFAULT_MINUTES} unless the trainer has a limit "
        "such as max_steps.",
        0.001,
        10**6,
    )
    out: PathText | None = setting(
        None,
        "A new or empty folder, or this same command's unfinished run. By default a new folder "
        "under {cls.PARENT}/.",
    )
    resume: Annotated[str, "RUN"] | None = setting(
        None, "A run to continue, or to extend with a higher limit. It keeps its other settings."
    )
    init: Annotated[str, "MODEL"] | None = setting(None, "A model to fine-tune.")
    seed: int = setting(0, "Seeds the initial weights, the data order and the noise.", 0, 2**63 - 1)
    save_minutes: float = setting(1, "The longest time between checkpoints.", 1e-6, 10**6)
    previews: int = setting(
        5, "The number of sample grids in a run, besides one every ten minutes. 0 draws none."
    )
    data: LoaderSettings = field(default_factory=LoaderSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    trainer: dict = setting(dict, "Any argument of Lightning's Trainer, such as max_steps.")
    logger: LoggerSettings = field(default_factory=LoggerSettings)

    def limits(self) -> dict[str, Any]:
        """The settings in LIMITS that have a value, by their dotted keys."""
        values = {"minutes": self.minutes} | {f"trainer.{k}": v for k, v in self.trainer.items()}
        return {key: values[key] for key in LIMITS if values.get(key) is not None}
