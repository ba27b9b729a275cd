"""`ebbtide replay`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ebbtide._commands.options import AsJson, parse_size_option, refusing_bad_usage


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
        budget_bytes = None if budget is None else parse_size_option(budget, "--budget")
        figures = measure(read_allocations(file, device), budget_bytes)
    print(json.dumps(figures.to_json(), indent=2) if as_json else describe(figures))
