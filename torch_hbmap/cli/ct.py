"""The CT operator for configs, whose geometry comes from the input."""

import pkgutil
from collections.abc import Sequence

from jsonargparse import Namespace
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.experiments.ct import Acquisition, CTSettings
from torch_hbmap.operators import ConeBeam, Radon
from torch_hbmap.operators.ct.tomography import Tomography


class CTScan(Radon):
    """Parallel-beam CT with the detector of the input, and the rotation axis that its data show.

    Args:
        acquisition: From the input.
        size: The width of the image; by default, that of the detector.
        angles: In degrees; by default, those of a Data Exchange or NXtomo file.
        center: The detector pixel of the rotation axis, after binning. By default it is estimated.
    """

    def __init__(
        self,
        acquisition: Acquisition,
        size: int | None = None,
        angles: Sequence[float] | Tensor | None = None,
        center: float | None = None,
    ) -> None:
        if (angles := acquisition.angles if angles is None else angles) is None:
            raise InputError("operator.angles is required, because the input file states none.")
        count = acquisition.detector_count
        super().__init__(count if size is None else size, angles, center, count)
        self.center_source = "data" if center is None else "given"


def get_ct_settings(settings: Namespace) -> CTSettings | None:
    """Return how `hbmap run` reads its input, or None unless that holds measured projections."""
    operator_class = pkgutil.resolve_name(settings.operator.class_path)
    is_tomography = isinstance(operator_class, type) and issubclass(operator_class, Tomography)
    if settings.simulate is not None or not (is_tomography or settings.counts is not None):
        return None
    is_cone = is_tomography and issubclass(operator_class, ConeBeam)
    return CTSettings(is_cone, 1 if settings.counts is None else settings.counts.binning)
