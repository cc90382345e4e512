"""The entry point: validates the input, chooses the defaults, and connects the components."""

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat

import torch
from torch import Tensor, nn

from torch_hbmap.api.convex_stage import run_convex_stage
from torch_hbmap.api.inputs import (
    check_batch_axis,
    check_instance,
    check_prior,
    check_smooth_solver,
    convert_x0,
)
from torch_hbmap.core.buffers import use_buffer_pool
from torch_hbmap.core.precision import use_full_precision
from torch_hbmap.core.results import Callback, ConvergenceWarning, History, Result, Status
from torch_hbmap.core.validation import (
    check_choice,
    check_count,
    check_dtype,
    check_positive,
    expand_to_batch,
)
from torch_hbmap.likelihoods import Gaussian, Likelihood
from torch_hbmap.operators import Identity, Operator
from torch_hbmap.operators.physics import adapt_measurement, adapt_noise_model
from torch_hbmap.operators.snapshot import register_change_check, snapshot_module
from torch_hbmap.priors import Denoiser, LearnedPrior, Prior, SmoothPrior, TotalVariation
from torch_hbmap.problem import Problem
from torch_hbmap.problem.construction import build_problem
from torch_hbmap.problem.estimates import STATUSES, Solution
from torch_hbmap.problem.outer_loop import ReweightedSolve, has_majoriser
from torch_hbmap.problem.protocols import NoiseEstimator
from torch_hbmap.problem.requirements import Requirement, check_requirements
from torch_hbmap.risk.noise_estimators import ResidualNoiseEstimator, WaveletNoiseEstimator
from torch_hbmap.rules import AutoLambda, FixedLambda, Rule
from torch_hbmap.solvers import PrimalDual, Solver
from torch_hbmap.solvers.driver import Driver
from torch_hbmap.solvers.gradient_modes import (
    GRADIENT_MODES,
    mask_failed_gradients,
    tighten_tolerance,
)
from torch_hbmap.solvers.plug_and_play import compute_denoiser_sigma

_STATUS_MESSAGES = {
    Status.MAX_ITER: "reached max_iter before converging. Raise max_iter or tol.",
    Status.COLLAPSED: (
        "collapsed to a constant image, because λ diverged. Use HierarchicalLambda(beta=None) or a "
        "larger beta, and check that sigma is in the units of y."
    ),
    Status.DIVERGED: "diverged. Check that the operator and the prior return finite values.",
}
# The peak memory of a search with one perturbed copy, relative to that of one solve.
_SEARCH_MEMORY_FACTOR = 3.0


