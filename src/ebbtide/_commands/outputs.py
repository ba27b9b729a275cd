"""Files that a command writes for the user."""

import contextlib
import os
from pathlib import Path

from ebbtide._base.console import UsageError


def check_output(path: Path, source: Path) -> None:
    """Call it before the work, so that a bad path wastes none and the input stays safe."""
    with contextlib.suppress(OSError):
        if path.samefile(source):
            raise UsageError(f"--output: {path} is the trace itself; give another name")
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise UsageError(f"--output: cannot write {path}; name a file in a directory that exists")


def write_output(path: Path, contents: bytes) -> None:
    """Replaces the file atomically, so that a failure leaves any earlier one as it was."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".ebbtide-draft-{os.urandom(6).hex()}")
    try:
        if path.exists() and not path.is_file():  # a pipe or a device
            path.write_bytes(contents)
        else:
            draft.write_bytes(contents)
            draft.replace(target)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise UsageError(f"--output: cannot write {path}: {error.strerror}") from None
