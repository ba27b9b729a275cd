"""Lets a paused process give up its frames, while its program stays paused.

SIGSTOP stops ebbtide's own threads too. A tracer can run single threads of a stopped process, and
they stop again when it detaches. ebbtide's code runs with SIGSEGV blocked, which the program cannot
do. So a thread is run, one system call at a time, for as long as it keeps SIGSEGV blocked.
"""

import contextlib
import os
import re
import signal
import time
from collections.abc import Callable

from ebbtide import _core
from ebbtide._base.procfs import PROC, read_text
from ebbtide._system import ptrace

_SEGV_BIT = 1 << (signal.SIGSEGV - 1)
# Each run is short, since the launcher has other work and the program may be continued.
_RUN_SECONDS = 0.1
_POLL_SECONDS = 0.0002


class PausedProcesses:
    def __init__(self, ledger: _core.Ledger) -> None:
        self._ledger = ledger
        self._paused_rows: set[int] = set()
        self._traced: set[int] = set()
        self.refusal: str | None = None  # why a paused process could not be reached

    def reclaim_frames(self) -> bool:
        """Briefly runs each paused process whose frames others need. Returns whether any ran."""
        self._detach_all()
        self._paused_rows = {row for row in range(self._ledger.rows_ever) if self._is_paused(row)}
        any_ran = False
        for row in self._paused_rows:
            if self._ledger.holds_what_others_need(row):
                any_ran |= self._run_engine_threads(row)
            elif self.refusal is None:
                self._ledger.renew_heartbeat(row)  # so that the others will wait for its frames
        return any_ran

    def _is_paused(self, row: int) -> bool:
        heartbeat_age = time.monotonic_ns() - self._ledger.heartbeat(row)
        if row not in self._paused_rows and heartbeat_age < _core.LONGEST_ROUND_NANOSECONDS:
            return False
        thread = self._ledger.monitor_thread(row)
        return thread != 0 and (thread in self._traced or "\nState:\tT" in _status(thread))

    def _run_engine_threads(self, row: int) -> bool:
        monitor = self._ledger.monitor_thread(row)
        for thread in _threads_in_engine(monitor) - self._traced:
            try:
                ptrace.seize(thread)
                self._traced.add(thread)
            except OSError as error:
                # A process that is dying refuses too.
                if "\nState:\tT" in _status(thread):
                    self.refusal = error.strerror
        if monitor not in self._traced:
            return False
        self._ledger.renew_heartbeat(row)
        _repeat(lambda: self._step(row))
        for thread in self._traced:
            with contextlib.suppress(ProcessLookupError):
                ptrace.interrupt(thread)
        _repeat(self._detach_all)
        return True

    def _step(self, row: int) -> bool:
        """Advances each traced thread to its next system call.

        Returns whether the process has more frames to give up.
        """
        for thread in self._traced:
            with contextlib.suppress(ProcessLookupError):  # it is running
                if ptrace.blocked_signals(thread) & _SEGV_BIT:
                    ptrace.run_to_system_call(thread)
        return self._ledger.holds_what_others_need(row)

    def _detach_all(self) -> bool:
        """Returns whether a thread is still attached, as one is while it waits for the disk."""
        for thread in list(self._traced):
            with contextlib.suppress(ProcessLookupError):
                ptrace.detach(thread)
            if f"\nTracerPid:\t{os.getpid()}\n" not in _status(thread):
                self._traced.remove(thread)
        return bool(self._traced)


def _repeat(step: Callable[[], bool]) -> None:
    """Calls `step` until it returns False or `_RUN_SECONDS` have passed."""
    deadline = time.monotonic() + _RUN_SECONDS
    while step() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _status(thread: int) -> str:
    return read_text(f"{PROC}/{thread}/task/{thread}/status")


def _threads_in_engine(any_thread: int) -> set[int]:
    try:
        threads = [int(name) for name in os.listdir(f"{PROC}/{any_thread}/task")]
    except OSError:
        return set()
    masks = {thread: re.search(r"\nSigBlk:\t(\w+)", _status(thread)) for thread in threads}
    return {thread for thread, mask in masks.items() if mask and int(mask[1], 16) & _SEGV_BIT}
