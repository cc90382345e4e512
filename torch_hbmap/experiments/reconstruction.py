"""The job of `hbmap run`: reconstruct one input, and write its image, figure, report and config."""

import time
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor
from tqdm import tqdm

from torch_hbmap import io
from torch_hbmap.api.reconstructor import Reconstructor
from torch_hbmap.api.uncertainty import check_sampling_support, sample_posterior
from torch_hbmap.core.errors import InputError
from torch_hbmap.core.results import Progress, Result, Status
from torch_hbmap.experiments import photographs, recovery
from torch_hbmap.experiments.counts import Counts
from torch_hbmap.experiments.ct import CTSettings, load_projections
from torch_hbmap.experiments.fingerprints import hash_values
from torch_hbmap.experiments.inputs import InputFile, list_candidate_names
from torch_hbmap.experiments.kernels import InputImage
from torch_hbmap.experiments.mri_scans import Scan, ScanSeries
from torch_hbmap.experiments.mri_series import arrange_scans, solve_each_scan
from torch_hbmap.experiments.outputs import Manifest, OutputGroup, PendingOutputs
from torch_hbmap.experiments.reports import ReconstructionReport, create_report, format_report
from torch_hbmap.experiments.runner import Job, Outcome, OutputWriter
from torch_hbmap.experiments.scoring import Scoring
from torch_hbmap.experiments.simulation import Simulation
from torch_hbmap.operators import BlockSensing, Blur, CompressiveSensing, Matrix, Operator
from torch_hbmap.operators.ct.tomography import Tomography
from torch_hbmap.rules import AutoLambda


class Components(NamedTuple):
    """The configured objects for one input."""

    operator: Operator
    model: Reconstructor
    simulation: Simulation | None
    counts: Counts | None


@dataclass(frozen=True)
class RunSettings:
    """The settings that all jobs of one `hbmap run` share."""

    output_directory: Path
    overwrite: bool
    input_file_ids: Collection[tuple[int, int]]  #: as for `OutputGroup`
    fingerprint: str  #: of every setting that affects a result, except the input
    #: Takes the values that follow from the input: truth or kspace, shape and spacing.
    build_components: Callable[..., Components]
    dump_config: Callable[[str], str]  #: returns the YAML that repeats the run on one source
    axes: str | None
    sigma: float | None
    shape: list[int] | None
    separate_channels: bool
    uncertainty: bool
    figure: bool
    is_simulated: bool
    ct: CTSettings | None  #: if the input holds measured projections
    has_stopping_test: bool  #: False for `tol=0`, where reaching `max_iter` is intended


class _Problem(NamedTuple):
    record: io.Record
    y: Tensor
    sigma: float | None
    truth: Tensor | None
    components: Components


