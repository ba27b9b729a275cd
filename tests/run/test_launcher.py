"""The launcher stands between a program and its caller, and neither should notice."""

import contextlib
import dataclasses
import fcntl
import os
import pty
import signal
import subprocess
import sys
import termios

import pytest

from support import (
    EBBTIDE,
    code,
    process_state,
    read_stats,
    require,
    run,
    run_ebbtide,
    started,
    wait_until,
)
from support.parity import CASES, assert_paged

LAUNCHER = (*EBBTIDE, "run", "--quiet", "--budget=256M")
AS_PID_1 = ("unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc")

WAITER = code("import os; print(os.getpid(), flush=True); input(); print('done')")

# Prints the name of each signal as it takes it, and ends at SIGTERM.
SIGNAL_LOGGER = code("""
    import os, signal
    wanted = signal.valid_signals()
    signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    print(os.getpid(), flush=True)
    while (number := signal.sigwait(wanted)) != signal.SIGTERM:
        print(signal.Signals(number).name, flush=True)
""")


@contextlib.contextmanager
def on_terminal(command):
    """Yields the process, and the terminal's keyboard."""
    keyboard_end, program_end = pty.openpty()
    with (
        open(keyboard_end, "wb", buffering=0) as keyboard,
        open(program_end, "rb") as terminal,
        started(
            command, stdin=terminal, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        ) as process,
    ):
        yield process, keyboard


def has_ended(pid):
    return process_state(pid) in (None, "Z")


@pytest.mark.parametrize("status", [0, 1, 74, 255])
def test_the_exit_status_is_the_programs(status):
    assert run_ebbtide("--", "sh", "-c", f"exit {status}").status == status


@pytest.mark.parametrize("name", ["TERM", "INT", "PIPE", "SEGV", "KILL"])
def test_the_launcher_dies_of_the_programs_signal(tmp_path, name):
    outcome = run_ebbtide("--", "sh", "-c", f"kill -{name} $$", cwd=tmp_path)
    assert outcome.status == -signal.Signals[f"SIG{name}"]
    assert ("the job had held" in outcome.stderr) == (name == "KILL")


def test_the_standard_streams_are_the_programs():
    outcome = run([*LAUNCHER, "--", "sh", "-c", "cat; echo trouble >&2"], stdin="data")
    assert (outcome.stdout, outcome.stderr) == ("data", "trouble\n")


def test_a_closed_stream_stays_closed():
    probe = "for n in 0 2; do test -e /proc/self/fd/$n || echo closed; done"
    closing = ("sh", "-c", 'exec "$@" <&- 2>&-', "sh")
    outcome = run([*closing, *EBBTIDE, "run", "--", "sh", "-c", probe]).succeeded()
    assert outcome.stdout == "closed\nclosed\n"


def test_an_inherited_pipe_ends_when_the_program_closes_it():
    reader, writer = os.pipe()
    program = code(
        f"import os; os.write({writer}, b'hi'); os.close({writer}); os.close(1); input()"
    )
    with open(reader) as pipe, started([*LAUNCHER, *program], pass_fds=[writer]) as launcher:
        os.close(writer)
        assert (pipe.read(), launcher.stdout.read()) == ("hi", "")
        assert launcher.poll() is None


def test_the_signal_mask_and_ignored_signals_are_inherited():
    def prepare():
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)

    show = code("""
        from signal import *
        print(pthread_sigmask(SIG_BLOCK, []), [n for n in Signals if getsignal(n) == SIG_IGN])
    """)
    stock = run([sys.executable, *show], preexec_fn=prepare).succeeded()
    assert run([*LAUNCHER, *show], preexec_fn=prepare).succeeded().stdout == stock.stdout


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to_launcher", "to_group"])
def test_a_signal_reaches_the_program_once(send):
    with started([*LAUNCHER, *SIGNAL_LOGGER]) as launcher:
        launcher.stdout.readline()
        for name in ("SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGALRM"):
            send(launcher.pid, signal.Signals[name])
            assert launcher.stdout.readline() == f"{name}\n"
        launcher.terminate()
        assert (launcher.stdout.read(), launcher.wait()) == ("", 0)


def test_ctrl_c_reaches_the_program_once():
    with on_terminal([*LAUNCHER, *SIGNAL_LOGGER]) as (launcher, keyboard):
        launcher.stdout.readline()
        for _ in range(5):
            keyboard.write(b"\x03")
            assert launcher.stdout.readline() == "SIGINT\n"
        launcher.terminate()
        assert (launcher.stdout.read(), launcher.wait()) == ("", 0)


