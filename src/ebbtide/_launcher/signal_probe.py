"""Tells a signal sent to the whole process group from one sent to the launcher alone.

The program has the first kind already and must not get it twice, but the kernel delivers both
alike. So an idle `cat` sits in the group with every signal blocked: what is pending there was
sent to the group.
"""

import re
import signal
import subprocess

from ebbtide._base.procfs import PROC, read_text


class GroupSignalProbe:
    """Create it while all signals are blocked. If `cat` cannot start, it reports no signals."""

    def __init__(self) -> None:
        self._process = _start()
        self._seen: set[int] = set()

    def take_seen(self) -> set[int]:
        """Returns the signals that were sent to the group.

        Those that are still pending in the launcher are returned by the next call too.
        """
        if _pending(self._process):
            # Pending signals can be cleared only by starting a new process. The two overlap, so
            # that no signal is missed.
            former, self._process = self._process, _start()
            self._seen |= _pending(former)
            _stop(former)
        seen, self._seen = self._seen, self._seen & signal.sigpending()
        return seen

    def close(self) -> None:
        _stop(self._process)


def _start() -> subprocess.Popen[bytes] | None:
    try:
        return subprocess.Popen(
            ["cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={},
        )
    except OSError:
        return None


def _stop(process: subprocess.Popen[bytes] | None) -> None:
    if process is not None:
        process.kill()
        process.communicate()


def _pending(process: subprocess.Popen[bytes] | None) -> set[int]:
    if process is None:
        return set()
    match = re.search(r"^ShdPnd:\s*(\w+)", read_text(f"{PROC}/{process.pid}/status"), re.MULTILINE)
    mask = int(match[1], 16) if match else 0
    return {bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1}
