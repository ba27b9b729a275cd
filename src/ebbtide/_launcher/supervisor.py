"""The launcher's main loop, which runs until the program ends or the job must be stopped."""

import contextlib
import os
import signal
import time
from collections.abc import Set

from ebbtide._base.console import Console
from ebbtide._core import STOPPED_STATUS
from ebbtide._launcher.child import Child
from ebbtide._launcher.control import Control
from ebbtide._launcher.job import Job
from ebbtide._launcher.journals import Journals
from ebbtide._launcher.monitor import Monitor
from ebbtide._launcher.status_line import StatusLine

# Even SIGKILL does not end a process that is waiting for an unresponsive disk.
_KILL_PATIENCE_SECONDS = 10
# Signals get at least this long in each pass, even if surveys and planning take all the time.
_MIN_RELAY_SECONDS = 0.005


def supervise(
    job: Job,
    child: Child,
    monitor: Monitor,
    journals: Journals,
    control: Control,
    line: StatusLine,
    console: Console,
    spared_pids: Set[int],
) -> int:
    """Returns the job's exit status, or minus the signal that ended it."""
    next_survey = 0.0
    while not job.stopped:
        if child.status is not None:
            return child.status
        if time.monotonic() >= next_survey:
            next_survey = job.survey() + time.monotonic()
            line.update(monitor.observe())
        control.serve()
        pause = min(journals.poll(), next_survey - time.monotonic())
        child.relay_signals(max(pause, _MIN_RELAY_SECONDS), before_suspending=line.hide)
    line.hide()
    console.stopped(job.stop_reason)
    _kill_job(job, child, spared_pids)
    return STOPPED_STATUS


def _kill_job(job: Job, child: Child, spared_pids: Set[int]) -> None:
    """Repeats until no process is left, since one may fork just before it is killed."""
    child.kill()
    deadline = time.monotonic() + _KILL_PATIENCE_SECONDS
    while time.monotonic() < deadline:
        child.reap()
        survivors = set(job.list_processes()) - spared_pids
        if not survivors:
            return
        for pid in survivors:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
