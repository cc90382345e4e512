"""The job of `hbmap compare`: score every method on one image under one problem."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_hbmap import io
from torch_hbmap.api.reconstructor import Reconstructor
from torch_hbmap.core.errors import InputError
from torch_hbmap.core.results import Status
from torch_hbmap.core.validation import check_values
from torch_hbmap.experiments import recovery
from torch_hbmap.experiments.fingerprints import compute_fingerprint, hash_values
from torch_hbmap.experiments.inputs import InputFile
from torch_hbmap.experiments.kernels import InputImage
from torch_hbmap.experiments.outputs import Manifest, OutputGroup, PendingOutputs
from torch_hbmap.experiments.reports import ScoreRow, Scores
from torch_hbmap.experiments.runner import Job, JobResult, Outcome, OutputWriter
from torch_hbmap.experiments.scoring import Scoring
from torch_hbmap.experiments.simulation import Simulation
from torch_hbmap.operators import MRI, Operator

EXPORT_MANIFEST_SUFFIX = ".export"
#: The PSNR curve spans λ/8 to 8λ.
_CURVE_FACTORS = [2 ** (exponent / 2) for exponent in range(-6, 7)]


class ProblemSpec(NamedTuple):
    """An operator with one noise level."""

    name: str
    sigma: float
    build_operator: Callable[..., Operator]  #: takes the image's `shape`
    fingerprint: str


class MethodSpec(NamedTuple):
    """A model, or a directory of reconstructions made by another program."""

    build_model: Callable[..., Reconstructor]  #: takes the image as `truth`, and its `spacing`
    knows_sigma: bool
    result_directory: str | None
    fingerprint: str


@dataclass(frozen=True)
class ComparisonSettings:
    """The settings of one `hbmap compare`."""

    output_directory: Path
    overwrite: bool
    input_file_ids: Collection[tuple[int, int]]  #: as for `OutputGroup`
    images: Sequence[InputFile]
    problems: Sequence[ProblemSpec]
    methods: Mapping[str, MethodSpec]
    scoring: Scoring
    axes: str | None
    from_kspace: bool
    seed: int
    export: bool
    figure_count: int
    config_text: str  #: the YAML that repeats the comparison


def create_case_output_groups(
    settings: ComparisonSettings, problem_name: str, image_name: str, owners: Collection[str]
) -> tuple[OutputGroup, OutputGroup]:
    """Return the group of a case's scores and figures, and that of its exported measurement."""
    directory = settings.output_directory / "cases" / problem_name
    manifest_path = directory / f"{image_name}.json"
    options = owners, settings.overwrite, settings.input_file_ids
    scores = OutputGroup(
        directory, manifest_path, *options, lambda: recovery.recover_case_files(manifest_path)
    )
    # Version 0.1.0 exported without a manifest. The case's manifest is the evidence.
    export = OutputGroup(
        settings.output_directory / "measurements" / problem_name,
        directory / f"{image_name}{EXPORT_MANIFEST_SUFFIX}",
        *options,
        lambda: [f"{image_name}.npy"] if recovery.is_ownerless(manifest_path) else [],
    )
    return scores, export


