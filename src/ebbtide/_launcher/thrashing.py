"""Detects a job that mostly waits for the disk, to read the same data over and over."""

import collections
from dataclasses import dataclass

from ebbtide._base.sizes import KIB, MIB, format_size
from ebbtide._launcher.job import JobStats
from ebbtide._system.geometry import headroom_for

_WINDOW_SECONDS = 4
_MAX_STALLED = 0.9
# Reads that average less than this are of subpages.
_SMALL_READ = 128 * KIB


@dataclass(frozen=True)
class _Reading:
    seconds: float
    stall_seconds: float
    read_bytes: int
    written_bytes: int
    faults: int


class ThrashDetector:
    def __init__(self) -> None:
        self._readings: collections.deque[_Reading] = collections.deque()
        self._warned = False

    def observe(self, seconds: float, stats: JobStats, block_bytes: int) -> str | None:
        """Returns the warning the first time that one is due. `block_bytes` is 0 if unknown."""
        last = _Reading(
            seconds,
            stats.stall_seconds,
            stats.spill_read_bytes,
            stats.spill_written_bytes,
            stats.faults,
        )
        self._readings.append(last)
        if self._warned or seconds - self._readings[0].seconds < _WINDOW_SECONDS:
            return None
        first = self._readings.popleft()
        span = seconds - first.seconds
        stalled = min((last.stall_seconds - first.stall_seconds) / span, 1)
        read = last.read_bytes - first.read_bytes
        is_scattered = 0 < read < _SMALL_READ * (last.faults - first.faults)
        # A single pass over the data on a slow disk is not thrashing.
        if stalled < _MAX_STALLED or not (is_scattered or read > 3 * stats.peak_live_bytes):
            return None
        self._warned = True
        rate = int((read + last.written_bytes - first.written_bytes) / span)
        cause = f"a block of {format_size(block_bytes)}" if block_bytes else "many small blocks"
        return (
            f"thrashing: the job spent {stalled:.0%} of the last {span:.0f} s waiting for {cause} "
            f"to come back from disk, at {format_size(rate)}/s; it goes on. A budget of "
            f"{_helpful_budget(stats, block_bytes) // MIB}M would help, as would a faster disk, "
            "or working on one contiguous part of the data at a time"
        )


def _helpful_budget(stats: JobStats, block_bytes: int) -> int:
    """Returns a budget that holds the block, or all live blocks if that would add too little."""

    def budget_for(pageable: int) -> int:
        needed = stats.unpageable_bytes + pageable + pageable // 8
        return -(-(needed + headroom_for(needed)) // (64 * MIB)) * 64 * MIB

    enough_for_block = budget_for(block_bytes)
    if 4 * enough_for_block > 5 * stats.budget_bytes:
        return enough_for_block
    return budget_for(stats.peak_live_bytes)
