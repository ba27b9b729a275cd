"""An `ebbtide run` that a process of another job has started."""

import os

from ebbtide import _core


def enclosing_budget() -> int | None:
    """The budget of the job that this process is part of, if that job still runs."""
    inode, _, rest = os.environ.get("EBBTIDE_JOB", "").partition(":")
    if not inode.isdecimal():
        return None
    return _core.budget_of(os.fsencode(rest.partition(":")[2]), int(inode)) or None
