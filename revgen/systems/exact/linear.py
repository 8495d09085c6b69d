"""The paper's formulas for linear systems: affine reversals, the score, and composing steps.

p' is the density of x_next, and the score is the gradient of log p'.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from revgen.core.tensors import as_floats
from revgen.errors import RevgenError
from revgen.systems.batching import as_rows
from revgen.systems.exact import closed
from revgen.systems.exact.posterior import Moments
from revgen.systems.forward import LinearSystem
from revgen.systems.laws import Gaussians, VectorLaw
from revgen.systems.simulation import as_systems, simulate


@dataclass(frozen=True)
class GaussianStep:
    """The linear reversal (32)-(33) of a step with Gaussian state and noise.

    v = C (x_next - next_mean) - (u - noise_mean)  ~  N(0, cov_v)
    x = mean + A (x_next - next_mean) + B v
    """

    A: Tensor
    B: Tensor
    C: Tensor
    cov_v: Tensor
    mean: Tensor
    noise_mean: Tensor
    next_mean: Tensor
    next_cov: Tensor

    def h(self, x_next: Tensor, u: Tensor) -> Tensor:
        """Return the reverse noise v = h(x_next, u)."""
        (x, u), batch = as_rows(x_next=(x_next, len(self.A)), u=(u, len(self.C)))
        v = (x - self.next_mean.to(x)) @ self.C.T.to(x) - (u - self.noise_mean.to(x))
        return v.view(*batch, len(self.C))

    def __call__(self, x_next: Tensor, v: Tensor) -> Tensor:
        """Return the previous state x = a(x_next, v)."""
        (x, v), batch = as_rows(x_next=(x_next, len(self.A)), v=(v, len(self.C)))
        x = self.mean.to(x) + (x - self.next_mean.to(x)) @ self.A.T.to(x) + v @ self.B.T.to(x)
        return x.view(*batch, len(self.A))


def gaussian_reversal(systems: Sequence[LinearSystem], initial: Distribution) -> list[GaussianStep]:
    """Return the linear reverse step of each system. x_0 and all the noise must be Gaussian."""
    state, steps = _gaussian(VectorLaw("initial", initial)), []
    simulate(systems, initial, 1)  # Raises an error if the sizes do not match.
    for system in _linear(systems):
        noise = _gaussian(system.noise)
        law = closed.ClosedForm(closed.joint(system, state, noise), system.n)
        root, tril, B = law.next_state.tril[0], law.tril[0], system.F_inverse @ system.G
        C = torch.linalg.solve_triangular(root, law.gain[0], upper=False, left=False)
        means = state.mean[0], noise.mean[0], law.next_state.mean[0]
        steps.append(
            GaussianStep(system.F_inverse - B @ C, B, C, tril @ tril.T, *means, root @ root.T)
        )
        state = law.next_state
    return steps


def affine_model(system: LinearSystem, x_next: Any, C: Any, D: Any) -> tuple[Tensor, Tensor]:
    """Apply Lemma 4: from v = C - D u, find the A and B of x = A + B v.

    C has the shape (..., m), and D has the shape (..., m, m).
    """
    n, m = _linear(system)[0].G.shape
    x_next, C, D = _shaped(x_next=(x_next, n), C=(C, m), D=(D, m, m))
    inverse, singular = torch.linalg.inv_ex(D)
    if singular.any():
        raise RevgenError("D is singular, so x_next and v do not determine u.")
    B = system.F_inverse @ system.G @ inverse
    return x_next @ system.F_inverse.T - _times(B, C), B


def affine_noise(system: LinearSystem, x_next: Any, A: Any, B: Any) -> tuple[Tensor, Tensor]:
    """Apply Lemma 4: from x = A + B v, find the C and D of v = C - D u.

    A has the shape (..., n), and B has the shape (..., n, m).
    """
    n, m = _linear(system)[0].G.shape
    x_next, A, B = _shaped(x_next=(x_next, n), A=(A, n), B=(B, n, m))
    if (torch.linalg.matrix_rank(B) < m).any():
        raise RevgenError(f"B must have rank {m}, or x and x_next do not determine v.")
    E, reach, rest = B.pinverse(), system.F_inverse @ system.G, x_next @ system.F_inverse.T - A
    C, D = _times(E, rest), E @ reach
    for found, wanted, scale in (B @ D, reach, reach), (_times(B, C), rest, A.abs() + rest.abs()):
        if (found - wanted).abs().max() > 1e-5 * scale.abs().max():
            raise RevgenError(
                "A + B v includes states from which this system cannot reach x_next: the columns "
                "of B, and F^-1 x_next - A, must lie in the range of F^-1 G."
            )
    return C, D


def moments_from_score(system: LinearSystem, score: Any, hessian: Any) -> Moments:
    """Apply Lemma 7: find the moments of U given x_next from the gradient and Hessian of log p'."""
    G = _of_standard_noise(system)
    score, hessian = _shaped(score=(score, len(G)), hessian=(hessian, len(G), len(G)))
    return Moments(-score @ G, torch.eye(G.shape[1]) + G.T @ hessian @ G)


