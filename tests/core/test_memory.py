import subprocess
import sys

import pytest
import torch

import torch_hbmap as hb
from torch_hbmap.core import memory
from torch_hbmap.core.errors import InputError


def test_job_is_refused_before_iterating_with_its_size(monkeypatch):
    monkeypatch.setattr(memory, "get_available_bytes", lambda device: 500_000_000)
    y, records = torch.ones(1, 1, 2048, 2048), []
    with pytest.raises(InputError, match=r"\(1, 1, 2048, 2048\).*about 1.0 GB.*only 0.5 GB"):
        hb.reconstruct(y, hb.Identity(), callback=records.append)
    assert records == []
    # One solve at a fixed λ needs a third of that.
    assert hb.reconstruct(y, hb.Identity(), 1.0, rule=1.0).converged.all()


@pytest.mark.skipif(sys.platform != "linux", reason="the limits are those of Linux")
def test_available_memory_follows_cgroup_limit(tmp_path, monkeypatch):
    limit_path, statistics_path = tmp_path / "memory.max", tmp_path / "memory.stat"
    monkeypatch.setattr(memory, "_CGROUP_FILES", [(limit_path, statistics_path, "anon")])
    statistics_path.write_text("anon 3000\nfile 4000\n")
    limit_path.write_text("10000\n")
    assert memory.get_available_bytes(torch.device("cpu")) == 7000
    limit_path.write_text("max\n")
    assert memory.get_available_bytes(torch.device("cpu")) > 10**7


@pytest.mark.skipif(sys.platform != "linux", reason="the limits are those of Linux")
def test_address_space_limit_gives_refusal():
    program = """
import resource, psutil, torch, torch_hbmap as hb
y = torch.ones(1, 1, 4096, 4096)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9, -1))
hb.reconstruct(y, hb.Identity())
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "needs about 3.8 GB of working memory" in process.stderr
