"""What several commands share: the job's options, and the way that bad ones are refused."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from ebbtide._base.console import EXIT_USAGE, Console, UsageError
from ebbtide._base.sizes import parse_size
from ebbtide._system.limits import detect_limits

Budget = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        envvar="EBBTIDE_BUDGET",
        show_default="the cgroup limit, else the available memory",
        help="Memory for the whole job, like 1536M, 1.5GiB or 80%. Units are binary.",
    ),
]
SpillDir = Annotated[
    str | None,
    typer.Option(
        metavar="DIR",
        envvar="EBBTIDE_SPILL_DIR",
        show_default="a temporary directory on a real disk",
        help="Where pages go when they leave memory.",
    ),
]
SpillLimit = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        envvar="EBBTIDE_SPILL_LIMIT",
        show_default="the free space",
        help="The most disk space to use.",
    ),
]
Numa = Annotated[
    int | None,
    typer.Option(
        metavar="NODE",
        envvar="EBBTIDE_NUMA",
        show_default="any",
        help="Keep the job's pages on this NUMA node.",
    ),
]
TraceFile = Annotated[
    Path, typer.Argument(metavar="TRACE", readable=False, help="From `ebbtide run --trace`.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")]


def origin(context: typer.Context, name: str) -> str:
    """The flag or the variable that set an option, so that an error points at the right one."""
    source = context.get_parameter_source(name)
    if source is not None and source.name == "ENVIRONMENT":
        return f"EBBTIDE_{name.upper()}"
    return f"--{name.replace('_', '-')}"


def parse_size_option(text: str, option: str) -> int:
    """Parses a size without a ceiling, since it may be meant for another machine."""
    try:
        return parse_size(text, whole=detect_limits().installed)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None


@contextlib.contextmanager
def refusing_bad_usage() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        Console().error(str(error))
        raise typer.Exit(EXIT_USAGE) from None
