"""The image model: a ladder and its noise levels, with 8-bit images on the outside."""

import copy
import dataclasses
import difflib
import functools
import hashlib
import itertools
import json
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revgen.core import cuda, noise, normal
from revgen.core.chain import Chain, ReverseStep
from revgen.core.devices import arithmetic
from revgen.core.diffusion import Diffusion, Schedule
from revgen.core.vectors.rows import as_floats
from revgen.errors import RevgenError, check_choice, check_integer
from revgen.learned import codes, files
from revgen.learned.architecture import COMPONENTS, WIDTHS, check_architecture
from revgen.learned.conditioner import LadderConditioner, LadderStart
from revgen.learned.ladder import Ladder
from revgen.learned.loss import DEFAULT_STEPS, OBJECTIVES, ladder_loss
from revgen.learned.pixels import as_bytes, as_images
from revgen.learned.sampling import Sampling
from revgen.output import PathLike, unused_folder

MAX_SIDE = 4096
MEASURED_ENTRIES = 2**22
"""How much of the data its statistics are taken from."""
BATCH_PIXELS = {"cpu": 2**17, "cuda": 2**21}


class ImageModel(nn.Module):
    """A generator of images. Get one from `revgen.train`, `revgen.load` or `for_images`.

    Attributes:
        shape: (C, H, W) of its images.
        classes: The names that `label` takes, if it was trained on classes.
    """

    def __init__(
        self,
        shape: Sequence[int],
        widths: Sequence[int],
        components: int,
        schedule: Schedule,
        classes: Sequence[str] = (),
        autoregressive: bool = True,
        objective: str = "samples",
    ) -> None:
        super().__init__()
        check_architecture(widths, components, autoregressive, objective)
        check_choice("channels", shape[0], (1, 3))
        for side in shape[1:]:
            check_integer("size", side, 1, MAX_SIDE)
        self.shape, self.widths, self.schedule = tuple(shape), tuple(widths), schedule
        self.classes, self.objective = tuple(classes), objective
        self.ladder = Ladder(shape, widths, components, len(classes), autoregressive)

    @classmethod
    def for_images(
        cls,
        images: np.ndarray | Tensor,
        widths: Sequence[int] = WIDTHS,
        components: int = COMPONENTS,
        seed: int = 0,
        classes: Sequence[str] = (),
        autoregressive: bool = True,
        objective: str = "samples",
    ) -> "ImageModel":
        """An untrained model that is fitted to the shape and statistics of the images.

        Args:
            images: uint8, (N, C, H, W) with 1 or 3 channels.
            widths: The network's width at each level, finest first. The last one repeats.
            components: Gaussians in each mixture.
            seed: For the first weights, and for the sample that gives the statistics.
            classes: The names of the classes that training will label images with.
            autoregressive: Without it the entries of a step are independent. With one component
                too, that is the textbook Gaussian kernel.
            objective: What training is for, "samples" or "likelihood".
        """
        count = min(len(images), max(16, MEASURED_ENTRIES // int(np.prod(images.shape[1:]))))
        chosen = np.random.default_rng(seed).choice(len(images), count, replace=False)
        sample = as_images(torch.as_tensor(images[np.sort(chosen)]).cpu())
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            shape, levels = images.shape[1:], Schedule(1, 1, 1)
            model = cls(shape, widths, components, levels, classes, autoregressive, objective)
        levels = model.ladder.measure(sample / 127.5 - 1)
        model.schedule = dataclasses.replace(
            levels, lowest=OBJECTIVES[objective].lowest or levels.lowest
        )
        return model

    def with_classes(self, classes: Sequence[str]) -> "ImageModel":
        """A copy to fine-tune on these classes. A new class starts out as the null class."""
        model = copy.deepcopy(self)
        rows = self.ladder.centre.new_zeros(len(classes), sum(self.ladder.widths))
        if (old := self.ladder.labels) is not None:
            known = dict(zip(self.classes, old.detach(), strict=True))
            for name, row in zip(classes, rows, strict=True):
                row += known.get(name, 0)
        model.classes, model.ladder.labels = tuple(classes), nn.Parameter(rows) if classes else None
        return model

    @property
    def device(self) -> torch.device:
        """Where the model computes."""
        return self.ladder.centre.device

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
        pixels = as_images(images, self.shape).to(self.ladder.centre)
        jitter = torch.rand(pixels.shape, generator=generator, device=self.device) - 0.5
        x_0, labels = (pixels + jitter) / 127.5 - 1, labels if self.classes else None
        objective = OBJECTIVES[self.objective]
        return ladder_loss(self.ladder, self.schedule, objective, x_0, generator, labels)

    def chain(
        self,
        steps: int = DEFAULT_STEPS,
        guidance: float | None = None,
        exact: bool = False,
        label: str | None = None,
        class_guidance: float = 0.0,
    ) -> Chain[LadderConditioner]:
        """The reverse steps, on states (N, C, H, W) whose pixels run from -1 to 1.

        With `exact` the chain has steps + 1 steps and ends on the image. Without, it ends at the
        lowest noise level, from where `reverse` goes on to the mean of the image.
        """
        sampling = Sampling(steps, guidance, exact, label=label, class_guidance=class_guidance)
        return self._chain_of(sampling)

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
        batches = self.batches(n, seed=seed, first=first, batch_size=batch_size, **options)
        return self._gather(n, batches)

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
        return self._run(
            n, lambda part: noise.uniform(seed, indices[part], shape), batch_size, sampling
        )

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
        return self._gather(len(v), self._run(len(v), v.__getitem__, batch_size, sampling))

    @torch.inference_mode()
    def states(self, n: int, *, seed: int = 0, first: int = 0, **options: Any) -> Tensor:
        """The way from noise to the images of `sample`, as uint8 (n, steps + 2, C, H, W)."""
        sampling = Sampling.of(options)
        chain, shape = self._chain_of(sampling), self.noise_shape(sampling.steps, sampling.exact)
        v = noise.uniform(seed, noise.streams("sample", first, n), shape)
        blocks = normal.quantile(v).to(self.ladder.centre).unbind(1)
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
        x_0, u = self._path(images, steps, seed, first, dequantise)
        with arithmetic(self.device, "float32"):
            return codes.trace(self.chain(steps, exact=True, label=label), x_0, u)

    @torch.no_grad()
    def calibrated(self, images: Any) -> "ImageModel":
        """A copy whose step down to the image has the spread that suits this batch of images.

        Training learns the spread of its own noisy weights' errors, and their average errs less.
        Only likelihoods, codes and `exact` use that step.
        """
        model, (x_0, u) = copy.deepcopy(self), self._path(images, DEFAULT_STEPS, 0, 0, True)
        model.ladder.temperature.fill_(1)
        with arithmetic(self.device, "float32"):
            model.ladder.temperature = codes.best_temperature(model.chain(exact=True)[0], x_0, u[0])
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
        trace = functools.partial(self.trace, steps=steps, seed=seed, label=label)
        return self.by_batch(lambda x, i: trace(x, first=first + i).bits.sum(1), images, batch_size)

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
        trace = functools.partial(
            precise.trace, steps=steps, seed=seed, label=label, dequantise=False
        )
        return self.by_batch(lambda x, i: trace(x, first=first + i).z, images, batch_size)

    @torch.no_grad()
    def decode(self, z: Any, *, label: str | None = None, batch_size: int | None = None) -> Tensor:
        """The uint8 images of codes. Give the label that they were encoded with."""
        z = as_floats("z", z)
        if z.ndim != 5 or z.shape[1] < 3 or z.shape[2:] != self.shape:
            raise RevgenError(
                f"Codes have the shape (N, steps + 2, {str(self.shape)[1:]}, not {tuple(z.shape)}."
            )
        precise = copy.deepcopy(self).double()
        chain = precise.chain(z.shape[1] - 2, exact=True, label=label)
        return self.by_batch(lambda x, _: as_bytes(chain.decode(x.unbind(1))), z, batch_size)

    def render(self, z: Tensor, sampling: Sampling) -> Tensor:
        """One batch of images from z = Phi^-1(v), as floats, with no CUDA graph."""
        chain = self._chain_of(sampling)
        blocks = z.unbind(1)
        with arithmetic(self.device, sampling.precision):
            if sampling.exact:
                return chain.decode(blocks)
            x_next = Chain(chain.steps[1:], chain.start).decode(blocks[:-1])
            return chain[0].conditioner.denoise(x_next, blocks[-1])

    def save(self, folder: PathLike) -> None:
        """Write `model.json` and `model.safetensors` into a new or empty folder."""
        files.write(unused_folder(folder), self.describe(), self.state_dict())

    def describe(self) -> dict[str, Any]:
        """All that rebuilds the model, its weights aside, as plain values."""
        return {
            "kind": "images",
            "shape": list(self.shape),
            "widths": list(self.widths),
            "components": self.ladder.components,
            "autoregressive": self.ladder.autoregressive,
            "objective": self.objective,
            "schedule": dataclasses.asdict(self.schedule),
            "classes": list(self.classes),
        }

    def digest(self) -> str:
        """A hash of the description and the weights, which is the same on every device."""
        digest = hashlib.sha256(json.dumps(self.describe()).encode())
        for weight in self.state_dict().values():
            digest.update(weight.cpu().numpy().tobytes())
        return digest.hexdigest()

    def _chain_of(self, how: Sampling) -> Chain[LadderConditioner]:
        times = torch.arange(how.steps + 1, dtype=torch.float64, device="cpu") / how.steps
        levels = ([0.0] if how.exact else []) + self.schedule(times).tolist()
        steps, number = [], self.class_number(how.label)
        for k, forward in enumerate(itertools.starmap(Diffusion, itertools.pairwise(levels))):
            guidance = how.guidance_at(k)
            law = LadderConditioner(self.ladder, forward, guidance, number, how.class_guidance)
            steps.append(ReverseStep(forward, law))
        return Chain(tuple(steps), LadderStart(self.ladder, levels[-1]))

    def _path(
        self, images: Any, steps: int, seed: int, first: int, dequantise: bool
    ) -> tuple[Tensor, Tensor]:
        """x_0, and the forward noise of each step."""
        pixels = as_images(images, self.shape).to(self.ladder.centre)
        streams = noise.streams("encode", first, len(pixels))
        v = noise.uniform(seed, streams, self.noise_shape(steps, exact=True))
        v = v.to(pixels).transpose(0, 1)
        return (pixels + dequantise * (v[0] - 0.5)) / 127.5 - 1, normal.quantile(v[1:])

    def class_number(self, label: str | None) -> int:
        """The place of a label in `classes`, or -1 for no label."""
        if label is None:
            return -1
        if isinstance(label, list | tuple):
            raise RevgenError("label names one class for all the images. Call once for each class.")
        names = [unicodedata.normalize("NFC", name) for name in (str(label), *self.classes)]
        if names[0] not in names[1:]:
            near = difflib.get_close_matches(names[0], self.classes, 10, cutoff=0)
            more = ", ..." if len(self.classes) > len(near) else "."
            cure = f"Choose from: {', '.join(map(repr, near))}{more}" if near else "Leave it out."
            raise RevgenError(
                f"label={label!r} is not one of the model's {len(self.classes)} classes. {cure}"
            )
        return names.index(names[0], 1) - 1

    def _run(
        self, n: int, v: Callable[[slice], Tensor], batch_size: int | None, sampling: Sampling
    ) -> Iterator[Tensor]:
        self.class_number(sampling.label)
        size = self._batch_size(n, batch_size)
        return (self._images(v(slice(i, i + size)), size, sampling) for i in range(0, n, size))

    def _batch_size(self, n: int, batch_size: int | None) -> int:
        check_integer("batch_size", self.batch_size if batch_size is None else batch_size, 1)
        return max(1, min(n, batch_size or self.batch_size))

    def by_batch(
        self, function: Callable[[Any, int], Tensor], rows: Any, batch_size: int | None = None
    ) -> Tensor:
        """`function` of each batch of rows and of its place, gathered on the CPU."""
        if len(rows) == 0:
            raise RevgenError("There are no images or codes to work on.")
        size = self._batch_size(len(rows), batch_size)
        return torch.cat([function(rows[i : i + size], i).cpu() for i in range(0, len(rows), size)])

    @torch.inference_mode()
    def _images(self, v: Tensor, full_size: int, sampling: Sampling) -> Tensor:
        z = LadderConditioner.to_normal(v.to(self.device)).to(self.ladder.centre)
        render = functools.partial(self.render, sampling=sampling)
        if cuda.solver(z) is None:  # The torch inverse waits for the device, so cannot be recorded.
            return as_bytes(render(z))
        return as_bytes(cuda.replay(self, (full_size, sampling, self.schedule), render, z))

    def _gather(self, n: int, batches: Iterator[Tensor]) -> Tensor:
        images, done = torch.empty(n, *self.shape, dtype=torch.uint8, device="cpu"), 0
        for batch in batches:
            images[done : done + len(batch)] = batch
            done += len(batch)
        return images
