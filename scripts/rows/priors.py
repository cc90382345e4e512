"""Denoising with each other prior, at the default rule's λ, until every x is within 1e-3."""

from functools import partial

import deepinv
import torch
from torch import Tensor
from workloads.solvers import SolveWorkload

import torch_hbmap as hb
from rows import Cells, solves


def _threshold_singular_values(y: Tensor, weight: float) -> Tensor:
    left, values, right = torch.linalg.svd(y, full_matrices=False)
    return left * (values - weight).relu()[..., None, :] @ right


def measure_row(workload: SolveWorkload) -> Cells:
    arguments, closed_forms = (workload.y, workload.calibration), {}
    if isinstance(workload.prior.transform, hb.Wavelet):
        # deepinv's wavelet transform differs from ours at the boundaries.
        closed_forms["deepinv"] = partial(deepinv.models.WaveletDenoiser(4, "db4"), *arguments)
    if isinstance(workload.prior, hb.Nuclear):
        closed_forms["torch's SVD"] = partial(_threshold_singular_values, *arguments)
    return solves.measure_row(workload, closed_forms)
