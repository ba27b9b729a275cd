"""Names the limit of the shell's that lies behind a refusal."""

import errno
import resource

from ebbtide._base.sizes import format_size


def largest_file() -> int | None:
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def blame_limit(number: int | None) -> str | None:
    """The cause and the remedy for this error number, if a limit can give it."""
    if number == errno.EFBIG and (limit := largest_file()) is not None:
        return (
            f"ulimit -f allows files of only {format_size(limit)}; raise it, since one file must "
            "hold all that does not fit in the budget"
        )
    if number == errno.EAGAIN:
        tasks = resource.getrlimit(resource.RLIMIT_NPROC)[0]
        own = "" if tasks == resource.RLIM_INFINITY else f"ulimit -u, which is {tasks}, or "
        return f"no more processes or threads are allowed; raise {own}the cgroup's pids.max"
    return None
