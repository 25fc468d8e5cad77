"""The `attnlib` command. Each subcommand has a module, which imports its extra only when it runs."""

import sys
from io import TextIOWrapper

import typer

from attnlib.cli import bench, conformance, doctor, generate, matrix, select, serve, vllm_spellings
from attnlib.errors import AttnlibError

app = typer.Typer(help="One interface over attention kernels.", no_args_is_help=True, add_completion=False)
for _command in (generate.generate, serve.serve):
    app.command(cls=vllm_spellings.VllmCommand, epilog=vllm_spellings.HELP)(_command)
app.command(cls=select.SelectCommand)(select.select)
app.command("explain", cls=select.SelectCommand, hidden=True)(select.select)  # as the function is called
for _command in (matrix.matrix, doctor.doctor, conformance.conformance):
    app.command()(_command)
app.add_typer(bench.app, name="bench")


def main() -> None:
    """Run the command line. A user's mistake ends with one message, not a traceback."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every encoding has a µ
    try:
        app(prog_name="attnlib")
    except AttnlibError as error:
        print(f"attnlib: {error}", file=sys.stderr)
        sys.exit(1)
