"""Everything that a report says, before it is put into words or pictures."""

import contextlib
import dataclasses
import functools
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ebbtide._base.console import UsageError
from ebbtide._base.sizes import MIB, format_size
from ebbtide._launcher.breakdown import KINDS, Breakdown, ProcessShare
from ebbtide._launcher.budget import SMALLEST_BUDGET
from ebbtide._launcher.slowdown import FAULT_DELIVERY_SECONDS
from ebbtide._planning.simulator import Simulator, Traffic
from ebbtide._replay.files import open_recording, reporting_read_errors
from ebbtide._replay.placement import place
from ebbtide._replay.trace_reader import Recording
from ebbtide._report.curve import Curve, TimeModel, draw_curve
from ebbtide._report.holders import Holder, Holdings
from ebbtide._report.packing import Packing, choose_packing
from ebbtide._report.timeline import Timeline, number_in
from ebbtide._system.disk_speed import DiskSpeed, measure_disk
from ebbtide._system.spill_dir import choose_spill_dir

FORMAT_VERSION = 1
_SLOWEST_DISK = MIB
_MAX_TRAFFIC_ERROR = 0.25


@dataclass(frozen=True)
class Run:
    """What was measured."""

    command: str
    complete: bool
    exit_status: int | None
    lost_events: int
    elapsed_seconds: float
    stall_seconds: float
    budget_bytes: int
    peak_job_bytes: int
    peak_unpageable_bytes: int
    peak_live_bytes: int
    spill_read_bytes: int
    spill_written_bytes: int
    breakdown: Breakdown

    @property
    def is_whole(self) -> bool:
        """Whether the trace shows the job to its proper end."""
        return self.complete and not self.exit_status


@dataclass(frozen=True)
class Analysis:
    run: Run
    holders: list[Holder]
    disk: DiskSpeed
    packing: Packing | None  # None if the trace does not show how the data compresses
    curve: Curve
    # The traffic that is predicted for the traced run itself, if that is far from the truth.
    mispredicted_bytes: int | None
    recording: Recording
    timeline: Timeline
    holdings: Holdings

    def to_json(self) -> dict[str, object]:
        return {
            "format_version": FORMAT_VERSION,
            **dataclasses.asdict(self.run),
            "holders": [dataclasses.asdict(holder) for holder in self.holders],
            "disk_read_bytes_per_second": self.disk.read_bytes_per_second,
            "disk_write_bytes_per_second": self.disk.write_bytes_per_second,
            "smallest_budget_bytes": self.curve.smallest_budget,
            "recommended_budget_bytes": self.curve.recommended.budget_bytes,
            "is_predictable": self.run.is_whole and self.mispredicted_bytes is None,
            "curve": [dataclasses.asdict(point) for point in self.curve.points],
        }


def analyse(path: Path, budgets: Sequence[int], disk_speed: int | None) -> Analysis:
    """`budgets` are added to the curve."""
    _require_at_least("--budget", min(budgets, default=None), SMALLEST_BUDGET)
    _require_at_least("--disk-speed", disk_speed, _SLOWEST_DISK)
    recording = open_recording(path)
    with reporting_read_errors(path):
        timeline, holdings = Timeline.of(recording.trace), Holdings(recording)
        run = _measured(recording, timeline, holdings)
        moved = Traffic(run.spill_read_bytes, run.spill_written_bytes)
        disk = _disk_of(recording) if disk_speed is None else DiskSpeed(disk_speed, disk_speed)
        ending = recording.trace.ending or {}
        packing = choose_packing(ending.get("codec_trials"), disk)
        # Most of a traced run's faults are the tracing's own.
        seconds = run.elapsed_seconds - FAULT_DELIVERY_SECONDS * number_in(ending, "faults")
        fit = TimeModel.on_same_disk if disk_speed is None else TimeModel.on_another_disk
        model = fit(disk, packing or Packing(), moved, seconds, run.stall_seconds)
        simulate = functools.cache(Simulator(recording.trace).ours)
        mispredicted = _misprediction(run, simulate)
        scale = moved.total_bytes / mispredicted if mispredicted else 1
        curve = draw_curve(
            lambda budget: model.point(budget, simulate(budget) * scale),
            unpageable=run.peak_unpageable_bytes,
            peak_physical=int(place(recording.allocations).physical_bytes.max(initial=0)),
            page_size=recording.allocations.page_size,
            also=[*budgets, run.budget_bytes] if run.spill_written_bytes else budgets,
        )
        return Analysis(
            run,
            holdings.at_peak(),
            model.disk,
            packing,
            curve,
            mispredicted,
            recording,
            timeline,
            holdings,
        )


