"""Construction of a `Problem`: everything that does not depend on λ is computed once."""

from dataclasses import replace

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.memory import check_memory
from torch_hbmap.core.padding import append_zero_channels
from torch_hbmap.core.tensors import apply_mask, compute_inner_product, safe_divide
from torch_hbmap.core.validation import check_magnitude, check_values
from torch_hbmap.likelihoods import Likelihood
from torch_hbmap.operators.algebra import Operator
from torch_hbmap.operators.verification import detect_sample_dependence, verify_operator
from torch_hbmap.priors import Prior
from torch_hbmap.problem.batch import Problem, compute_start
from torch_hbmap.problem.factorisation import Factorisation
from torch_hbmap.problem.prior_terms import compute_prior_bounds


def build_problem(
    y: Tensor,
    operator: Operator,
    sigma: Tensor | None,
    prior: Prior,
    likelihood: Likelihood,
    nonnegative: bool = False,
    memory_factor: float = 1.0,
) -> Problem:
    """Return the problem, or raise an error if `memory_factor` solves would not fit in memory.

    If `sigma` is None, `Problem.sigma` is 1 until the noise stage replaces it.
    """
    y, operator, sigma = likelihood.standardise(y, operator, sigma)
    y, operator = operator.whiten_noise(y, sigma is not None)
    back_projection = operator.adjoint(y)
    if nonnegative and back_projection.is_complex():
        raise InputError(
            f"nonnegative=True needs a real x, but x has dtype {back_projection.dtype}."
        )

    def check_working_set(x: Tensor, coefficient_bytes: int) -> None:
        # The multiples are those of the peak memory of `PrimalDual`, rounded down.
        y_multiple = 1 if operator.unitary else 10
        solve_bytes = 8 * x.nbytes + 5 * coefficient_bytes + y_multiple * y.nbytes
        check_memory(memory_factor * solve_bytes, back_projection)

    # Ψx is assumed to be the size of a gradient until it has been computed.
    check_working_set(back_projection, (back_projection.ndim - 2) * back_projection.nbytes)
    verify_operator(operator, back_projection)
    with torch.no_grad():
        support = operator.support(back_projection)
    y = y if support is None else apply_mask(y, support)
    check_values("y", y)
    check_magnitude("y", y)

    prior = prior.prepare(back_projection)
    factorisation = Factorisation.create(
        operator, back_projection, likelihood.quadratic, prior.auxiliary
    )
    padded_projection = append_zero_channels(back_projection, prior.auxiliary)
    start = compute_start(factorisation, y, padded_projection)
    coefficients = prior.transform(start)
    check_working_set(start, coefficients.nbytes)

    terms, uses_basis = compute_prior_bounds(prior, factorisation.basis, start)
    value = prior.penalty(coefficients)
    with torch.no_grad():
        curvature = (prior.degree or 1) * sum(term.squared_norm for term in terms) * value
        step = safe_divide(compute_inner_product(coefficients, coefficients), curvature, 1.0)
    return Problem(
        y=y,
        support=support,
        sigma=torch.ones_like(value) if sigma is None else sigma,
        start=start,
        start_value=value,
        natural_step=step,
        back_projection=factorisation.to_gram_basis(padded_projection),
        sample_indices=torch.arange(len(y), device=y.device),
        factorisation=factorisation if uses_basis else replace(factorisation, basis=None),
        prior=prior,
        prior_terms=terms,
        prior_varies_by_sample=any(detect_sample_dependence(t.transform, start) for t in terms),
        likelihood=likelihood,
        nonnegative=nonnegative,
        sigma_known=sigma is not None,
    )


def replace_data(
    problem: Problem, y: Tensor, support: Tensor | None, likelihood: Likelihood
) -> Problem:
    """Return `problem` with other measurements, of which only `support` counts, and data term."""
    old, like = problem.factorisation, problem.get_image(problem.start)
    factorisation = Factorisation.create(
        old.source, like, likelihood.quadratic, old.auxiliary, old.squared_norms
    )
    back_projection = factorisation.operator.adjoint(y)
    start = compute_start(factorisation, y, back_projection)
    return replace(
        problem,
        y=y,
        support=support,
        start=start,
        start_value=problem.prior.value(start),
        back_projection=factorisation.to_gram_basis(back_projection),
        factorisation=factorisation if old.basis else replace(factorisation, basis=None),
        likelihood=likelihood,
    )


def replace_prior(problem: Problem, prior: Prior) -> Problem:
    """Return `problem` with another prior that has the same number of auxiliary channels."""
    prior = prior.prepare(problem.get_image(problem.start))
    terms, _ = compute_prior_bounds(prior, problem.factorisation.basis, problem.start)
    varies = any(detect_sample_dependence(term.transform, problem.start) for term in terms)
    return replace(problem, prior=prior, prior_terms=terms, prior_varies_by_sample=varies)
