"""Installing with pip, offline, into folders that only a child process sees."""

import os
import subprocess
import sys
import venv
from importlib import metadata

from packaging.requirements import Requirement


def install(source, site):
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", site, source], check=True)
    return site


def environment_with(requirements, folder):
    """The Python of a new environment, which holds links to these requirements and to theirs, and nothing else."""
    venv.create(folder, symlinks=True)
    [site] = folder.glob("lib/*/site-packages")
    waiting, seen = [Requirement(each) for each in requirements], set()
    while waiting:
        if (wanted := waiting.pop()) in seen:
            continue
        seen.add(wanted)
        found = metadata.distribution(wanted.name)
        for top in {line.split(",")[0].split("/")[0] for line in found.read_text("RECORD").splitlines()} - {".."}:
            if not (site / top).is_symlink():
                (site / top).symlink_to(found.locate_file(top))
        for each in map(Requirement, found.requires or ()):
            if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras)):
                waiting.append(each)
    return folder / "bin" / "python"


def run(arguments, path, cwd, python=sys.executable):
    """A Python process whose `PYTHONPATH` is these folders alone."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    return subprocess.run([python, *arguments], env=environment, cwd=cwd, capture_output=True, text=True)
