"""Lays the jobs out, one to a row."""

import re
from collections.abc import Mapping, Sequence

from rich.text import Text

from ebbtide._base.console import printable
from ebbtide._base.sizes import GIB, MIB, TIB
from ebbtide._control.protocol import Packet
from ebbtide._top.readings import Reading

_HEADINGS = ("PID", "MEMORY", "BUDGET", "ALLOCATED", "UNPAGEABLE", "OUT/S", "IN/S", "STALL", "TIME")
# A narrow terminal loses these columns, in this order, to keep some room for the command.
_DISPENSABLE = ("UNPAGEABLE", "TIME", "ALLOCATED", "OUT/S", "IN/S")
_MIN_COMMAND_WIDTH = 20
_GAP = "  "
# Every job's command would otherwise begin with the same long path.
_INTERPRETERS_DIRECTORY = re.compile(r"^/\S*/(?=python[\d.]*( |$))")


def tabulate(jobs: Sequence[Reading], earlier: Mapping[int, Packet], width: int) -> list[Text]:
    """Rates are since the `earlier` figures of the same PID, or else since the job's start."""
    if not jobs:
        return [Text("No jobs of yours are running. `ebbtide run` starts one.")]
    rows = [dict(zip(_HEADINGS, _HEADINGS, strict=True))]
    rows += [_cells(job, earlier.get(job.pid, {})) for job in jobs]
    widths = {name: max(len(row.get(name, "")) for row in rows) for name in _HEADINGS}
    for name in _DISPENSABLE:
        if sum(widths.values()) + len(_GAP) * len(widths) + _MIN_COMMAND_WIDTH > width:
            del widths[name]

    def line(row: Mapping[str, str], command: str, style: str) -> Text:
        cells = [row.get(name, "-").rjust(size) for name, size in widths.items()]
        return Text(_GAP.join([*cells, command]), style)

    return [line(rows[0], "COMMAND", "bold")] + [
        line(row, _command_of(job), "" if job.figures.get("budget_held") else "yellow")
        for row, job in zip(rows[1:], jobs, strict=True)
    ]


def _cells(job: Reading, before: Packet) -> dict[str, str]:
    if not (now := job.figures):
        return {"PID": str(job.pid)}

    def gain(name: str) -> float:
        return float(max(now[name] - before.get(name, 0), 0))

    seconds = max(gain("elapsed_seconds"), 0.001)
    minutes, second = divmod(int(now["elapsed_seconds"]), 60)
    return {
        "PID": str(job.pid),
        "MEMORY": _short_size(now["job_bytes"]),
        "BUDGET": _short_size(now["budget_bytes"]),
        "ALLOCATED": _short_size(now["live_bytes"]),
        "UNPAGEABLE": _short_size(now["unpageable_bytes"]),
        "OUT/S": _short_size(gain("spill_written_bytes") / seconds),
        "IN/S": _short_size(gain("spill_read_bytes") / seconds),
        "STALL": f"{min(gain('stall_seconds') / seconds, 1):.0%}",
        "TIME": f"{minutes // 60}:{minutes % 60:02}:{second:02}",
    }


def _command_of(job: Reading) -> str:
    if not job.figures:
        return f"({job.state})"
    return printable(_INTERPRETERS_DIRECTORY.sub("", job.figures["command"]))


def _short_size(size: float) -> str:
    """In the form that `ebbtide budget` takes."""
    if size >= TIB:
        return f"{size / TIB:.1f}T"
    return f"{size / GIB:.1f}G" if size >= 10 * GIB else f"{size / MIB:.0f}M"
