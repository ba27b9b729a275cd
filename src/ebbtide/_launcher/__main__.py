"""Runs one job from start to end, as the parent of its processes.

This is a program of its own, and imports nothing heavy: its memory counts against the budget.
"""

import contextlib
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from ebbtide._base.console import EXIT_USAGE, Console, UsageError
from ebbtide._base.sizes import MIB, format_size
from ebbtide._core import JOB_VARIABLE
from ebbtide._launcher.child import Child, exit_like, replace_launcher
from ebbtide._launcher.control import Control
from ebbtide._launcher.control_socket import ControlSocket
from ebbtide._launcher.descriptors import (
    inheritable_descriptors,
    release_descriptors,
    reserve_standard_descriptors,
)
from ebbtide._launcher.farewell import say_farewell
from ebbtide._launcher.job import Job
from ebbtide._launcher.journals import Journals
from ebbtide._launcher.kept_console import KeptConsole
from ebbtide._launcher.monitor import Monitor
from ebbtide._launcher.moving_budget import MovingBudget
from ebbtide._launcher.preload import find_preload_library, inherited_environment, with_preload
from ebbtide._launcher.settings import Settings
from ebbtide._launcher.stats_file import StatsFile
from ebbtide._launcher.status_line import StatusLine
from ebbtide._launcher.supervisor import supervise
from ebbtide._system.limits import CgroupLimit, MemoryLimits, detect_limits
from ebbtide._system.nesting import enclosing_budget
from ebbtide._system.ulimits import blame_limit
from ebbtide._tracing.events import microseconds_now
from ebbtide._tracing.trace_file import TraceWriter

EXIT_NOT_EXECUTABLE = 126
EXIT_NOT_FOUND = 127


def main() -> None:
    """The arguments are the settings, and then the command."""
    settings = Settings.from_json(sys.argv[1])
    console = KeptConsole(settings.quiet)
    if (outer := enclosing_budget()) is not None and outer <= settings.budget:
        exit_like(_run_in_enclosing_job(sys.argv[2:], outer, console))
    reserve_standard_descriptors()
    try:
        status = _launch(sys.argv[2:], settings, console)
    except UsageError as error:
        console.error(str(error))
        status = EXIT_USAGE
    exit_like(status)


def _run_in_enclosing_job(command: Sequence[str], budget: int, console: Console) -> int:
    """Replaces the launcher with the program, and returns only on failure.

    A second job of that size would break the enclosing job's budget.
    """
    console.notice(
        f"already in a job with a budget of {format_size(budget)}: the program becomes part of "
        "it, and that job's options apply"
    )
    try:
        replace_launcher(command, inherited_environment())
    except OSError as error:
        return _report_unstartable(command[0], error, console)


def _launch(command: Sequence[str], settings: Settings, console: KeptConsole) -> int:
    """Returns the job's exit status, or minus the signal that ended it."""
    descriptors = inheritable_descriptors()
    environment = with_preload(inherited_environment(), find_preload_library())
    limits = detect_limits()
    cgroup = limits.cgroup
    with _open_job(settings, cgroup) as job, contextlib.ExitStack() as cleanup:
        environment = _library_defaults(settings, limits, job.spill_capacity) | environment
        job.survey()
        # An `exec ebbtide run` can leave us children, such as the `tee` of a log. They are not
        # killed with the job.
        spared_pids = set(job.list_processes())
        monitor = Monitor(
            job,
            spill_dir=Path(settings.spill_dir),
            cgroup=cgroup,
            environment=environment,
            console=console,
        )
        journals = Journals(job, _open_trace(command, settings, job, console))
        socket = ControlSocket(job.environment[JOB_VARIABLE])
        cleanup.callback(socket.close)
        budget = MovingBudget(job, monitor, settings.budget_request, cgroup, console)
        control = Control(
            socket, job=job, monitor=monitor, budget=budget, console=console, command=command
        )
        try:
            child = Child(command, environment | job.environment)
        except OSError as error:
            return _report_unstartable(command[0], error, console)
        cleanup.callback(child.close)
        child.wake_on(socket.fileno())
        release_descriptors(descriptors)
        if settings.stats_path is not None:
            stats_file = StatsFile(Path(settings.stats_path), console)
            monitor.save_stats = lambda: stats_file.save(monitor.snapshot)
            cleanup.enter_context(stats_file.kept_current(monitor.snapshot))
        with StatusLine(quiet=settings.quiet) as line:
            status = supervise(job, child, monitor, journals, control, line, console, spared_pids)
        monitor.finish(status)
        journals.finish(monitor.snapshot())
        if settings.farewell and console.failures and (job.stopped or status == -signal.SIGKILL):
            control.read_last_notes()
            say_farewell(settings.farewell, console.failures, control.note)
        return status


def _library_defaults(settings: Settings, limits: MemoryLimits, on_disk: int) -> dict[str, str]:
    # joblib hands large arrays to its workers through /dev/shm, which cannot be paged.
    defaults = {"JOBLIB_TEMP_FOLDER": settings.spill_dir}
    if limits.cgroup is not None:
        # Polars counts its paged data against the cgroup's limit, and would spill it a second time.
        room = min(limits.installed, limits.cgroup.limit + on_disk)
        defaults["POLARS_OVERRIDE_TOTAL_MEMORY_MB"] = str(room // MIB)
    return defaults


def _open_job(settings: Settings, cgroup: CgroupLimit | None) -> Job:
    try:
        return Job(
            budget=settings.budget,
            spill_dir=Path(settings.spill_dir),
            spill_limit=settings.spill_limit,
            torture=settings.torture,
            compress=settings.compress,
            numa_node=settings.numa_node,
            tracing=settings.trace_path is not None,
            cgroup=cgroup,
        )
    except OSError as error:
        if limit := blame_limit(error.errno):
            raise UsageError(f"cannot set up the job: {limit}") from None
        raise UsageError(
            f"cannot set up spilling in {settings.spill_dir}: {error.strerror or error}; "
            "choose another directory with --spill-dir"
        ) from None


def _open_trace(
    command: Sequence[str], settings: Settings, job: Job, console: Console
) -> TraceWriter | None:
    if settings.trace_path is None:
        return None
    header = {
        "command": command,
        "budget_bytes": settings.budget,
        "page_size": job.page_size,
        "spill_dir": settings.spill_dir,
        "microseconds": microseconds_now(),
        "unix_seconds": int(time.time()),
    }
    try:
        return TraceWriter(Path(settings.trace_path), header, console)
    except OSError as error:
        raise UsageError(
            f"cannot write {settings.trace_path}: {error.strerror}; give --trace another file"
        ) from None


def _report_unstartable(name: str, error: OSError, console: Console) -> int:
    if not isinstance(error, FileNotFoundError):
        console.error(f"{name}: {blame_limit(error.errno) or error.strerror}")
        return EXIT_NOT_EXECUTABLE
    reason = error.strerror if "/" in name else "command not found"
    remedy = "; to run a Python script, leave out the --" if name.endswith(".py") else ""
    console.error(f"{name}: {reason}{remedy}")
    return EXIT_NOT_FOUND


if __name__ == "__main__":
    main()
