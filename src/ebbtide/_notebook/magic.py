"""The `%ebbtide` magic."""

from typing import Any

from IPython.core.error import UsageError

from ebbtide._base.errors import Error
from ebbtide._control.client import JobLink
from ebbtide._control.figures import stats_from


def load_ipython_extension(shell: Any) -> None:
    shell.register_magic_function(_ebbtide, "line", "ebbtide")


def _ebbtide(line: str) -> None:
    """Shows or changes the memory of this kernel and the processes that it has started.

    %ebbtide              show the figures
    %ebbtide budget SIZE  change the budget to a size like 4G or 80%, until the kernel restarts
    """
    words = line.partition("#")[0].split()
    if words and (words[0] != "budget" or len(words) == 1):
        raise UsageError("write %ebbtide for the figures, or %ebbtide budget SIZE to change it")
    try:
        with JobLink.to_own_job() as link:
            size = " ".join(words[1:]).strip("'\"")
            figures = link.set_budget(size) if words else link.figures()
    except (Error, ValueError) as error:
        raise UsageError(str(error)) from None
    print(stats_from(figures))
