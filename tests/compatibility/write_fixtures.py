"""Write `fixtures/` with release 0.1.0 (commit 83e7b7b), which must be first on the import path:

    PYTHONPATH=CHECKOUT_OF_83e7b7b python tests/compatibility/write_fixtures.py

The files are that release's output, with one edit: in text files, `PLACEHOLDER` replaces the
absolute path of `fixtures/`. The image is a crop of scikit-image's `camera` (CC0).
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import released_modules
import skimage.data
import torch
from PIL import Image

import torch_hbmap as hb
from torch_hbmap.cli import main

FIXTURES = Path(__file__).resolve().parent / "fixtures"
PLACEHOLDER = "/FIXTURES"
IMAGE = str(FIXTURES / "inputs" / "camera.png")


def specify(class_path, **init_args):
    return {"class_path": class_path, "init_args": init_args}


def locate_input(name):
    return str(FIXTURES / "inputs" / f"{name}.npy")


KERNEL, MASK, MAPS = map(locate_input, ("kernel", "mask", "maps"))
OPERATORS = [
    specify("Identity"),
    specify("Matrix", matrix=locate_input("matrix")),
    specify("CompressiveSensing", ratio=0.6, seed=3),
    specify("BlockSensing", matrix=locate_input("block_matrix")),
    specify("Blur", kernel=KERNEL, boundary="reflect"),
    specify("Inpainting", mask=MASK),
    specify("Downsample", factor=2, kernel=KERNEL, boundary="circular"),
    specify("MRI", mask=MASK, maps=MAPS),
    specify("Radon", size=32, angles=list(range(0, 180, 9)), center=15.5),
    specify("RandomLinesMRI", share=0.6, seed=1),
    specify("RandomInpainting", share=0.7, seed=2),
]
TRANSFORMS = [
    specify("FiniteDifference", spacing=[1, 2]),
    specify("Wavelet", name="db2", levels=2),
    specify("DirectionalWavelet"),
    specify("UndecimatedWavelet"),
    specify("LocalDCT", size=3),
    specify("FilterBank", size=3),
]
PRIORS = [
    specify("TotalVariation", spacing=[2, 1]),
    specify("TGV", ratio=1.5),
    specify("GroupL2", transform="DirectionalWavelet"),
    specify("Nuclear"),
    specify("SquaredL2", transform="FiniteDifference"),
    specify("Sum", priors=["TotalVariation", specify("L1", transform="Wavelet")], weights=[1, 0.5]),
]
RULES = [
    *map(specify, ("AutoLambda", "Discrepancy", "GCV", "SUGAR", "LeastSquares", "Oracle")),
    specify("FixedLambda", lam=0.05),
    specify("HierarchicalLambda", alpha=2.0, beta=5000.0, estimator="marginal", scheme="nested"),
    specify("EmpiricalBayes", seed=1),
]
MODELS = {
    **{item["class_path"]: {"prior": specify("L1", transform=item)} for item in TRANSFORMS},
    **{item["class_path"]: {"prior": item} for item in PRIORS},
    **{item["class_path"]: {"rule": item} for item in RULES},
    "GeneralizedForwardBackward": {"solver": "GeneralizedForwardBackward"},
    "PrimalDual": {"solver": "PrimalDual", "nonnegative": True},
    "Gaussian": {"likelihood": specify("Gaussian", weights=locate_input("weights"))},
}
SIMULATION = {"input": IMAGE, "simulate": {"sigma": 10, "seed": 4}}
RUNS = {
    **{
        item["class_path"]: SIMULATION | {"operator": item, "model": {"rule": 0.05}}
        for item in OPERATORS
    },
    **{name: SIMULATION | {"model": {"rule": 0.05} | model} for name, model in MODELS.items()},
    "Matrix": SIMULATION
    | {
        "input": f"{IMAGE}:[10:18,10:18]",
        "operator": OPERATORS[1],
        "model": {"rule": 0.05},
    },
    "Poisson": {
        "input": IMAGE,
        "model": {"rule": 0.05, "likelihood": specify("Poisson", gain=2.0, background=1.0)},
    },
    "MRIScan": {
        "input": locate_input("kspace"),
        "axes": "CYX",
        "sigma": 10,
        "operator": specify("MRIScan", maps=MAPS),
        "model": {"rule": 0.05},
    },
    "Counts": {
        "input": locate_input("counts"),
        "sigma": 0.02,
        "counts": {"flat": locate_input("flat"), "dark": locate_input("dark"), "binning": 2},
        "operator": specify("Radon", size=16, angles=list(range(0, 180, 15))),
        "model": {"rule": 100.0},
    },
}
COMPARISON = {
    "images": [IMAGE],
    "export": True,
    "figures": 0,
    "score": {"crop": 2, "clip": True},
    "problems": {
        "denoising": {"sigma": [10, 25]},
        "inpainting": {"sigma": 5, "operator": specify("RandomInpainting", share=0.7)},
    },
    "methods": {
        "TV": {},
        "Wavelet": {"model": {"prior": specify("L1", transform=TRANSFORMS[1]), "rule": 0.05}},
    },
}
TRAINING = {
    "images": "skimage:camera",
    "validation": "skimage:coins",
    "simulate": {"sigma": 25},
    "transforms": [specify("RandomCrop", size=[16, 16]), specify("RandomHorizontalFlip")],
    "batch_size": 2,
    "half_life": 3,
    "validate_every": 2,
    "validation_size": 2,
}
TRAINED_MODELS = {
    "hyperprior": {"tol": 0.05},
    "filters": {
        "prior": specify("L1", transform=specify("FilterBank", size=3)),
        "tol": 0,
        "max_iter": 20,
    },
}


def write_inputs():
    (FIXTURES / "inputs").mkdir(parents=True)
    Image.fromarray(skimage.data.camera()[100:132, 200:232]).save(IMAGE)
    generator = np.random.default_rng(0)
    mask = generator.random((32, 32)) < 0.7
    mask[14:19, 14:19] = True
    maps = np.exp(1j * np.linspace(0, [1, -2], 32 * 32).T).reshape(2, 32, 32).astype("c8") / 2**0.5
    truth = hb.io.read(IMAGE)[None]
    kspace = hb.MRI(torch.from_numpy(mask), torch.from_numpy(maps))(truth + 0j)[0]
    sinogram = hb.Radon(32, range(0, 180, 15))(truth / 4000)[0, 0]
    arrays = {
        "kernel": generator.random((3, 4), "f4"),
        "mask": mask,
        "maps": maps,
        "matrix": generator.standard_normal((48, 64), "f4") / 8,
        "block_matrix": generator.standard_normal((10, 16), "f4") / 4,
        "weights": 0.5 + generator.random((32, 32), "f4"),
        "kspace": kspace.numpy(),
        "counts": 10 + 1000 * (-sinogram).exp().numpy(),
        "flat": np.full((2, sinogram.shape[1]), 1010, "f4"),
        "dark": np.full((2, sinogram.shape[1]), 10, "f4"),
    }
    for name, array in arrays.items():
        np.save(locate_input(name), array)


def run_command(command, settings, output):
    Path("config.yaml").write_text(json.dumps(settings))
    assert main([command, "config.yaml", "--output", output]) == 0, settings
    return Path(output)


def read_report(output_directory):
    (path,) = output_directory.glob("*.json")
    report = json.loads(path.read_text())
    return {key: report[key] for key in ("lam", "sigma", "psnr") if key in report}


def write_run_configs():
    (FIXTURES / "configs").mkdir()
    reports, images = {}, {}
    for name, settings in RUNS.items():
        output_directory = run_command("run", settings | {"figure": False}, name)
        (path,) = output_directory.glob("*.config.yaml")
        shutil.copy(path, FIXTURES / "configs" / f"{name}.yaml")
        reports[name] = read_report(output_directory)
        if "simulate" not in settings:
            (path,) = set(output_directory.iterdir()) - {path, *output_directory.glob("*.json")}
            images[name] = hb.io.read(path)
    torch.save({"reports": reports, "images": images}, FIXTURES / "run_results.pt")


def write_output_directories():
    shutil.move(run_command("run", SIMULATION | {"figure": False}, "run"), FIXTURES)
    shutil.move(run_command("compare", COMPARISON, "compare"), FIXTURES)
    results = {}
    for name, model in TRAINED_MODELS.items():
        settings = TRAINING | {"model": model}
        shutil.move(run_command("train", settings | {"steps": 2}, name), FIXTURES)
        longer_run = run_command("train", settings | {"steps": 4}, f"{name}-longer")
        checkpoint = hb.io.load_checkpoint(longer_run / "checkpoint.pt")
        settings = SIMULATION | {"checkpoint": str(FIXTURES / name / "checkpoint.pt")}
        results[name] = {
            "history": checkpoint["history"],
            "model": checkpoint["model"],
            "report": read_report(run_command("run", settings, f"{name}-run")),
        }
    torch.save(results, FIXTURES / "training_results.pt")


def write_state_dicts():
    states = {}
    for name, create_operator in released_modules.OPERATORS.items():
        operator = create_operator(0)
        output = operator(released_modules.draw_operator_input(name))
        states[name] = {"state_dict": operator.state_dict(), "output": output.clone()}
    for name, create_model in released_modules.MODELS.items():
        model = create_model(0)
        output = released_modules.denoise_test_image(model)
        states[name] = {"state_dict": model.state_dict(), "output": output.clone()}
    torch.save(states, FIXTURES / "state_dicts.pt")


if __name__ == "__main__":
    shutil.rmtree(FIXTURES, ignore_errors=True)
    write_inputs()
    write_state_dicts()
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        write_run_configs()
        write_output_directories()
    for path in (*FIXTURES.rglob("*.yaml"), *FIXTURES.rglob("*.json")):
        path.write_text(path.read_text().replace(str(FIXTURES), PLACEHOLDER))
