"""Proximal Langevin steps on the posterior exp(−‖y − Ax‖²/(2σ²) − λ·h(x))."""

import math

import torch
from torch import Tensor

from torch_hbmap.core.tensors import broadcast_samples, compute_norm, view_as_real
from torch_hbmap.operators.gram import Gram, LinearMap
from torch_hbmap.problem import Problem
from torch_hbmap.problem.data_term import compute_data_gradient, create_data_prox
from torch_hbmap.problem.requirements import Requirement

SAMPLING_REQUIREMENTS = (
    Requirement.CONVEX
    | Requirement.HOMOGENEOUS
    | Requirement.QUADRATIC
    | Requirement.UNCONSTRAINED
    | Requirement.NO_AUXILIARY
)
#: The width of the Moreau envelope, as a fraction of the prior's scale 1/λ.
DEFAULT_SMOOTHING = 0.25
# The preconditioned step size times the prior's Lipschitz constant. It is stable up to 2.
_STEP_SCALE = 1.6
_SKROCK_DAMPING, _MAX_STAGE_COUNT = 0.05, 30
# Differs from the seeds that users choose for simulated noise.
_SEED_OFFSET = 0x5EED_1000


class LangevinChains:
    """MYULA (Durmus, Moulines and Pereyra 2018) on a batch, with three modifications for speed:

    - The Moreau envelope is taken of φ in h = φ∘Ψ, so no step needs an inner solve.
    - Each step's noise is the mean of two successive draws (Leimkuhler and Matthews 2013). The
      variance of a Gaussian is then exact for any stable step size.
    - If A has a closed-form prox, that preconditions the step. Otherwise, if the data term is much
      stiffer than the prior, SK-ROCK (Pereyra, Vargas Mieles and Zygalakis 2020) is used.

    `problem` and `x` hold `chain_count` copies of the batch. The samples of a copy share its noise.
    """

    def __init__(
        self,
        problem: Problem,
        start: Tensor,
        chain_count: int,
        seed: int,
        smoothing: float = DEFAULT_SMOOTHING,
    ) -> None:
        self.problem = problem.stack_copies([torch.zeros_like(problem.y)] * (chain_count - 1))
        self.x = torch.cat([start] * chain_count)
        # A prior of degree 2 or more is differentiable.
        self.smoothing = smoothing if problem.degree < 2 else 1e-3
        self.generator = torch.Generator(start.device).manual_seed((_SEED_OFFSET + seed) % 2**64)
        self.noise = self._draw_noise()
        self.coefficient_shape = self.problem.prior.transform(self.x).shape

    def advance(self, lam: Tensor, sigma: Tensor, step_count: int, accelerate: bool = True) -> None:
        """Take `step_count` steps. `accelerate` biases the variance of Ax, and so of σ."""
        problem, variance = self.problem, sigma.square()
        compute_prior_gradient, lipschitz = self._create_prior_gradient(lam)
        if (gram := problem.factorisation.gram) is not None:
            step = _STEP_SCALE / lipschitz
            self._run_preconditioned(gram, compute_prior_gradient, step, variance, step_count)
            return

        def compute_gradient(x: Tensor) -> Tensor:
            data_gradient = compute_data_gradient(problem, x)
            return compute_prior_gradient(x).addcdiv_(data_gradient, broadcast_samples(variance, x))

        total_lipschitz = lipschitz + problem.factorisation.squared_norms / variance
        # SK-ROCK underestimates the variance of components that are stiff for its step size, so the
        # step is limited by the prior. A non-smooth prior attains `lipschitz` only near zero.
        max_step = (1.0 if problem.degree < 2 else 0.2) / lipschitz
        stiffness = float((total_lipschitz * max_step).max() / 2)
        stage_count = min(math.ceil(stiffness**0.5 + 0.5), _MAX_STAGE_COUNT)
        if accelerate and stage_count > 3:
            stability = (stage_count - 0.5) ** 2 * (2 - 4 * _SKROCK_DAMPING / 3) - 1.5
            step = broadcast_samples((stability / total_lipschitz).minimum(max_step), self.x)
            for _ in range(step_count):
                self._take_skrock_step(compute_gradient, step, stage_count)
            return
        step = broadcast_samples(1 / total_lipschitz, self.x)
        for _ in range(step_count):
            drifted = self.x - step * compute_gradient(self.x)
            self.x = drifted + (step / 2).sqrt() * self._draw_noise_pair()

    def _run_preconditioned(
        self,
        gram: Gram,
        compute_prior_gradient: LinearMap,
        step: Tensor,
        variance: Tensor,
        step_count: int,
    ) -> None:
        apply_prox = create_data_prox(self.problem, step, variance)
        like = self.problem.back_projection
        attenuation = 1 - (1 + gram.eigenvalues * broadcast_samples(step / variance, like)).rsqrt()
        step = broadcast_samples(step, self.x)
        noise_scale = (step / 2).sqrt()
        for _ in range(step_count):
            noise = self._draw_noise_pair()
            x = apply_prox(torch.addcmul(self.x, step, compute_prior_gradient(self.x), value=-1))
            self.x = x.addcmul_(noise_scale, noise.sub_(gram.filter(noise, attenuation)))

    def _create_prior_gradient(self, lam: Tensor) -> tuple[LinearMap, Tensor]:
        """Return the gradient of the smoothed λ·h, and its Lipschitz constant."""
        prior, degree = self.problem.prior, self.problem.degree
        inverse_width = lam ** (2 / degree - 1) / self.smoothing

        def compute_gradient(x: Tensor) -> Tensor:
            z = prior.transform(x)
            scale = broadcast_samples(inverse_width, z)
            z = scale * z
            dual = prior.conjugate_prox(z, scale, out=z)
            return broadcast_samples(lam, x) * prior.transform.adjoint(dual)

        # The envelope of a non-smooth φ has the curvature `inverse_width`; a smooth one has less.
        slope = torch.ones_like(lam)
        if degree >= 2:
            probe = self.x.new_ones(self.coefficient_shape)
            response = prior.conjugate_prox(probe, broadcast_samples(inverse_width, probe))
            slope = compute_norm(response) / compute_norm(probe)
        return compute_gradient, lam * inverse_width * slope * self.problem.transform_norm

    def _take_skrock_step(
        self, compute_gradient: LinearMap, step: Tensor, stage_count: int
    ) -> None:
        """Run SK-ROCK's Chebyshev recurrence, which is stable for steps of order stage_count²."""
        omega = 1 + _SKROCK_DAMPING / stage_count**2
        angle = math.acosh(omega)
        chebyshev = [math.cosh(stage * angle) for stage in range(stage_count + 1)]
        rate = chebyshev[-1] * math.sinh(angle) / (stage_count * math.sinh(stage_count * angle))
        noise, previous = (2 * step).sqrt() * self._draw_noise(), self.x
        gradient = compute_gradient(previous + stage_count * rate / 2 * noise)
        x = previous - rate / omega * step * gradient
        x += stage_count * rate / omega * noise
        for stage in range(2, stage_count + 1):
            ratio = 2 * chebyshev[stage - 1] / chebyshev[stage]
            drift = ratio * rate * step * compute_gradient(x)
            previous, x = x, torch.lerp(previous, x, ratio * omega) - drift
        self.x = x

    def _draw_noise_pair(self) -> Tensor:
        """Return the sum of the previous draw and a new one."""
        previous, self.noise = self.noise, self._draw_noise()
        return previous.add_(self.noise)

    def _draw_noise(self) -> Tensor:
        chain_count = self.problem.copy_count
        noise = self.x.new_empty(chain_count, *self.x.shape[1:])
        view_as_real(noise).normal_(generator=self.generator)
        batch_size = len(self.x) // chain_count
        return noise if batch_size == 1 else noise.repeat_interleave(batch_size, 0)