class ReconstructionJob(Job):
    """Reconstructs one input file."""

    def __init__(self, input_file: InputFile, settings: RunSettings, device: torch.device) -> None:
        self.input_file, self.settings, self.device = input_file, settings, device
        self.label = input_file.path.name

    @cached_property
    def outputs(self) -> OutputGroup:
        return self._create_output_group(self.input_file.name)

    def compute_fingerprint(self) -> str:
        input_file = self.input_file
        return hash_values(self.settings.fingerprint, input_file.source, input_file.checksums)

    def compute_outputs(self) -> OutputWriter:
        settings, name = self.settings, self.input_file.name
        problem = self._load_problem()
        expected_suffixes = [problem.record.suffix, ".config.yaml"]
        expected_suffixes += [".figure.png"] if settings.figure else []
        self.outputs.check_writable(name + suffix for suffix in expected_suffixes)
        if settings.uncertainty:
            check_sampling_support(problem.components.model)

        start_time = time.perf_counter()
        result = _reconstruct_with_progress(problem, self.label)
        report = create_report(self.input_file.source, result, time.perf_counter() - start_time)
        if isinstance(operator := problem.components.operator, Tomography) and settings.ct:
            report["center"] = float(operator.center)
        if Status.DIVERGED in result.status:
            raise InputError("The solve diverged. Check the operator and the scale of the input.")
        std = _compute_posterior_std(problem, result, report) if settings.uncertainty else None
        image = _encode_image(problem, result, report)

        def write_outputs(pending: PendingOutputs) -> None:
            pending.primary_file = io.save_record(pending.directory / name, image).name
            pending.report.update(report)
            if std is not None:
                io.save_record(pending.directory / f"{name}.std", std)
            if settings.figure:
                _save_figure(pending.directory / f"{name}.figure.png", self.label, problem, result)
            config_text = settings.dump_config(self.input_file.source)
            (pending.directory / f"{name}.config.yaml").write_text(config_text, encoding="utf-8")

        return write_outputs

    def finish(self, manifest: Manifest, was_skipped: bool) -> Outcome:
        # The output name depends on the other inputs, so an earlier run may have used another.
        for name in list_candidate_names(self.input_file.path, self.input_file.selector):
            if name.casefold() != self.input_file.name.casefold():
                self._create_output_group(name).delete()
        report = cast(ReconstructionReport, manifest)
        image_path = self.settings.output_directory / manifest["files"][0]
        action = "Kept" if was_skipped else "Wrote"
        tqdm.write(f"{self.label}: {format_report(report)}. {action} {image_path}")
        is_success = report["status"] == Status.CONVERGED or (
            report["status"] == Status.MAX_ITER and not self.settings.has_stopping_test
        )
        return Outcome.SUCCEEDED if is_success else Outcome.NOT_CONVERGED

    def _create_output_group(self, name: str) -> OutputGroup:
        directory = self.settings.output_directory
        return OutputGroup(
            directory,
            directory / f"{name}.json",
            self.input_file.owners,
            self.settings.overwrite,
            self.settings.input_file_ids,
            lambda: recovery.recover_run_files(directory, name, self.input_file),
        )

    def _load_problem(self) -> _Problem:
        settings, source = self.settings, self.input_file.source
        ct = settings.ct and load_projections(source, settings.axes, settings.ct)
        record = ct.record if ct else io.load_record(source).with_axes(settings.axes)
        data = record.image[None].to(self.device)
        series = ScanSeries(record, data[0], settings.separate_channels)
        if settings.separate_channels or (ct and ct.has_rows):
            data = data.transpose(0, 1)
        truth = data if settings.is_simulated else None
        build_components = partial(
            settings.build_components,
            truth=truth,
            image=InputImage(record, data, settings.is_simulated),
            kspace=None if settings.is_simulated else Scan(series, 0),
            acquisition=ct and ct.acquisition,
            shape=settings.shape or (data.shape[2:] if settings.is_simulated else None),
        )
        spacing = None if ct else record.spacing
        components = build_components(spacing=spacing)
        if spacing and not settings.is_simulated and _changes_domain(components.operator):
            components = build_components(spacing=None)
        if not settings.is_simulated and (
            scans := arrange_scans(
                series,
                components.operator,
                lambda scan: build_components(kspace=scan, spacing=spacing).operator,
            )
        ):
            record, data, operator = scans
            components = components._replace(operator=operator)
        components.operator.to(self.device)
        components.model.to(self.device)
        y, sigma = data, settings.sigma
        if components.simulation is not None:
            y = components.simulation.simulate_measurement(data, components.operator)
            sigma = components.simulation.sigma if sigma is None else sigma
        elif photographs.is_raw_mosaic(record, components.operator):
            record, y = photographs.expand_mosaic(record), data.expand(-1, 3, -1, -1)
        elif ct:
            y, operator = ct.prepare_measurement(data, components.counts, components.operator)
            components = components._replace(operator=operator)
        return _Problem(record, y, sigma, truth, components)


def _changes_domain(operator: Operator) -> bool:
    """Return whether the axes of y, and so its spacing, are unrelated to those of x."""
    projections = Tomography | Matrix | BlockSensing | CompressiveSensing
    return any(isinstance(module, projections) for module in operator.modules())


