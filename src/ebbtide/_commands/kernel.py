"""`ebbtide kernel install`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from ebbtide._base.console import Console, printable
from ebbtide._commands.options import Budget, SpillDir, SpillLimit, origin, refusing_bad_usage
from ebbtide._launcher.budget import choose_budget
from ebbtide._system.limits import detect_limits
from ebbtide._system.spill_dir import choose_spill_dir, choose_spill_limit

app = typer.Typer(no_args_is_help=True, help="Run Jupyter notebooks within a memory budget.")


@app.command()
def install(
    context: typer.Context,
    budget: Budget = None,
    spill_dir: SpillDir = None,
    spill_limit: SpillLimit = None,
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="Give each budget's kernel its own.")
    ] = "ebbtide",
    prefix: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            show_default="your own Jupyter directory",
            help="Install into this environment instead.",
        ),
    ] = None,
) -> None:
    """Add a Jupyter kernel that runs this Python under `ebbtide run`."""
    from ebbtide._notebook.spec import install_kernel

    with refusing_bad_usage():
        # The options are checked here but resolved at each start, which may be on another machine.
        choose_budget(budget, origin(context, "budget"), detect_limits(), Console())
        directory = choose_spill_dir(spill_dir, origin(context, "spill_dir"))
        choose_spill_limit(spill_limit, origin(context, "spill_limit"), directory)
        options = {
            "--budget": budget,
            "--spill-dir": spill_dir and os.path.abspath(os.path.expanduser(spill_dir)),
            "--spill-limit": spill_limit,
        }
        flags = [word for flag, value in options.items() if value for word in (flag, value)]
        title = f"Python ({name}, {budget.strip()})" if budget else f"Python ({name})"
        folder = install_kernel(name, title, flags, prefix)
    print(printable(f'Installed "{title}" in {folder}'))
