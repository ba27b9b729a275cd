"""A live line at the foot of the terminal while a job pages.

The program writes to the same terminal, and the launcher never sees what. So the last row is taken
out of the scrolling region, and each update leaves the cursor as it found it.
"""

import contextlib
import fcntl
import os
import termios
import time
from collections.abc import Mapping
from typing import Self

from ebbtide._base.sizes import format_size
from ebbtide._launcher.job import JobStats

_STDERR = 2
_REFRESH_SECONDS = 0.5
_CLOSING_TIMEOUT_SECONDS = 1
_DEFAULT_SIZE = os.terminal_size((80, 24))
_MIN_ROWS = 5
_LOCAL_MODES = 3  # in the result of tcgetattr

_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_WHOLE_SCREEN_SCROLLS = "\x1b[r"
# This moves down and up again in the same column, which scrolls if the cursor is on the last row.
_FREE_A_ROW = "\x1bD\x1b[A"
_ERASE_ROW, _ERASE_BELOW = "\x1b[2K", "\x1b[J"
_PLAIN, _CYAN, _YELLOW = "\x1b[m", "\x1b[36m", "\x1b[33m"


class StatusLine:
    """Does nothing unless stderr is a terminal. No call blocks on one that Ctrl-S has stopped."""

    def __init__(self, *, quiet: bool, environment: Mapping[str, str] = os.environ) -> None:
        self._terminal = None if quiet or environment.get("TERM") == "dumb" else _open_terminal()
        self._coloured = not environment.get("NO_COLOR")
        self._shown_at: os.terminal_size | None = None
        self._unsent = b""
        self._earlier: tuple[float, JobStats] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.hide()
        if self._terminal is not None:
            os.close(self._terminal)
            self._terminal = None

    def update(self, stats: JobStats) -> None:
        """Redraws the line if a refresh is due, so it may be called at any rate."""
        now = time.monotonic()
        then, earlier = self._earlier = self._earlier or (now, stats)
        if self._terminal is None or now - then < _REFRESH_SECONDS or not self._flush():
            return
        self._earlier = now, stats
        size = _size_of(self._terminal)
        if stats.spill_written_bytes and size.lines >= _MIN_ROWS and _claim(self._terminal):
            self._show(_describe(stats, earlier, now - then, size.columns - 1), stats, size)
        else:
            self._take_down()
        self._flush()

    def hide(self) -> None:
        """Gives the row back until the next update, as before the launcher is suspended."""
        self._take_down()
        deadline = time.monotonic() + _CLOSING_TIMEOUT_SECONDS
        while not self._flush() and time.monotonic() < deadline:
            time.sleep(0.01)

    def _show(self, text: str, stats: JobStats, size: os.terminal_size) -> None:
        if size != self._shown_at:
            self._take_down()
            self._queue(_FREE_A_ROW)
            self._shown_at = size
        colour = (_CYAN if stats.budget_held else _YELLOW) if self._coloured else ""
        self._queue(
            f"{_SAVE_CURSOR}\x1b[1;{size.lines - 1}r\x1b[{size.lines};1H"
            f"{_PLAIN}{_ERASE_ROW}{colour}{text}{_PLAIN}{_RESTORE_CURSOR}"
        )

    def _take_down(self) -> None:
        if self._terminal is None or self._shown_at is None:
            return
        self._queue(f"{_SAVE_CURSOR}{_WHOLE_SCREEN_SCROLLS}{_RESTORE_CURSOR}")
        if _size_of(self._terminal) == self._shown_at:
            erase = f"\x1b[{self._shown_at.lines};1H{_PLAIN}{_ERASE_ROW}"
        else:  # the resize has left the line somewhere below the cursor, if anywhere
            self._queue(_FREE_A_ROW)
            erase = f"\x1b[B\r{_PLAIN}{_ERASE_BELOW}"
        self._queue(f"{_SAVE_CURSOR}{erase}{_RESTORE_CURSOR}")
        self._shown_at = None

    def _queue(self, text: str) -> None:
        self._unsent += text.encode()

    def _flush(self) -> bool:
        """Writes what the terminal will take. Returns whether all has been sent."""
        if self._terminal is not None and self._unsent:
            try:
                self._unsent = self._unsent[os.write(self._terminal, self._unsent) :]
            except BlockingIOError:
                pass
            except OSError:  # it has hung up
                self._unsent = b""
        return not self._unsent


def _open_terminal() -> int | None:
    """Opens the terminal again, since O_NONBLOCK on stderr itself would affect the program too."""
    if not os.isatty(_STDERR):
        return None
    flags = os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY
    with contextlib.suppress(OSError):
        return os.open(f"/proc/self/fd/{_STDERR}", flags)
    with contextlib.suppress(OSError):  # after su, only this name for it may be opened
        os.tcgetpgrp(_STDERR)
        return os.open("/dev/tty", flags)
    return None


def _size_of(terminal: int) -> os.terminal_size:
    with contextlib.suppress(OSError):
        if all(size := os.get_terminal_size(terminal)):
            return size
    return _DEFAULT_SIZE


def _claim(terminal: int) -> bool:
    """Returns whether the last row may be used.

    It may not in the background, while a prompt or a pager has the screen, or while another job has
    locked the row.
    """
    with contextlib.suppress(OSError):  # it may not be the controlling terminal
        if os.tcgetpgrp(terminal) != os.getpgrp():
            return False
    try:
        fcntl.flock(terminal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return bool(termios.tcgetattr(terminal)[_LOCAL_MODES] & termios.ICANON)
    except (OSError, termios.error):
        return False


def _describe(stats: JobStats, earlier: JobStats, seconds: float, width: int) -> str:
    def rate(now: int, before: int) -> str:
        return f"{format_size(int((now - before) / seconds))}/s" if now > before else "idle"

    stalled = min((stats.stall_seconds - earlier.stall_seconds) / seconds, 1)
    parts = [
        f"ebbtide: {format_size(stats.job_bytes)} of {format_size(stats.budget_bytes)}",
        f"out {rate(stats.spill_written_bytes, earlier.spill_written_bytes)}",
        f"in {rate(stats.spill_read_bytes, earlier.spill_read_bytes)}",
        f"stalled {stalled:.0%}",
        f"unpageable {format_size(stats.unpageable_bytes)}",
    ]
    while len(text := " | ".join(parts)) > width and len(parts) > 1:
        parts.pop()
    return text[:width]