class Reconstructor(nn.Module):
    """Minimises g(Ax; y) + λ·h(x) for each sample of a batch, and chooses λ.

    Args:
        prior: h. By default, total variation.
        rule: How λ is chosen; by default, `AutoLambda()`. A number or tensor is a fixed λ.
        solver: The algorithm; by default, `PrimalDual()`, or `QuasiNewton()` for a smooth prior.
        likelihood: The data term; by default, `Gaussian(adaptive=True)`.
        nonnegative: Constrain x to be at least 0.
        gradient: "implicit" differentiates the solution, in constant memory. "unrolled"
            backpropagates through the iterations.
        compile: Run each iteration under `torch.compile`, which needs a C++ compiler on a CPU.
            The first call with each kind and size of problem takes several seconds.
        tol: The relative distance from the solution at which a sample stops. With 0, exactly
            `max_iter` iterations run. A solve that records a gradient uses a tighter one.
        max_iter: The iteration limit of one solve.
    """

    #: Whether to refuse a 3-D y that may be an image without its batch axis.
    checks_batch_axis = True

    def __init__(
        self,
        prior: Prior | None = None,
        rule: Rule | float | Tensor | None = None,
        solver: Solver | None = None,
        *,
        likelihood: Likelihood | None = None,
        nonnegative: bool = False,
        gradient: Literal["implicit", "unrolled"] = "implicit",
        compile: bool = False,
        tol: float = 1e-3,
        max_iter: int = 10_000,
    ) -> None:
        super().__init__()
        rule = FixedLambda(rule) if isinstance(rule, SupportsFloat) else rule
        self.prior = TotalVariation() if prior is None else prior
        self.rule = AutoLambda() if rule is None else rule
        self.solver = PrimalDual() if solver is None else solver
        self.likelihood = Gaussian(adaptive=True) if likelihood is None else likelihood
        self.nonnegative = nonnegative
        check_instance("likelihood", self.likelihood, Likelihood, "Gaussian() or Poisson()")
        check_instance("prior", self.prior, Prior, "TotalVariation()")
        check_instance("rule", self.rule, Rule, "AutoLambda(), or a number")
        check_instance("solver", self.solver, Solver, "PrimalDual()")
        check_choice("gradient", gradient, tuple(GRADIENT_MODES))
        self.gradient, self.compiles = gradient, compile
        check_positive("tol", tol, zero=True)
        self.tol, self.max_iter = tol, check_count("max_iter", max_iter)

    def forward(
        self,
        y: Tensor,
        operator: Operator,
        sigma: float | Tensor | None = None,
        *,
        x0: Tensor | None = None,
        callback: Callback | None = None,
    ) -> Result:
        """Reconstruct x from y = Ax + noise.

        Args:
            y: The measurements, batch first.
            operator: A, or a deepinv `LinearPhysics`.
            sigma: The noise level in the units of y, for all samples or for each. For complex data
                it is that of each real component. None estimates it.
            x0: The initial x; by default, a back-projection of y.
            callback: Called with a `Progress` every few iterations.
        """
        y, operator = adapt_measurement(y, operator)
        if (
            isinstance(y, Tensor)
            and y.dtype in (torch.float16, torch.bfloat16)
            and torch.is_autocast_enabled(y.device.type)
        ):
            y = y.float()
        check_dtype("y", y)
        if sigma is not None:
            check_positive("sigma", sigma, zero=True)
        # SUGAR differentiates the solver even inside the caller's inference mode.
        grad_enabled = torch.is_grad_enabled()
        with (
            use_full_precision(y.device),
            torch.inference_mode(False),
            torch.set_grad_enabled(grad_enabled),
        ):
            y = y.clone() if y.is_inference() else y
            operator.check_measurement(y)
            if self.checks_batch_axis:
                check_batch_axis(y, operator)
            recording = self._needs_gradient(y, operator, sigma, x0)
            operator = snapshot_module(operator) if recording else operator
            with torch.set_grad_enabled(recording), use_buffer_pool():
                sigmas = None if sigma is None else expand_to_batch("sigma", sigma, y)
                problem, solution = self._solve(y, operator, sigmas, x0, callback)
        status = tuple(STATUSES[index] for index in solution.status.tolist())
        self._warn_unconverged(status)
        x, lam = (
            mask_failed_gradients(values, solution.status)
            for values in (problem.get_image(solution.x), solution.lam)
        )
        register_change_check(
            (x, lam),
            {"operator": problem.operator, "prior.transform": problem.prior.transform},
            problem.start,
        )
        noise = solution.noise or problem.noise
        scale = problem.prior_scale
        if isinstance(problem.prior, Denoiser):
            scale = compute_denoiser_sigma(problem, solution.weight).detach()
        return Result(x, lam, noise, solution.iterations, status, solution.history, scale)

    def as_layer(
        self, operator: Operator | None = None, sigma: float | Tensor | None = None
    ) -> "Layer":
        """Return a module whose output is x alone, for `nn.Sequential` and other trainers."""
        return Layer(self, operator, sigma)

    if TYPE_CHECKING:
        __call__ = forward

    def extra_repr(self) -> str:
        names = ("solver", "nonnegative", "gradient", "compiles", "tol", "max_iter")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _solve(
        self,
        y: Tensor,
        operator: Operator,
        sigma: Tensor | None,
        x0: Tensor | None,
        callback: Callback | None,
    ) -> tuple[Problem, Solution]:
        """Build the problem, estimate σ and the start where they are needed, and run the rule."""
        check_prior(self.prior)
        is_learned = isinstance(self.prior, LearnedPrior)
        estimator = None
        if sigma is None and self.rule.needs_noise_estimate and not self.rule.adapts_to_noise:
            estimator = _select_noise_estimator(operator, self.likelihood, self.rule)
        searches = isinstance(estimator, ResidualNoiseEstimator) or (
            self.rule.needs_noise_estimate and not self.rule.differentiable
        )
        memory_factor = _SEARCH_MEMORY_FACTOR if searches or is_learned else 1.0
        prior = TotalVariation() if is_learned else self.prior
        problem = build_problem(
            y, operator, sigma, prior, self.likelihood, self.nonnegative, memory_factor
        )
        reweighted = has_majoriser(problem)
        self._check_components(problem, reweighted)
        if self.likelihood.adaptive and Requirement.QUADRATIC not in self.solver.requirements:
            problem = replace(problem, adaptive_data_term=True)

        driver = self._create_driver(problem, x0, callback)
        allows_search = prior.convex and prior.degree is not None
        estimator = None if problem.sigma_known else estimator
        stage_iterations: Tensor | int = 0
        if is_learned or (isinstance(estimator, ResidualNoiseEstimator) and not allows_search):
            problem, stage_iterations = run_convex_stage(problem, self.prior, self.rule)
        elif estimator is not None:
            estimate = estimator(problem, driver)
            problem = replace(problem, sigma=estimate.noise.sigma, noise_estimate=estimate)
        solution = self.rule(problem, ReweightedSolve(driver) if reweighted else driver)
        history = History(solution.history.iterations + stage_iterations, solution.history.lam)
        iterations = solution.iterations + stage_iterations
        return problem, solution._replace(iterations=iterations, history=history)

    def _create_driver(
        self, problem: Problem, x0: Tensor | None, callback: Callback | None
    ) -> Driver:
        is_smooth, tol = isinstance(self.prior, SmoothPrior), self.tol
        # A denoiser need not have a fixed point to a tighter tolerance.
        is_precise = is_smooth or (
            self.rule.differentiable and not isinstance(self.prior, Denoiser)
        )
        if torch.is_grad_enabled() and is_precise:
            tol = tighten_tolerance(tol, problem.sigma.dtype)
        mode = GRADIENT_MODES["implicit" if is_smooth else self.gradient]
        x0 = convert_x0(x0, problem)
        return Driver(self.solver, tol, self.max_iter, mode, x0, callback, self.compiles)

    def _check_components(self, problem: Problem, reweighted: bool) -> None:
        is_learned = isinstance(self.prior, LearnedPrior)
        problem = replace(problem, prior=self.prior) if is_learned else problem
        model = problem.prior, self.likelihood, self.nonnegative
        if not (is_learned and self.rule.accepts_learned_prior):
            check_requirements(type(self.rule).__name__, self.rule.requirements, *model)
        solver = self.solver.suited_to(problem)
        if isinstance(problem.prior, SmoothPrior):
            check_smooth_solver(solver, problem.prior)
        requirements = solver.requirements
        if reweighted:  # the solver receives only the convex majorisers
            requirements &= ~Requirement.CONVEX
        hint = "PrimalDual() supports every convex model, and Denoiser."
        check_requirements(type(self.solver).__name__, requirements, *model, hint)

    def _needs_gradient(self, y: Tensor, operator: Operator, *others: object) -> bool:
        if not torch.is_grad_enabled():
            return False
        inputs = (y, *others, *self.parameters(), *self.buffers(), *vars(self.rule).values())
        if any(isinstance(value, Tensor) and value.requires_grad for value in inputs):
            return True
        # A function may close over tensors that no module registers, so its output is checked.
        return self.prior.transform(operator.adjoint(y)).requires_grad

    def _warn_unconverged(self, statuses: tuple[Status, ...]) -> None:
        for status, explanation in _STATUS_MESSAGES.items():
            indices = [index for index, actual in enumerate(statuses) if actual is status]
            if indices and not (status is Status.MAX_ITER and self.tol == 0):
                message = f"Sample(s) {indices} of {len(statuses)} {explanation}"
                warnings.warn(message, ConvergenceWarning, stacklevel=5)


