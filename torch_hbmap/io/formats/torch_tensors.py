"""PyTorch's .pt files."""

import zipfile
from contextlib import ExitStack
from pathlib import Path

import torch

from torch_hbmap.core.errors import InputError
from torch_hbmap.io.record import Record
from torch_hbmap.io.regions import RegionReader, check_size, choose_name


def open_torch(path: Path, name: str | None, resources: ExitStack) -> RegionReader:
    """Decode a tensor, or one entry of a dict of tensors."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            byte_count = max((entry.file_size for entry in archive.infolist()), default=0)
        check_size([byte_count // torch.float64.itemsize])
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch's own message recommends an unsafe load
        raise InputError("it is damaged, or holds objects other than tensors.") from error
    entries = content if isinstance(content, dict) else {"x": content}
    tensors = {str(key): value for key, value in entries.items() if torch.is_tensor(value)}
    tensor = tensors[choose_name(path, tensors, name)]
    check_size(tensor.shape)
    tensor = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).to_dense()
    return RegionReader.from_array(path, tensor.numpy(force=True), ".pt")


def write_torch(path: Path, record: Record) -> None:
    """Write one tensor."""
    torch.save(torch.from_numpy(record.array.copy()), path)
