"""`ImageModel`, which holds the networks, the noise schedule and the description of the data.

This file builds and saves a model. Its methods for using one come from `inference`, the loss from
`loss`, and the changes for fine-tuning from `transfer`.
"""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revgen.core.chain import Chain
from revgen.core.diffusion import DEFAULT_STEPS, Schedule
from revgen.errors import RevgenError, check_integer, class_index
from revgen.images import architecture, inference, sampler, transfer
from revgen.images.autoencoder import Autoencoder
from revgen.images.conditioner import NetworkConditioner
from revgen.images.loss import OBJECTIVES, Noise, image_loss, loss_inputs
from revgen.images.sampling import Defaults, Sampling
from revgen.images.space import Space, statistics_of
from revgen.networks import hints
from revgen.networks.basis import Basis
from revgen.networks.interface import NOTHING_KNOWN, Condition, Hint, NetworkFactory, NetworkSpec
from revgen.storage import files
from revgen.storage.output import PathLike, as_path, whole_folder
from revgen.values import MAX_CHANNELS, Values

MAX_SIDE = 4096
BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**21}
"""The number of pixels in a batch of the default size, at inference."""


class ImageModel(nn.Module):
    """A generator of images. Get one from `revgen.train`, `revgen.load` or `for_images`.

    Attributes:
        classes: The names that `label` takes, if it was trained on classes.
        frequencies: The fraction of the training images in each class, if that is known.
        space: Converts between the user's images and the normalised states that are diffused.
        given_space: The same for the input images, if it was trained on pairs.
        preparation: How training resized its files, which `read_images(like=)` repeats.
        repair: The fraction of training images that come with known pixels or a small version.
        guide: A small, briefly trained network, whose predictions guidance moves away from.
        defaults: The guidance and temperature that sampling uses unless it is given others.
        last_step_scales: The factors that `calibrated` fits, one for each Haar coefficient.
    """

    last_step_scales: Tensor

    # These methods are defined in the modules that they belong to.
    sample, batches, states = inference.sample, inference.batches, inference.states
    reverse, reverse_float = inference.reverse, inference.reverse_float
    trace, bits_per_dim, calibrated = inference.trace, inference.bits_per_dim, inference.calibrated
    encode, decode = inference.encode, inference.decode
    with_classes, set_repair = transfer.with_classes, transfer.set_repair
    loss_inputs = loss_inputs

    def __init__(
        self,
        shape: Sequence[int],
        network: dict[str, Any],
        components: int,
        schedule: Schedule,
        classes: Sequence[str] = (),
        frequencies: Sequence[float] = (),
        autoregressive: bool = True,
        objective: str = "samples",
        dropout: float = 0.0,
        repair: float = 0.0,
        values: dict[str, Any] | None = None,
        preparation: dict[str, Any] | None = None,
        given: dict[str, Any] | None = None,
        autoencoder: dict[str, Any] | None = None,
        guide: dict[str, Any] | None = None,
        defaults: dict[str, float] | None = None,
        own_network: NetworkFactory | None = None,
    ) -> None:
        super().__init__()
        architecture.check_architecture(
            components=components, autoregressive=autoregressive, objective=objective, repair=repair
        )
        paired_channels = given["channels"] if given else 0
        check_integer("channels", shape[0], 1, MAX_CHANNELS)
        check_integer("given channels", paired_channels, 0, MAX_CHANNELS)
        for side in shape[1:]:
            check_integer("size", side, 1, MAX_SIDE)
        shape = tuple(map(int, shape))
        self.classes, self.frequencies = tuple(classes), tuple(map(float, frequencies))
        self.schedule, self.objective, self.repair = schedule, objective, float(repair)
        # Guidance moves the results of a model of pairs away from the true answer.
        self.defaults = Defaults(1, 1) if given and not defaults else Defaults(**defaults or {})
        self.preparation = preparation or {"fit": "crop"}
        self.space = Space(
            shape, Values(**values or {}), Autoencoder(**autoencoder) if autoencoder else None
        )
        self.given_space = (
            Space((paired_channels, *shape[1:]), Values(**given["values"])) if given else None
        )
        self.spec = NetworkSpec(
            shape, len(classes), int(components), bool(autoregressive), repair > 0, paired_channels
        )
        self.basis = Basis(shape)
        self.pairing = hints.Pairing(shape, paired_channels) if given else None
        self.set_networks(network, guide, own_network)
        self.register_buffer("last_step_scales", torch.ones(shape))
        self.set_dropout(dropout)
        self.alias: files.Alias | None = None

    @classmethod
    def for_images(
        cls,
        images: np.ndarray | Tensor,
        widths: Sequence[int] | None = None,
        components: int | None = None,
        seed: int = 0,
        classes: Sequence[str] = (),
        autoregressive: bool = True,
        objective: str = "samples",
        size: str | None = None,
        dropout: float = 0.0,
        network: NetworkFactory | None = None,
        repair: float = 0.0,
        given: Any = None,
        alpha: bool = False,
        given_alpha: bool = False,
    ) -> "ImageModel":
        """Build an untrained model that suits the shape and the statistics of the images.

        Args:
            images: (N, C, H, W), of any integer or float dtype.
            widths: Overrides the size's width at each Haar level, finest first. The last repeats.
            components: The number of Gaussians in each mixture. By default inferred from the
                images.
            seed: Seeds the initial weights, and the sample that the statistics are taken from.
            classes: The names of the classes that training will label images with.
            autoregressive: If false, all coefficients of a step are independent. With one component
                as well, that is the usual Gaussian reverse step.
            objective: What training optimises for, "samples" or "likelihood".
            size: The network's size: "tiny" (the default), "small", "base", "medium" or "large".
            dropout: The dropout rate on the hidden channels of each block.
            network: A function that builds your own network from a `NetworkSpec`.
            repair: The fraction of training images that come with known pixels or a small version,
                which trains the model to inpaint and to upscale.
            given: For a model of pairs, the input of each image, (N, channels, H, W).
            alpha, given_alpha: Whether the images, and their inputs, are RGBA.
        """
        architecture.check_architecture(network, size=size, widths=widths)
        space, sample = statistics_of(images, seed, alpha)
        pairs = None if given is None else statistics_of(given, seed, given_alpha, images)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = cls(
                images.shape[1:],
                **architecture.describe_networks(images.shape[1:], size, widths, network),
                components=architecture.components_for(sample, space, objective)
                if components is None
                else components,
                schedule=Schedule(1, 1, 1),
                classes=classes,
                autoregressive=autoregressive,
                objective=objective,
                dropout=dropout,
                repair=repair,
                values=space.values.describe(),
                given=pairs and _describe_given(pairs[0]),
                own_network=network,
            )
        model.basis.fit(sample)
        if model.pairing is not None and pairs is not None:
            model.pairing.fit(model.basis, sample, pairs[1])
        model.schedule = model.basis.schedule(OBJECTIVES[objective].lowest)
        return model

    def unfreeze(self) -> "ImageModel":
        """Make the network's weights trainable, except those that were frozen when it was built."""
        for name, weight in self.network.named_parameters():
            weight.requires_grad_(name not in self.frozen)
        # The guide has its own backward pass, so DDP must not wait for its gradients.
        if self.guide is not None:
            self.guide.requires_grad_(False)
        return self

    def set_networks(
        self, network: dict[str, Any], guide: dict[str, Any] | None, factory: NetworkFactory | None
    ) -> None:
        """Replace the network and the guide by untrained ones, from their entries in model.json."""
        self.architecture: dict[str, Any] = {"network": network, "guide": guide}
        self.network = architecture.build_network(network, self.spec, factory)
        self.frozen = {name for name, p in self.network.named_parameters() if not p.requires_grad}
        guide_spec = self.spec._replace(components=1, classes=0)  # Guidance reads only its means.
        self.guide = None if guide is None else architecture.build_network(guide, guide_spec)

    def set_dropout(self, share: float) -> None:
        """Set the dropout rate on the network's hidden channels."""
        architecture.check_architecture(dropout=share)
        if share and not hasattr(self.network, "dropout_size"):
            raise RevgenError("This model's network takes no dropout. Set model.dropout=0.")
        self.dropout = float(share)

    def on_latents(self) -> "ImageModel":
        """A view that shares the model's weights, but takes and returns latents, not images."""
        view = copy.copy(self)
        view.space = dataclasses.replace(self.space, autoencoder=None)
        return view

    def _apply(self, *arguments: Any, **options: Any) -> "ImageModel":
        # Moving or casting the weights invalidates the recorded CUDA graph.
        sampler.forget(self)
        return super()._apply(*arguments, **options)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape (C, H, W) of its images."""
        return self.space.image_shape

    @property
    def values(self) -> Values:
        """The dtype of its images, and each channel's offset and scale."""
        return self.space.image_values

    @property
    def like(self) -> Tensor:
        """A tensor with the model's dtype and device, for use as in `x.to(model.like)`."""
        return self.last_step_scales

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        return self.like.device

    @property
    def batch_size(self) -> int:
        """The default number of images in a batch, at inference."""
        channels, height, width = self.spec.shape
        return max(1, BATCH_PIXELS[self.device.type] * 4 // (max(4, channels) * height * width))

    def loss(
        self,
        images: Tensor,
        generator: torch.Generator,
        labels: Tensor | None = None,
        given: Tensor | None = None,
    ) -> Tensor:
        """The training loss on a batch of images. Integer pixels are dequantised.

        `labels` index `classes`, with -1 for an image of no class. With an autoencoder, the batch
        may also be the images' latents.
        """
        return self(*self.loss_inputs(images, generator, labels, given))

    def forward(
        self, x_0: Tensor, condition: Condition, noise: Noise, of_guide: bool = False
    ) -> Tensor:
        """The loss of the network or of the guide, given the results of `loss_inputs`.

        It draws no noise and reads no value on the host, so it can be recorded as a CUDA graph.
        """
        if of_guide and self.guide is not None:
            return image_loss(self, self.guide, x_0, condition, noise._replace(dropout=None))
        return image_loss(self, self.network, x_0, condition, noise)

    def condition(self, label: str | None, n: int = 1) -> Condition:
        """The `Condition` for n images of one class. A single row broadcasts to any batch."""
        return Condition(torch.full((n,), class_index(label, self.classes), device=self.device))

    def hints(self, condition: Condition) -> list[Hint] | None:
        """Convert a condition's known pixels and paired input to a `Hint` for each Haar level."""
        of_pair = None if self.pairing is None else self.pairing(condition.given)
        if of_pair and self.spec.reads_known and condition.known is None:
            known = self.like.new_zeros(len(of_pair[0].features), *self.spec.shape)
            condition = condition._replace(known=known, missing=known[:, :1] + NOTHING_KNOWN)
        of_known = hints.of_known(self.basis, condition) if self.spec.reads_known else None
        return hints.joined(of_known, of_pair) if of_known and of_pair else of_known or of_pair

    def chain(
        self,
        steps: int = DEFAULT_STEPS,
        guidance: float | None = None,
        exact: bool = False,
        label: str | None = None,
        class_guidance: float = 0.0,
        **conditions: Any,
    ) -> Chain[NetworkConditioner]:
        """The reverse steps, on states (N, C, H, W) in which 8-bit pixels run from -1 to 1.

        With `exact` the chain has steps + 1 steps and ends on the image. Without it, the chain ends
        on a state that still has about 10 grey levels of noise. `reverse_float` also removes that.
        """
        options = {"steps": steps, "guidance": guidance, "exact": exact, "label": label}
        options |= {"class_guidance": class_guidance, **conditions}
        sampling, checked = inference.parse_options(self, options)
        count = max([1, *(len(x) for x in vars(checked).values() if isinstance(x, Tensor))])
        return sampling.chain(self, checked.rows(range(count)).on_device(count))

    def noise_shape(self, steps: int = DEFAULT_STEPS, exact: bool = False) -> tuple[int, ...]:
        """The shape (blocks, C, H, W) of one image's v: a block for the start and for each step."""
        sampling = Sampling(steps, exact=exact)
        return (1 + sampling.steps + sampling.exact, *self.spec.shape)

    def save(self, folder: PathLike) -> None:
        """Write `model.json` and `model.safetensors` into a new or empty folder."""
        with whole_folder(as_path(folder)) as scratch:
            files.write(scratch, self.describe(), self.state_dict(), self.alias)

    def describe(self) -> dict[str, Any]:
        """The contents of model.json: everything but the weights that rebuilds the model."""
        return {
            "kind": "images",
            "shape": list(self.spec.shape),
            **self.architecture,
            "components": self.spec.components,
            "autoregressive": self.spec.autoregressive,
            "objective": self.objective,
            "dropout": self.dropout,
            "schedule": dataclasses.asdict(self.schedule),
            "classes": list(self.classes),
            "frequencies": list(self.frequencies),
            "repair": self.repair,
            "defaults": dataclasses.asdict(self.defaults),
            "values": self.space.values.describe(),
            "preparation": self.preparation,
            "given": self.given_space and _describe_given(self.given_space),
            "autoencoder": self.space.autoencoder and dataclasses.asdict(self.space.autoencoder),
        }

    def digest(self) -> str:
        """The hash that identifies the model in its saved folder. It is the same on any device."""
        return files.identity(self.describe(), self.state_dict(), self.alias)

    def batch_slices(self, n: int, batch_size: int | None = None) -> Iterator[slice]:
        """Slices that split n images into batches. The last may reach past n."""
        check_integer("batch_size", self.batch_size if batch_size is None else batch_size, 1)
        if n == 0:
            raise RevgenError("There are no images or codes to work on.")
        size = min(n, batch_size or self.batch_size)
        return (slice(start, start + size) for start in range(0, n, size))


def _describe_given(space: Space) -> dict[str, Any]:
    return {"channels": space.shape[0], "values": space.values.describe()}
