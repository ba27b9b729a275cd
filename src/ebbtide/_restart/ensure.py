"""`ebbtide.ensure`, and the restart that the pytest plug-in shares with it."""

import contextlib
import os
import sys
from typing import NoReturn

from ebbtide._base.console import Console, UsageError
from ebbtide._base.errors import Error
from ebbtide._control.client import size_request
from ebbtide._control.discovery import is_running
from ebbtide._control.protocol import launcher_of, own_reference
from ebbtide._launcher.budget import choose_budget
from ebbtide._launcher.preload import inherited_environment
from ebbtide._restart.obstacles import find_obstacle
from ebbtide._system.limits import detect_limits
from ebbtide._system.spill_dir import choose_spill_dir, choose_spill_limit


def ensure(
    budget: int | str | None = None,
    *,
    spill_dir: str | os.PathLike[str] | None = None,
    spill_limit: int | str | None = None,
) -> None:
    """Starts this program again under `ebbtide run`, unless it is in a job already.

    Call it at the top of a script, since all that comes before it runs twice. The arguments are
    the options of `ebbtide run`. Where a restart would lose work, it raises `ebbtide.Error`.
    """
    options = {
        "--budget": None if budget is None else size_request(budget, "budget"),
        "--spill-dir": None if spill_dir is None else os.fsdecode(spill_dir),
        "--spill-limit": None if spill_limit is None else size_request(spill_limit, "spill_limit"),
    }
    if is_in_job():
        return
    try:
        _check(*options.values())
    except UsageError as error:
        raise ValueError(str(error)) from None
    if obstacle := find_obstacle():
        raise Error(f"ebbtide.ensure() cannot restart {obstacle}")
    restart([f"{flag}={value}" for flag, value in options.items() if value is not None])


ensure.__module__ = "ebbtide"


def is_in_job() -> bool:
    """A launcher's own child always is, so that no fault can make it restart for ever."""
    reference = own_reference()
    return reference is not None and (
        launcher_of(reference) == os.getppid() or is_running(reference)
    )


def restart(flags: list[str]) -> NoReturn:
    """The process keeps its PID, and Python its own flags. `flags` are for `ebbtide run`."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    launcher = [sys.executable, "-P", "-m", "ebbtide", "run", *flags, "--"]
    program = [sys.executable, *sys.orig_argv[1:]]
    os.execve(sys.executable, launcher + program, inherited_environment())


def _check(budget: str | None, spill_dir: str | None, spill_limit: str | None) -> None:
    """The launcher checks again, but by then no traceback could point at the call."""
    if budget is not None:
        choose_budget(budget, "budget", detect_limits(), Console(quiet=True))
    if spill_dir is not None:
        choose_spill_dir(spill_dir, "spill_dir")
    if spill_limit is not None:
        directory = choose_spill_dir(spill_dir or os.environ.get("EBBTIDE_SPILL_DIR"), "spill_dir")
        choose_spill_limit(spill_limit, "spill_limit", directory)
