"""Workloads that reconstruct an image."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import torch
from timing import Job
from torch import Tensor

import torch_hbmap as hb
from workloads.base import Row, Workload
from workloads.inputs import (
    BATCH,
    COLOUR,
    LARGE,
    ODD,
    OPERATORS,
    VOLUME,
    create_operator,
    get_sigma,
    load_input,
    simulate_measurement,
)

#: Maps y and λ to x.
Model = Callable[[Tensor, Tensor], Tensor]

PRIORS = {
    "L1(Wavelet)": (hb.L1(hb.Wavelet()), (BATCH, COLOUR, ODD)),
    "L1(DirectionalWavelet)": (hb.L1(hb.DirectionalWavelet()), (COLOUR, VOLUME)),
    "L1(UndecimatedWavelet)": (hb.L1(hb.UndecimatedWavelet()), (BATCH, ODD)),
    "L1(LocalDCT)": (hb.L1(hb.LocalDCT()), (ODD,)),
    "GroupL2(FilterBank)": (hb.GroupL2(hb.FilterBank(size=3)), (BATCH, ODD)),
    "SquaredL2(FiniteDifference)": (hb.SquaredL2(hb.FiniteDifference()), (COLOUR,)),
    "TGV": (hb.TGV(), (COLOUR, ODD)),
    "TV + L1(Wavelet)": (hb.TotalVariation() + hb.L1(hb.Wavelet()), (ODD,)),
    "Nuclear": (hb.Nuclear(), (BATCH, ODD)),
}
DEFAULT_RULE_INPUTS = {
    "Identity": (BATCH, COLOUR, ODD, LARGE, VOLUME),
    "CompressiveSensing": (BATCH, ODD),
    "Blur": (COLOUR, ODD, VOLUME),
    "Inpainting": (ODD,),
    "MRI 8 coils": (ODD,),
    "Radon": (ODD,),
}
OTHER_RULES = (
    hb.HierarchicalLambda,
    hb.Discrepancy,
    hb.GCV,
    hb.SUGAR,
    hb.EmpiricalBayes,
    hb.Oracle,
)


class PaperWorkload(Workload):
    """The paper's joint estimator, from half the measurements."""

    sigma = 10**0.5

    def __init__(self, source: str) -> None:
        self.truth = hb.io.read(source)[None]
        self.operator = hb.CompressiveSensing(self.truth.shape[2:])
        self.y = simulate_measurement(self.operator, self.truth, self.sigma, seed=0)
        self.prior = hb.L1(hb.DirectionalWavelet())

    def run(self, **settings: object) -> hb.Result:
        rule = hb.HierarchicalLambda(alpha=1.0, beta=1.0)
        return hb.reconstruct(self.y, self.operator, self.sigma, self.prior, rule, **settings)


class _SimulatedWorkload(Workload):
    def __init__(self, operator_name: str, input_name: str) -> None:
        self.truth = load_input(input_name)
        self.operator = create_operator(operator_name, self.truth)
        self.sigma = get_sigma(operator_name, self.truth)
        self.y = simulate_measurement(self.operator, self.truth, self.sigma)


class SolveWorkload(_SimulatedWorkload):
    """A solve at the median λ that the default rule chooses."""

    def __init__(self, operator_name: str, input_name: str, prior: hb.Prior) -> None:
        super().__init__(operator_name, input_name)
        self.prior = prior

    @cached_property
    def calibration(self) -> float:
        """The weight λσ²."""
        result = hb.reconstruct(self.y, self.operator, self.sigma, self.prior, tol=0.02)
        return result.weight.median().item()

    def run(self, **settings: object) -> hb.Result:
        return hb.reconstruct(self.y, self.operator, 1.0, self.prior, self.calibration, **settings)


class RuleWorkload(_SimulatedWorkload):
    """A total-variation reconstruction whose λ a rule chooses."""

    def __init__(self, rule_class: type[hb.Rule], operator_name: str, input_name: str) -> None:
        super().__init__(operator_name, input_name)
        self.rule = rule_class(self.truth) if rule_class is hb.Oracle else rule_class()

    def run(self) -> hb.Result:
        return hb.reconstruct(self.y, self.operator, self.sigma, rule=self.rule)

    def get_jobs(self) -> dict[str, Job]:
        jobs = super().get_jobs()
        if isinstance(self.rule, hb.AutoLambda):
            jobs["no σ"] = partial(hb.reconstruct, self.y, self.operator)
        return jobs