def _select_noise_estimator(
    operator: Operator, likelihood: Likelihood, rule: Rule
) -> NoiseEstimator:
    """Use wavelet details for denoising with a differentiable rule, and else the residual."""
    weights = likelihood.weights if isinstance(likelihood, Gaussian) else None
    if rule.differentiable and operator.unitary and (weights is None or (weights > 0).all()):
        return WaveletNoiseEstimator(weights)
    return ResidualNoiseEstimator()


class Layer(nn.Module):
    """`layer(y)` or `layer(y, operator)` is the reconstruction x. With no operator it denoises.

    If `sigma` is None, it uses that of a deepinv physics' Gaussian noise model.
    """

    def __init__(
        self, model: Reconstructor, operator: Operator | None, sigma: float | Tensor | None
    ) -> None:
        super().__init__()
        self.model, self.sigma = model, sigma
        self.operator = Identity() if operator is None else operator

    def forward(self, y: Tensor, operator: Operator | None = None) -> Tensor:
        operator = self.operator if operator is None else operator
        if self.sigma is None:
            return self.model(*adapt_noise_model(y, operator)).x
        return self.model(y, operator, self.sigma).x


def reconstruct(
    y: Tensor,
    operator: Operator,
    sigma: float | Tensor | None = None,
    prior: Prior | None = None,
    rule: Rule | float | Tensor | None = None,
    solver: Solver | None = None,
    *,
    x0: Tensor | None = None,
    callback: Callback | None = None,
    **settings: Any,
) -> Result:
    """Build a `Reconstructor` and call it. Every argument of either is accepted."""
    model = Reconstructor(prior, rule, solver, **settings)
    return model(y, operator, sigma, x0=x0, callback=callback)
