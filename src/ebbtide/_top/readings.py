"""Asks each of the user's jobs for its figures."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from ebbtide._base.errors import Error
from ebbtide._control.discovery import is_running, is_suspended, link_to, running_jobs
from ebbtide._control.protocol import Packet, launcher_of

_TIMEOUT_SECONDS = 3


@dataclass(frozen=True)
class Reading:
    pid: int
    state: Literal["running", "suspended", "unresponsive"]
    figures: Packet  # empty unless it is running


def read_jobs() -> list[Reading]:
    with ThreadPoolExecutor() as pool:
        return [reading for reading in pool.map(_read, running_jobs()) if reading is not None]


def _read(reference: str) -> Reading | None:
    pid = launcher_of(reference)
    try:
        with link_to(reference, _TIMEOUT_SECONDS) as link:
            return Reading(pid, "running", link.figures())
    except Error:
        if not is_running(reference):
            return None
        return Reading(pid, "suspended" if is_suspended(reference) else "unresponsive", {})
