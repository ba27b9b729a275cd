"""Writes ebbtide's own lines to stderr, as plain text so that logs can be searched."""

import contextlib
import os
import sys
from dataclasses import dataclass

from ebbtide._core import STOPPED_PREFIX

EXIT_USAGE = 2


class UsageError(Exception):
    """The command cannot do as asked. The message names the cause and the remedy."""


@dataclass(frozen=True)
class Console:
    quiet: bool = False

    def notice(self, message: str) -> None:
        if not self.quiet:
            _write("ebbtide: ", message)

    def warning(self, message: str) -> None:
        _write("ebbtide: warning: ", message)

    def error(self, message: str) -> None:
        _write("ebbtide: error: ", message)

    def stopped(self, reason: str) -> None:
        _write(STOPPED_PREFIX, reason)


def printable(text: str) -> str:
    """Escapes what a terminal would obey or hide, such as a control code or an invalid byte."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _write(prefix: str, message: str) -> None:
    # The write is unbuffered and ignores errors: a closed stderr must not change the exit status.
    if sys.stderr is not None:
        line = f"{prefix}{printable(message)}\n"
        with contextlib.suppress(OSError):
            os.write(sys.stderr.fileno(), line.encode(sys.stderr.encoding, "backslashreplace"))
