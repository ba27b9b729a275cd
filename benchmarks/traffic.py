"""A workload's disk traffic for each step, beside the least that any policy could have."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runs import MIB, run_ebbtide

from ebbtide._planning.simulator import Simulator
from ebbtide._tracing.trace_file import Sample, Trace

# The rate of slow_disk.c, for reads and writes together.
SLOW_DISK_RATE = 250e6


@dataclass(frozen=True)
class Learned:
    """A traced run's disk traffic per step, once it has had two steps to learn from."""

    measured: float
    belady: float


def learned_traffic(script: str, mib: int, cap: Sequence[str], scratch: Path) -> Learned:
    path = scratch / "run.trace"
    traced = run_ebbtide([script, "--steps=4"], cap=cap, flags=[f"--trace={path}"])
    trace, during = Trace(path), range(traced.step_ends[1], traced.step_ends[3])
    moved = {
        fields["microseconds"]: fields["spill_read_bytes"] + fields["spill_written_bytes"]
        for fields in (each.fields for each in trace.records() if isinstance(each, Sample))
    }
    first, last = (min(moved, key=lambda at: abs(at - end)) for end in (during[0], during[-1]))
    return Learned(
        (moved[last] - moved[first]) / 2,
        Simulator(trace).belady(mib * MIB, range(first, last)).total_bytes / 2,
    )
