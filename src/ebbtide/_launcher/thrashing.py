"""Warns of a job that loses most of its time to paging, and finds out where and why."""

import collections
from typing import NamedTuple

from ebbtide import _core
from ebbtide._base.sizes import MIB, format_size
from ebbtide._launcher.job import JobStats
from ebbtide._launcher.slowdown import Loss
from ebbtide._system.geometry import headroom_for
from ebbtide._tracing.sites import parse_site

_MAX_LOST_SHARE = 0.62
# An inquiry begins once this much has been lost, and lasts this long.
_SUSPECT_SECONDS, _INQUIRY_SECONDS = 2, 3
_ANSWER_TIMEOUT_SECONDS = 0.5
_BUDGET_STEP = 32 * MIB


class _Wait(NamedTuple):
    waiting_line: bytes
    allocating_line: bytes
    block_bytes: int


class ThrashDetector:
    def __init__(self, inquiry: _core.Inquiry) -> None:
        self._inquiry = inquiry
        self._began: float | None = None
        self._asked = 0.0
        self._waits: collections.Counter[_Wait] = collections.Counter()
        self._warned = False

    def observe(self, seconds: float, loss: Loss, stats: JobStats) -> str | None:
        """Returns the warning the first time that one is due."""
        if self._warned or loss.share < _MAX_LOST_SHARE or loss.seconds < _SUSPECT_SECONDS:
            self._began = None
            return None
        inquiry = self._inquiry
        if self._began is None:
            self._began = seconds
            self._waits.clear()
            inquiry.begin()
        elif inquiry.is_answered:
            self._waits[
                _Wait(inquiry.waiting_line, inquiry.allocating_line, inquiry.block_bytes)
            ] += 1
        if inquiry.is_answered or seconds - self._asked > _ANSWER_TIMEOUT_SECONDS:
            self._asked = seconds
            inquiry.ask()
        if seconds - self._began < _INQUIRY_SECONDS:
            return None
        self._warned = True
        return (
            f"thrashing: the job lost {loss.share:.0%} of the last {loss.span_seconds:.0f} s to "
            f"paging, at {format_size(loss.bytes_per_second)}/s; it goes on. "
            f"{_describe_commonest(self._waits)}{_advise(inquiry.touched_bytes, stats)}"
        )


def _describe_commonest(waits: collections.Counter[_Wait]) -> str:
    """Empty unless the same wait was seen twice, since a single answer can be garbled."""
    if not waits:
        return ""
    ((wait, count),) = waits.most_common(1)
    waiting, allocating = parse_site(wait.waiting_line), parse_site(wait.allocating_line)
    if count < 2 or not (waiting or wait.block_bytes):
        return ""
    where = f" at {waiting[0].describe()}" if waiting else ""
    what = f" for a block of {format_size(wait.block_bytes)}" if wait.block_bytes else ""
    origin = f", allocated at {allocating[0].describe()}" if allocating else ""
    return f"It waits most{where}{what}{origin}. "


def _advise(touched_bytes: int, stats: JobStats) -> str:
    """A budget for the pages in use, but never one above what the job would take without paging."""
    frames = touched_bytes + touched_bytes // 8
    needed = stats.unpageable_bytes + frames
    enough = -(-(needed + headroom_for(needed)) // _BUDGET_STEP) * _BUDGET_STEP
    contents = min(stats.peak_live_bytes, stats.peak_spill_bytes + stats.resident_bytes)
    unpaged = contents // _BUDGET_STEP * _BUDGET_STEP
    if 5 * stats.budget_bytes < 4 * enough <= 4 * unpaged:
        return (
            f"It touched {format_size(touched_bytes)} in {_INQUIRY_SECONDS} s, which a budget of "
            f"{enough // MIB}M would hold"
        )
    if 4 * unpaged > 5 * stats.budget_bytes:
        return f"A budget of {unpaged // MIB}M would hold nearly all of its data so far"
    return "Raise the budget, or use a faster disk"
