"""Train a small CNN to predict β from each noisy crop."""

import torch
from torch import nn

import torch_hbmap as hb

SIGMA = 0.1
torch.manual_seed(0)
photo = hb.io.read("skimage:camera")[0, ::4, ::4] / 255
truth = photo.unfold(0, 32, 32).unfold(1, 32, 32).reshape(-1, 1, 32, 32)
y = truth + SIGMA * torch.randn_like(truth)

network = nn.Sequential(
    nn.Conv2d(1, 8, 5), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1)
)
optimizer = torch.optim.Adam(network.parameters(), lr=0.02)

losses = []
for _ in range(30):
    # The network predicts log(β/(nσ)), so β is positive and scales with the size n and with σ.
    beta = network(y).exp() * y[0].numel() * SIGMA
    x = hb.reconstruct(y, hb.Identity(), SIGMA, rule=hb.HierarchicalLambda(beta=beta), tol=0.05).x
    loss = (x - truth).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(f"Squared error {losses[0]:.5f} → {losses[-1]:.5f}")
