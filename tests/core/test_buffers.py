"""The buffer pool changes no value."""

from unittest import mock

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import MEASUREMENTS, simulate_measurement
from torch_hbmap.core import buffers


def test_buffer_is_reused_only_without_live_views():
    like = torch.empty(2**21)
    with buffers.use_buffer_pool():
        view = buffers.allocate_buffer(like)[5:].detach()
        address = view.untyped_storage().data_ptr()
        other = buffers.allocate_buffer(like)
        assert other.data_ptr() != address
        del view
        assert buffers.allocate_buffer(like, (2**20,)).data_ptr() == address


@pytest.mark.parametrize("name", ["identity", "sensing", "blur", "blur-circular"])
def test_solves_and_their_callbacks_keep_their_values(photo, prior, name, monkeypatch):
    A, outputs = MEASUREMENTS[name]((16, 16)), []
    y = simulate_measurement(photo[..., ::4, ::4].expand(2, -1, -1, -1), A, 10)
    for threshold in (buffers._MIN_POOLED_BYTES, 1):
        monkeypatch.setattr(buffers, "_MIN_POOLED_BYTES", threshold)
        records = []
        x = hb.reconstruct(y, A, 10.0, prior, tol=0, max_iter=8, callback=records.append).x
        outputs.append([x, *(progress.x for progress in records)])
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize(("setting", "call_count"), [("", 0), ("1", 1)])
def test_heap_trimming_is_opt_in(setting, call_count, monkeypatch):
    libc = mock.Mock()
    monkeypatch.setattr(buffers, "_load_glibc", lambda: libc)
    monkeypatch.setenv("HBMAP_TRIM_HEAP", setting)
    buffers.trim_heap(torch.empty(2**22))
    assert libc.malloc_trim.call_count == call_count
