"""Run the README's first Python example, and draw its result to docs/gallery/priors.png."""

import re
from pathlib import Path
from typing import Any

import torch_hbmap as hb

ROOT = Path(__file__).parents[1]


def main() -> None:
    """Overwrite the figure."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    values: dict[str, Any] = {}
    exec(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], values)
    truth = values["truth"][0]
    images = {
        "Measured": values["y"][0],
        "Total variation": values["tv"].x[0],
        "FieldOfExperts": values["learned"].x[0],
    }
    panels = {
        f"{name}, {hb.metrics.psnr(x, truth, peak=255):.1f} dB": x for name, x in images.items()
    }
    figure = hb.plots.comparison_figure("", {"Truth": truth} | panels)
    hb.plots.save(figure, ROOT / "docs" / "gallery" / "priors.png")


if __name__ == "__main__":
    main()
