"""Finds this user's running jobs from outside."""

import os

from ebbtide._base.errors import Error
from ebbtide._base.procfs import PROC, read_counter, read_text
from ebbtide._control.client import JobLink
from ebbtide._control.protocol import launcher_of, listening_references


def running_jobs() -> list[str]:
    """Their references. A container that shares our network has PIDs that mean nothing here."""
    return [reference for reference in listening_references() if is_running(reference)]


def job_containing(pid: int) -> str:
    """The reference of the innermost job that has this launcher or process, or ValueError."""
    jobs = {launcher_of(reference): reference for reference in running_jobs()}
    ancestor: int | None = pid
    while ancestor and ancestor not in jobs:
        ancestor = read_counter(PROC / str(ancestor) / "status", "PPid")
    if not ancestor:
        raise ValueError(f"process {pid} is not in a job of yours; `ebbtide top` lists those")
    return jobs[ancestor]


def link_to(reference: str, timeout: float) -> JobLink:
    if is_suspended(reference):
        raise Error(f"job {launcher_of(reference)} is suspended; continue it first")
    return JobLink(reference, timeout)


def is_suspended(reference: str) -> bool:
    status = read_text(PROC / str(launcher_of(reference)) / "stat")
    return status.rpartition(") ")[2].startswith("T")


def is_running(reference: str) -> bool:
    """Whether the reference still leads to its ledger."""
    inode, _, path = reference.split(":", 2)
    try:
        return os.stat(path).st_ino == int(inode)
    except OSError:
        return False
