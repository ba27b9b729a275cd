"""`ebbtide replay`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ebbtide._commands.options import AsJson, refusing_bad_usage
from ebbtide._console import UsageError
from ebbtide._limits import detect_limits
from ebbtide._sizes import parse_size


def replay(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            readable=False,
            help="An ebbtide trace, a PyTorch or torch_npu snapshot, or id,lower,upper,size CSV.",
        ),
    ],
    budget: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Memory for the blocks; the rest would be offloaded."),
    ] = None,
    device: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, show_default="the busiest", help="Which device of a snapshot."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run recorded allocations through the pool, without touching memory."""
    from ebbtide._replay.figures import describe, measure
    from ebbtide._replay.files import read_allocations

    with refusing_bad_usage():
        budget_bytes = None if budget is None else _parse_budget(budget)
        figures = measure(read_allocations(file, device), budget_bytes)
    print(json.dumps(figures.to_json(), indent=2) if as_json else describe(figures))


def _parse_budget(text: str) -> int:
    """It is for another machine, so this one's memory is no ceiling."""
    try:
        return parse_size(text, whole=detect_limits().installed)
    except ValueError as error:
        raise UsageError(f"--budget: {error}") from None
