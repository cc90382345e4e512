"""Figures. They use no global matplotlib state, and so need no display.

Titles and legends are drawn with `parse_math=False`, since they contain user-supplied names.
"""

import gc
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from torch_hbmap.core.results import History

_PANEL_INCHES, _COLUMN_INCHES = 3.6, 4.3
_MAX_COLUMN_COUNT = 4
# Larger images are subsampled: a panel cannot resolve more pixels, and drawing them is slow.
_MAX_PANEL_PIXELS = 1024


def create_run_figure(
    title: str, images: Mapping[str, Tensor], residual: Tensor, history: History
) -> Figure:
    """Return a figure of `images` on the scale of the last, the residual, and the history of λ."""
    column_count = len(images) + 2
    # The layout is fixed, since matplotlib's automatic layout would double the drawing time.
    figure = Figure((column_count * _COLUMN_INCHES, _PANEL_INCHES + 0.3))
    width = figure.get_figwidth()
    figure.subplots_adjust(
        left=0.8 / width, bottom=0.14, right=1 - 0.2 / width, top=0.83, wspace=0.62
    )
    figure.suptitle(title, parse_math=False)
    *image_panels, residual_panel, history_panel = figure.subplots(1, column_count)
    _draw_images(image_panels, images, reference=list(images.values())[-1])
    is_signed = not residual.is_complex()
    residual = _reduce_for_display(residual).mean(0, keepdim=True)
    limit = float(residual.abs().max())
    draw_image(residual_panel, "Residual", residual, -limit if is_signed else 0.0, limit)
    history_panel.plot(history.iterations.tolist(), history.lam.tolist(), marker=".")
    lam_scale = "log" if history.lam.min() > 0 else "linear"
    history_panel.set(title="History of λ", xlabel="iteration", ylabel="λ", yscale=lam_scale)
    return figure


def comparison_figure(title: str, images: Mapping[str, Tensor]) -> Figure:
    """Return a figure of `images` side by side, on the scale of the first."""
    column_count = min(len(images), _MAX_COLUMN_COUNT)
    row_count = math.ceil(len(images) / column_count)
    size = column_count * _PANEL_INCHES, row_count * _PANEL_INCHES + 0.3
    figure = Figure(size, layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = [figure.add_subplot(row_count, column_count, k + 1) for k in range(len(images))]
    _draw_images(panels, images, reference=next(iter(images.values())))
    return figure


def create_lambda_figure(
    title: str,
    curves: Mapping[str, Mapping[float, float | None]],
    points: Mapping[str, tuple[float, float]],
) -> Figure:
    """Return a figure of PSNR against λ for each prior, and each method's final (λ, PSNR)."""
    figure = Figure((2 * _PANEL_INCHES, 1.2 * _PANEL_INCHES), layout="constrained")
    panel = figure.subplots()
    lines = []
    for curve in curves.values():
        psnrs = [math.nan if psnr is None else psnr for psnr in curve.values()]
        lines += panel.semilogx(list(curve), psnrs)
    for point, marker in zip(points.values(), itertools.cycle("osD^v*")):
        lines += panel.plot(*point, marker, fillstyle="none")
    for text in figure.legend(lines, [*curves, *points], loc="outside right upper").get_texts():
        text.set_parse_math(False)
    panel.set_title(title, parse_math=False)
    panel.set(xlabel="λ", ylabel="PSNR (dB)")
    return figure


def create_training_figure(history: Sequence[Mapping[str, float]]) -> Figure:
    """Return a figure of the loss at each step, and of the learned α and β."""
    figure = Figure((2.6 * _PANEL_INCHES, _PANEL_INCHES), layout="constrained")
    loss_panel, parameter_panel = figure.subplots(1, 2)
    curves = (
        (loss_panel, "loss", "training", "-"),
        (loss_panel, "validation", "validation", "o-"),
        (parameter_panel, "alpha", "α over n/k", "-"),
        (parameter_panel, "beta", "β over its default", "-"),
    )
    for panel, key, label, style in curves:
        if points := {step: entry[key] for step, entry in enumerate(history, 1) if key in entry}:
            panel.plot(list(points), list(points.values()), style, label=label, linewidth=1)
            panel.legend()
    loss_panel.set(title="Loss", xlabel="step", ylabel="−PSNR (dB)")
    parameter_panel.set(title="Hyper-prior", xlabel="step", ylabel="value")
    parameter_panel.set_visible(bool(parameter_panel.lines))
    return figure


def save(figure: Figure, path: Path) -> None:
    """Write a figure and free its memory, which reference cycles would otherwise retain."""
    figure.savefig(path)
    figure.clear()
    del figure
    gc.collect()


def draw_image(panel: Axes, title: str, image: Tensor, low: float, high: float) -> None:
    """Draw a real grey or RGB `(C, H, W)` image in [low, high], or `(C, N)` signals as curves."""
    panel.set_title(title, y=1, parse_math=False)
    if image.ndim == 2:
        panel.plot(image.T.numpy())
        panel.set(xlabel="sample", ylabel="value")
        return
    if high <= low:
        low, high = low - 0.5, low + 0.5
    extent = (0, image.shape[2], image.shape[1], 0)
    stride = math.ceil(max(image.shape) / _MAX_PANEL_PIXELS)
    image = image[:, ::stride, ::stride]
    if len(image) == 3:
        rgb = ((image - low) / (high - low)).clamp(0, 1).permute(1, 2, 0)
        panel.imshow(rgb.numpy(), extent=extent)
    else:
        artist = panel.imshow(image[0].numpy(), cmap="gray", vmin=low, vmax=high, extent=extent)
        extend = "both" if image.min() < low or image.max() > high else "neither"
        panel.figure.colorbar(artist, cax=panel.inset_axes((1.03, 0, 0.04, 1)), extend=extend)
    panel.set(xlabel="column", ylabel="row")


def _draw_images(panels: Sequence[Axes], images: Mapping[str, Tensor], reference: Tensor) -> None:
    """Draw each image in its panel, within the value range of `reference`."""
    low, high = map(float, _reduce_for_display(reference).aminmax())
    for panel, (title, image) in zip(panels, images.items(), strict=True):
        draw_image(panel, title, _reduce_for_display(image), low, high)


def _reduce_for_display(image: Tensor) -> Tensor:
    """Reduce `(C, *spatial)` to its magnitude, its middle slice, and one or three channels."""
    image = image.detach().cpu()
    if image.ndim == 4:
        image = image[:, image.shape[1] // 2]
    image = image.abs() if image.is_complex() else image
    return image if len(image) in (1, 3) else image.mean(0, keepdim=True)
