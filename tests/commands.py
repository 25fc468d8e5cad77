"""Running the command line in this process."""

import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from typing import NamedTuple

import pytest

from attnlib import cli


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments):
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        patch.setattr(sys, "argv", ["attnlib", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
    return Outcome(stop.value.code, out.getvalue(), err.getvalue())
