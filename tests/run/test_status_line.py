"""The status line, as a terminal emulator shows it."""

import contextlib
import os
import shlex
import termios

import pexpect
import pyte
import pytest

from support import EBBTIDE, TIMEOUT_SECONDS, code, read_stats, run_ebbtide, wait_until

ROWS, COLUMNS = 10, 90
# Pages, and then runs each line that it is sent.
JOB = """
import os, sys, termios, tty
blocks = [b"x" * (16 << 20) for _ in range(8)]
print("ready", end="", flush=True)
for line in open(sys.argv[1]):
    exec(line)
    sys.stdout.flush()
"""


class Terminal:
    def __init__(self, command, env):
        self.screen = pyte.HistoryScreen(COLUMNS, ROWS, history=1000)
        self._stream = pyte.ByteStream(self.screen)
        self.raw = b""
        self.process = pexpect.spawn(
            command[0], command[1:], dimensions=(ROWS, COLUMNS), env=env, timeout=TIMEOUT_SECONDS
        )

    def wait_for(self, condition):
        def reached():
            with contextlib.suppress(pexpect.TIMEOUT, pexpect.EOF):
                self._feed(self.process.read_nonblocking(1 << 16, timeout=0))
            return condition()

        wait_until(reached)

    def wait_for_line(self, shown=True):
        self.wait_for(lambda: (" of 96 MiB | out" in self.screen.display[-1]) == shown)

    def finish(self):
        self._feed(self.process.read())
        assert self.process.wait() == 0

    def text(self):
        """Every row that was ever on the screen."""
        gone = ["".join(row[x].data for x in range(COLUMNS)) for row in self.screen.history.top]
        return [row.rstrip() for row in gone + self.screen.display]

    def scrolls_whole(self):
        return self.screen.margins in (None, (0, self.screen.lines - 1))

    def _feed(self, data):
        self.raw += data
        self._stream.feed(data)


@pytest.fixture
def start(tmp_path):
    """Gives a terminal that runs the job, and the file that takes its orders."""
    os.mkfifo(orders := tmp_path / "orders")
    (tmp_path / "job.py").write_text(JOB)
    with contextlib.ExitStack() as cleanup:

        def start(*flags, shell=False, **variables):
            job = [*EBBTIDE, "run", "--budget=96M", *flags, str(tmp_path / "job.py"), str(orders)]
            env = {**os.environ, "TERM": "xterm", "NO_COLOR": "", "PS1": "$ ", **variables}
            terminal = Terminal(["sh", "-i"] if shell else job, env)
            cleanup.callback(terminal.process.close, force=True)
            if shell:
                terminal.process.sendline(shlex.join(job))
            terminal.wait_for(lambda: b"ready" in terminal.raw)
            return terminal, cleanup.enter_context(orders.open("w", buffering=1))

        yield start


def test_the_programs_output_is_whole_and_the_line_leaves_no_trace(start):
    terminal, orders = start()
    terminal.wait_for_line()
    assert terminal.screen.buffer[ROWS - 1][0].fg == "cyan"
    print(r"print(' set', *range(30), '\x1b[31mhalf', sep='\n', end='')", file=orders)
    terminal.wait_for(lambda: b"\x1b8" in terminal.raw.partition(b"half")[2])
    assert "of 96 MiB" in terminal.screen.display[-1]
    print("print(' a line')", file=orders)
    terminal.wait_for(lambda: b"a line" in terminal.raw)
    assert terminal.screen.buffer[ROWS - 3][7].fg == "red"
    orders.close()
    terminal.finish()
    rows = terminal.text()
    assert rows[:32] == ["ready set", *map(str, range(30)), "half a line"]
    assert rows[32].startswith("ebbtide: peak memory")
    assert not any("| out" in row for row in rows)
    assert terminal.scrolls_whole()


def test_no_color_is_honoured(start):
    terminal, _ = start(NO_COLOR="1")
    terminal.wait_for_line()
    assert {cell.fg for cell in terminal.screen.buffer[ROWS - 1].values()} == {"default"}


def test_the_line_follows_a_resize_and_gives_way_to_a_full_screen_program(start):
    terminal, orders = start()
    terminal.wait_for_line()
    terminal.screen.resize(ROWS + 5, COLUMNS)
    terminal.process.setwinsize(ROWS + 5, COLUMNS)
    terminal.wait_for_line()
    assert sum("| out" in row for row in terminal.screen.display) == 1
    print("tty.setraw(0)", file=orders)
    terminal.wait_for_line(shown=False)
    assert terminal.scrolls_whole()


def test_the_shell_gets_its_whole_screen_back_at_ctrl_z(start):
    terminal, _ = start(shell=True)
    terminal.wait_for_line()
    terminal.process.sendcontrol("z")
    terminal.wait_for(lambda: b"Stopped" in terminal.raw)
    assert terminal.scrolls_whole()
    assert not any("| out" in row for row in terminal.text())
    terminal.process.sendline("fg")
    terminal.wait_for_line()


def test_a_stopped_terminal_does_not_stop_the_launcher(start, tmp_path):
    stats = tmp_path / "stats.json"
    terminal, orders = start("--stats", str(stats))
    terminal.wait_for_line()
    print(f"termios.tcflow(1, {termios.TCOOFF}); import time; time.sleep(1)", file=orders)
    print("more = bytes(1 << 30)", file=orders)
    wait_until(lambda: read_stats(stats)["peak_live_bytes"] > 1 << 30)


@pytest.mark.parametrize(("flags", "term"), [(["--quiet"], "xterm"), ([], "dumb")])
def test_there_is_no_line_when_quiet_or_on_a_dumb_terminal(start, flags, term):
    terminal, orders = start(*flags, TERM=term)
    print("import time; time.sleep(1)", file=orders)
    orders.close()
    terminal.finish()
    assert b"\x1b" not in terminal.raw


def test_there_is_no_line_in_a_log():
    job = code("import time; blocks = [b'x' * (16 << 20) for _ in range(8)]; time.sleep(1)")
    outcome = run_ebbtide(*job, budget="96M").succeeded()
    assert outcome.stats["spill_written_bytes"] > 0
    assert [line[:12] for line in outcome.stderr.splitlines()] == ["ebbtide: pea", "ebbtide: spi"]
