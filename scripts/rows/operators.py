"""One application of each operator and one of its adjoint, against the closest peer operators."""

from collections.abc import Callable, Iterator
from functools import partial

import deepinv
import ptwt
import pywt
import scipy.signal
import sigpy.mri
import torch
from timing import Job
from torch import Tensor
from torch.nn import functional
from workloads.inputs import draw_noise
from workloads.operators import OperatorWorkload

import torch_hbmap as hb
from rows import Cells, compare_timings


def _create_deepinv_job(physics: deepinv.physics.LinearPhysics, x: Tensor) -> Job:
    return lambda: physics.A_adjoint(physics.A(x))


def _list_peer_jobs(A: hb.Operator, x: Tensor) -> Iterator[tuple[str, Job]]:
    physics, size, array, axes = deepinv.physics, x.shape[1:], x.numpy(), range(2, x.ndim)
    if isinstance(A, hb.Blur):
        kernel = A.kernel[None, None]
        padding = "valid" if A.boundary == "unknown" else A.boundary
        yield "deepinv", _create_deepinv_job(physics.Blur(kernel, padding), x)
        yield "deepinv, FFT", _create_deepinv_job(physics.Blur(kernel, padding, use_fft=True), x)
        if A.boundary == "circular":
            yield "deepinv BlurFFT", _create_deepinv_job(physics.BlurFFT(size, kernel), x)
        if A.boundary == "unknown":
            convolve = partial(scipy.signal.fftconvolve, in2=kernel.numpy(), axes=axes)
            yield "SciPy", lambda: convolve(convolve(array, mode="valid"))
    elif isinstance(A, hb.Inpainting):
        yield "deepinv", _create_deepinv_job(physics.Inpainting(size, A.mask.float()), x)
    elif isinstance(A, hb.Downsample):
        box, cropped = (
            torch.full((1, 1, 3, 3), 1 / 9),
            x[..., : size[1] // 2 * 2, : size[2] // 2 * 2],
        )
        yield (
            "deepinv",
            _create_deepinv_job(physics.Downsampling(cropped.shape[1:], box, 2), cropped),
        )
    elif isinstance(A, hb.CompressiveSensing) and x.ndim == 4:
        output_shape = (size[0], round(size[1] / 2**0.5), round(size[2] / 2**0.5))
        yield (
            "deepinv StructuredRandom",
            _create_deepinv_job(physics.StructuredRandom(size, output_shape), x),
        )
    elif isinstance(A, hb.Matrix):
        yield "deepinv", _create_deepinv_job(physics.CompressedSensing(len(A.matrix), size), x)
    elif isinstance(A, hb.Radon):
        yield (
            "deepinv",
            _create_deepinv_job(physics.Tomography(A.angles, A.size, True, normalize=False), x),
        )
    elif isinstance(A, hb.MRI):
        maps = torch.ones(1, *size[1:]) + 0j if A.maps is None else A.maps
        pairs, mask = torch.cat([x, 0 * x], 1), A.mask.float()
        multi_coil = physics.MultiCoilMRI(mask[None, None], maps[None], three_d=x.ndim == 5)
        yield "deepinv", _create_deepinv_job(multi_coil, pairs)
        sense = sigpy.mri.linop.Sense(maps.numpy(), weights=mask.numpy())
        yield "SigPy", lambda: [sense.H(sense(image[0] + 0j)) for image in array]
    elif isinstance(A, hb.FiniteDifference):
        tv = deepinv.models.TVDenoiser
        yield "deepinv", lambda: tv.nabla_adjoint(tv.nabla(x))
    elif isinstance(A, hb.Wavelet):
        options = {"wavelet": A.name, "mode": "periodization", "axes": tuple(axes)}
        yield (
            "PyWavelets",
            lambda: pywt.waverecn(pywt.wavedecn(array, level=4, **options), **options),
        )
        decompose, recompose = _select_by_ndim(
            x, (ptwt.wavedec2, ptwt.waverec2), (ptwt.wavedec3, ptwt.waverec3)
        )
        yield "ptwt", lambda: recompose(decompose(x, A.name, mode="zero", level=4), A.name)
    elif A.has_bands:
        width = getattr(A, "size", 2 if isinstance(A, hb.UndecimatedWavelet) else 4)
        filters, planes = (
            draw_noise(A(x).shape[2], 1, *[width] * len(axes)),
            x.flatten(0, 1)[:, None],
        )
        forward = _select_by_ndim(x, functional.conv2d, functional.conv3d)
        adjoint = _select_by_ndim(x, functional.conv_transpose2d, functional.conv_transpose3d)
        yield "torch's convolution", lambda: adjoint(forward(planes, filters), filters)


def _select_by_ndim(x: Tensor, for_images: Callable, for_volumes: Callable) -> Callable:
    return for_images if x.ndim == 4 else for_volumes


def measure_row(workload: OperatorWorkload) -> Cells:
    peers = dict(_list_peer_jobs(workload.operator, workload.x))
    return compare_timings(workload.run, peers, {}, budget_seconds=0.5)
