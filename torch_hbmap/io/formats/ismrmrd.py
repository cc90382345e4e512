"""Raw MRI data in the ISMRMRD format: a list of readouts, sorted here into one k-space array.

The array is `(*series, coils, [z,] y, x)`, or `(*series, coils, readouts, samples)` if the readouts
have a trajectory. The series axes are the counters that vary, in the order of `_SERIES_COUNTERS`.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from torch_hbmap.core.errors import InputError
from torch_hbmap.io.formats.hdf5 import Hdf5Header
from torch_hbmap.io.metadata import Array, FileAxis, Metadata
from torch_hbmap.io.regions import RegionReader, check_size

_SERIES_COUNTERS = ("repetition", "set", "phase", "contrast", "slice")
# The flags of a readout, numbered from 1 as in the standard.
_NOISE, _CALIBRATION, _CALIBRATION_AND_IMAGING, _REVERSE = 19, 20, 21, 22
# Navigators, phase correction, feedback, dummy scans and coil correction.
_AUXILIARY_FLAGS = (23, 24, 26, 27, 28, 29, 30, 31)
_MIN_NOISE_SAMPLES_PER_COIL = 10
# The factor by which a trajectory's extent may differ from that of the image matrix.
_MAX_EXTENT_RATIO = 1.25


@dataclass(frozen=True)
class ScanHeader(Hdf5Header):
    """What a file states besides its k-space. Series and coil axes are those of that array."""

    #: `(*series, 1, readouts, samples, ndim)`, in cycles per field of view. It is NaN in the
    #: readouts by which an image is shorter than the longest.
    trajectory: Array | None
    image_shape: tuple[int, ...]
    calibration: Array | None  #: the k-space of a separate reference scan
    noise: Array | None  #: `(coils, samples)`


class _Space(NamedTuple):
    """A matrix and its field of view in millimetres, along z, y and x."""

    shape: Array
    extent: Array


def read_ismrmrd(path: Path, group: Any) -> RegionReader:
    """Decode the readouts of the first encoding in `group`."""
    encoding = ElementTree.fromstring(group["xml"][0]).find("{*}encoding")
    if encoding is None:
        raise InputError("its ISMRMRD header has no encoding.")
    readouts = group["data"][:]
    is_calibration = _has_flag(readouts, _CALIBRATION, _CALIBRATION_AND_IMAGING)
    is_noise = _has_flag(readouts, _NOISE)
    is_scan = ~is_noise & ~_has_flag(readouts, *_AUXILIARY_FLAGS)
    is_image = is_scan = is_scan & (readouts["head"]["encoding_space_ref"] == 0)
    mode = encoding.findtext("{*}parallelImaging/{*}calibrationMode", "").strip()
    if mode in ("separate", "external"):  # such lines have another contrast
        is_image = is_scan & ~(
            _has_flag(readouts, _CALIBRATION) & ~_has_flag(readouts, _CALIBRATION_AND_IMAGING)
        )
    if not is_image.any():
        raise InputError("it holds no imaging readout.")

    images, calibration, trajectory = readouts[is_image], None, None
    counters = {name: np.unique(images["head"]["idx"][name]) for name in _SERIES_COUNTERS}
    counters = {name: values for name, values in counters.items() if len(values) > 1}
    encoded, image = (_read_space(encoding, name) for name in ("encodedSpace", "reconSpace"))
    kind = encoding.findtext("{*}trajectory", "cartesian").strip()
    if kind == "cartesian":
        kspace = _fill_grid(images, counters, encoding, encoded, image)
        if (is_scan & ~is_image).any():
            references = readouts[is_scan & is_calibration]
            slices = {k: v if k == "slice" else v[:0] for k, v in counters.items()}
            calibration = _fill_grid(references, slices, encoding, encoded, image)
        names = "zyx"[len(counters) + 4 - kspace.ndim :]
        steps = [1e3 * step for step in (encoded.extent / encoded.shape)[-len(names) :].tolist()]
        spatial_axes = [
            FileAxis(k.upper(), step, unit="um") for k, step in zip(names, steps, strict=True)
        ]
        labels = tuple(names)
    elif images["head"]["trajectory_dimensions"].min() >= 2:
        kspace, trajectory = _stack_readouts(images, counters)
        trajectory = _scale_trajectory(trajectory, encoded, image)
        spatial_axes, steps, labels = [FileAxis("Y"), FileAxis("X")], [], ("readout", "sample")
    else:
        raise InputError(
            f"its trajectory is {kind!r}, but its readouts store no coordinates. Only Cartesian "
            f"scans and scans with stored trajectories are supported."
        )

    header = ScanHeader(
        {},
        (*counters, "coil", *labels),
        trajectory,
        tuple(image.shape[int(image.shape[0] == 1) :].tolist()),
        calibration,
        _concatenate_noise(readouts[is_noise], kspace.shape[len(counters)]),
    )
    metadata = Metadata(
        "image",
        (*[FileAxis("T")] * len(counters), FileAxis("C"), *spatial_axes),
        is_calibrated=True,
        attributes={"element_size_um": steps} if steps and min(steps) > 0 else {},
        header=header,
    )
    return RegionReader.from_array(path, kspace, ".h5", metadata=metadata)


def _has_flag(readouts: Array, *flags: int) -> Array:
    mask = np.uint64(sum(1 << (flag - 1) for flag in flags))
    return np.asarray((readouts["head"]["flags"] & mask) != 0)


def _read_space(encoding: ElementTree.Element, name: str) -> _Space:
    def read_triple(field: str, default: str) -> Array:
        paths = (f"{{*}}{name}/{{*}}{field}/{{*}}{axis}" for axis in "zyx")
        return np.array([float(encoding.findtext(path) or default) for path in paths])

    return _Space(read_triple("matrixSize", "1").astype(int), read_triple("fieldOfView_mm", "0"))


def _get_kept_range(head: Any) -> slice:
    return slice(
        int(head["discard_pre"]), int(head["number_of_samples"]) - int(head["discard_post"])
    )


def _get_samples(readout: Any) -> Array:
    """Return `(coils, samples)`, without the discarded samples."""
    head = readout["head"]
    samples: Array = readout["data"].view(np.complex64).reshape(head["active_channels"], -1)
    return samples[:, _get_kept_range(head)]


def _locate_images(readouts: Array, counters: dict[str, Array]) -> tuple[list[int], list[Array]]:
    """Return the shape of the series and each readout's indices. An empty counter is ignored."""
    indices = [np.searchsorted(v, readouts["head"]["idx"][k]) for k, v in counters.items()]
    return [max(len(values), 1) for values in counters.values()], indices


