"""What a running job reports about itself."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ebbtide._base.sizes import format_size


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The figures of a whole job, with all its processes. They mean the same in the stats file."""

    __module__ = "ebbtide.job"

    budget_bytes: int
    budget_held: bool
    job_bytes: int
    peak_job_bytes: int
    unpageable_bytes: int
    live_bytes: int
    peak_live_bytes: int
    spill_read_bytes: int
    spill_written_bytes: int
    stall_seconds: float
    elapsed_seconds: float

    def __str__(self) -> str:
        budget = format_size(self.budget_bytes) + ("" if self.budget_held else ", NOT held")
        return (
            f"memory:    {format_size(self.job_bytes)} in a budget of {budget}; "
            f"peak {format_size(max(self.peak_job_bytes, self.job_bytes))}; "
            f"{format_size(self.unpageable_bytes)} cannot be paged\n"
            f"allocated: {format_size(self.live_bytes)}, in memory or on disk; "
            f"peak {format_size(self.peak_live_bytes)}\n"
            f"disk:      {format_size(self.spill_written_bytes)} spilled, "
            f"{format_size(self.spill_read_bytes)} read back; "
            f"threads stalled for {self.stall_seconds:.1f} s in {self.elapsed_seconds:.1f} s"
        )


def stats_from(figures: Mapping[str, Any]) -> Stats:
    return Stats(**{field.name: figures[field.name] for field in dataclasses.fields(Stats)})
