"""`ebbtide top`."""

import json

from ebbtide._commands.options import AsJson

_FORMAT_VERSION = 1


def top(as_json: AsJson = False) -> None:
    """Show your running jobs, live. Press q to leave."""
    from ebbtide._top.readings import read_jobs

    if as_json:
        jobs = [{"pid": job.pid, "state": job.state, **job.figures} for job in read_jobs()]
        print(json.dumps({"format_version": _FORMAT_VERSION, "jobs": jobs}, indent=2))
    else:
        from ebbtide._top.screen import show_jobs

        show_jobs()
