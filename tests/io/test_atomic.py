import pytest

from torch_hbmap.io import stage_files


def test_failed_block_leaves_the_previous_file(tmp_path):
    def write_and_fail():
        with stage_files(tmp_path, "a") as directory:
            (directory / "a").write_text("new")
            raise OSError("disk full")

    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match="disk full"):
        write_and_fail()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_concurrent_writers_with_one_name_keep_their_files(tmp_path):
    with stage_files(tmp_path, "a") as first:
        (first / "first").touch()
        with stage_files(tmp_path, "a") as second:
            (second / "second").touch()
    assert {path.name for path in tmp_path.iterdir()} == {"first", "second"}
