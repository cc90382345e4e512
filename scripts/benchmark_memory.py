"""The peak memory of the whole process for the paper's problem on a large image."""

import argparse
import resource

import torch

import torch_hbmap as hb


def get_peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048)
    size = parser.parse_args().size
    truth = torch.nn.functional.interpolate(
        hb.io.read("skimage:camera")[None], size, mode="bicubic"
    )
    print(f"Before solving: {get_peak_gigabytes():.2f} GB")
    operator = hb.CompressiveSensing((size, size))
    y = operator(truth)
    y += 10**0.5 * torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
    for settings in ({}, {"tol": 0, "max_iter": 100}, {"tol": 0, "max_iter": 400}):
        prior, rule = hb.L1(hb.DirectionalWavelet()), hb.HierarchicalLambda()
        iterations = hb.reconstruct(y, operator, 10**0.5, prior, rule, **settings).iterations.item()
        print(f"After a solve of {iterations} iterations: {get_peak_gigabytes():.2f} GB")


if __name__ == "__main__":
    main()
