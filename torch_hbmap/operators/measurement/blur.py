"""Convolution with a point-spread function."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Literal, Self, get_args

import torch
from torch import Tensor, nn

from torch_hbmap.core.buffers import reuse_buffer
from torch_hbmap.core.errors import InputError, InputTypeError
from torch_hbmap.core.modules import register_tensor
from torch_hbmap.core.padding import Margins, crop_or_pad, fold_symmetric, pad_symmetric, pad_zeros
from torch_hbmap.core.tensors import get_spatial_axes
from torch_hbmap.core.validation import DTYPES, check_choice, check_image, check_values
from torch_hbmap.operators.algebra import Operator
from torch_hbmap.operators.autograd import apply_to_parts
from torch_hbmap.operators.fourier import create_cosine_gram, create_fourier_gram, find_fast_size
from torch_hbmap.operators.gram import Gram
from torch_hbmap.operators.prepared import PreparedOperator

Boundary = Literal["unknown", "circular", "reflect"]
# Up to this many taps along an axis, a direct Fourier sum is faster than an FFT.
_MAX_DIRECT_TAP_COUNT = 32


class Blur(Operator):
    """A true convolution of each channel, centred on `kernel[size // 2]` as in `scipy.ndimage`.

    Args:
        kernel: `(*spatial)`, or `(B or 1, C or 1, *spatial)` for one kernel per sample or channel.
            An `nn.Parameter` is trained with the model.
        boundary: With "unknown", y is the valid part of the convolution, so x is larger than y and
            `crop(x)` is the region that y covers. This models any real image. "circular" and
            "reflect" are SciPy's "wrap" and "reflect".
        normalize: Divide each kernel by its sum, so that its scale does not matter.
    """

    kernel: Tensor

    def __init__(
        self, kernel: Tensor, boundary: Boundary = "unknown", normalize: bool = True
    ) -> None:
        super().__init__()
        check_choice("boundary", boundary, get_args(Boundary))
        register_tensor(self, "kernel", _convert_kernel(kernel))
        self.boundary, self.normalize = boundary, normalize
        # Three axes are one volume's kernel or a batch of 1-D kernels. Only the input tells which.
        self.varies_by_sample = self.kernel.ndim >= 3 and len(self.kernel) > 1
        self._sample_indices: Tensor | None = None
        self._check_sums(self.kernel.ndim if self.kernel.ndim <= 3 else self.kernel.ndim - 2)

    def forward(self, x: Tensor) -> Tensor:
        self._check_input("x", x)
        return self._remove_negative_rounding(self._convolve(x, None), x)

    def adjoint(self, y: Tensor) -> Tensor:
        self._check_input("y", y)
        return self._remove_negative_rounding(self._correlate(y, None), y)

    def first_guess(self, y: Tensor) -> Tensor | None:
        # Aᴴy decays towards the borders, where the solver converges slowly.
        if self.boundary != "unknown" or not self.normalize:
            return None
        return pad_symmetric(y, self._get_margins(y.ndim - 2))

    def crop(self, x: Tensor) -> Tensor:
        """Return the region of x that y covers. x may lack its leading axes."""
        if self.boundary != "unknown":
            return x
        is_batched = self.kernel.ndim > 3 or self._matches_leading_axes(x)
        axis_count = self.kernel.ndim - 2 * is_batched
        for axis, (before, after) in enumerate(self._get_margins(axis_count), -axis_count):
            x = x.narrow(axis, before, x.shape[axis] - before - after)
        return x

    def select_samples(self, indices: Tensor) -> Self:
        if not self.varies_by_sample:
            return self
        selected, previous = copy.copy(self), self._sample_indices
        selected._sample_indices = indices if previous is None else previous[indices]
        return selected

    def prepare(self, like: Tensor) -> Operator:
        response = self._compute_response(like.shape[2:], like)
        conjugate = response.conj().resolve_conj()
        return PreparedOperator(
            lambda x: self._convolve(x, response), lambda y: self._correlate(y, conjugate)
        )

    def gram(self, like: Tensor) -> Gram | None:
        if self.boundary == "circular":
            return self._create_periodic_gram(like)
        symmetric = all(
            self.kernel.shape[axis] % 2 and torch.equal(self.kernel, self.kernel.flip(axis))
            for axis in get_spatial_axes(like)
        )
        # A trained kernel has gradients in directions that are not symmetric.
        if self.boundary == "reflect" and symmetric and not self.kernel.requires_grad:
            return self._create_mirrored_gram(like)
        return None

    def gram_bound(self, like: Tensor) -> Gram:
        if self.boundary != "reflect":
            return self._create_periodic_gram(like)
        return self._create_mirrored_gram(like, copy_count=2 ** (like.ndim - 2))

    def support(self, like: Tensor) -> Tensor | None:
        return None

    def check_measurement(self, y: Tensor) -> None:
        self._check_input("y", y)
        self._check_kernel_fits("y", y)
        self._check_sums(y.ndim - 2)

    def extra_repr(self) -> str:
        return f"kernel={tuple(self.kernel.shape)}, boundary={self.boundary!r}"

    def _check_sums(self, axis_count: int) -> None:
        taps = self.kernel.detach().flatten(-axis_count)
        if self.normalize and (taps.sum(-1).abs() <= 1e-6 * taps.abs().sum(-1)).any():
            raise InputError("kernel sums to zero and cannot be normalised. Pass normalize=False.")

    def _check_input(self, name: str, image: Tensor) -> None:
        check_image(name, image, type(self).__name__)
        if image.ndim != self.kernel.ndim + 2 and not self._matches_leading_axes(image):
            raise InputError(
                f"kernel has shape {tuple(self.kernel.shape)}, but {name} has shape "
                f"{tuple(image.shape)}. Expected a kernel with {image.ndim - 2} spatial axes, "
                f"alone or after the axes ({len(image)} or 1, {image.shape[1]} or 1) of the batch "
                f"and the channels. For one grey image, pass {name}[None, None]."
            )
        if name == "x":
            self._check_kernel_fits(name, image)

    def _check_kernel_fits(self, name: str, image: Tensor) -> None:
        # A microscope's PSF is often deeper than a stack, but a wider one suggests swapped inputs.
        needs_depth = name == "x" and self.boundary == "unknown"
        axes = get_spatial_axes(image)[0 if needs_depth else -2 :]
        if any(self.kernel.shape[axis] > image.shape[axis] for axis in axes):
            raise InputError(
                f"kernel, of shape {tuple(self.kernel.shape)}, is larger than the image {name}, of "
                f"{tuple(image.shape[2:])}. Crop the kernel, or check that the two are not swapped."
            )

    def _matches_leading_axes(self, image: Tensor) -> bool:
        """Return whether the kernel has batch and channel axes that broadcast to those of image."""
        if not 3 <= self.kernel.ndim == image.ndim:
            return False
        sample_count = len(self.kernel if self._sample_indices is None else self._sample_indices)
        return sample_count in (1, len(image)) and self.kernel.shape[1] in (1, image.shape[1])

    def _get_margins(self, axis_count: int) -> Margins:
        return [((size - 1) // 2, size // 2) for size in self.kernel.shape[-axis_count:]]

    def _compute_padded_shape(self, shape: Sequence[int], sign: int = 1) -> list[int]:
        sizes = self.kernel.shape[-len(shape) :]
        return [n + sign * (k - 1) for n, k in zip(shape, sizes, strict=True)]

    def _compute_fft_shape(self, shape: Sequence[int]) -> list[int]:
        """Return the FFT size for an x of `shape`. Zero padding does not alter the valid region."""
        if self.boundary == "circular":
            return list(shape)
        return [
            find_fast_size(n)
            for n in (self._compute_padded_shape(shape) if self.boundary == "reflect" else shape)
        ]

    def _compute_taps(self, like: Tensor) -> Tensor:
        kernel = self.kernel.to(like.real.dtype)
        if self._sample_indices is not None and kernel.ndim == like.ndim:
            kernel = kernel.index_select(0, self._sample_indices)
        return kernel / kernel.sum(get_spatial_axes(like), True) if self.normalize else kernel

    def _compute_response(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """Return the kernel's `rfftn` on the FFT grid for an x of `shape`."""
        response, grid = self._compute_taps(like) + 0j, self._compute_fft_shape(shape)
        axes = get_spatial_axes(like)
        for axis in axes:  # each pass transforms the first spatial axis, and moves it to the end
            response = response.movedim(axes[0], -1)
            size, n = self.kernel.shape[axis], grid[axis]
            origin = size // 2 if self.boundary == "circular" else size - 1
            if size > _MAX_DIRECT_TAP_COUNT:  # the direct sum needs taps × samples entries
                padded = _wrap_taps(response, [n]).roll(-origin, -1)
                response = torch.fft.fft(padded)[..., : n // 2 + 1 if axis == -1 else n]
                continue
            taps = torch.arange(-origin, size - origin, device=like.device)
            cycles = taps[:, None] * torch.arange(
                n // 2 + 1 if axis == -1 else n, device=like.device
            )
            angles = (cycles % n).to(response.real.dtype) * (-2 * math.pi / n)
            response = response @ torch.complex(angles.cos(), angles.sin())
        return response

    def _convolve(self, x: Tensor, response: Tensor | None) -> Tensor:
        shape = x.shape[2:]
        is_mirrored = self.boundary == "reflect"
        padded = pad_symmetric(x, self._get_margins(len(shape))) if is_mirrored else x
        if self._prefers_direct_convolution(x):
            return self._convolve_directly(nn.functional.conv2d, padded)
        response = self._compute_response(shape, x) if response is None else response
        valid = self._compute_padded_shape(shape, -1) if self.boundary == "unknown" else shape
        return _apply_fourier_filter(padded, response, self._compute_fft_shape(shape), valid)

    def _correlate(self, y: Tensor, conjugate: Tensor | None) -> Tensor:
        shape = (
            self._compute_padded_shape(y.shape[2:]) if self.boundary == "unknown" else y.shape[2:]
        )
        if self._prefers_direct_convolution(y):
            x = self._convolve_directly(nn.functional.conv_transpose2d, y)
        else:
            conjugate = self._compute_response(shape, y).conj() if conjugate is None else conjugate
            padded = self._compute_padded_shape(shape) if self.boundary == "reflect" else shape
            x = _apply_fourier_filter(y, conjugate, self._compute_fft_shape(shape), padded)
        return fold_symmetric(x, self._get_margins(len(shape))) if self.boundary == "reflect" else x

    def _remove_negative_rounding(self, output: Tensor, image: Tensor) -> Tensor:
        """Clip `output` at zero where `image` and the kernel have no negative value.

        FFTs leave rounding errors of either sign, which `torch.poisson` refuses. The gradient
        remains that of the linear map.
        """
        if image.is_complex():
            return output
        axes = get_spatial_axes(image)
        minimum = image.amin(axes, True).minimum(self._compute_taps(image).amin(axes, True))
        return output - output.detach().clamp_max(0).where(minimum >= 0, 0)

    def _prefers_direct_convolution(self, x: Tensor) -> bool:
        """Return whether `conv2d` is faster than FFTs: for many planes and a small kernel."""
        is_small = (
            x.ndim == 4 and math.prod(self.kernel.shape[-2:]) <= 121 and self.boundary != "circular"
        )
        return is_small and x.dtype == torch.float32 and x.shape[0] * x.shape[1] >= 12

    def _convolve_directly(self, convolution: Callable[..., Tensor], x: Tensor) -> Tensor:
        plane_count = x.shape[0] * x.shape[1]
        taps = self._compute_taps(x).flip(-2, -1).expand(*x.shape[:2], -1, -1)
        taps = taps.flatten(0, 1)[:, None].contiguous()
        output = convolution(x.reshape(1, plane_count, *x.shape[2:]), taps, groups=plane_count)
        return output.reshape(*x.shape[:2], *output.shape[2:])

    def _compute_power(self, grid: Sequence[int], like: Tensor) -> Tensor:
        taps = _wrap_taps(self._compute_taps(like), grid)
        response: Tensor = torch.fft.fftn(taps, dim=get_spatial_axes(like))
        return (response * response.conj()).real

    def _create_periodic_gram(self, like: Tensor) -> Gram:
        power = self._compute_power(self._compute_fft_shape(like.shape[2:]), like)
        return create_fourier_gram(power, like)

    def _create_mirrored_gram(self, like: Tensor, copy_count: int = 1) -> Gram:
        """Return the Gram matrix of blurring `copy_count` mirror images of x, on average."""
        shape = like.shape[2:]
        power = self._compute_power([2 * n for n in shape], like)
        for axis in get_spatial_axes(like):  # a cosine combines the frequencies f and −f
            power = (power + power.flip(axis).roll(1, axis)) / 2
        basis = create_cosine_gram(power.new_empty(()).expand(shape))
        return basis._replace(eigenvalues=copy_count * crop_or_pad(power, shape))


def _convert_kernel(kernel: Tensor) -> Tensor:
    values = torch.as_tensor(kernel)
    if values.is_complex():
        raise InputTypeError("kernel must be real, but is complex.")
    if not 1 <= values.ndim <= 5:
        raise InputError(
            f"kernel has shape {tuple(values.shape)}, but must have 1 to 3 spatial axes, alone or "
            f"after a batch and a channel axis."
        )
    values = values if values.dtype in DTYPES else values.float()
    check_values("kernel", values)
    # A half-precision parameter is cast at each use, so that it receives the gradient.
    return kernel if isinstance(kernel, nn.Parameter) else values


def _wrap_taps(taps: Tensor, grid: Sequence[int]) -> Tensor:
    """Zero-pad the last axes to `grid`, and add the taps beyond it to their periodic images."""
    for axis, period in enumerate(grid, -len(grid)):
        if taps.shape[axis] > period:
            padded = pad_zeros(taps, axis, 0, -taps.shape[axis] % period)
            taps = padded.unflatten(axis, (-1, period)).sum(axis - 1)
    return crop_or_pad(taps, grid)


def _apply_fourier_filter(
    x: Tensor, response: Tensor, grid: Sequence[int], shape: Sequence[int]
) -> Tensor:
    def filter_real_part(part: Tensor) -> Tensor:
        spectrum = torch.fft.rfftn(crop_or_pad(part, grid), dim=get_spatial_axes(part))
        return crop_or_pad(
            torch.fft.irfftn(torch.mul(spectrum, response, out=reuse_buffer(spectrum)), grid), shape
        )

    return apply_to_parts(filter_real_part, x)
