"""The `attnlib` command. Each subcommand has a module, which imports its extra only when it runs."""

import sys
from importlib import import_module
from importlib.util import find_spec

import typer

from attnlib.errors import AttnlibError

app = typer.Typer(help="One interface over attention kernels.", no_args_is_help=True, add_completion=False)
for _name in ("generate", "select", "matrix", "doctor", "conformance"):
    if find_spec(f"attnlib.cli.{_name}"):
        app.command()(getattr(import_module(f"attnlib.cli.{_name}"), _name))
if find_spec("attnlib.cli.bench"):
    app.add_typer(import_module("attnlib.cli.bench").app, name="bench")


@app.callback()
def _root() -> None:
    pass


def main() -> None:
    """Run the command line. A user's mistake ends with one message, not a traceback."""
    try:
        app(prog_name="attnlib")
    except AttnlibError as error:
        print(f"attnlib: {error}", file=sys.stderr)
        sys.exit(1)
