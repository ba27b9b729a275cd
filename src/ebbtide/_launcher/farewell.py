"""Hands the reason for a job's death to a command that can show it, as a notebook needs."""

import contextlib
import json
import subprocess
from collections.abc import Sequence

from ebbtide._launcher.preload import inherited_environment

_TIMEOUT_SECONDS = 30


def say_farewell(command: Sequence[str], lines: Sequence[str], note: object) -> None:
    """The lines are on stderr already, so a failure here is not worth another."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(
            command,
            input=json.dumps({"lines": lines, "note": note}).encode(),
            stderr=subprocess.DEVNULL,
            env=inherited_environment(),
            timeout=_TIMEOUT_SECONDS,
        )
