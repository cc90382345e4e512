"""The dataset of transformed images that `hbmap train` draws its batches from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.v2 import Transform

from torch_hbmap import io
from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_values
from torch_hbmap.experiments.augmentation import apply_transforms, compute_value_range
from torch_hbmap.experiments.training_outputs import is_training_output

_HOLDOUT_INTERVAL = 10


class Example(NamedTuple):
    """A ground-truth image and the seed for its measurement noise."""

    image: Tensor  #: `(C, *spatial)`, in the file's units
    noise_seed: int


class Batch(NamedTuple):
    """Examples of one shape."""

    images: Tensor  #: `(B, C, *spatial)`
    noise_seeds: list[int]


@dataclass(frozen=True)
class CropDataset(Dataset[Example]):
    """An unbounded sequence of transformed images, shuffled anew in each epoch.

    An example depends only on `seed` and its index, so neither resuming nor the number of processes
    changes it.

    Args:
        sources: One source for each image, as `io.load_record` takes it.
        transforms: Applied in order.
        seed: Determines the order, the transforms' random parameters and the noise seeds.
        axes: The axis letters, for files that store none.
        peak: The value that torchvision receives as 1. The default is 255 for 8-bit files.
    """

    sources: Sequence[str]
    transforms: Sequence[Transform]
    seed: int
    axes: str | None = None
    peak: float | None = None

    def __getitem__(self, index: int) -> Example:
        epoch, index_in_epoch = divmod(index, len(self.sources))
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.sources))
        source = self.sources[order[index_in_epoch]]
        seeds = np.random.SeedSequence([self.seed, index]).generate_state(2)
        transform_seed, noise_seed = seeds.tolist()
        record = self.load_record(source)
        try:
            return Example(self._transform_record(record, transform_seed), noise_seed)
        except InputError as error:
            raise InputError(f"{source}: {error}") from error

    def load_record(self, source: str) -> io.Record:
        """Load one of `sources`, with its axes resolved."""
        record = io.load_record(source)
        try:
            return record.with_axes(self.axes)
        except InputError as error:
            raise InputError(f"{source}: {error}") from error

    def _transform_record(self, record: io.Record, seed: int) -> Tensor:
        image = record.image
        check_values("image", image)
        peak = self.peak or (255.0 if record.array.dtype == np.uint8 else None)
        with torch.random.fork_rng(devices=[]):  # torchvision draws from the default generator
            torch.default_generator.manual_seed(seed)
            return apply_transforms(image, self.transforms, compute_value_range(image, peak))


def split_images(
    images: str, validation: str | None, output_directory: Path
) -> tuple[list[str], list[str]]:
    """Return the sources for training and for validation, by default every tenth of `images`."""
    sources = _list_sources(images, output_directory)
    if validation is not None:
        return sources, _list_sources(validation, output_directory)
    if len(sources) < 2:
        raise InputError(f"images={images} is one file, so none can be held out. Set validation.")
    training_sources = [source for index, source in enumerate(sources) if index % _HOLDOUT_INTERVAL]
    return training_sources, sources[::_HOLDOUT_INTERVAL]


def _list_sources(pattern: str, output_directory: Path) -> list[str]:
    location, selector = io.split_source(pattern)
    paths = [path for path in io.find(location) if not is_training_output(path, output_directory)]
    if not paths:
        raise InputError(f"{pattern} contains only outputs of hbmap train; expected images.")
    return [f"{path.absolute()}{selector}" for path in paths]


def collate_examples(examples: Sequence[Example]) -> Batch:
    """Stack examples into a batch."""
    shapes = {tuple(example.image.shape) for example in examples}
    if len(shapes) > 1:
        raise InputError(
            f"The images of a batch have the shapes {sorted(shapes)}; expected one shape. Add "
            f"RandomCrop or Grayscale to transforms."
        )
    images, noise_seeds = zip(*examples, strict=True)
    return Batch(torch.stack(images), list(noise_seeds))
