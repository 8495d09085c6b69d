"""Exact and learned reversals of systems on vectors, each beside its target.

python -m benchmarks.reversal [closed] [quadrature] [tails] [learned]
"""

import functools
import math
import sys

import torch
from scipy import optimize, stats

import revgen
from benchmarks.timing import report, seconds
from revgen.systems import examples, paper_figures
from revgen.systems.distances import sliced_wasserstein

A, MU, SIGMA = 0.8, 3.0, 0.6


def by_brentq(x_next: float, v: float) -> float:
    """Section VIII's reverse step, with the paper's cdf in plain floats."""
    q = SIGMA**2 + 1
    gamma, s = 1 / (1 + math.exp((2 * MU * x_next - MU**2) / (2 * q))), SIGMA * (2 / q) ** 0.5
    first, second = x_next / q, (x_next - MU) / q

    def gap(u: float) -> float:
        return (
            gamma * math.erfc((first - u) / s) + (1 - gamma) * math.erfc((second - u) / s)
        ) / 2 - v

    return (x_next - optimize.brentq(gap, second - 6, first + 6)) / A


def by_brentq_and_norm(x_next: float, v: float) -> float:
    """The same with SciPy's own normal cdf, as it is usually written."""
    q = SIGMA**2 + 1
    gamma, s = 1 / (1 + math.exp((2 * MU * x_next - MU**2) / (2 * q))), SIGMA / q**0.5
    means = [x_next / q, (x_next - MU) / q]
    u = optimize.brentq(
        lambda u: stats.norm.cdf(u, means, s) @ [gamma, 1 - gamma] - v, means[1] - 6, means[0] + 6
    )
    return (x_next - u) / A


def problem(example: examples.Example, n: int) -> tuple[torch.Tensor, torch.Tensor]:
    paths = revgen.simulate(*example, n)
    return paths.x[-1], torch.rand_like(paths.u[-1])


def closed() -> None:
    example = examples.section8(A, MU, SIGMA)
    step, (x, v) = revgen.exact_reversal(*example)[0], problem(example, 4 * 10**6)
    for n in 10**4, 4 * 10**6, 10**6:
        ours = seconds(functools.partial(step, x[:n], v[:n]), 3)
        report(f"Section VIII, {n:,} points in float64", f"{ours:.3f} s", "target 1" * (n == 10**6))
    report(
        "  in float32", f"{seconds(functools.partial(step, x[:n].float(), v[:n].float())):.3f} s"
    )
    for name, peer, n in (
        ("scipy.stats.norm", by_brentq_and_norm, 1000),
        ("math.erfc", by_brentq, 50_000),
    ):
        pairs = torch.cat([x, v], 1)[:n].tolist()
        loop = functools.partial(lambda peer, pairs: [peer(*pair) for pair in pairs], peer, pairs)
        torch.testing.assert_close(step(x[:n], v[:n])[:, 0].tolist(), loop(), atol=1e-7, rtol=0)
        report(
            f"  against a brentq loop on {name}",
            f"{seconds(loop, 3) / n * 1e6 / ours:.0f} times",
            "target 100",
        )
    for steps in 10, 100:
        chain = revgen.exact_reversal(
            [revgen.LinearSystem.diffusion(1 / steps)] * steps, example.initial
        )
        noise = torch.rand(steps + 1, 10**5, 1, dtype=torch.float64)
        report(
            f"A chain of {steps} steps on 100,000 points",
            f"{seconds(functools.partial(chain, noise), 1):.2f} s",
        )


def quadrature() -> None:
    systems, initial = examples.nonlinear()
    build = functools.partial(revgen.exact_reversal, systems[:2], initial)
    report("Quadrature, tabulating a scalar state", f"{seconds(build, 1):.1f} s")
    for m, n in (1, 5000), (2, 100), (3, 2):
        laws = [
            revgen.gaussian_mixture([1, 1], [[-1] * m, [1] * m], torch.eye(m).expand(2, m, m))
        ] * 2
        system = revgen.NonlinearSystem(lambda x, u: x + 0.3 * x.roll(1, -1).sin() + u, laws[0])
        step = revgen.exact_reversal([system], laws[1])[0]
        rate = n / seconds(
            functools.partial(step, *problem(examples.Example([system], laws[1]), n)), 1
        )
        report(
            f"Quadrature, reverse steps of a nonlinear system with m = {m}", f"{rate:,.1f} points/s"
        )


def tails() -> None:
    cauchy = torch.distributions.Cauchy(0.0, 1.0)

    def draw() -> None:
        chain = revgen.exact_reversal([revgen.LinearSystem(0.8, 1, cauchy)], cauchy)
        chain(torch.rand(2, 20, 1))

    report(
        "A Cauchy state and noise: building, and 20 draws", f"{seconds(draw, 3):.2f} s", "target 5"
    )


def learned() -> None:
    example = examples.section8()
    samples = example.initial.sample((10**6,))
    chain = revgen.learn_reversal(example.systems, samples, minutes=2, enable_progress_bar=False)
    gap = paper_figures.cdf_gap(chain[0], revgen.exact_reversal(*example)[0], example)
    report("Section VIII, largest error of the learned cdf", f"{gap:.4f}", "target 0.01")

    ring, n = examples.ring(2), 10**6
    data = ring.initial.sample((n,))
    floor = sliced_wasserstein(data, ring.initial.sample((n,)))
    chains = (
        revgen.learn_reversal(*ring, minutes=1, enable_progress_bar=False),
        revgen.moment_matched(revgen.exact_reversal(*ring)),
    )
    ours, gaussian = (sliced_wasserstein(paper_figures.draw(chain, n), data) for chain in chains)
    report(
        "The ring in two steps: learned, best Gaussian, floor",
        f"{ours:.4f} {gaussian:.4f} {floor:.4f}",
    )
    report(
        "  learned over best Gaussian, less the floor",
        f"{(ours - floor) / (gaussian - floor):.3f}",
        "target 0.1",
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"CPU, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for part in closed, quadrature, tails, learned:
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
