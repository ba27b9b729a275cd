"""What the terminal summary and the page both say. All of it is plain, printable text."""

from pathlib import PurePosixPath

from ebbtide._base.console import printable
from ebbtide._base.sizes import GIB, MIB, format_size
from ebbtide._launcher.breakdown import KINDS
from ebbtide._launcher.causes import notable_kinds, notable_processes
from ebbtide._report.analysis import Analysis, Run
from ebbtide._report.curve import TOLERABLE_SLOWDOWN, Point
from ebbtide._report.holders import Holder
from ebbtide._tracing.sites import Frame

CURVE_COLUMNS = ("budget", "written", "read", "time", "slowdown", "")
_LONGEST_COMMAND = 160
_KILLED = 128 + 9


def command(run: Run) -> str:
    program, _, arguments = run.command.partition(" ")
    text = printable(f"{PurePosixPath(program).name} {arguments[:_LONGEST_COMMAND]}".strip())
    return text if len(text) < _LONGEST_COMMAND else f"{text[:_LONGEST_COMMAND]}..."


def facts(run: Run) -> list[tuple[str, str, str]]:
    """Returns rows of a name, a figure and a remark."""
    verdict = "within" if run.peak_job_bytes <= run.budget_bytes else "OVER"
    budget, read = format_size(run.budget_bytes), format_size(run.spill_read_bytes)
    return [
        ("peak memory", format_size(run.peak_job_bytes), f"{verdict} the budget of {budget}"),
        ("peak live", format_size(run.peak_live_bytes), "in pageable blocks, in RAM or not"),
        ("unpageable", format_size(run.peak_unpageable_bytes), "memory that cannot be moved"),
        ("spilled", format_size(run.spill_written_bytes), f"and {read} read back"),
        ("stalled", duration(run.stall_seconds), f"in a run of {duration(run.elapsed_seconds)}"),
    ]


def cautions(analysis: Analysis) -> list[str]:
    run, found = analysis.run, []
    if (predicted := analysis.mispredicted_bytes) is not None:
        moved = format_size(run.spill_read_bytes + run.spill_written_bytes)
        found.append(
            f"This job's traffic cannot be predicted: it moved {moved}, where the simulator gives "
            f"{format_size(predicted)}. A trace does not show its use of subpages, or quick "
            "returns to a page. The curve is scaled to this run, and may be far off elsewhere."
        )
    if run.peak_job_bytes > run.budget_bytes and analysis.curve.smallest_budget > run.budget_bytes:
        found.append(
            f"{format_size(run.peak_unpageable_bytes)} could not be paged, which left no room in "
            "the budget."
        )
    if run.lost_events:
        found.append(f"{run.lost_events:,} events were lost, so the figures are approximate.")
    return found


def immovable(run: Run) -> list[tuple[str, str]]:
    """Returns rows of a size and a holder: the kinds of memory, and then the processes."""
    breakdown = run.breakdown
    rows = [(size, KINDS[kind]) for kind, size in notable_kinds(breakdown).items()]
    if len(processes := notable_processes(breakdown)) > 1:
        rows += [(each.immovable_bytes, f"in {each.name} {each.pid}") for each in processes]
    return [(format_size(size), printable(holder)) for size, holder in rows]


def verdict(analysis: Analysis) -> tuple[str, str]:
    """Returns a heading, and the option to give."""
    if not analysis.run.is_whole:
        return "No budget can be recommended", ""
    size = analysis.curve.recommended.budget_bytes
    spelt = f"{size // GIB}G" if size % GIB == 0 else f"{-(-size // MIB)}M"
    return "Recommended:", f"--budget {spelt}"


def recommendation(analysis: Analysis) -> str:
    run, curve = analysis.run, analysis.curve
    if not run.is_whole:
        how = f"The job ended with status {run.exit_status}"
        if not run.complete or run.exit_status == _KILLED:
            how = "The job was killed" if run.complete else "The trace is cut short"
        return f"{how}, so a whole run may need more than is shown here. Trace one to its end."
    reason = f"The least that is predicted to cost at most {TOLERABLE_SLOWDOWN - 1:.0%} more time."
    if curve.recommended.slowdown > TOLERABLE_SLOWDOWN:
        reason = "The largest on the curve."
    elif analysis.mispredicted_bytes is not None:
        reason = "A guess, from a curve that may be far off."
    least = format_size(curve.smallest_budget)
    return f"{reason} Below {least}, what cannot be paged leaves too little room."


def disk(analysis: Analysis) -> str:
    if analysis.packing is None:
        packing = "and without compression, which only the trace of a run that pages shows"
    elif analysis.packing.share == 1:
        packing = "that it does not pay to compress"
    else:
        packing = f"compressed to {analysis.packing.share:.0%}"
    return (
        f"for a disk that writes {format_size(analysis.disk.write_bytes_per_second)}/s "
        f"and reads {format_size(analysis.disk.read_bytes_per_second)}/s, in whole pages {packing}"
    )


def curve_row(analysis: Analysis, point: Point) -> tuple[str, ...]:
    is_recommended = analysis.run.is_whole and point == analysis.curve.recommended
    remark = "recommended" if is_recommended else ""
    if point.budget_bytes < analysis.curve.smallest_budget:
        remark = "too little room"
    return (
        format_size(point.budget_bytes),
        format_size(point.written_bytes) if point.written_bytes else "0",
        format_size(point.read_bytes) if point.read_bytes else "0",
        duration(point.seconds),
        f"{point.slowdown:.2f}x",
        remark,
    )


def share(analysis: Analysis, holder: Holder) -> str:
    return f"{holder.size_bytes / analysis.run.peak_live_bytes:.0%}"


def through(holder: Holder) -> list[str]:
    """Names the library line that allocated for the holder, in a list of one line or none."""
    if holder.through is None:
        return []
    part = "all" if holder.through_bytes == holder.size_bytes else format_size(holder.through_bytes)
    return [f"{part} through {place(holder.through)}"]


def place(frame: Frame | None) -> str:
    return "(no Python line)" if frame is None else frame.describe()


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
