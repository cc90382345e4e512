"""`hbmap compare` as a whole: run all cases, write the tables, and delete stale cases."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from torch_hbmap.experiments import recovery, tables
from torch_hbmap.experiments.comparison_case import (
    EXPORT_MANIFEST_SUFFIX,
    ComparisonJob,
    ComparisonSettings,
    create_case_output_groups,
)
from torch_hbmap.experiments.distributed import join_process_group
from torch_hbmap.experiments.outputs import OutputGroup
from torch_hbmap.experiments.reports import ScoreRow
from torch_hbmap.experiments.runner import (
    JobResult,
    Outcome,
    get_worst_outcome,
    run_isolated,
    run_jobs,
)


def run_comparison(settings: ComparisonSettings, device_name: str) -> Outcome:
    """Score every method on every image under every problem, and return the worst outcome."""
    directory, images = settings.output_directory, settings.images
    table_outputs = OutputGroup(
        directory,
        directory / "compare.json",
        [owner for image in images for owner in image.owners],
        settings.overwrite,
        settings.input_file_ids,
        lambda: recovery.recover_table_files(directory, images),
    )
    table_outputs.check_writable(recovery.TABLE_FILES)
    cases = [(problem, index) for problem in settings.problems for index in range(len(images))]

    with join_process_group(device_name) as context:
        results = run_jobs(
            cases, lambda case: ComparisonJob(*case, settings, context.device), context, "case"
        )

        def finalize_outputs() -> JobResult:
            if context.rank == 0:
                _write_tables(settings, table_outputs, results)
                _delete_stale_cases(settings, table_outputs.owners)
            return JobResult()

        final_results = context.all_gather([run_isolated(str(directory), finalize_outputs)])
    return get_worst_outcome([*results, *final_results])


def _write_tables(
    settings: ComparisonSettings, outputs: OutputGroup, results: Sequence[JobResult]
) -> None:
    """Write the tables. If every case failed, only delete those of an earlier run."""
    manifests = [result.manifest for result in results if result.manifest is not None]
    rows: list[ScoreRow] = [row for manifest in manifests for row in manifest["rows"]]
    texts = {"compare.config.yaml": settings.config_text}
    if rows:
        caption = "Mean ± standard deviation over the images. "
        caption += settings.scoring.describe_conventions({row["peak"] for row in rows})
        if failed_count := len(results) - len(manifests):
            caption += f" {failed_count} of {len(results)} cases failed and are not included."
        texts["results.csv"] = tables.format_csv(rows)
        texts["summary.md"] = tables.format_markdown(rows, caption)
        texts["summary.tex"] = tables.format_latex(rows, caption)
    elif not (outputs.directory / "compare.config.yaml").exists():
        return
    with outputs.write() as pending:
        for name, text in texts.items():
            (pending.directory / name).write_text(text, encoding="utf-8", newline="")
    if rows:
        print(f"{texts['summary.md']}\nWrote {outputs.directory}")


def _delete_stale_cases(settings: ComparisonSettings, owners: Collection[str]) -> None:
    """Delete the outputs of the current images under problem or image names no longer in use."""
    problem_names = {problem.name.casefold() for problem in settings.problems}
    image_names = {image.name.casefold() for image in settings.images}
    for path in list(settings.output_directory.glob("cases/*/*")):
        if path.suffix not in (".json", EXPORT_MANIFEST_SUFFIX):
            continue
        is_current_image = path.stem.casefold() in image_names
        if is_current_image and path.parent.name.casefold() in problem_names:
            continue
        if not is_current_image and recovery.is_ownerless(path):
            continue
        # The export comes first, since the case's manifest may be the evidence of its ownership.
        groups = create_case_output_groups(settings, path.parent.name, path.stem, owners)
        for group in reversed(groups):
            group.delete()
        for group in groups:
            with suppress(OSError):  # the directory has other files
                group.directory.rmdir()
