"""The job that this process is part of: its figures and its budget.

Outside a job, each function raises `ebbtide.Error`. Any thread or process of a job may call them.
"""

from ebbtide._control import client as _client
from ebbtide._control import figures as _figures
from ebbtide._control.figures import Stats

__all__ = ["Stats", "set_budget", "stats"]


def stats() -> Stats:
    """The whole job's figures, as its launcher last measured them."""
    with _client.JobLink.to_own_job() as link:
        return _figures.stats_from(link.figures())


def set_budget(budget: int | str) -> None:
    """Changes the whole job's budget, and returns once the job is within it.

    `budget` is a number of bytes, or a size like "2G" or "80%". One that the job cannot have, or
    cannot fit in, raises ValueError and changes nothing.
    """
    request = _client.size_request(budget, "budget")
    with _client.JobLink.to_own_job() as link:
        link.set_budget(request)
