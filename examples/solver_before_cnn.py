"""The solver inverts compressive measurements, and a CNN refines its image. Both are trained."""

import torch
from torch import nn

import torch_hbmap as hb

SIGMA = 0.05
torch.manual_seed(0)
photo = hb.io.read("skimage:camera")[0, ::8, ::8] / 255
truth = photo.unfold(0, 32, 32).unfold(1, 32, 32).reshape(-1, 1, 32, 32)
A = hb.CompressiveSensing((32, 32), ratio=0.5)
y = A(truth)
y += SIGMA * torch.randn_like(y)

solver = hb.Reconstructor(rule=hb.HierarchicalLambda(learn=True), tol=0.05).as_layer(A, SIGMA)
refiner = nn.Conv2d(1, 1, 5, padding=2, padding_mode="reflect", bias=False)
nn.init.dirac_(refiner.weight)
model = nn.Sequential(solver, refiner)
optimizer = torch.optim.Adam(
    [{"params": solver.parameters(), "lr": 0.05}, {"params": refiner.parameters(), "lr": 3e-4}]
)

losses = []
for _ in range(20):
    loss = (model(y) - truth).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(f"Squared error {losses[0]:.5f} → {losses[-1]:.5f}")
