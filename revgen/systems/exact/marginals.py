"""The cdfs of an unconditional distribution, and reverse noise that is not uniform (Theorem 5)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from revgen.core.chain import ReverseStep
from revgen.core.tensors import as_floats
from revgen.errors import RevgenError
from revgen.systems.exact.closed import ClosedForm
from revgen.systems.exact.posterior import Posterior
from revgen.systems.exact.quadrature import MAX_ENTRIES, Accuracy, Quadrature
from revgen.systems.laws import VectorLaw
from revgen.systems.simulation import PROBE_PATHS, seeded


def as_conditioner(law: VectorLaw) -> Posterior:
    """Wrap a distribution as a conditioner without x_next. Its density must integrate to 1."""
    if law.gaussians:
        return ClosedForm(law.gaussians, 0)
    if law.size > MAX_ENTRIES:
        raise RevgenError(
            f"{law.name} has {law.size} entries. Beyond {MAX_ENTRIES}, it must be a Gaussian or a "
            "mixture of them."
        )
    with seeded(0):
        x = law.sample(PROBE_PATHS).double()
    rough, fine = (Quadrature.of(law, x, law.bounds, Accuracy(error)) for error in (1e-4, 1e-9))
    demand = f"The density of {law.name} must integrate to 1 over its support"
    try:
        with torch.no_grad():
            mass = float(rough.log_marginal(x).exp())
    except RevgenError as error:
        raise RevgenError(f"{demand}. {error}") from error
    if abs(mass - 1) > 1e-3:
        raise RevgenError(f"{demand}, not to {mass:.4g}.")
    return fine


class Relabelled:
    """A reverse step driven by noise v whose entries are independent draws from `marginal`."""

    def __init__(self, step: ReverseStep[Any], marginal: Distribution) -> None:
        if not isinstance(step, ReverseStep):
            raise RevgenError(
                f"step must be one step, such as chain[0], not a {type(step).__name__}."
            )
        law = VectorLaw("marginal", marginal)
        if law.size != 1:
            raise RevgenError(f"marginal must be over scalars, not over {law.size} entries.")
        self.step, self.marginal = step, as_conditioner(law)

    def h(self, x_next: Tensor, u: Tensor) -> Tensor:
        """Return the reverse noise v = h(x_next, u)."""
        return _entrywise(self.marginal.decode, self.step.encode(x_next, u))

    def __call__(self, x_next: Tensor, v: Tensor) -> Tensor:
        """Return the previous state x = a(x_next, v)."""
        return self.step.back(x_next, _entrywise(self.marginal.encode, as_floats("v", v).double()))


def _entrywise(function: Callable[[None, Tensor], Tensor], x: Tensor) -> Tensor:
    return function(None, x[..., None])[..., 0]
