"""Keeps the table current on a terminal, or prints it once anywhere else."""

import contextlib
import os
import select
import signal
import sys
import termios
import tty
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text

from ebbtide._control.protocol import Packet
from ebbtide._top.readings import read_jobs
from ebbtide._top.table import tabulate

_STDIN = 0
_REFRESH_SECONDS = 1
_HINT = "q: leave    ebbtide budget PID SIZE: change a job's budget"
_LOCAL_MODES = 3  # in the result of tcgetattr
_LEAVING_KEYS = set(b"qQ\x03\x04\x1a\x1c")  # with Ctrl-C, Ctrl-D, Ctrl-Z and Ctrl-\


def show_jobs() -> None:
    console = Console()
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        print(*tabulate(read_jobs(), {}, sys.maxsize), sep="\n")
        return
    # The terminal must be restored however the command is ended.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        _reading_keys() as keyboards,
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        earlier: dict[int, Packet] = {}
        while True:
            jobs = read_jobs()
            lines = [*tabulate(jobs, earlier, console.width), Text(), Text(_HINT, "dim")]
            for line in lines:
                line.truncate(console.width, overflow="crop")
            live.update(Text("\n").join(lines), refresh=True)
            earlier = {job.pid: job.figures for job in jobs}
            if _wait_for_leaving_key(keyboards):
                return


@contextlib.contextmanager
def _reading_keys() -> Iterator[list[int]]:
    """Yields the descriptors to read keys from, if there are any."""
    if not os.isatty(_STDIN):
        yield []
        return
    former = termios.tcgetattr(_STDIN)
    try:
        tty.setcbreak(_STDIN)
        modes = termios.tcgetattr(_STDIN)
        modes[_LOCAL_MODES] &= ~termios.ISIG
        termios.tcsetattr(_STDIN, termios.TCSANOW, modes)
        yield [_STDIN]
    finally:
        with contextlib.suppress(termios.error):  # it has hung up
            termios.tcsetattr(_STDIN, termios.TCSANOW, former)


def _wait_for_leaving_key(keyboards: list[int]) -> bool:
    if not select.select(keyboards, [], [], _REFRESH_SECONDS)[0]:
        return False
    keys = os.read(_STDIN, 256)
    return not keys or not _LEAVING_KEYS.isdisjoint(keys)
