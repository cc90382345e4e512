import pytest
import torch

from torch_hbmap.core.errors import InputError
from torch_hbmap.io import load_checkpoint, save_checkpoint

CHECKPOINT = {"settings": {"seed": 1}, "model": {}, "optimizer": {}, "history": [{"loss": -20.0}]}


def test_checkpoint_round_trips(tmp_path):
    save_checkpoint(tmp_path / "checkpoint.pt", CHECKPOINT)
    assert load_checkpoint(tmp_path / "checkpoint.pt") == {"format": 1, **CHECKPOINT}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format": 99}, "format=99; expected 1. Upgrade"),
        ({"format": 1}, "not a checkpoint"),
        ({"weight": torch.ones(2)}, "not a checkpoint"),
        (torch.ones(2), "not a checkpoint"),
        (torch.nn.ReLU(), "not a checkpoint"),
    ],
)
def test_other_torch_files_are_refused(content, message, tmp_path):
    torch.save(content, tmp_path / "other.pt")
    with pytest.raises(InputError, match=message):
        load_checkpoint(tmp_path / "other.pt")


def test_truncated_checkpoint_is_refused(tmp_path):
    path = tmp_path / "checkpoint.pt"
    save_checkpoint(path, CHECKPOINT)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="damaged"):
        load_checkpoint(path)
