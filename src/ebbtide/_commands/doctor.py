"""`ebbtide doctor`."""

import dataclasses
import functools
import json
import os

import typer

from ebbtide._base.console import printable
from ebbtide._commands.options import AsJson, Budget, Numa, SpillDir, SpillLimit, origin
from ebbtide._doctor.finding import Finding, Verdict

_FORMAT_VERSION = 1
_COLOURS = {Verdict.OK: "green", Verdict.WARNING: "yellow", Verdict.ERROR: "red"}
_VERDICT_WIDTH, _TOPIC_WIDTH = 9, 17


def doctor(
    context: typer.Context,
    budget: Budget = None,
    spill_dir: SpillDir = None,
    spill_limit: SpillLimit = None,
    numa: Numa = None,
    as_json: AsJson = False,
) -> None:
    """Check that `ebbtide run` would work here with these options."""
    from ebbtide._doctor.checks import Request, run_checks

    request = Request(budget, spill_dir, spill_limit, numa, functools.partial(origin, context))
    findings = []
    for finding in run_checks(request):
        findings.append(finding)
        if not as_json:
            _show(finding)
    works = all(finding.verdict != Verdict.ERROR for finding in findings)
    if as_json:
        listed = [dataclasses.asdict(finding) for finding in findings]
        fields = {"format_version": _FORMAT_VERSION, "run_works": works, "findings": listed}
        print(json.dumps(fields, indent=2))
    else:
        print("\nebbtide run works here." if works else "\nebbtide run would NOT work here.")
    raise typer.Exit(0 if works else 1)


def _show(finding: Finding) -> None:
    verdict = finding.verdict.ljust(_VERDICT_WIDTH)
    if not os.environ.get("NO_COLOR"):
        verdict = typer.style(verdict, fg=_COLOURS[finding.verdict])  # echo drops it for a pipe
    typer.echo(f"{verdict}{finding.topic:<{_TOPIC_WIDTH}}{printable(finding.detail)}")
    if finding.remedy is not None:
        typer.echo(f"{'':<{_VERDICT_WIDTH + _TOPIC_WIDTH}}remedy: {printable(finding.remedy)}")
