"""The image model: a network and its noise levels, with the data's own images on the outside."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revgen.core.chain import Chain
from revgen.core.diffusion import DEFAULT_STEPS, Schedule
from revgen.errors import RevgenError, check_integer, class_index
from revgen.images import architecture, masks, sampler, uses
from revgen.images.autoencoder import Autoencoder
from revgen.images.conditioner import NetworkConditioner
from revgen.images.conditions import paired
from revgen.images.loss import OBJECTIVES, Noise, image_loss
from revgen.images.sampling import Defaults, Sampling
from revgen.images.space import Space, statistics_of
from revgen.networks import hints
from revgen.networks.basis import Basis
from revgen.networks.blocks import ClassEmbedding
from revgen.networks.interface import NOTHING_KNOWN, Condition, Hint, NetworkFactory, NetworkSpec
from revgen.storage import files
from revgen.storage.output import PathLike, as_path, whole_folder
from revgen.values import MAX_CHANNELS, Values

MAX_SIDE = 4096
BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**21}


class ImageModel(nn.Module):
    """A generator of images. Get one from `revgen.train`, `revgen.load` or `for_images`.

    Attributes:
        classes: The names that `label` takes, if it was trained on classes.
        frequencies: The share of the training images in each class, if that is known.
        space: The way between its images and its states.
        given_space: The same for the paired images, if it was trained on pairs.
        preparation: How files were brought to its shape, which `read_images(like=)` repeats.
        repair: The share of its training images of which a part is known.
        guide: A small network that is trained a little, and that guidance moves away from.
        defaults: The guidance and temperature that sampling uses unless it is given others.
        last_step_scales: A factor on the scales of the step down to the image, by coefficient.
    """

    last_step_scales: Tensor

    sample, batches, reverse, states = uses.sample, uses.batches, uses.reverse, uses.states
    trace, bits_per_dim, calibrated = uses.trace, uses.bits_per_dim, uses.calibrated
    encode, decode, reverse_float = uses.encode, uses.decode, uses.reverse_float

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
        self.defaults = Defaults(**defaults or {})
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
        """An untrained model that is fitted to the shape and statistics of the images.

        Args:
            images: (N, C, H, W), of any type of integers or floats.
            widths: In place of the size's widths at each level, finest first. The last repeats.
            components: Gaussians in each mixture. By default inferred from the images.
            seed: For the first weights, and for the sample that gives the statistics.
            classes: The names of the classes that training will label images with.
            autoregressive: Without it the entries of a step are independent. With one component
                too, that is the textbook Gaussian kernel.
            objective: What training is for, "samples" or "likelihood".
            size: Of the network: "tiny" (the default), "small", "base", "medium" or "large".
            dropout: The share of each block's hidden channels that training drops.
            network: In place of revgen's own, a function from a `NetworkSpec` to a network.
            repair: The share of training images of which a part is known, which prepares the model
                to inpaint and to upscale.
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

    def with_classes(self, classes: Sequence[str]) -> "ImageModel":
        """A copy to fine-tune on these classes. A new class starts out as the null class."""
        model = copy.deepcopy(self)
        model.classes, model.spec = tuple(classes), self.spec._replace(classes=len(classes))
        model.frequencies = self.frequencies if model.classes == self.classes else ()
        rows = [self.classes.index(name) if name in self.classes else -1 for name in classes]
        for layer in model.network.modules():
            if isinstance(layer, ClassEmbedding):
                layer.rearrange(rows, self.like)
        return model.unfreeze()

    def unfreeze(self) -> "ImageModel":
        """Make the network's weights trainable, except those that it was built with frozen."""
        for name, weight in self.network.named_parameters():
            weight.requires_grad_(name not in self.frozen)
        if self.guide is not None:  # It trains apart, and DDP must not wait for its gradient.
            self.guide.requires_grad_(False)
        return self

    def set_networks(
        self, network: dict[str, Any], guide: dict[str, Any] | None, own: NetworkFactory | None
    ) -> None:
        """Build untrained networks from their descriptions."""
        self.architecture: dict[str, Any] = {"network": network, "guide": guide}
        self.network = architecture.build_network(network, self.spec, own)
        self.frozen = {name for name, p in self.network.named_parameters() if not p.requires_grad}
        guide_spec = self.spec._replace(components=1, classes=0)  # Guidance reads only its means.
        self.guide = None if guide is None else architecture.build_network(guide, guide_spec)

    def set_dropout(self, share: float) -> None:
        """Have training drop this share of the network's hidden channels."""
        architecture.check_architecture(dropout=share)
        if share and not hasattr(self.network, "dropout_size"):
            raise RevgenError("This model's network takes no dropout. Set model.dropout=0.")
        self.dropout = float(share)

    def set_repair(self, share: float) -> None:
        """Have this share of the training images come with a known part. New weights start at 0."""
        architecture.check_architecture(repair=share)
        if (share > 0) != self.spec.reads_known:
            if self.architecture["network"]["name"] != "ladder" or not share:
                raise RevgenError(
                    "This model's network cannot gain or lose its inputs for known pixels. Leave "
                    "out model.repair, or train a new model with it."
                )
            weights, self.spec = self.state_dict(), self.spec._replace(reads_known=True)
            with torch.random.fork_rng(devices=[]):
                self.set_networks(**self.architecture, own=None)
            for name, new in self.state_dict().items():
                if name.endswith(".hint") and name in weights:  # A pair's features come last.
                    weights[name] = F.pad(weights[name], (new.shape[1] - weights[name].shape[1], 0))
            self.load_state_dict(weights, strict=False)
        self.repair = float(share)

    def on_latents(self) -> "ImageModel":
        """A view of the model that shares its weights, and has its latents for images."""
        view = copy.copy(self)
        view.space = dataclasses.replace(self.space, autoencoder=None)
        return view

    def _apply(self, *arguments: Any, **options: Any) -> "ImageModel":
        sampler.forget(self)  # Moving or casting the weights ends the use of their graph.
        return super()._apply(*arguments, **options)

    @property
    def shape(self) -> tuple[int, ...]:
        """(C, H, W) of its images."""
        return self.space.image_shape

    @property
    def values(self) -> Values:
        """The type of its images, and each channel's offset and scale."""
        return self.space.image_values

    @property
    def like(self) -> Tensor:
        """A tensor with the model's floating-point type and device, to pass to `Tensor.to`."""
        return self.last_step_scales

    @property
    def device(self) -> torch.device:
        """Where the model computes."""
        return self.like.device

    @property
    def batch_size(self) -> int:
        """How many images it works on at a time, unless told otherwise."""
        channels, height, width = self.spec.shape
        return max(1, BATCH_PIXELS[self.device.type] * 4 // (max(4, channels) * height * width))

    def loss(
        self,
        images: Tensor,
        generator: torch.Generator,
        labels: Tensor | None = None,
        given: Tensor | None = None,
    ) -> Tensor:
        """The training loss on a batch of images, each integer spread over its bin.

        `labels` index `classes`, with -1 for an image of no class. With an autoencoder, the batch
        may also be the images' latents.
        """
        return self(*self.loss_inputs(images, generator, labels, given))

    def loss_inputs(
        self,
        images: Tensor,
        generator: torch.Generator | None,
        labels: Tensor | None = None,
        given: Tensor | None = None,
        *,
        like: Tensor | None = None,
    ) -> tuple[Tensor, Condition, Noise]:
        """The arguments of `forward` for a batch, with new noise, placed `like` the weights."""
        are_latents = self.space.autoencoder is not None and images.is_floating_point()
        space = self.on_latents().space if are_latents else self.space
        x = space.states(images, self.like if like is None else like)
        bins, condition = space.bins(x), self.condition(None, len(x))
        uniform = torch.rand(x.shape, generator=generator, device=x.device, dtype=x.dtype)
        channels = cast(int, self.network.dropout_size) if self.training and self.dropout else 0
        noise = Noise.draw(x, channels, generator)
        if labels is not None and self.classes:
            condition = Condition(labels.to(condition.label))
        if self.given_space is not None:
            inputs = paired(self, None) if given is None else given
            condition = condition._replace(given=self.given_space.states(inputs, x))
        if self.spec.reads_known:
            known, missing = masks.random_known(x, bins, self.repair, generator)
            condition = condition._replace(known=known, missing=missing)
        return x + bins * (uniform - 0.5), condition, noise

    def forward(
        self, x_0: Tensor, condition: Condition, noise: Noise, of_guide: bool = False
    ) -> Tensor:
        """The network's loss, or the guide's, as a pure function: no noise drawn, no value read."""
        if of_guide and self.guide is not None:
            return image_loss(self, self.guide, x_0, condition, noise._replace(dropout=None))
        return image_loss(self, self.network, x_0, condition, noise)

    def condition(self, label: str | None, n: int = 1) -> Condition:
        """The condition of n images of a class. One row serves any number of images."""
        return Condition(torch.full((n,), class_index(label, self.classes), device=self.device))

    def hints(self, condition: Condition) -> list[Hint] | None:
        """What the network reads of a condition beside its class."""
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
        sampling, given = uses.settings(self, options)
        count = max([1, *(len(x) for x in vars(given).values() if isinstance(x, Tensor))])
        return sampling.chain(self, given.rows(range(count)).on_device(count))

    def noise_shape(self, steps: int = DEFAULT_STEPS, exact: bool = False) -> tuple[int, ...]:
        """(blocks, C, H, W) of one image's v: a block for the first state and one for each step."""
        sampling = Sampling(steps, exact=exact)
        return (1 + sampling.steps + sampling.exact, *self.spec.shape)

    def save(self, folder: PathLike) -> None:
        """Write `model.json` and `model.safetensors` into a new or empty folder."""
        with whole_folder(as_path(folder)) as scratch:
            files.write(scratch, self.describe(), self.state_dict(), self.alias)

    def describe(self) -> dict[str, Any]:
        """All that rebuilds the model, its weights aside, as plain values."""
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
        """The hash in the model's folder, which is the same on every device."""
        return files.identity(self.describe(), self.state_dict(), self.alias)

    def parts(self, n: int, batch_size: int | None = None) -> Iterator[slice]:
        """The batches of n images. All are equally long, so the last may reach past n."""
        check_integer("batch_size", self.batch_size if batch_size is None else batch_size, 1)
        if n == 0:
            raise RevgenError("There are no images or codes to work on.")
        size = min(n, batch_size or self.batch_size)
        return (slice(start, start + size) for start in range(0, n, size))


def _describe_given(space: Space) -> dict[str, Any]:
    return {"channels": space.shape[0], "values": space.values.describe()}
