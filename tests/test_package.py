import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_hbmap as hb

ROOT = Path(__file__).parents[1]


def test_the_core_needs_only_torch():
    program = """
import sys
names = "numpy scipy pywt skimage matplotlib jsonargparse PIL imagecodecs ptwt torchvision psutil"
for name in names.split():
    sys.modules[name] = None
import torch, torch_hbmap as hb
y = torch.rand(1, 1, 16, 16)
assert hb.reconstruct(y, hb.Identity(), prior=hb.L1(hb.DirectionalWavelet())).x.shape == y.shape
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    page.name: code
    for page in PAGES
    if (code := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_documentation_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec("\n".join(EXAMPLES[page]), {})


def test_the_manual_builds_and_has_every_public_name(tmp_path):
    command = [sys.executable, "-m", "sphinx", "-W", "-q", ROOT / "docs", tmp_path]
    subprocess.run(command, check=True)
    reference = (tmp_path / "api.html").read_text(encoding="utf-8")
    assert [name for name in hb.__all__ if f'id="torch_hbmap.{name}"' not in reference] == []


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.stem)
def test_each_example_learns(path):
    losses = runpy.run_path(path)["losses"]
    assert losses[-1] < 0.998 * losses[0]
