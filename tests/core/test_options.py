"""What the commands share: the names of dtypes, and the check of a report's path."""

import os
from pathlib import Path

import pytest

from attnlib import InvalidInputError, _files
from attnlib.base import checks
from tests import commands


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("float16", ["fp16", "half", " torch.Float16 "]),
        ("bfloat16", ["BF16"]),
        ("float32", ["fp32", "float"]),
        ("float64", ["fp64"]),
        ("float8_e4m3fn", ["fp8", "fp8_e4m3", "e4m3"]),
        ("float8_e5m2", ["fp8_e5m2", "e5m2"]),
    ],
)
def test_the_spellings_of_a_dtype(name, spellings):
    assert {checks.dtype_name("dtype", each) for each in (name, *spellings)} == {name}


@pytest.mark.parametrize("command", ["bench", "conformance"])
def test_a_short_name_of_the_wrong_kind_is_refused(command):
    status, _, err = commands.run(command, "--kv-dtype", "half")
    assert status == 1
    assert "must be one of float8_e4m3fn, float8_e5m2, not 'float16'" in err


@pytest.mark.parametrize("command", [("bench", "-o"), ("conformance", "--json")])
def test_both_commands_say_why_a_report_cannot_be_written(command, tmp_path):
    (tmp_path / "folder.json").mkdir()
    (tmp_path / "file").touch()
    assert "it is a folder" in commands.run(*command, tmp_path / "folder.json").err
    assert "is not a folder that you may write to" in commands.run(*command, tmp_path / "file" / "a.json").err


def test_a_file_needs_a_writable_folder_and_a_device_does_not(tmp_path, monkeypatch):
    (file := tmp_path / "a.json").touch()
    monkeypatch.setattr(os, "access", lambda path, _: not path.is_dir())  # root may write whatever the mode says
    _files.check_writable(Path(os.devnull))
    with pytest.raises(InvalidInputError, match="is not a folder that you may write to"):
        _files.check_writable(file)
    monkeypatch.setattr(os, "access", lambda path, _: path.is_dir())
    with pytest.raises(InvalidInputError, match="read-only"):
        _files.check_writable(file)
