"""Reads each process's journal of events, and passes them to its planner and to the trace."""

import collections
import contextlib
import math
import os
import time
from collections.abc import Mapping

from ebbtide import _core
from ebbtide._launcher.job import Job
from ebbtide._planning.planner import Planner
from ebbtide._tracing.events import EVENT, Event, Kind, kinds_of, microseconds_now, unpack
from ebbtide._tracing.trace_file import TraceWriter

# Events are kept unread until their process pages, and most processes never do.
_MAX_BACKLOG_BYTES = 1 << 19
_USES_PER_FRAME = 256
_MIN_USES = 1 << 17
_PAUSE_WHILE_TRACING, _PAUSE_WHILE_PLANNING = 0.03, 0.05
_MAX_SAMPLE_INTERVAL_SECONDS = 5


class _Reader:
    """The planner for one row of the ledger, which several processes may hold in turn."""

    def __init__(self, journal: _core.Journal, page_size: int, max_uses: int) -> None:
        self.journal = journal
        self.process: int | None = None  # the current process's number in the trace
        self._planner = Planner(page_size, max_uses)
        self._backlog: collections.deque[bytes] = collections.deque()
        self._backlog_bytes = 0

    def plan(self, events: bytes) -> None:
        if events:
            self._backlog.append(events)
            self._backlog_bytes += len(events)
        if not self.journal.wants_plan:
            while self._backlog_bytes > _MAX_BACKLOG_BYTES:
                self._backlog_bytes -= len(self._backlog[0])
                self._planner.skip(self._backlog.popleft())
            return
        while self._backlog:
            self._planner.read(self._backlog.popleft())
        self._backlog_bytes = 0
        self._planner.advise_if_due(self.journal)


class Journals:
    def __init__(self, job: Job, trace: TraceWriter | None) -> None:
        self._job = job
        self._trace = trace
        self._max_uses = _USES_PER_FRAME * job.stats().budget_bytes // job.page_size
        self._readers: list[_Reader] = []
        self._processes = 0
        self._started = time.monotonic()
        self._next_sample = 0.0

    def poll(self) -> float:
        """Reads what is new, and returns how many seconds may pass until the next call."""
        self._open_new_journals()
        for row, reader in enumerate(self._readers):
            was_held = self._job.is_held(row)
            events = reader.journal.drain()
            if self._trace is not None:
                self._copy_to_trace(self._trace, reader, events)
                if not was_held and not events:
                    _end_process(self._trace, reader, microseconds_now())
            reader.plan(events)
        if self._trace is not None:
            if (now := time.monotonic()) >= self._next_sample:
                self._trace.add_sample(self._job.sample())
                self._next_sample = now + min(
                    (now - self._started) / 500, _MAX_SAMPLE_INTERVAL_SECONDS
                )
            return _PAUSE_WHILE_TRACING
        is_planning = any(reader.journal.wants_plan for reader in self._readers)
        return _PAUSE_WHILE_PLANNING if is_planning else math.inf

    def finish(self, stats: Mapping[str, object]) -> None:
        if self._trace is not None:
            self._next_sample = 0
            self.poll()
            lost = sum(reader.journal.lost_events for reader in self._readers)
            self._trace.close(
                {**stats, "lost_events": lost, "codec_trials": self._job.codec_trials()}
            )

    def _open_new_journals(self) -> None:
        job = self._job
        max_uses = max(self._max_uses, _MIN_USES)
        # Under `ulimit -v` a journal may not fit; its process then goes without plans.
        with contextlib.suppress(OSError):
            for index in range(len(self._readers), min(job.rows, job.journal_count)):
                journal = _core.Journal(os.fsencode(job.journals_path), index)
                self._readers.append(_Reader(journal, job.page_size, max_uses))

    def _copy_to_trace(self, trace: TraceWriter, reader: _Reader, events: bytes) -> None:
        while events:
            kinds = kinds_of(events)
            if kinds[0] == Kind.START:
                _end_process(trace, reader, next(unpack(events)).microseconds)
                reader.process = self._processes
                self._processes += 1
            successor = kinds.find(Kind.START, 1)
            end = len(events) if successor < 0 else successor * EVENT.size
            if reader.process is not None:
                trace.add_events(reader.process, events[:end])
            events = events[end:]


def _end_process(trace: TraceWriter, reader: _Reader, microseconds: int) -> None:
    if reader.process is not None:
        trace.add_events(reader.process, Event(Kind.END, 0, 0, microseconds).pack())
        reader.process = None
