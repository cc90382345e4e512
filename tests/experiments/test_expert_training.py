from pathlib import Path

import pytest
import torch
from PIL import Image

import torch_hbmap as hb
from tests.commands import CONFIG_DIRECTORY
from torch_hbmap.cli import config, main
from torch_hbmap.experiments.expert_problems import draw_problems
from torch_hbmap.experiments.expert_training import ExpertOptimizer, compute_expert_losses


@pytest.fixture
def run_training(tmp_path, monkeypatch):
    """Run the shipped config on a grey and two colour images of 12×12 pixels."""
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    photo = Image.fromarray(hb.io.read("skimage:astronaut").byte().permute(1, 2, 0).numpy())
    for index, mode in enumerate(("RGB", "L", "RGB")):
        photo.resize((12 + index, 12 + index)).convert(mode).save(f"images/{index}.png")
    text = (CONFIG_DIRECTORY / "train-field-of-experts.yaml").read_text(encoding="utf-8")
    Path("train.yaml").write_text(text.replace("[48, 48]", "[12, 12]"), encoding="utf-8")
    options = ["--images", "images", "--batch_size", "2", "--validation_size", "1"]
    return lambda *arguments: main(["train", "train.yaml", *options, *arguments])


def test_resumed_run_equals_uninterrupted_run_and_loads_as_a_prior(run_training):
    assert run_training("--steps", "2", "--output", "whole") == 0
    assert run_training("--steps", "1", "--output", "resumed") == 0
    assert run_training("--steps", "2", "--output", "resumed") == 0
    whole, resumed = (
        config.load_trained_model(f"{name}/checkpoint.pt").prior.state_dict()
        for name in ("whole", "resumed")
    )
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    initial = hb.FieldOfExperts(pretrained=False).state_dict()
    assert all(not torch.equal(whole[name], initial[name]) for name in initial)


def test_another_prior_is_refused(run_training, capsys):
    assert run_training("--model.prior", "TotalVariation", "--model.rule", "0.1") == 2
    assert "objective=experts expects FieldOfExperts" in capsys.readouterr().err


def test_resolvent_and_back_projection_agree_with_a_dense_gram_matrix():
    images = torch.rand(24, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    images[::2] = images[::2, :1]
    problems = draw_problems(images, range(24))
    resolvent = problems.create_resolvent(torch.tensor(1.0))
    basis = torch.eye(108).view(108, 1, 3, 6, 6)
    inverse = torch.stack([resolvent(vector).flatten(1) for vector in basis], 2)
    gram = torch.linalg.inv(inverse) - torch.eye(108)
    torch.testing.assert_close(gram, gram.mT, atol=1e-5, rtol=0)
    assert torch.linalg.eigvalsh(gram).sub(0.5).abs().max() < 0.5001
    noise = problems.back_projection.flatten(1) - (gram @ problems.truth.view(24, 108, 1))[..., 0]
    assert (noise.square().mean(1).sqrt() < 1.3 * problems.sigma.flatten()).all()


def test_a_problem_depends_on_its_seed_alone():
    images = torch.rand(3, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    batch, single = draw_problems(images, [5, 6, 7]), draw_problems(images[2:], [7])
    torch.testing.assert_close([field[2:] for field in batch], list(single))


def test_grey_problems_have_the_loss_of_their_luma(photo):
    problems = draw_problems(photo[..., 16:28, 16:28].expand(3, -1, -1, -1) / 255, [0, 1, 2])
    energy = hb.FieldOfExperts().energy
    losses = (compute_expert_losses(energy, p) for p in (problems, problems.extract_luma()))
    torch.testing.assert_close(*losses, atol=0.02, rtol=0)


def test_steps_lower_the_loss(photo):
    problems = draw_problems(photo[..., 16:32, 16:32].expand(2, -1, -1, -1) / 255, [0, 1])
    energy = hb.FieldOfExperts(pretrained=False, learn=True).energy
    optimizer, losses = ExpertOptimizer(energy, 0.03), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(compute_expert_losses(energy, problems).mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.05
