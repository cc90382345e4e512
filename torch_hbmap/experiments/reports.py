"""The fields of the JSON reports. A non-finite number is stored as null."""

from typing import NotRequired, TypedDict

from torch_hbmap.core.results import Result, Status

#: One value, or with `separate_channels` a list of one for each channel.
type PerChannel[T] = T | list[T]


class Scores(TypedDict):
    """The quality of an image against the truth."""

    psnr: float | None
    ssim: float | None
    peak: float


class ReconstructionReport(TypedDict):
    """What `hbmap run` records for one input."""

    input: str
    lam: PerChannel[float | None]
    sigma: PerChannel[float | None]
    weight: PerChannel[float | None]
    sigma_identified: PerChannel[bool]
    signal_dependent: PerChannel[bool]
    correlated: PerChannel[bool]
    channel_spread: PerChannel[float | None]  #: the largest over the smallest σ across channels
    outlier_count: PerChannel[int]
    saturated_count: PerChannel[int]
    iterations: PerChannel[int]
    status: str  #: the most severe status of any channel
    seconds: float
    clipped: int  #: the number of values clipped to the storage type's range
    center: NotRequired[float]  #: the detector column of the rotation axis of a CT scan
    psnr: NotRequired[float | None]
    ssim: NotRequired[float | None]
    peak: NotRequired[float]
    ess: NotRequired[PerChannel[float | None]]
    rhat: NotRequired[PerChannel[float | None]]


class ScoreRow(Scores):
    """One method on one case of `hbmap compare`. A `folder` method has only names and scores."""

    image: str
    problem: str
    method: str
    lam: float | None
    sigma: float | None
    status: str | None
    seconds: float | None


def create_report(source: str, result: Result, seconds: float) -> ReconstructionReport:
    """Return the report of a reconstruction whose samples are the channels of one input."""
    return ReconstructionReport(
        input=source,
        lam=result.lam.squeeze(0).tolist(),
        sigma=result.sigma.squeeze(0).tolist(),
        weight=result.weight.squeeze(0).tolist(),
        sigma_identified=result.noise.identified.squeeze(0).tolist(),
        signal_dependent=result.noise.signal_dependent.squeeze(0).tolist(),
        correlated=result.noise.correlated.squeeze(0).tolist(),
        channel_spread=result.noise.channel_spread.squeeze(0).tolist(),
        outlier_count=result.noise.outlier_count.squeeze(0).tolist(),
        saturated_count=result.noise.saturated_count.squeeze(0).tolist(),
        iterations=result.iterations.squeeze(0).tolist(),
        status=max(result.status, key=list(Status).index),
        seconds=seconds,
        clipped=0,
    )


def format_report(report: ReconstructionReport) -> str:
    """Return the one-line summary that `hbmap run` prints."""
    lam, sigma = _format_values(report["lam"], ".4g"), _format_values(report["sigma"], ".4g")
    text = f"λ = {lam}, σ = {sigma}"
    if not all(_convert_to_list(report["sigma_identified"])):
        text += " (a guess)"
    text += f", {report['status']} after {_format_values(report['iterations'], 'd')} iterations"
    if "center" in report:
        text += f", axis at {report['center']:.2f}"
    if "psnr" in report:
        text += f", PSNR {_format_values(report['psnr'], '.2f')} dB"
        text += f", SSIM {_format_values(report['ssim'], '.3f')}"
    return text


def _convert_to_list(values: object) -> list[object]:
    return values if isinstance(values, list) else [values]


def _format_values(values: object, format_spec: str) -> str:
    return "/".join(
        "–" if value is None else format(value, format_spec) for value in _convert_to_list(values)
    )