def _fill_grid(
    readouts: Array,
    counters: dict[str, Array],
    encoding: ElementTree.Element,
    encoded: _Space,
    image: _Space,
) -> Array:
    """Return Cartesian k-space with the zero frequency at `size // 2`. Repeats are averaged."""
    heads, (depth, height, width) = readouts["head"], encoded.shape.tolist()
    series_shape, indices = _locate_images(readouts, counters)
    indices += [_locate_lines(heads, encoding, step, n) for step, n in ((2, depth), (1, height))]
    check_size(shape := (*series_shape, depth, height, int(heads["active_channels"][0]), width))
    kspace, counts = np.zeros(shape, np.complex64), np.zeros((*shape[:-2], 1, width), np.float32)
    for readout, is_reversed, *index in zip(
        readouts, _has_flag(readouts, _REVERSE), *indices, strict=True
    ):
        samples, head = _get_samples(readout), readout["head"]
        count = int(head["number_of_samples"])
        centre = int(head["center_sample"]) or count // 2
        start = 0 if count == width else width // 2 - centre
        start += int(head["discard_post" if is_reversed else "discard_pre"])
        if not 0 <= start <= width - samples.shape[1]:
            raise InputError(
                f"a readout of {count} samples with center_sample={centre} does not fit the "
                f"encoded matrix width {width}."
            )
        region = (*index, slice(None), slice(start, start + samples.shape[1]))
        kspace[region] += samples[:, ::-1] if is_reversed else samples
        counts[region] += 1
    kspace /= counts.clip(1)
    if 0 < image.extent[2] < encoded.extent[2]:
        kspace = _crop_readouts(
            kspace, counts > 0, round(width * image.extent[2] / encoded.extent[2])
        )
    kspace = np.moveaxis(kspace, -2, len(series_shape))
    return kspace.squeeze(-3) if depth == 1 else kspace


