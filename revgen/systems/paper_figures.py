"""The figures and the table of `revgen paper`. Each part returns a figure and some table rows."""

import math
from collections.abc import Callable
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from revgen.core.chain import Chain
from revgen.figures import panels
from revgen.systems import checks, examples, open_problems
from revgen.systems.distances import sliced_wasserstein
from revgen.systems.exact.linear import compose, gaussian_reversal
from revgen.systems.exact.reversal import exact_reversal, moment_matched
from revgen.systems.forward import LinearSystem
from revgen.systems.laws import gaussian_mixture
from revgen.systems.simulation import seeded, simulate

Part = tuple[Figure, dict[str, Any]]
Learn = Callable[..., Chain[Any]]
"""`revgen.learn_reversal`, with its training budget already set."""
SAMPLES = 50_000


def draw(chain: Chain[Any], n: int = SAMPLES) -> Tensor:
    """Sample x_0 with a fixed seed, from a chain whose noise has the same size as its state."""
    with seeded(1):
        return chain(
            torch.rand(len(chain) + 1, n, chain[0].conditioner.m, dtype=torch.float64).unbind()
        )


def cdf_gap(learned: Any, truth: Any, example: examples.Example) -> float:
    """Return the largest difference of two steps' cdfs, over the likeliest 99% of (x_1, u_0)."""
    (_, x, *_), (u, *_) = simulate(*example, SAMPLES, seed=1)
    density = truth.log_prob(x, u) + truth.conditioner.log_marginal(x)
    gap = torch.special.ndtr(learned.encode(x, u)) - torch.special.ndtr(truth.encode(x, u))
    return float(gap[density > density.quantile(0.01)].abs().max())


def few_steps(learn: Learn) -> Part:
    """Compare the exact, learned and best Gaussian reversals of (1) in 8, 4, 2 and 1 steps."""
    counts, initial = (8, 4, 2, 1), examples.ring().initial
    data, more = (simulate(*examples.ring(), SAMPLES, seed).x[0] for seed in (2, 3))
    figure, axes = panels(3, len(counts), 2.8, sharex=True, sharey=True)
    rows = {
        "Ring to another sample of it (sliced Wasserstein distance)": sliced_wasserstein(data, more)
    }
    for steps, column in zip(counts, axes.T, strict=True):
        systems = examples.diffusion(steps)
        exact = exact_reversal(systems, initial)
        learned = learn(systems, initial)
        chains = {"exact": exact, "learned": learned, "best Gaussian": moment_matched(exact)}
        label = f"{steps} step{'s' * (steps > 1)}"
        for (name, chain), axis in zip(chains.items(), column, strict=True):
            x = draw(chain)
            rows[f"Ring to its {name} reversal in {label}"] = gap = sliced_wasserstein(x, data)
            axis.plot(*x[:5000].T, ".", markersize=1, alpha=0.5)
            axis.set(xlim=(-3.2, 3.2), ylim=(-3.2, 3.2), aspect=1, xticks=[], yticks=[])
            axis.set_title(f"{name}, {label}: {gap:.3f}", fontsize=10)
    figure.suptitle("Samples of $x_0$, with their sliced Wasserstein distance to the truth")
    return figure, rows


def section8(learn: Learn) -> Part:
    """Plot the paper's worked example: the density of u, its cdf, and the reverse map."""
    example = examples.section8()
    exact, learned = exact_reversal(*example), learn(*example)
    gaussian, paths = moment_matched(exact), simulate(*example, 20_000)
    figure, (axes,) = panels(1, 3, 3.8)
    u, z = _line(-3, 3), _line(-2.5, 2.5)
    for colour, value in enumerate((0.0, 1.5, 3.0)):
        x = u.new_tensor([value])
        for step, style in (exact[0], "-"), (learned[0], "--"), (gaussian[0], ":"):
            options = {
                "ls": style,
                "color": "k" if style == "--" else f"C{colour}",
                "linewidth": {"-": 2.5, "--": 0.7, ":": 1.5}[style],
                "label": f"x' = {value:g}" * (style == "-"),
            }
            axes[0].plot(u, step.log_prob(x, u).exp(), **options)
            axes[1].plot(u, torch.special.ndtr(step.encode(x, u)), **options)
            axes[2].plot(torch.special.ndtr(z), step(x, torch.special.ndtr(z)), **options)
    for axis, labels in zip(
        axes, (("u", "p(u | x')"), ("u", "v = h(x', u)"), ("v", "x = a(x', v)")), strict=True
    ):
        axis.set(xlabel=labels[0], ylabel=labels[1])
    axes[1].legend()
    figure.suptitle("Section VIII: exact (solid), learned (dashed) and best Gaussian (dotted)")
    rows: dict[str, Any] = {
        "Section VIII, learned cdf less exact cdf": cdf_gap(learned[0], exact[0], example)
    }
    x = _line(-1, 4, 6)
    for name, chain in ("exact", exact), ("best Gaussian", gaussian):
        rows[f"Lemma 1, {name} step"] = checks.check_whiteness(chain.steps, paths)
        rows[f"Lemma 2, {name} step"] = checks.check_characteristic(chain[0], exact[0], x)
        rows[f"Theorem 3, {name} step"] = checks.check_density_ratio(chain[0], exact[0], x)
        rows[f"Theorem 6, {name} step"] = checks.check_one_curve(chain[0], exact[0], x)
    return figure, rows


