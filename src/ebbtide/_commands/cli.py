"""The `ebbtide` command."""

from typing import Annotated

import typer

from ebbtide import __version__
from ebbtide._commands import budget, doctor, export, kernel, replay, report, run, top

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=run.ProgramCommand)(run.run)
app.command()(top.top)
app.command()(budget.budget)
app.command()(report.report)
app.command()(replay.replay)
app.command()(export.export)
app.command()(doctor.doctor)
app.add_typer(kernel.app, name="kernel")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ebbtide {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run a program in the memory it has, not the memory it asks for."""


def main() -> None:
    app(prog_name="ebbtide")
