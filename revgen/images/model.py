"""The image model: a network and its noise levels, with 8-bit images on the outside."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from revgen.core import noise, normal
from revgen.core.chain import Chain
from revgen.core.devices import arithmetic
from revgen.core.diffusion import DEFAULT_STEPS, Schedule
from revgen.core.tensors import as_floats
from revgen.errors import RevgenError, check_choice, check_integer, place_of
from revgen.images import architecture, codes, sampler
from revgen.images.conditioner import NetworkConditioner
from revgen.images.loss import OBJECTIVES, Noise, image_loss
from revgen.images.pixels import as_bytes, as_images, as_states, count_of, gather
from revgen.images.sampling import Sampling
from revgen.networks.basis import Basis
from revgen.networks.blocks import ClassEmbedding
from revgen.networks.interface import Condition, NetworkFactory, NetworkSpec
from revgen.storage import files
from revgen.storage.output import PathLike, unused_folder

MAX_SIDE = 4096
MEASURED_ENTRIES = 2**22
"""How much of the data its statistics are taken from."""
BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**21}


class ImageModel(nn.Module):
    """A generator of images. Get one from `revgen.train`, `revgen.load` or `for_images`.

    Attributes:
        shape: (C, H, W) of its images.
        classes: The names that `label` takes, if it was trained on classes.
        white: The value of white in the 16-bit files that it was trained on, or 0.
        guide: A small network that is trained a little, and that guidance moves away from.
        temperature: A factor on the scales of the step down to the image, for each coefficient.
    """

    temperature: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        network: dict[str, Any],
        components: int,
        schedule: Schedule,
        classes: Sequence[str] = (),
        autoregressive: bool = True,
        objective: str = "samples",
        dropout: float = 0.0,
        white: int = 0,
        guide: dict[str, Any] | None = None,
        own_network: NetworkFactory | None = None,
    ) -> None:
        super().__init__()
        architecture.check_architecture(None, None, components, autoregressive, objective)
        check_choice("channels", shape[0], (1, 3))
        check_integer("white", white, 0, 2**16 - 1)
        for side in shape[1:]:
            check_integer("size", side, 1, MAX_SIDE)
        self.shape, self.classes = tuple(map(int, shape)), tuple(classes)
        self.schedule, self.objective, self.white = schedule, objective, white
        self.spec = NetworkSpec(self.shape, len(classes), int(components), bool(autoregressive))
        self.basis = Basis(self.shape)
        self.set_networks(network, guide, own_network)
        self.register_buffer("temperature", torch.ones(self.shape))
        self.set_dropout(dropout)
        self.alias: files.Alias | None = None

    @classmethod
    def for_images(
        cls,
        images: np.ndarray | Tensor,
        widths: Sequence[int] | None = None,
        components: int = architecture.COMPONENTS,
        seed: int = 0,
        classes: Sequence[str] = (),
        autoregressive: bool = True,
        objective: str = "samples",
        size: str | None = None,
        dropout: float = 0.0,
        network: NetworkFactory | None = None,
    ) -> "ImageModel":
        """An untrained model that is fitted to the shape and statistics of the images.

        Args:
            images: uint8, (N, C, H, W) with 1 or 3 channels.
            widths: In place of the size's widths at each level, finest first. The last repeats.
            components: Gaussians in each mixture.
            seed: For the first weights, and for the sample that gives the statistics.
            classes: The names of the classes that training will label images with.
            autoregressive: Without it the entries of a step are independent. With one component
                too, that is the textbook Gaussian kernel.
            objective: What training is for, "samples" or "likelihood".
            size: Of the network: "tiny" (the default), "small", "base", "medium" or "large".
            dropout: The share of each block's hidden channels that training drops.
            network: In place of revgen's own, a function from a `NetworkSpec` to a network.
        """
        options = components, autoregressive, objective, dropout
        architecture.check_architecture(size, widths, *options, network)
        count = min(len(images), max(16, MEASURED_ENTRIES // int(np.prod(images.shape[1:]))))
        chosen = np.random.default_rng(seed).choice(len(images), count, replace=False)
        sample = as_images(torch.as_tensor(images[np.sort(chosen)]).cpu())
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = cls(
                images.shape[1:],
                **architecture.describe_networks(images.shape[1:], size, widths, network),
                components=components,
                schedule=Schedule(1, 1, 1),
                classes=classes,
                autoregressive=autoregressive,
                objective=objective,
                dropout=dropout,
                own_network=network,
            )
        model.basis.fit(as_states(sample))
        model.schedule = model.basis.schedule(OBJECTIVES[objective].lowest)
        return model

    def with_classes(self, classes: Sequence[str]) -> "ImageModel":
        """A copy to fine-tune on these classes. A new class starts out as the null class."""
        model = copy.deepcopy(self)
        model.classes, model.spec = tuple(classes), self.spec._replace(classes=len(classes))
        rows = [self.classes.index(name) if name in self.classes else -1 for name in classes]
        for layer in model.modules():
            if isinstance(layer, ClassEmbedding):
                layer.rearrange(rows, self.temperature)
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
        gaussian = self.spec._replace(components=1)  # Guidance reads only its means.
        self.guide = None if guide is None else architecture.build_network(guide, gaussian)

    def set_dropout(self, share: float) -> None:
        """Have training drop this share of the network's hidden channels."""
        architecture.check_architecture(dropout=share)
        if share and not hasattr(self.network, "dropout_size"):
            raise RevgenError("This model's network takes no dropout. Set model.dropout=0.")
        self.dropout = float(share)

    def _apply(self, *arguments: Any, **options: Any) -> "ImageModel":
        sampler.forget(self)  # Moving or casting the weights ends the use of their graph.
        return super()._apply(*arguments, **options)

    @property
    def device(self) -> torch.device:
        """Where the model computes."""
        return self.temperature.device

    @property
    def batch_size(self) -> int:
        """How many images it works on at a time, unless told otherwise."""
        return max(1, BATCH_PIXELS[self.device.type] // (self.shape[1] * self.shape[2]))

    def loss(
        self, images: Tensor, generator: torch.Generator, labels: Tensor | None = None
    ) -> Tensor:
        """The training loss on a batch of uint8 images, each pixel spread over its bin.

        `labels` index `classes`, with -1 for an image of no class.
        """
        return self(*self.loss_inputs(images, generator, labels))

    def loss_inputs(
        self, images: Tensor, generator: torch.Generator | None, labels: Tensor | None = None
    ) -> tuple[Tensor, Condition, Noise]:
        """The arguments of `forward` for a batch, with new noise."""
        pixels = as_images(images, self.shape).to(self.temperature)
        condition = self.condition(None, len(pixels))
        if labels is not None and self.classes:
            condition = Condition(labels.to(condition.label))
        channels = cast(int, self.network.dropout_size) if self.training and self.dropout else 0
        return pixels, condition, Noise.draw(pixels, channels, generator)

    def forward(
        self, pixels: Tensor, condition: Condition, noise: Noise, of_guide: bool = False
    ) -> Tensor:
        """The network's loss, or the guide's, as a pure function: no noise drawn, no value read."""
        if of_guide and self.guide is not None:
            return image_loss(self, self.guide, pixels, condition, noise._replace(dropout=None))
        return image_loss(self, self.network, pixels, condition, noise)

    def condition(self, label: str | None, n: int = 1) -> Condition:
        """The condition of n images of a class. One row serves any number of images."""
        return Condition(torch.full((n,), place_of(label, self.classes), device=self.device))

    def chain(
        self,
        steps: int = DEFAULT_STEPS,
        guidance: float | None = None,
        exact: bool = False,
        label: str | None = None,
        class_guidance: float = 0.0,
    ) -> Chain[NetworkConditioner]:
        """The reverse steps, on states (N, C, H, W) whose pixels run from -1 to 1.

        With `exact` the chain has steps + 1 steps and ends on the image. Without, it ends at the
        lowest noise level, from where `reverse` goes on to the mean of the image.
        """
        sampling = Sampling(steps, guidance, exact, label=label, class_guidance=class_guidance)
        return sampling.chain(self, self.condition(label))

    def noise_shape(self, steps: int = DEFAULT_STEPS, exact: bool = False) -> tuple[int, ...]:
        """(blocks, C, H, W) of one image's v: a block for the first state and one for each step."""
        sampling = Sampling(steps, exact=exact)
        return (1 + sampling.steps + sampling.exact, *self.shape)

    def sample(
        self,
        n: int,
        *,
        seed: int = 0,
        first: int = 0,
        batch_size: int | None = None,
        **options: Any,
    ) -> Tensor:
        """Images number `first` to `first + n - 1` of a seed: uint8 (n, C, H, W), on the CPU.

        In float32 an image depends on its seed and number alone, to within one level.
        The options are the attributes of `Sampling`, such as `steps`, `guidance` and `label`.
        """
        return gather(n, self.batches(n, seed=seed, first=first, batch_size=batch_size, **options))

    def batches(
        self,
        n: int,
        *,
        seed: int = 0,
        first: int = 0,
        batch_size: int | None = None,
        **options: Any,
    ) -> Iterator[Tensor]:
        """The images of `sample`, a batch at a time, in memory that does not grow with n."""
        check_integer("seed", seed, 0, noise.MAX_KEY)
        sampling, indices = Sampling.of(options), noise.streams("sample", first, n)
        shape = self.noise_shape(sampling.steps, sampling.exact)

        def z(part: slice) -> Tensor:
            return normal.quantile(noise.uniform(seed, indices[part], shape, self.device))

        return self._draw(n, z, batch_size, sampling)

    def reverse(
        self, v: Tensor | np.ndarray, *, batch_size: int | None = None, **options: Any
    ) -> Tensor:
        """The images of your own uniform v, of shape (N, *noise_shape). Otherwise as `sample`."""
        sampling, v = Sampling.of(options), torch.as_tensor(v)
        shape = self.noise_shape(sampling.steps, sampling.exact)
        if v.shape[1:] != shape or len(v) == 0:
            raise RevgenError(
                f"v has the shape {tuple(v.shape)}, but steps={sampling.steps} and "
                f"exact={sampling.exact} need (N, {str(shape)[1:]}. See model.noise_shape."
            )

        def z(part: slice) -> Tensor:
            return NetworkConditioner.to_normal(v[part].to(self.device))

        return gather(len(v), self._draw(len(v), z, batch_size, sampling))

    @torch.inference_mode()
    def states(self, n: int, *, seed: int = 0, first: int = 0, **options: Any) -> Tensor:
        """The way from noise to the images of `sample`, as uint8 (n, steps + 2, C, H, W)."""
        sampling = Sampling.of(options)
        chain = sampling.chain(self, self.condition(sampling.label))
        shape = self.noise_shape(sampling.steps, sampling.exact)
        v = noise.uniform(seed, noise.streams("sample", first, n), shape, self.device)
        blocks = normal.quantile(v).to(self.temperature).unbind(1)
        with arithmetic(self.device, sampling.precision):
            states = list(chain.states(blocks))
            if not sampling.exact:
                states.append(chain[0].conditioner.denoise(states[-2], blocks[-1]))
        return as_bytes(torch.stack(states, 1))

    @torch.no_grad()
    def trace(
        self,
        images: Any,
        *,
        steps: int = DEFAULT_STEPS,
        seed: int = 0,
        first: int = 0,
        label: str | None = None,
        dequantise: bool = True,
    ) -> codes.Trace:
        """A random forward path from each of a batch of uint8 images, under the exact chain.

        Image i uses stream `first + i` of the seed. It starts anywhere in its pixels' bins, or
        without `dequantise` at their centres.
        """
        chain = self.chain(steps, exact=True, label=label)
        pixels = as_images(images, self.shape).to(self.temperature)
        with arithmetic(self.device, "float32"):
            return codes.trace(chain, *codes.draw_path(pixels, len(chain), seed, first, dequantise))

    @torch.no_grad()
    def calibrated(self, images: Any) -> "ImageModel":
        """A copy whose step down to the image has the spread that suits this batch of images.

        Training learns the spread of its own noisy weights' errors, and their average errs less.
        Only likelihoods, codes and `exact` use that step.
        """
        model, pixels = copy.deepcopy(self), as_images(images, self.shape).to(self.temperature)
        x_0, (u,) = codes.draw_path(pixels, steps=1, seed=0, first=0, dequantise=True)
        model.temperature.fill_(1)
        with arithmetic(self.device, "float32"):
            model.temperature = codes.best_temperature(model.chain(exact=True)[0], x_0, u)
        return model

    def bits_per_dim(
        self,
        images: Any,
        *,
        steps: int = DEFAULT_STEPS,
        seed: int = 0,
        first: int = 0,
        label: str | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """An estimate for each uint8 image, whose expectation bounds -log2 P(image) / (C H W)."""
        traces = self._traces(images, first, batch_size, steps=steps, seed=seed, label=label)
        return gather(count_of(images), (trace.bits.sum(1) for trace in traces))

    def encode(
        self,
        images: Any,
        *,
        steps: int = DEFAULT_STEPS,
        seed: int = 0,
        first: int = 0,
        label: str | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """Codes (N, steps + 2, C, H, W) of uint8 images. Each seed gives an image another code.

        They are computed and kept in float64, so that `decode` returns every 8-bit value on any
        device and in any batch.
        """
        precise = copy.deepcopy(self).double()
        traces = precise._traces(
            images, first, batch_size, steps=steps, seed=seed, label=label, dequantise=False
        )
        return gather(count_of(images), (trace.z for trace in traces))

    @torch.no_grad()
    def decode(self, z: Any, *, label: str | None = None, batch_size: int | None = None) -> Tensor:
        """The uint8 images of codes. Give the label that they were encoded with."""
        z = as_floats("z", z)
        if z.ndim != 5 or z.shape[1] < 3 or z.shape[2:] != self.shape:
            raise RevgenError(
                f"Codes have the shape (N, steps + 2, {str(self.shape)[1:]}, not {tuple(z.shape)}."
            )
        chain = copy.deepcopy(self).double().chain(z.shape[1] - 2, exact=True, label=label)
        batches = (z[part].unbind(1) for part in self.parts(len(z), batch_size))
        return gather(len(z), (as_bytes(chain.decode(blocks)) for blocks in batches))

    def render(self, z: Tensor, condition: Condition, sampling: Sampling) -> Tensor:
        """One batch of images from z = Phi^-1(v), as floats, with no CUDA graph."""
        chain, blocks = sampling.chain(self, condition), z.unbind(1)
        with arithmetic(self.device, sampling.precision):
            if sampling.exact:
                return chain.decode(blocks)
            x_next = Chain(chain.steps[1:], chain.start).decode(blocks[:-1])
            return chain[0].conditioner.denoise(x_next, blocks[-1])

    def save(self, folder: PathLike) -> None:
        """Write `model.json` and `model.safetensors` into a new or empty folder."""
        files.write(unused_folder(folder), self.describe(), self.state_dict(), self.alias)

    def describe(self) -> dict[str, Any]:
        """All that rebuilds the model, its weights aside, as plain values."""
        return {
            "kind": "images",
            "shape": list(self.shape),
            **self.architecture,
            "components": self.spec.components,
            "autoregressive": self.spec.autoregressive,
            "objective": self.objective,
            "dropout": self.dropout,
            "schedule": dataclasses.asdict(self.schedule),
            "classes": list(self.classes),
            "white": self.white,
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

    def _traces(
        self, images: Any, first: int, batch_size: int | None, **options: Any
    ) -> Iterator[codes.Trace]:
        for part in self.parts(len(images), batch_size):
            yield self.trace(images[part], first=first + part.start, **options)

    def _draw(
        self, n: int, z: Callable[[slice], Tensor], batch_size: int | None, sampling: Sampling
    ) -> Iterator[Tensor]:
        """Batches of images from their z. Arguments are refused now, and not at the first batch."""
        place_of(sampling.label, self.classes)
        noises = (z(part).to(self.temperature) for part in self.parts(n, batch_size))
        batches = ((block, self.condition(sampling.label, len(block))) for block in noises)
        return sampler.draw(self, sampling, min(n, batch_size or self.batch_size), batches)
