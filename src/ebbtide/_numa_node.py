"""Checks the node behind --numa."""

from ebbtide._console import UsageError


def choose_numa_node(request: int | None, option: str) -> int | None:
    """The node to bind the job's pages to, if any."""
    if request is None:
        return None
    from ebbtide import Error, numa

    try:
        node = numa.check_node(request)
    except Error as error:
        raise UsageError(f"{option}: {error}; choose a node that works, or none") from None
    return None if node < 0 else node