class ComparisonJob(Job):
    """Simulates one measurement, and scores every method on it."""

    def __init__(
        self,
        problem: ProblemSpec,
        image_index: int,
        settings: ComparisonSettings,
        device: torch.device,
    ) -> None:
        self.problem, self.settings, self.device = problem, settings, device
        self.image = settings.images[image_index]
        self.has_figures = image_index < settings.figure_count
        self.label = f"{self.image.path.name}, {problem.name}"

    @property
    def outputs(self) -> OutputGroup:
        return self._output_groups[0]

    def run(self) -> JobResult:
        try:
            # The export comes first, since a `folder` method needs it to produce its results.
            self._update_export()
            return super().run()
        except Exception:
            self.outputs.delete()  # its scores are of other settings
            raise

    def compute_fingerprint(self) -> str:
        methods = self.settings.methods
        external_paths = [
            str(self._find_external_result(method.result_directory).absolute())
            for method in methods.values()
            if method.result_directory
        ]
        return hash_values(
            self._measurement_fingerprint,
            compute_fingerprint(external_paths),
            [(name, method.fingerprint) for name, method in methods.items()],
            asdict(self.settings.scoring),
            self.has_figures,
        )

    def compute_outputs(self) -> OutputWriter:
        results = [self._evaluate_method(*entry) for entry in self.settings.methods.items()]

        def write_outputs(pending: PendingOutputs) -> None:
            pending.report["rows"] = [row for _, row in results]
            if self.has_figures:
                self._save_figures(results, pending.directory)

        return write_outputs

    def finish(self, manifest: Manifest, was_skipped: bool) -> Outcome:
        has_converged = all(row["status"] in (None, Status.CONVERGED) for row in manifest["rows"])
        return Outcome.SUCCEEDED if has_converged else Outcome.NOT_CONVERGED

    @cached_property
    def _output_groups(self) -> tuple[OutputGroup, OutputGroup]:
        image = self.image
        return create_case_output_groups(self.settings, self.problem.name, image.name, image.owners)

    @cached_property
    def _measurement_fingerprint(self) -> str:
        settings, image = self.settings, self.image
        options = settings.axes, settings.from_kspace, settings.seed, self.problem.sigma
        return hash_values(image.source, image.checksums, self.problem.fingerprint, options)

    @cached_property
    def _record(self) -> io.Record:
        return io.load_record(self.image.source).with_axes(self.settings.axes)

    @cached_property
    def _truth(self) -> Tensor:
        truth = self._record.image[None].to(self.device)
        check_values("The image", truth)
        return MRI.from_kspace(truth).adjoint(truth) if self.settings.from_kspace else truth

    @cached_property
    def _operator(self) -> Operator:
        image = InputImage(self._record, self._truth, is_truth=True)
        return self.problem.build_operator(shape=self._truth.shape[2:], image=image).to(self.device)

    @cached_property
    def _y(self) -> Tensor:
        # The seed uses the file's stem, since `image.name` depends on the other images.
        seed_key = self.settings.seed, io.split_name(self.image.path)[0], self.problem.name
        simulation = Simulation(self.problem.sigma, int(hash_values(*seed_key)[:8], 16))
        return simulation.simulate_measurement(self._truth, self._operator)

    def _update_export(self) -> None:
        """Write y if `export` is set. Otherwise delete an earlier export that is out of date."""
        export = self._output_groups[1]
        if export.load_verified_manifest(self._measurement_fingerprint) is not None:
            return
        if not self.settings.export:
            if export.manifest_path.exists():
                export.delete()
            return
        try:
            record = io.Record(self._y[0].numpy(force=True), ".npy")
        except Exception:
            export.delete()
            raise
        with export.write(self._measurement_fingerprint) as pending:
            io.save_record(pending.directory / self.image.name, record)

    def _compute_scores(self, x: Tensor) -> Scores:
        return self.settings.scoring.compute_scores(x[0], self._truth[0], self._record.array.dtype)

    def _build_model(self, method: MethodSpec) -> Reconstructor:
        return method.build_model(truth=self._truth, spacing=self._record.spacing).to(self.device)

    def _find_external_result(self, result_directory: str) -> Path:
        directory = io.locate_source(result_directory)
        if len(self.settings.problems) > 1 or (directory / self.problem.name).is_dir():
            directory /= self.problem.name
        paths = [path for path in io.find(directory) if io.split_name(path)[0] == self.image.name]
        if len(paths) != 1:
            raise InputError(
                f"{directory} needs one file named {self.image.name}.*, but has {len(paths)}."
            )
        return paths[0]

    def _load_external_result(self, result_directory: str) -> Tensor:
        path = self._find_external_result(result_directory)
        x = io.read(path).to(self.device)
        if x.squeeze().shape != self._truth.squeeze().shape:
            expected_shape = tuple(self._truth.shape[1:])
            raise InputError(f"{path} has shape {tuple(x.shape)}; expected {expected_shape}.")
        check_values(str(path), x)
        return x.reshape(self._truth.shape)

    def _evaluate_method(self, name: str, method: MethodSpec) -> tuple[Tensor, ScoreRow]:
        lam = sigma = status = seconds = None
        if method.result_directory:
            x = self._load_external_result(method.result_directory)
        else:
            model, y, start_time = self._build_model(method), self._y, time.perf_counter()
            result = model(y, self._operator, self.problem.sigma if method.knows_sigma else None)
            x, status = result.x, result.status[0]
            lam, sigma = result.lam.item(), result.sigma.item()
            seconds = time.perf_counter() - start_time
        return x, ScoreRow(
            image=self.image.name,
            problem=self.problem.name,
            method=name,
            lam=lam,
            sigma=sigma,
            status=status,
            seconds=seconds,
            **self._compute_scores(x),
        )

    def _save_figures(self, results: Sequence[tuple[Tensor, ScoreRow]], directory: Path) -> None:
        from torch_hbmap.experiments import plots  # matplotlib is slow to import

        title, panels = f"{self.image.name}, {self.problem.name}", {"Truth": self._truth[0]}
        # λ is expressed with the true σ, so that methods that estimate σ share the axis.
        true_sigma, points = self.problem.sigma or 1.0, {}
        for x, row in results:
            caption = "" if row["psnr"] is None else f"{row['psnr']:.2f} dB"
            if row["status"] not in (None, Status.CONVERGED):
                caption += f" ({row['status']})"
            panels[f"{row['method']}\n{caption}"] = x[0]
            if row["lam"] and row["sigma"] and row["psnr"]:
                points[row["method"]] = row["lam"] * (row["sigma"] / true_sigma) ** 2, row["psnr"]
        figure = plots.comparison_figure(title, panels)
        plots.save(figure, directory / f"{self.image.name}.images.png")

        curves: dict[str, tuple[str, dict[float, float | None]]] = {}
        for name, (lam, _) in points.items():
            model = self._build_model(self.settings.methods[name])
            if repr(model.prior) not in curves:
                curve = self._compute_psnr_curve(model, lam, true_sigma)
                curves[repr(model.prior)] = f"prior of {name}", curve
        if points:
            figure = plots.create_lambda_figure(title, dict(curves.values()), points)
            plots.save(figure, directory / f"{self.image.name}.lambda.png")

    def _compute_psnr_curve(
        self, model: Reconstructor, central_lam: float, sigma: float
    ) -> dict[float, float | None]:
        options: dict[str, Any] = {"likelihood": model.likelihood, "nonnegative": model.nonnegative}
        curve = {}
        for lam in (central_lam * factor for factor in _CURVE_FACTORS):
            fixed_model = Reconstructor(model.prior, lam, tol=5e-3, **options)
            curve[lam] = self._compute_scores(fixed_model(self._y, self._operator, sigma).x)["psnr"]
        return curve
