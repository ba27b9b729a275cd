"""Finds out whether this process already runs inside a job."""

import os

from ebbtide import _core


def enclosing_budget() -> int | None:
    """The budget of the job that this process is part of, if that job still runs."""
    reference = _core.parse_job_reference(os.fsencode(os.environ.get(_core.JOB_VARIABLE, "")))
    if reference is None:
        return None
    inode, _, path = reference
    return _core.budget_of(path, inode) or None