def _reconstruct_with_progress(problem: _Problem, label: str) -> Result:
    with tqdm(desc=label, leave=False, delay=0.5) as bar:
        last_iteration = 0

        def update_bar(progress: Progress) -> None:
            nonlocal last_iteration
            # The iteration count restarts with each solve of the rule.
            is_new_solve = progress.iteration <= last_iteration
            bar.update(progress.iteration - (0 if is_new_solve else last_iteration))
            last_iteration = progress.iteration

        operator, model = problem.components.operator, problem.components.model
        solve = partial(model, sigma=problem.sigma, callback=update_bar)
        return solve_each_scan(solve, problem.y, operator)


def _compute_posterior_std(
    problem: _Problem, result: Result, report: ReconstructionReport
) -> io.Record | None:
    """Sample from `result`, and add the diagnostics to `report`. Unmixed chains give None."""
    operator, model = problem.components.operator, problem.components.model
    # `AutoLambda` minimises the error, so its λ is not that of the prior: λ is sampled too.
    rule = None if isinstance(model.rule, AutoLambda) else model.rule
    posterior = sample_posterior(result, problem.y, operator, model.prior, rule)
    report["ess"] = posterior.ess.squeeze(0).tolist()
    report["rhat"] = posterior.rhat.squeeze(0).tolist()
    if not posterior.converged.all():
        report["status"] = Status.UNMIXED
        return None
    return problem.record.encode_result(_crop_to_input(problem, posterior.std))[0]


def _encode_image(problem: _Problem, result: Result, report: ReconstructionReport) -> io.Record:
    """Return the result in the input's format, and add its scores and clipping to `report`."""
    record, simulation = problem.record, problem.components.simulation
    if simulation is not None and problem.truth is not None:
        x, truth = result.x.flatten(0, 1), problem.truth.flatten(0, 1)
        scores = Scoring(simulation.peak).compute_scores(x, truth, record.array.dtype)
        report.update({"psnr": scores["psnr"], "ssim": scores["ssim"], "peak": scores["peak"]})
    image, report["clipped"] = record.encode_result(
        _crop_to_input(problem, result.x),
        sigma=result.sigma,
        in_input_units=simulation is not None or _has_measurement_units(problem, result.x),
        is_ground_truth=simulation is not None,
        factors=photographs.compute_upsampling_factors(problem.components.operator, result.x),
    )
    if report["clipped"]:
        message = f"{report['clipped']} values were clipped to the range of {image.array.dtype}."
        warnings.warn(message, stacklevel=1)
    return image


def _crop_to_input(problem: _Problem, x: Tensor) -> Tensor:
    """Return `(C, *spatial)`, without the border that the operator adds around a measured image."""
    operator = problem.components.operator
    x = operator.crop(x) if isinstance(operator, Blur | Tomography) and problem.truth is None else x
    return x.flatten(0, 1)


def _has_measurement_units(problem: _Problem, x: Tensor) -> bool:
    """Return whether the operator maps a constant image to the same constant where it measures."""
    gain = problem.components.operator(torch.ones_like(x))
    return x.ndim == problem.y.ndim and bool((((gain - 1).abs() < 1e-3) | (gain == 0)).all())


def _save_figure(path: Path, title: str, problem: _Problem, result: Result) -> None:
    from torch_hbmap.experiments import plots  # matplotlib is slow to import

    operator, x, y = problem.components.operator, result.x, problem.y
    residual, support = y - operator(x), operator.support(x)
    if support is not None:
        y, residual = y.where(support, 0), residual.where(support, 0)
    images = {} if problem.truth is None else {"Truth": problem.truth}
    if _has_measurement_units(problem, x):
        images["Input"] = y
    else:
        initial_x = operator.first_guess(y)
        images["Back-projection"] = operator.adjoint(y) if initial_x is None else initial_x
        residual = operator.adjoint(residual)
    panels = {name: image.flatten(0, 1) for name, image in (images | {"Result": x}).items()}
    plots.save(plots.create_run_figure(title, panels, residual.flatten(0, 1), result.history), path)
