"""`ebbtide report`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ebbtide._commands.options import AsJson, TraceFile, parse_size_option, refusing_bad_usage
from ebbtide._commands.outputs import check_output, write_output


def report(
    trace: TraceFile,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Also write one page of HTML."),
    ] = None,
    budget: Annotated[
        list[str] | None,
        typer.Option(metavar="SIZE", help="Add this budget to the curve. May be repeated."),
    ] = None,
    disk_speed: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            show_default="measured in the job's spill directory",
            help="Predict for a disk that moves this much each second.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show where a traced job's memory went, and what budget it needs."""
    from ebbtide._report.analysis import analyse
    from ebbtide._report.terminal import print_summary

    with refusing_bad_usage():
        if output is not None:
            check_output(output, trace)
        budgets = [parse_size_option(text, "--budget") for text in budget or []]
        speed = None if disk_speed is None else parse_size_option(disk_speed, "--disk-speed")
        analysis = analyse(trace, budgets, speed)
        if output is not None:
            from ebbtide._report.page import render_page

            write_output(output, render_page(analysis).encode())
    if as_json:
        print(json.dumps(analysis.to_json(), indent=2))
    else:
        print_summary(analysis)
