"""Effective samples per second on a total-variation deblurring posterior, against deepinv.

The effective sample size is the harmonic mean over the pixels, by batch means. The bias is that of
the mean standard deviation, against a long run with a fifth of the smoothing. deepinv's ULA and
SK-ROCK get this package's operators, and either their own prox or this package's smoothed gradient,
which needs no inner solve.
"""

import argparse
import itertools
import time

import deepinv
import torch
from timing import describe_machine
from torch import Tensor

import torch_hbmap as hb
from torch_hbmap.core.tensors import draw_white_noise
from torch_hbmap.mcmc.moments import Moments

SIGMA, LAM, CHAIN_COUNT = 3.0, 0.08, 4
BLUR = hb.Blur(torch.ones(5, 5), "circular")


class SmoothedTV(deepinv.optim.Prior):
    """The gradient of λ·TV smoothed as in this package's sampler."""

    def __init__(self, smoothing: float) -> None:
        super().__init__()
        self.dual_step, self.tv = torch.tensor(LAM / smoothing), hb.TotalVariation()

    def grad(self, x: Tensor, *arguments: object) -> Tensor:
        dual = self.tv.conjugate_prox(self.dual_step * self.tv.transform(x), self.dual_step)
        return LAM * self.tv.transform.adjoint(dual)


class DeepinvEnvelope(deepinv.optim.Prior):
    """The gradient of the Moreau envelope of λ·TV, from deepinv's prox with warm starts."""

    def __init__(self, smoothing: float, inner_step_count: int) -> None:
        super().__init__()
        self.width, self.tv = (
            smoothing / (8 * LAM**2),
            deepinv.optim.TVPrior(n_it_max=inner_step_count),
        )

    def grad(self, x: Tensor, *arguments: object) -> Tensor:
        return (x - self.tv.prox(x, gamma=self.width * LAM)) / self.width


@torch.no_grad()
def run_deepinv_sampler(
    y: Tensor,
    start: Tensor,
    smoothing: float,
    stage_count: int,
    prior: deepinv.optim.Prior,
    seconds: float,
) -> tuple[float, Tensor]:
    """Return the effective samples per second, and the standard deviation."""
    blur, step = BLUR.prepare(start), 1 / (1 / SIGMA**2 + 8 * LAM**2 / smoothing)
    physics = deepinv.physics.LinearPhysics(blur, blur.adjoint)
    settings = {"step_size": step, "alpha": 1.0, "sigma": 1.0}
    iterator = deepinv.sampling.ULAIterator(settings)
    if stage_count > 1:
        settings |= {
            "step_size": step * (stage_count - 0.5) ** 2,
            "inner_iter": stage_count,
            "eta": 0.05,
        }
        iterator = deepinv.sampling.SKRockIterator(settings)
    data = deepinv.optim.L2(SIGMA)
    state, y = {"x": torch.cat([start] * CHAIN_COUNT)}, torch.cat([y] * CHAIN_COUNT)
    moments, start_time = Moments(state["x"], 8), time.perf_counter()
    for count in itertools.count():
        state = iterator(state, y, physics, data, prior, count)
        is_segment_end = moments.add_draws(state["x"]) and len(moments.segments) >= 4
        if is_segment_end and (elapsed := time.perf_counter() - start_time) > seconds:
            _, variance, inefficiency, _ = moments.compute_summary()
            return 1 / inefficiency.mean().item() / elapsed, variance.sqrt()
    raise AssertionError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=12, help="for each of deepinv's settings")
    seconds = parser.parse_args().seconds
    photo = hb.io.read("skimage:camera")[None, :, ::2, ::2].contiguous()
    truth = photo[..., 40:104, 90:154]
    y = BLUR(truth) + SIGMA * draw_white_noise(truth)
    reference = hb.sample(y, BLUR, SIGMA, rule=LAM, smoothing=0.05, max_iter=40_000)

    print(describe_machine())
    print("| Sampler | Effective samples per second | Bias |\n|---|---|---|")
    start_time = time.perf_counter()
    posterior = hb.sample(y, BLUR, SIGMA, rule=LAM)
    rows = {
        "torch_hbmap": (posterior.ess.item() / (time.perf_counter() - start_time), posterior.std)
    }
    priors = {
        "native prox": lambda: DeepinvEnvelope(0.25, 25),
        "our gradient": lambda: SmoothedTV(0.25),
    }
    for (label, create_prior), stage_count in itertools.product(priors.items(), (1, 3, 5)):
        name = f"SK-ROCK, {stage_count} stages" if stage_count > 1 else "ULA"
        rows[f"deepinv {name}, {label}"] = run_deepinv_sampler(
            y, reference.map.x, 0.25, stage_count, create_prior(), seconds
        )
    for name, (rate, std) in rows.items():
        print(f"| {name} | {rate:.1f} | {std.mean() / reference.std.mean() - 1:+.1%} |")

    y, start_time = BLUR(photo) + SIGMA * draw_white_noise(photo), time.perf_counter()
    result = hb.reconstruct(y, BLUR, rule=hb.EmpiricalBayes())
    print(
        f"EmpiricalBayes at 256×256: {time.perf_counter() - start_time:.1f} s, {result.status[0]}"
    )


if __name__ == "__main__":
    main()
