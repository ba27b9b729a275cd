"""The words of a kernel's command line."""

from collections.abc import Sequence
from itertools import pairwise

KERNEL_MODULE = "ebbtide._notebook.kernel"
FAREWELL_FLAG = "--farewell"


def farewell_command(command: Sequence[str]) -> list[str] | None:
    """If `command` starts a kernel, returns the one that tells its notebook why it has died."""
    return [*command, FAREWELL_FLAG] if ("-m", KERNEL_MODULE) in pairwise(command) else None
