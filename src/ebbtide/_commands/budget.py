"""`ebbtide budget`."""

from typing import Annotated

import typer

from ebbtide._base.console import Console, UsageError
from ebbtide._base.errors import Error
from ebbtide._base.sizes import format_size
from ebbtide._commands.options import refusing_bad_usage

_TIMEOUT_SECONDS = 60


def budget(
    pid: Annotated[
        int,
        typer.Argument(metavar="PID", help="From `ebbtide top`, or any of the job's processes."),
    ],
    size: Annotated[str, typer.Argument(metavar="SIZE", help="Like 1536M, 1.5GiB or 80%.")],
) -> None:
    """Change the budget of a running job, and wait until the job is within it."""
    from ebbtide._control.discovery import job_containing, link_to

    with refusing_bad_usage():
        try:
            with link_to(job_containing(pid), _TIMEOUT_SECONDS) as link:
                former = link.figures()["budget_bytes"]
                figures = link.set_budget(size)
        except ValueError as error:
            raise UsageError(str(error)) from None
        except Error as error:
            Console().error(str(error))
            raise typer.Exit(1) from None
    print(
        f"Changed the budget of job {link.launcher} from {format_size(former)} to "
        f"{format_size(figures['budget_bytes'])}; it holds {format_size(figures['job_bytes'])}"
    )
