"""`ebbtide run` checks the options, and then becomes the launcher."""

import contextlib
import os
import sys
from collections.abc import Collection
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperOption

from ebbtide._base.console import Console, UsageError
from ebbtide._commands.options import Budget, Numa, SpillDir, SpillLimit, origin, refusing_bad_usage
from ebbtide._commands.program import PROGRAM_FORMS, command_for
from ebbtide._launcher.budget import choose_budget
from ebbtide._launcher.preload import inherited_environment
from ebbtide._launcher.settings import Settings
from ebbtide._launcher.stats_file import choose_stats_path
from ebbtide._notebook.names import farewell_command
from ebbtide._system.limits import detect_limits
from ebbtide._system.numa_nodes import choose_numa_node
from ebbtide._system.spill_dir import choose_spill_dir, choose_spill_limit

_PROGRAM = "ebbtide.program"


class ProgramCommand(TyperCommand):
    """Parses options only up to the program. What follows is the program's own, untouched."""

    # Typer does not export the type of the context that it passes here.
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with_value = [
            name
            for parameter in self.params
            if isinstance(parameter, TyperOption) and not parameter.is_flag
            for name in parameter.opts
        ]
        start = _program_start(args, with_value)
        ctx.meta[_PROGRAM] = args[start:]
        return super().parse_args(ctx, args[:start])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), PROGRAM_FORMS]


def _program_start(args: list[str], options_with_value: Collection[str]) -> int:
    index = 0
    while index < len(args):
        word = args[index]
        if word in ("-", "--") or word.startswith(("-m", "-c")) or not word.startswith("-"):
            break
        index += 2 if word in options_with_value else 1
    return index


def run(
    context: typer.Context,
    budget: Budget = None,
    spill_dir: SpillDir = None,
    spill_limit: SpillLimit = None,
    numa: Numa = None,
    stats: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            envvar="EBBTIDE_STATS",
            help="Keep the job's figures in this JSON file while it runs.",
        ),
    ] = None,
    trace: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            envvar="EBBTIDE_TRACE",
            help="Record the job's memory in this file, for `ebbtide report`.",
        ),
    ] = None,
    no_compress: Annotated[
        bool,
        typer.Option(
            "--no-compress",
            envvar="EBBTIDE_NO_COMPRESS",
            help="Write every spilled page to the disk as it is.",
        ),
    ] = False,
    quiet: Annotated[
        bool,
        typer.Option("--quiet", "-q", envvar="EBBTIDE_QUIET", help="Print no summary or notices."),
    ] = False,
    torture: Annotated[
        bool, typer.Option("--torture", envvar="EBBTIDE_TORTURE", hidden=True)
    ] = False,
) -> None:
    """Run a Python program, or any command, within a memory budget.

    Options go before the program. All that follows it is the program's own.
    """
    console = Console(quiet)
    with refusing_bad_usage():
        command = command_for(context.meta[_PROGRAM], console)
        directory = choose_spill_dir(spill_dir, origin(context, "spill_dir"))
        settings = Settings(
            budget=choose_budget(budget, origin(context, "budget"), detect_limits(), console),
            spill_dir=str(directory),
            spill_limit=choose_spill_limit(spill_limit, origin(context, "spill_limit"), directory),
            stats_path=choose_stats_path(stats, origin(context, "stats")),
            quiet=quiet,
            torture=torture,
            compress=not no_compress,
            trace_path=_choose_trace_path(trace, origin(context, "trace")),
            numa_node=choose_numa_node(numa, origin(context, "numa")),
            budget_request=budget,
            farewell=farewell_command(command),
        )
        if settings.trace_path is not None and settings.trace_path == settings.stats_path:
            raise UsageError(f"the trace and the stats cannot both go to {trace}; name two files")
    _become_launcher(settings, command)


def _choose_trace_path(request: str | None, option: str) -> str | None:
    """Refuses to overwrite a file that is not a trace, such as a script given by mistake."""
    if (path := choose_stats_path(request, option)) is None:
        return None
    from ebbtide._tracing.trace_file import MAGIC

    with contextlib.suppress(OSError), open(path, "rb") as file:
        if not MAGIC.startswith(file.read(len(MAGIC))):
            raise UsageError(
                f"{option}: {request} is not a trace, and would be lost; name another file"
            )
    return path


def _become_launcher(settings: Settings, command: list[str]) -> NoReturn:
    """Executes a fresh interpreter, which gives the job back the 10 MiB that Typer holds."""
    launcher = [sys.executable, "-P", "-m", "ebbtide._launcher", settings.to_json()]
    os.execve(sys.executable, launcher + command, inherited_environment())