def _misprediction(run: Run, simulate: Callable[[int], Traffic]) -> int | None:
    if not run.spill_written_bytes:
        return None
    moved = run.spill_read_bytes + run.spill_written_bytes
    predicted = simulate(run.budget_bytes).total_bytes
    allowed = max(moved * _MAX_TRAFFIC_ERROR, run.budget_bytes)
    return predicted if abs(predicted - moved) > allowed else None


def _require_at_least(option: str, size: int | None, least: int) -> None:
    if size is not None and size < least:
        raise UsageError(
            f"{option}: {format_size(size)} is too small; give at least {least // MIB}M"
        )


def _measured(recording: Recording, timeline: Timeline, holdings: Holdings) -> Run:
    header, ending = recording.trace.header, recording.trace.ending or {}

    def highest(name: str, at_end: str | None = None) -> int:
        """Prefers the launcher's final figure, since a single sample can overshoot."""
        return int(number_in(ending, at_end or name)) or timeline.highest(name)

    command = header.get("command")
    words = [word for word in command if isinstance(word, str)] if isinstance(command, list) else []
    status = ending.get("exit_status")
    return Run(
        command=shlex.join(words),
        complete=recording.trace.ending is not None,
        exit_status=status if isinstance(status, int) and 0 <= status < 256 else None,
        lost_events=int(number_in(ending, "lost_events")),
        elapsed_seconds=round(float(timeline.seconds[-1]), 3),
        stall_seconds=round(timeline.highest("stall_microseconds") / 1e6, 3),
        budget_bytes=int(
            number_in(ending, "peak_budget_bytes") or number_in(header, "budget_bytes")
        ),
        peak_job_bytes=highest("job_bytes", "peak_job_bytes"),
        peak_unpageable_bytes=highest("unpageable_bytes", "peak_unpageable_bytes"),
        peak_live_bytes=int(holdings.live_bytes.max(initial=0)),
        spill_read_bytes=highest("spill_read_bytes"),
        spill_written_bytes=highest("spill_written_bytes"),
        breakdown=_breakdown_in(ending.get("breakdown")),
    )


def _breakdown_in(fields: object) -> Breakdown:
    """It is empty for a trace that was cut short, or written before there were breakdowns."""
    match fields:
        case {"kinds": dict(kinds), "processes": list(processes), "process_count": int(count)}:
            shares = (_process_in(process) for process in processes)
            sizes = {kind: int(number_in(kinds, kind)) for kind in KINDS if kind in kinds}
            return Breakdown(sizes, tuple(share for share in shares if share is not None), count)
    return Breakdown()


def _process_in(fields: object) -> ProcessShare | None:
    match fields:
        case {"pid": int(pid), "name": str(name)} if isinstance(fields, dict):
            return ProcessShare(pid, name, int(number_in(fields, "immovable_bytes")))
    return None


def _disk_of(recording: Recording) -> DiskSpeed:
    """The job's own spill directory if this machine has it, else the default one."""
    recorded = recording.trace.header.get("spill_dir")
    for request in [recorded, None] if isinstance(recorded, str) else [None]:
        with contextlib.suppress(UsageError, OSError, ValueError):
            return measure_disk(choose_spill_dir(request, "--spill-dir"))
    raise UsageError("there is no disk here to measure; give a speed, like --disk-speed 500M")
