"""Replacing a file that the user already has."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from stat import S_IMODE

import pytest

from attnlib import InvalidInputError
from attnlib._files import check_writable, write_report
from tests import commands


def test_a_command_keeps_a_symbolic_link_and_the_mode_of_its_file(tmp_path):
    (file := tmp_path / "file.json").touch(0o600)
    (link := tmp_path / "link.json").symlink_to(file.name)
    assert commands.run("bench", "report", "H100", "-w", "mixed", "-o", link).status == 0
    assert (link.is_symlink(), S_IMODE(file.stat().st_mode)) == (True, 0o600)
    assert "H100" in json.loads(file.read_text())["gpu"]
    assert sorted(tmp_path.iterdir()) == [file, link]


def test_a_new_file_has_the_usual_mode_and_a_shared_one_stays_shared(tmp_path):
    usual, new, shared = (tmp_path / name for name in ("usual", "n" * 250, "shared"))
    usual.touch()
    shared.touch()
    shared.chmod(0o666)
    for path in (new, shared):
        write_report(path, "text")
    assert (new.stat().st_mode, S_IMODE(shared.stat().st_mode)) == (usual.stat().st_mode, 0o666)


def test_hard_links_and_links_to_nothing_are_kept(tmp_path):
    (file := tmp_path / "file").touch()
    (hard := tmp_path / "hard").hardlink_to(file)
    (dangling := tmp_path / "dangling").symlink_to("new/file")
    for path in (hard, dangling):
        check_writable(path)
        write_report(path, "text")
    assert (file.read_text(), (tmp_path / "new" / "file").read_text()) == ("text", "text")


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        pool.submit(write_report, pipe, "text")
        assert (pipe.read_text(), pipe.is_fifo()) == ("text", True)


@pytest.mark.parametrize(
    ("target", "cause"), [("link", "symbolic links"), ("file/a", "is not a folder"), ("n" * 300, "too long")]
)
def test_the_check_follows_a_link(target, cause, tmp_path):
    (tmp_path / "file").touch()
    (link := tmp_path / "link").symlink_to(target)
    with pytest.raises(InvalidInputError, match=cause):
        check_writable(link)
