"""`ebbtide kernel install`."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from ebbtide._base.console import Console, UsageError, printable
from ebbtide._commands.environments import install_command, users_python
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
            help="Put the kernel's spec in this environment instead.",
        ),
    ] = None,
    python: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            show_default="the Python that ebbtide is installed in",
            help="The interpreter or environment that has your packages and ipykernel.",
        ),
    ] = None,
) -> None:
    """Add a Jupyter kernel that runs under `ebbtide run`."""
    from ebbtide._notebook.spec import MissingIpykernel, find_python, install_kernel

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
        interpreter = sys.executable if python is None else find_python(python)
        theirs = users_python() if python is None else None
        hint = theirs and f"for your packages, add --python {shlex.quote(theirs)}"
        try:
            folder = install_kernel(name, title, flags, prefix, interpreter)
        except MissingIpykernel:
            remedy = f"run: {install_command(interpreter, 'ipykernel')}"
            raise UsageError(
                f"{interpreter} has no ipykernel; {f'{hint}, or ' if hint else ''}{remedy}"
            ) from None
    if hint:
        Console().notice(f"the kernel runs on ebbtide's own Python, in {sys.prefix}; {hint}")
    print(printable(f'Installed "{title}" in {folder}'))
