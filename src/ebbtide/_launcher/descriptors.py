"""Hands the launcher's inherited file descriptors to the program as it found them."""

import contextlib
import os
from collections.abc import Iterable

_STDIN, _STDOUT, _STDERR = range(3)


def reserve_standard_descriptors() -> None:
    """Keeps our own files from taking the number of a closed stdin, stdout or stderr.

    The placeholders close on exec, so the program still finds the descriptor closed.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        pass
    os.close(descriptor)


def inheritable_descriptors() -> list[int]:
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own descriptor is closed by now
            if os.get_inheritable(descriptor):
                found.append(descriptor)
    return found


def release_descriptors(descriptors: Iterable[int]) -> None:
    """Closes our copies, except stderr, so that a pipe ends when the program closes it."""
    with open(os.devnull, "r+b") as null:
        for descriptor in descriptors:
            if descriptor in (_STDIN, _STDOUT):
                os.dup2(null.fileno(), descriptor)
            elif descriptor != _STDERR:
                os.close(descriptor)