def _locate_lines(heads: Array, encoding: ElementTree.Element, step: int, size: int) -> Array:
    """Return each readout's index along a phase-encoding axis, with the centre at `size // 2`."""
    lines = heads["idx"][f"kspace_encode_step_{step}"].astype(int)
    centre = encoding.findtext(f"{{*}}encodingLimits/{{*}}kspace_encoding_step_{step}/{{*}}center")
    # Some writers leave the centre at 0.
    for shifted in (lines + size // 2 - int(centre or size // 2), lines):
        if shifted.min() >= 0 and shifted.max() < size:
            return shifted
    raise InputError(
        f"kspace_encode_step_{step} reaches {lines.max()}, but the encoded matrix has {size} lines."
    )


def _crop_readouts(kspace: Array, is_measured: Array, width: int) -> Array:
    """Remove the oversampling of the last axis, by cropping its field of view to `width` pixels."""
    size = kspace.shape[-1]
    profiles = np.fft.fftshift(np.fft.ifft(np.fft.ifftshift(kspace, -1), norm="ortho"), -1)
    profiles = profiles[..., size // 2 - width // 2 :][..., :width]
    cropped = np.fft.fftshift(np.fft.fft(np.fft.ifftshift(profiles, -1), norm="ortho"), -1)
    sources = ((np.arange(width) - width // 2) * size / width).round().astype(int) + size // 2
    return np.asarray(cropped * is_measured[..., sources.clip(0, size - 1)])


def _stack_readouts(readouts: Array, counters: dict[str, Array]) -> tuple[Array, Array]:
    """Return the k-space and the trajectory of each image, in the file's order of readouts."""
    series_shape, indices = _locate_images(readouts, counters)
    shapes = {_get_samples(readout).shape for readout in readouts}
    if len(shapes) > 1:
        raise InputError(f"its readouts have the shapes {sorted(shapes)}; expected one.")
    (coil_count, sample_count), counts = shapes.pop(), np.zeros(series_shape, int)
    positions = []
    for _, *index in zip(readouts, *indices, strict=True):
        positions.append((*index, slice(None), int(counts[*index])))
        counts[*index] += 1
    check_size(shape := (*series_shape, coil_count, int(counts.max()), sample_count))
    ndim = int(readouts["head"]["trajectory_dimensions"][0])
    kspace = np.zeros(shape, np.complex64)
    trajectory = np.full((*series_shape, 1, *shape[-2:], ndim), np.nan, np.float32)
    for readout, position in zip(readouts, positions, strict=True):
        kspace[position] = _get_samples(readout)
        trajectory[position] = readout["traj"].reshape(-1, ndim)[_get_kept_range(readout["head"])]
    return kspace, trajectory


def _scale_trajectory(trajectory: Array, encoded: _Space, image: _Space) -> Array:
    """Return coordinates along [z,] y and x in cycles per field of view.

    The standard fixes no unit, so it is the usual one in which the trajectory spans the matrix.
    """
    # A further column holds density weights.
    ndim = 2 if image.shape[0] == 1 else 3
    if trajectory.shape[-1] < ndim:
        raise InputError(f"its matrix has {ndim} axes, but its trajectory has fewer.")
    trajectory = trajectory[..., ndim - 1 :: -1]
    shape, extent, encoded_extent = (v[-ndim:] for v in (*image, encoded.extent))
    # Cycles per pixel, half-cycles, radians, cycles per metre, and cycles per either field of view.
    scales = [shape, shape / 2, shape / (2 * math.pi), extent / 1e3, np.ones(ndim)]
    scales.append(extent / np.where(encoded_extent > 0, encoded_extent, np.inf))
    peaks = np.nanmax(np.abs(trajectory).reshape(-1, ndim), 0)
    ratios = np.array([(peaks * scale / (shape / 2)).max() for scale in scales]).clip(1e-9)
    best = int(np.abs(np.log(ratios)).argmin())
    if not 1 / _MAX_EXTENT_RATIO < ratios[best] < _MAX_EXTENT_RATIO:
        raise InputError(
            f"its trajectory reaches ±{peaks.max():.3g}, which spans the matrix {shape.tolist()} "
            f"in no known unit. Expected ±0.5, ±1, ±π, ±size/2 or cycles per metre."
        )
    return np.asarray(trajectory * scales[best], np.float32)


def _concatenate_noise(readouts: Array, coil_count: int) -> Array | None:
    """Return the noise scan of the imaging coils, if it determines their covariance."""
    parts = [part for part in map(_get_samples, readouts) if len(part) == coil_count]
    if (
        sum(np.count_nonzero(part.any(0)) for part in parts)
        < _MIN_NOISE_SAMPLES_PER_COIL * coil_count
    ):
        return None
    return np.concatenate(parts, 1)