def section7(_: Learn) -> Part:
    """Show that an affine reversal exists for a Gaussian state, but not for a mixture."""
    figure, (axes,) = panels(1, 3, 3.8)
    rows: dict[str, Any] = {}
    z = _line(-4, 4)
    for axis, name, mu in (axes[0], "Gaussian", 0), (axes[1], "mixture", 3):
        step, x_next = exact_reversal(*examples.section8(mu=mu))[0], _line(0, 3, 4)
        for x, mean, cov in zip(x_next, *step.conditioner.moments(x_next), strict=True):
            std = cov[0].sqrt()
            axis.plot(z, std * step.log_prob(x, mean + std * z).exp(), label=f"x' = {float(x):g}")
        axis.set(title=f"{name} state", xlabel="standardised u", ylabel="density given x'")
        rows[f"Theorem 7, affine reversal of a {name} state"] = checks.check_affine(step, x_next)
    axes[0].legend()

    covs = torch.tensor([[[1.2, 0.3], [0.3, 0.5]], [[0.4, -0.1], [-0.1, 0.9]]], dtype=torch.float64)
    plane, radius = LinearSystem(torch.eye(2), torch.eye(2)), _line(0, 12)
    step = exact_reversal([plane], gaussian_mixture([1, 1], [[-1.5, 0], [1.5, 1]], covs))[0]
    cov = step.conditioner.moments(radius * torch.tensor([0.28, 0.96])).cov
    for i, delta in enumerate(covs @ (covs + torch.eye(2)).inverse(), 1):
        axes[2].semilogy(radius, (cov - delta).norm(dim=(1, 2)), label=f"$\\Delta_{i}$")
    axes[2].set(title="Theorem 9", xlabel="x' along a ray", ylabel="distance from Cov(U | x')")
    axes[2].legend()
    figure.suptitle("Section VII: only a Gaussian state gives U one shape at every x'")

    normal = gaussian_mixture([1], [[0, 0]], covs[:1])
    systems = [LinearSystem([[0.9, 0.3], [-0.2, 0.8]], [[0.5], [0.9]])] * 3
    paths = simulate(systems, normal, 20_000)
    rows["Lemma 1, the reversal (33)"] = checks.check_whiteness(
        gaussian_reversal(systems, normal), paths
    )
    return figure, rows


def open_questions(_: Learn) -> Part:
    """Plot composed steps, the reverse of a reversal, forgetting, and the continuous limit."""
    figure, ((one, twice), (forget, limit)) = panels(2, 2, 4.2)
    systems, initial = [LinearSystem.diffusion(0.1)] * 50, examples.section8().initial
    samples = [draw(exact_reversal(steps, initial)) for steps in (systems, [compose(systems)])]
    for x, label in zip(samples, ("50 steps", "one step"), strict=True):
        one.hist(x[:, 0], 80, density=True, histtype="step", label=label)
    one.plot(x := _line(-3, 7), initial.log_prob(x).exp(), "k:", label="true density")
    one.set(title="Many steps in one", xlabel="$x_0$", ylim=(0, 0.36))

    twice.plot(u := _line(-3.5, 3.5), open_problems.noise_at_one_state(u), label="two-mode noise")
    twice.set(title="A reversal that cannot be reversed", xlabel="u at x = 0", ylabel="v")

    gaps = open_problems.forgetting()
    forget.semilogy(k := torch.arange(1, len(gaps) + 1), gaps, "o", label="two reverse paths")
    forget.semilogy(k, 0.8 ** (k / 2), "k:", label="$F^k$")
    forget.set(title="The reversal forgets as fast", xlabel="steps k", ylabel="gap")

    dts = [10.0**-power for power in (2, 2.5, 3, 3.5, 4)]
    errors = list(zip(*map(open_problems.distance_to_reverse_sde, dts), strict=True))
    rows: dict[str, Any] = {
        "Sliced Wasserstein distance of 50 steps to one": sliced_wasserstein(*samples)
    }
    for name, error, order in zip("zx", errors, (1, 1.5), strict=True):
        limit.loglog(dts, error, "o-", label=name)
        measured = math.log(error[-1] / error[-2]) / math.log(dts[-1] / dts[-2])
        rows[f"Order of {name} in the continuous limit (theory: {order})"] = measured
    limit.set(title="The continuous limit", xlabel="dt", ylabel="gap to the reverse SDE")
    for axis in figure.axes:
        axis.legend()
    return figure, rows


PARTS: tuple[Callable[[Learn], Part], ...] = (section7, section8, open_questions, few_steps)


def _line(start: float, end: float, points: int = 200) -> Tensor:
    return torch.linspace(start, end, points, dtype=torch.float64)[:, None]
