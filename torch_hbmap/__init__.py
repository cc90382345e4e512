"""Image reconstruction in PyTorch that chooses its own regularisation parameter."""

from importlib import import_module
from types import ModuleType

from torch_hbmap.api.credible_region import CredibleRegion
from torch_hbmap.api.ct_calibration import calibrate_scan
from torch_hbmap.api.reconstructor import Reconstructor, reconstruct
from torch_hbmap.api.uncertainty import Posterior, sample
from torch_hbmap.core.results import (
    ConvergenceWarning,
    History,
    Noise,
    NoiseWarning,
    Progress,
    Result,
    Status,
)
from torch_hbmap.likelihoods import Gaussian, Likelihood, Poisson
from torch_hbmap.noise import NoiseModel, estimate_noise
from torch_hbmap.operators import (
    MRI,
    BlockSensing,
    Blur,
    CompressiveSensing,
    ConeBeam,
    Demosaic,
    DirectionalWavelet,
    Downsample,
    FanBeam,
    FilterBank,
    FiniteDifference,
    FunctionOperator,
    Gram,
    Identity,
    Inpainting,
    LocalDCT,
    Matrix,
    NonCartesianMRI,
    Operator,
    Radon,
    UndecimatedWavelet,
    Wavelet,
)
from torch_hbmap.optics import compute_psf, estimate_kernel, prepare_psf
from torch_hbmap.priors import (
    L1,
    TGV,
    Denoiser,
    FieldOfExperts,
    GroupL2,
    Nuclear,
    Prior,
    SmoothPrior,
    SquaredL2,
    Sum,
    TotalVariation,
)
from torch_hbmap.rules import (
    GCV,
    SUGAR,
    AutoLambda,
    Discrepancy,
    EmpiricalBayes,
    FixedLambda,
    HierarchicalLambda,
    LeastSquares,
    Oracle,
    Rule,
)
from torch_hbmap.solvers import GeneralizedForwardBackward, PrimalDual, QuasiNewton, Solver

__version__ = "0.1.0"

__all__ = [
    "GCV",
    "L1",
    "MRI",
    "SUGAR",
    "TGV",
    "AutoLambda",
    "BlockSensing",
    "Blur",
    "CompressiveSensing",
    "ConeBeam",
    "ConvergenceWarning",
    "CredibleRegion",
    "Demosaic",
    "Denoiser",
    "DirectionalWavelet",
    "Discrepancy",
    "Downsample",
    "EmpiricalBayes",
    "FanBeam",
    "FieldOfExperts",
    "FilterBank",
    "FiniteDifference",
    "FixedLambda",
    "FunctionOperator",
    "Gaussian",
    "GeneralizedForwardBackward",
    "Gram",
    "GroupL2",
    "HierarchicalLambda",
    "History",
    "Identity",
    "Inpainting",
    "LeastSquares",
    "Likelihood",
    "LocalDCT",
    "Matrix",
    "Noise",
    "NoiseModel",
    "NoiseWarning",
    "NonCartesianMRI",
    "Nuclear",
    "Operator",
    "Oracle",
    "Poisson",
    "Posterior",
    "PrimalDual",
    "Prior",
    "Progress",
    "QuasiNewton",
    "Radon",
    "Reconstructor",
    "Result",
    "Rule",
    "SmoothPrior",
    "Solver",
    "SquaredL2",
    "Status",
    "Sum",
    "TotalVariation",
    "UndecimatedWavelet",
    "Wavelet",
    "calibrate_scan",
    "compute_psf",
    "estimate_kernel",
    "estimate_noise",
    "prepare_psf",
    "reconstruct",
    "sample",
]


_LAZY_MODULES = {"io": "io", "metrics": "metrics", "plots": "experiments.plots"}


def __getattr__(name: str) -> ModuleType:
    """Import the modules that need more than torch on first use."""
    if name in _LAZY_MODULES:
        return import_module(f"{__name__}.{_LAZY_MODULES[name]}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