def score_from_moments(system: LinearSystem, mean: Any, cov: Any) -> tuple[Tensor, Tensor]:
    """Apply Lemma 7: find the gradient and Hessian of log p' from the moments of U given x_next."""
    G = _of_standard_noise(system)
    if G.shape[0] != G.shape[1]:
        raise RevgenError("With m < n, the moments give the score only along the columns of G.")
    mean, cov = _shaped(mean=(mean, len(G)), cov=(cov, len(G), len(G)))
    return -mean @ G.inverse(), G.inverse().T @ (cov - torch.eye(len(G))) @ G.inverse()


def compose(systems: Sequence[LinearSystem]) -> LinearSystem:
    """Merge linear systems with Gaussian noise into one with the same distribution of x_K | x_0."""
    systems = _linear(systems)
    if len({system.n for system in systems}) > 1:
        raise RevgenError("The systems must share one size of state.")
    F = torch.eye(systems[0].n, dtype=torch.float64)
    mean, factor = F.new_zeros(len(F)), F[:, :0]
    for system in systems:
        noise = _gaussian(system.noise)
        F, mean = system.F @ F, system.F @ mean + system.G @ noise.mean[0]
        factor = torch.cat([system.F @ factor, system.G @ noise.tril[0]], 1)
    rank, (U, S, _) = int(torch.linalg.matrix_rank(factor)), torch.linalg.svd(factor, False)
    G = closed.triangular(factor) if rank == len(F) else (U * S)[:, :rank]
    return LinearSystem(F, G, Normal(G.pinverse() @ mean, 1))


def _linear(systems: Any) -> tuple[Any, ...]:
    found = as_systems(systems)
    if not all(isinstance(system, LinearSystem) for system in found):
        raise RevgenError("This needs linear systems. For others, use exact_reversal.")
    return found


def _gaussian(law: VectorLaw) -> Gaussians:
    if not law.gaussians or len(law.gaussians.mean) > 1:
        raise RevgenError(f"This needs {law.name} to be Gaussian. Otherwise, use exact_reversal.")
    return law.gaussians


def _of_standard_noise(system: LinearSystem) -> Tensor:
    """Return G, after checking that the system's noise is standard normal."""
    noise = _gaussian(_linear(system)[0].noise)
    if noise.mean.any() or (noise.tril != torch.eye(system.noise.size)).any():
        raise RevgenError(
            "The link to the score needs standard normal noise. Fold its scale into G."
        )
    return system.G


def _shaped(**named: tuple[Any, ...]) -> list[Tensor]:
    """Convert each name=(value, *trailing shape) to a float64 tensor, and check its shape."""
    tensors = [as_floats(name, value).double() for name, (value, *_) in named.items()]
    for x, (name, (_, *shape)) in zip(tensors, named.items(), strict=True):
        if list(x.shape[-len(shape) :]) != shape:
            raise RevgenError(f"{name} has the shape {tuple(x.shape)}, but must end in {shape}.")
    batches = (
        x.flatten(1 - len(given))[..., :1] for x, given in zip(tensors, named.values(), strict=True)
    )
    # Their batch shapes must broadcast.
    as_rows(**{name: (x, 1) for name, x in zip(named, batches, strict=True)})
    return tensors


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices @ vectors[..., None])[..., 0]