class GradientWorkload(Workload):
    """The gradients in y and λ of the squared error of a total-variation reconstruction."""

    def __init__(self, operator: hb.Operator, sigma: float, lam: float) -> None:
        photo = hb.io.read("skimage:astronaut").mean(0)[::2, ::2]
        self.truth = photo.unfold(0, 64, 64).unfold(1, 64, 64).reshape(16, 1, 64, 64)
        self.operator, self.sigma, self.lam = operator, sigma, lam
        self.y = simulate_measurement(operator, self.truth, sigma, seed=0)

    def reconstruct_image(self, y: Tensor, lam: Tensor, **settings: object) -> Tensor:
        return hb.reconstruct(y, self.operator, self.sigma, rule=lam, **settings).x

    @torch.enable_grad()
    def compute_gradients(
        self, model: Model, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, ...]:
        inputs = [self.y.to(dtype).clone(), torch.tensor(self.lam, dtype=dtype)]
        x = model(*(value.requires_grad_() for value in inputs))
        return torch.autograd.grad((x - self.truth).square().mean(), inputs)

    def run(self, **settings: object) -> tuple[Tensor, ...]:
        return self.compute_gradients(partial(self.reconstruct_image, **settings))

    def get_jobs(self) -> dict[str, Job]:
        return super().get_jobs() | {"unrolled": partial(self.run, gradient="unrolled")}

    def get_output(self, result: tuple[Tensor, ...]) -> Tensor:
        return result[0]  # the far larger gradient in λ would dominate a joint norm


class SizeScalingWorkload(Workload):
    """40 iterations on a large crop, with a small crop as the baseline."""

    def __init__(self, operator_name: str, small_size: int, large_size: int) -> None:
        self._solve_large, self.run_baseline = (
            self._create_job(operator_name, size) for size in (large_size, small_size)
        )

    def run(self) -> hb.Result:
        return self._solve_large()

    @staticmethod
    def _create_job(operator_name: str, size: int) -> Job:
        x = load_input(LARGE)[..., :size, :size].contiguous()
        operator = create_operator(operator_name, x)
        y = simulate_measurement(operator, x, 10.0)
        return partial(hb.reconstruct, y, operator, 1.0, rule=8.0, tol=0, max_iter=40)


class BatchScalingWorkload(Workload):
    """A batch whose first sample converges slowly, with one solve per sample as the baseline."""

    def __init__(self, operator_name: str, input_name: str) -> None:
        x = load_input(input_name)
        x = x if input_name == BATCH else torch.cat([x.rot90(k, (2, 3)) for k in range(4)])
        self.operator = create_operator(operator_name, x)
        self.y = torch.cat([simulate_measurement(self.operator, one, 10.0) for one in x.split(1)])
        self.weights = torch.tensor([300.0] + [3.0] * (len(x) - 1))

    def run(self) -> hb.Result:
        return hb.reconstruct(self.y, self.operator, 1.0, rule=self.weights)

    def run_baseline(self) -> None:
        for y, weight in zip(self.y.split(1), self.weights, strict=True):
            hb.reconstruct(y, self.operator, 1.0, rule=weight)


def list_paper_rows() -> Iterator[Row]:
    for name in ("boat", "mandrill"):
        yield f"{name.capitalize()}, 512×512", partial(PaperWorkload, f"data:classic/{name}.png")


def list_solve_rows() -> Iterator[Row]:
    for name, (_, input_names) in OPERATORS.items():
        for input_name in input_names:
            factory = partial(SolveWorkload, name, input_name, hb.TotalVariation())
            yield f"{name}, {input_name}", factory


def list_prior_rows() -> Iterator[Row]:
    for name, (prior, input_names) in PRIORS.items():
        for input_name in input_names:
            factory = partial(SolveWorkload, "Identity", input_name, prior.requires_grad_(False))
            yield f"{name}, {input_name}", factory


def list_rule_rows() -> Iterator[Row]:
    cases = [
        (hb.AutoLambda, operator_name, input_name)
        for operator_name, input_names in DEFAULT_RULE_INPUTS.items()
        for input_name in input_names
    ]
    cases += [(rule_class, "Identity", ODD) for rule_class in OTHER_RULES]
    for rule_class, *names in cases:
        yield ", ".join([rule_class.__name__, *names]), partial(RuleWorkload, rule_class, *names)


def list_gradient_rows() -> Iterator[Row]:
    # Each λ is about half of the optimal one, as it might be early in training.
    yield "Identity, 16×64×64", partial(GradientWorkload, hb.Identity(), 25.0, 0.015)
    sensing = hb.CompressiveSensing((64, 64))
    yield "CompressiveSensing, 16×64×64", partial(GradientWorkload, sensing, 10.0, 0.025)


def list_scaling_rows() -> Iterator[Row]:
    for name in ("Identity", "CompressiveSensing", "Blur"):
        for small_size, large_size in ((200, 632), (648, 2048)):
            factory = partial(SizeScalingWorkload, name, small_size, large_size)
            yield f"{name}, {large_size}² over {small_size}²", factory
    for name in ("Identity", "Blur"):
        for label, input_name in ((BATCH, BATCH), (f"4×{ODD}", ODD)):
            factory = partial(BatchScalingWorkload, name, input_name)
            yield f"{name}, {label} with one slow sample, over separate solves", factory
