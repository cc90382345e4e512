"""Learn α and β from clean crops, with Adam."""

import torch

import torch_hbmap as hb

SIGMA = 25.0
torch.manual_seed(0)
photo = hb.io.read("skimage:camera")[0, ::4, ::4]
truth = photo.unfold(0, 32, 32).unfold(1, 32, 32).reshape(-1, 1, 32, 32)
y = truth + SIGMA * torch.randn_like(truth)

rule = hb.HierarchicalLambda(learn=True)
denoiser = hb.Reconstructor(rule=rule, tol=0.05).as_layer(sigma=SIGMA)
optimizer = torch.optim.Adam(denoiser.parameters(), lr=0.1)

losses = []
for _ in range(30):
    loss = (denoiser(y) - truth).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(f"Squared error {losses[0]:.1f} → {losses[-1]:.1f}")
print(f"α = {rule.relative_alpha:.2f}·n, β = {rule.relative_beta:.2f} times its default")
