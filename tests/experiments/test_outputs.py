import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.commands import (
    load_json,
    load_score_rows,
    read_files,
    run_comparison,
    run_denoising,
    save_image,
)
from torch_hbmap.core.errors import InputError
from torch_hbmap.experiments.outputs import OutputGroup

COMPARISON = """
images: day1
export: true
problems: {noise: {sigma: 20}}
methods: {fixed: {model: {rule: 0.04}}}
"""


@pytest.fixture(autouse=True)
def enter_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image("day1/a.npy")
    save_image("day2/a.npy", seed=1)


def create_group(owner):
    return OutputGroup(Path("out"), Path("out/job.json"), [owner])


def write_group(group, **texts):
    with group.write("fingerprint") as pending:
        for name, text in texts.items():
            (pending.directory / name).write_text(text)


@pytest.mark.parametrize("name", ["a.npy", "a.json", "a.config.yaml"])
def test_foreign_file_is_replaced_only_with_overwrite(name, capsys):
    Path("out").mkdir()
    Path("out", name).write_text("{}")
    assert run_denoising("day1/a.npy") == 2
    assert "--overwrite" in capsys.readouterr().err
    assert read_files("out") == {name: b"{}"}
    assert run_denoising("day1/a.npy", "--overwrite") == 0
    assert read_files("out").keys() == {"a.npy", "a.json", "a.config.yaml"}


@pytest.mark.parametrize("other_source", ["day2/a.npy", "day1/a.npy:[:16]"])
def test_result_of_another_input_is_replaced_only_with_overwrite(other_source, capsys):
    assert run_denoising("day1/a.npy") == 0
    expected = read_files("out")
    assert run_denoising(other_source) == 2
    assert "another input" in capsys.readouterr().err
    assert read_files("out") == expected
    assert run_denoising(other_source, "--overwrite") == 0
    assert load_json("out/a.json")["input"] == str(Path(other_source).absolute())


def test_edited_or_moved_input_still_owns_its_result():
    assert run_denoising("day1/a.npy") == 0
    save_image("day1/a.npy", seed=2)
    assert run_denoising("day1/a.npy") == 0
    Path("day1").rename("moved")
    assert run_denoising("moved/a.npy") == 0


def test_file_named_by_a_setting_is_never_replaced(capsys):
    Path("out").mkdir()
    np.save("out/a.npy", np.ones((3, 3)))
    options = "--operator Blur --operator.kernel out/a.npy --overwrite"
    assert run_denoising("day1/a.npy", *options.split()) == 2
    assert "overwrite the input" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.npy", "a.json", "a.config.yaml"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_rerun_restores_a_missing_or_truncated_file(name, damage):
    assert run_denoising("day1/a.npy") == 0
    expected = read_files("out")
    damage(Path("out", name))
    assert run_denoising("day1/a.npy") == 0
    assert read_files("out") | {"a.json": None} == expected | {"a.json": None}


def test_modified_result_is_backed_up_and_restored(capsys):
    assert run_denoising("day1/a.npy") == 0
    original = Path("out/a.npy").read_bytes()
    modified = original[:-4] + b"edit"
    Path("out/a.npy").write_bytes(modified)
    assert run_denoising("day1/a.npy") == 0
    assert "a.npy.1.bak" in capsys.readouterr().err
    assert [read_files("out")[name] for name in ("a.npy", "a.npy.1.bak")] == [original, modified]


def test_stale_files_are_deleted_and_foreign_files_kept():
    write_group(create_group("owner"), current="1", stale="1")
    Path("out/notes").touch()
    write_group(create_group("owner"), current="2")
    assert read_files("out").keys() == {"current", "job.json", "notes"}


def test_result_under_a_previous_name_is_deleted():
    assert run_denoising("day1/a.npy") == run_denoising("day*/a.npy") == 0
    assert {name for name in read_files("out") if name.endswith(".npy")} == {
        "day1_a_npy.npy",
        "day2_a_npy.npy",
    }


@pytest.mark.parametrize("second_directory", ["day1/out", "day1/other"])
def test_glob_does_not_match_results(second_directory):
    assert run_denoising("day1/**/*.npy", "--output", "day1/out") == 0
    assert run_denoising("day1/**/*.npy", "--output", second_directory) == 0
    assert read_files(second_directory).keys() == {"a.npy", "a.json", "a.config.yaml"}


def test_results_can_be_the_input_of_a_run_with_another_output():
    assert run_denoising("day1") == run_denoising("out", "--output", "second") == 0
    assert run_denoising("out") == 2


def test_concurrent_writer_with_another_owner_is_refused_at_commit():
    def write_concurrently():
        with create_group("first").write() as pending:
            (pending.directory / "image").write_text("first")
            write_group(create_group("second"), image="second")
            assert (pending.directory / "image").read_text() == "first"

    with pytest.raises(InputError, match="--overwrite"):
        write_concurrently()
    assert {path.name for path in Path("out").iterdir()} == {"image", "job.json"}
    assert Path("out/image").read_text() == "second"
    assert create_group("second").load_verified_manifest("fingerprint")["owners"] == ["second"]


@pytest.mark.parametrize("completed_count", [1, 2, 3])
def test_interrupted_commit_is_not_verified_and_stays_owned(completed_count, monkeypatch):
    group, replace = create_group("owner"), Path.replace
    permits = iter(range(completed_count))

    def replace_until_interrupt(source, target):
        if next(permits, None) is None:
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_until_interrupt)
        with pytest.raises(KeyboardInterrupt):
            write_group(group, image="old", figure="old")
    assert group.load_verified_manifest("fingerprint") is None
    write_group(group, image="new")
    assert read_files("out").keys() == {"image", "job.json"}


def test_comparison_of_other_images_needs_overwrite(capsys):
    assert run_comparison(COMPARISON) == 0
    expected = read_files("out")
    assert run_comparison(COMPARISON, "--images", "day2") == 2
    assert "--overwrite" in capsys.readouterr().err
    assert read_files("out") == expected
    assert run_comparison(COMPARISON, "--images", "day2", "--overwrite") == 0


def test_comparison_keeps_verified_cases_when_an_image_is_added():
    assert run_comparison(COMPARISON) == 0
    expected = Path("out/cases/noise/a.json").read_bytes()
    shutil.copy("day2/a.npy", "day1/b.npy")
    assert run_comparison(COMPARISON) == 0
    assert Path("out/cases/noise/a.json").read_bytes() == expected
    assert [row["image"] for row in load_score_rows()] == ["a", "b"]


def test_comparison_does_not_match_its_exports():
    for _ in range(2):
        assert run_comparison(COMPARISON, "--images", "day1/**/*", "--output", "day1/out") == 0
    assert len(load_score_rows("day1/out")) == 1


def test_comparison_deletes_removed_problems_and_outdated_exports():
    assert run_comparison(COMPARISON) == 0
    renamed = COMPARISON.replace("noise", "renamed")
    assert run_comparison(renamed) == run_comparison(renamed, "--export", "false") == 0
    assert list(Path("out").rglob("noise")) == []
    assert Path("out/measurements/renamed/a.npy").exists()
    assert run_comparison(renamed, "--export", "false", "--seed", "1") == 0
    assert not Path("out/measurements/renamed/a.npy").exists()


def test_comparison_in_which_every_case_fails_leaves_no_stale_scores():
    assert run_comparison(COMPARISON, "--export", "false") == 0
    assert run_comparison(COMPARISON, "--export", "false", "--score.crop", "99") == 2
    assert read_files("out").keys() == {"compare.config.yaml", "compare.json"}