def test_a_hangup_reaches_the_program():
    program = code("import time; print(flush=True); time.sleep(600)")
    with on_terminal([*LAUNCHER, *program]) as (launcher, keyboard):
        launcher.stdout.readline()
        keyboard.close()
        assert launcher.wait() == -signal.SIGHUP


def test_ctrl_z_suspends_the_job_and_fg_resumes_it():
    shell = code("""
        import os, signal, subprocess, sys

        def take_terminal():
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)
            os.tcsetpgrp(0, os.getpid())

        job = subprocess.Popen(sys.argv[1:], process_group=0, preexec_fn=take_terminal)
        print(os.WSTOPSIG(os.waitpid(job.pid, os.WUNTRACED)[1]), flush=True)
        os.killpg(job.pid, signal.SIGCONT)
        sys.exit(job.wait())
    """)
    with on_terminal([sys.executable, *shell, *LAUNCHER, *WAITER]) as (process, keyboard):
        process.stdout.readline()
        keyboard.write(b"\x1a")
        assert int(process.stdout.readline()) == signal.SIGTSTP
        keyboard.write(b"\n")
        assert (process.stdout.read(), process.wait()) == ("done\n", 0)


def test_stopping_only_the_program_does_not_strand_the_launcher():
    with started([*LAUNCHER, *WAITER]) as launcher:
        program = int(launcher.stdout.readline())
        os.kill(program, signal.SIGSTOP)
        wait_until(lambda: process_state(program) == "T")
        os.kill(program, signal.SIGCONT)
        assert (launcher.communicate("\n")[0], launcher.returncode) == ("done\n", 0)


def test_the_program_dies_with_a_killed_launcher():
    with started([*LAUNCHER, *SIGNAL_LOGGER]) as launcher:
        program = int(launcher.stdout.readline())
        launcher.kill()
        assert launcher.stdout.read() == ""
        wait_until(lambda: has_ended(program))


def test_an_unread_stderr_does_not_change_the_exit_status():
    with started([*EBBTIDE, "run", *WAITER], stdout=subprocess.DEVNULL) as launcher:
        launcher.stderr.close()
        print(file=launcher.stdin, flush=True)
        assert launcher.wait() == 0


@pytest.mark.parametrize("prefix", [(), AS_PID_1], ids=["subreaper", "pid_1"])
def test_orphans_are_adopted_and_reaped(prefix):
    require(*prefix, "true")
    program = code("""
        import os, pathlib, signal, subprocess, time
        orphan = int(subprocess.check_output("sleep 600 >&- & echo $!", shell=True))
        stat = pathlib.Path(f"/proc/{orphan}/stat")
        print(int(stat.read_text().split()[3]) == os.getppid())
        os.kill(orphan, signal.SIGKILL)
        while stat.exists():
            time.sleep(0.01)
    """)
    assert run([*prefix, *LAUNCHER, *program]).succeeded().stdout == "True\n"


def test_as_pid_1_a_signal_is_forwarded_and_becomes_an_exit_status():
    require(*AS_PID_1, "true")
    program = code("""
        import os, time
        os.system("kill -TERM 1")
        time.sleep(600)
    """)
    assert run([*AS_PID_1, *LAUNCHER, *program]).status == 128 + signal.SIGTERM


def test_as_pid_1_a_tree_of_processes_pages(tmp_path):
    require(*AS_PID_1, "true")
    stats = tmp_path / "stats.json"
    program = (CASES / "workers_multiprocessing.py", "forkserver")
    outcome = run([*AS_PID_1, *LAUNCHER, "--stats", stats, *program], cap_mib=256).succeeded()
    assert_paged(dataclasses.replace(outcome, stats=read_stats(stats)))


def test_a_stopped_worker_ends_the_whole_job():
    # Lazy zeros pass the check at allocation, so the limit is met in a fault, which cannot raise.
    worker = "import numpy as np; np.zeros(1 << 30, np.uint8)[:] = 1"
    script = 'sleep 600 & echo $!; "$0" -c "$1"; wait'
    outcome = run_ebbtide(
        "--", "sh", "-c", script, sys.executable, worker, flags=["--spill-limit=16M"]
    )
    assert outcome.status == outcome.stats["exit_status"] == 74
    assert outcome.stats["spill_dir"] in outcome.stderr
    assert has_ended(int(outcome.stdout))
