"""A running job's figures and budget: from inside, from another terminal, and from its cgroup."""

import contextlib
import itertools
import json
import os
import signal
import socket
import sys
from pathlib import Path

import pexpect
import pyte
import pytest

import ebbtide
from ebbtide._control import protocol
from ebbtide._control.client import JobLink
from ebbtide._control.discovery import job_containing
from ebbtide._launcher.budget_record import BudgetRecord
from support import (
    CAPPED,
    EBBTIDE,
    MIB,
    TIMEOUT_SECONDS,
    code,
    process_state,
    require_kernel_limit,
    run,
    run_ebbtide,
    started,
    wait_until,
)

# Holds 160 MiB, and prints the value of each line that it is sent.
OBEDIENT_JOB = """
import os, sys, zlib, ebbtide
from ebbtide._system.limits import detect_limits
blocks = [bytearray([n]) * (16 << 20) for n in range(10)]
digest = lambda: sum(map(zlib.crc32, blocks))
for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except Exception as error:
        print(repr(error), flush=True)
"""
HOSTILE_ARGUMENT = "[/red]\x1b]0;title\x07"


class RunningJob:
    def __init__(self, process):
        self.process = process
        self.pid = int(self.ask("os.getpid()"))
        self.launcher = int(self.ask("os.getppid()"))
        self.address = protocol.address_of(job_containing(self.pid))

    def ask(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()

    def figures(self):
        with JobLink(job_containing(self.pid), TIMEOUT_SECONDS) as link:
            return link.figures()

    def finish(self):
        stderr = self.process.communicate(timeout=TIMEOUT_SECONDS)[1]
        assert self.process.returncode == 0, stderr
        return stderr


@contextlib.contextmanager
def running_job(folder, *flags, wrapper=()):
    (folder / "job.py").write_text(OBEDIENT_JOB)
    command = [*wrapper, *EBBTIDE, "run", *flags, "job.py", HOSTILE_ARGUMENT]
    with started(command, cwd=folder) as process:
        yield RunningJob(process)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Its budget is 300M, and stays so."""
    with running_job(tmp_path_factory.mktemp("job"), "--budget=300M", "--spill-limit=32M") as job:
        yield job


def anonymous_bytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0]) << 10


def test_a_job_shrinks_and_grows_past_its_first_budget_with_its_data_intact(tmp_path):
    with running_job(tmp_path, "--budget=128M", "--trace=job.trace") as job:
        digest = job.ask("digest()")
        outcome = run([*EBBTIDE, "budget", str(job.pid), "1G"]).succeeded()
        assert f"job {job.launcher} from 128 MiB to 1,024 MiB" in outcome.stdout
        assert job.ask("digest()") == digest
        assert anonymous_bytes(job.pid) > 160 * MIB

        assert job.ask("ebbtide.job.set_budget(96 << 20)") == "None"
        assert anonymous_bytes(job.pid) < 96 * MIB
        assert job.ask("digest()") == digest
        assert anonymous_bytes(job.pid) < 96 * MIB
        assert job.ask("ebbtide.job.stats().budget_bytes") == str(96 * MIB)
        assert "within the budget, which was 1,024 MiB at most and 96 MiB at" in job.finish()
    report = run([*EBBTIDE, "report", "job.trace", "--disk-speed=1G", "--json"], cwd=tmp_path)
    assert json.loads(report.succeeded().stdout)["budget_bytes"] == 1024 * MIB


def test_forked_workers_give_up_memory_too():
    program = code("""
        import os, zlib, ebbtide
        shared = os.urandom(1 << 20) * 64
        digest = zlib.crc32(shared)
        ready, done = os.pipe(), os.pipe()
        if os.fork() == 0:
            own = shared[::-1]
            os.write(ready[1], b".")
            os.read(done[0], 1)
            os._exit(zlib.crc32(own[::-1]) != digest)
        os.read(ready[0], 1)
        ebbtide.job.set_budget("112M")
        print(ebbtide.job.stats().spill_written_bytes > 32 << 20, zlib.crc32(shared) == digest)
        os.write(done[1], b".")
        print(os.wait()[1])
    """)
    outcome = run_ebbtide(*program, budget="400M").succeeded()
    assert (outcome.stdout, outcome.stats["budget_held"]) == ("True True\n0\n", True)


def test_a_job_reads_its_figures_even_with_a_cleared_environment(job):
    job.ask("os.environ.clear()")
    assert 160 * MIB <= int(job.ask("ebbtide.job.stats().live_bytes")) < 200 * MIB
    assert "in a budget of 300 MiB" in job.ask("str(ebbtide.job.stats())")


@pytest.mark.parametrize(
    ("size", "error", "cause"),
    [
        ("lots", "ValueError", "is not a size"),
        (-1, "ValueError", "is not a size"),
        (512, "ValueError", "did you mean 512M?"),
        ("1000T", "ValueError", "give at most"),
        ("96M", "ValueError", "the spill directory takes 32 MiB; give more than 1"),
        (2.5, "TypeError", "a size like '4G'"),
        (None, "TypeError", "a size like '4G'"),
    ],
)
def test_a_budget_that_cannot_be_had_changes_nothing(job, size, error, cause):
    answer = job.ask(f"ebbtide.job.set_budget({size!r})")
    assert answer.startswith(error)
    assert cause in answer
    assert job.figures()["budget_bytes"] == 300 * MIB


def test_outside_a_job_the_error_says_how_to_start_one():
    with pytest.raises(ebbtide.Error, match="not in a job; start it with `ebbtide run`"):
        ebbtide.job.stats()
    outcome = run([*EBBTIDE, "budget", str(os.getpid()), "1G"])
    assert outcome.status == 2
    assert "not in a job of yours" in outcome.stderr


def test_bad_and_idle_clients_do_not_disturb_the_launcher(job):
    packets = b"\xff", b"[]", b"[" * 60_000, b'{"verb": "set_budget", "size": 1}', b'{"verb": []}'
    with contextlib.ExitStack() as cleanup:
        links = [cleanup.enter_context(protocol.new_socket()) for _ in range(len(packets) + 1)]
        for link in links:
            link.connect(job.address)
        for link, packet in zip(links, packets, strict=False):
            link.send(packet)
            answer = link.recv(1000)
            assert answer == b"" or b"refusal" in answer
        assert job.figures()["budget_bytes"] == 300 * MIB


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_gets_no_answer(job):
    with protocol.new_socket() as link:
        os.seteuid(65534)
        try:
            link.connect(job.address)
        finally:
            os.seteuid(0)
        with contextlib.suppress(ConnectionError):
            link.send(b'{"verb": "set_budget", "size": "400M"}', socket.MSG_NOSIGNAL)
            assert link.recv(1000) == b""
    assert job.figures()["budget_bytes"] == 300 * MIB


def test_a_suspended_job_is_shown_as_such_and_keeps_its_budget(job):
    os.kill(job.launcher, signal.SIGSTOP)
    try:
        wait_until(lambda: process_state(job.launcher) == "T")
        jobs = json.loads(run([*EBBTIDE, "top", "--json"]).succeeded().stdout)["jobs"]
        assert {"pid": job.launcher, "state": "suspended"} in jobs
        outcome = run([*EBBTIDE, "budget", str(job.pid), "400M"])
        assert outcome.status == 1
        assert "is suspended" in outcome.stderr
        with JobLink(job_containing(job.pid), 0.1) as link, pytest.raises(ebbtide.Error):
            link.set_budget("400M")
    finally:
        os.kill(job.launcher, signal.SIGCONT)
    assert job.figures()["budget_bytes"] == 300 * MIB


def test_top_shows_a_job_live_and_its_command_as_text(job):
    screen = pyte.Screen(140, 50)
    stream = pyte.ByteStream(screen)
    env = os.environ | {"TERM": "xterm", "COLUMNS": "", "LINES": ""}
    with pexpect.spawn(sys.executable, [*EBBTIDE[1:], "top"], dimensions=(50, 140), env=env) as top:

        def row():
            with contextlib.suppress(pexpect.TIMEOUT):
                stream.feed(top.read_nonblocking(1 << 16, timeout=0))
            rows = (line.split() for line in screen.display)
            return next((words for words in rows if words[:1] == [str(job.launcher)]), [])

        wait_until(lambda: row()[-2:] == ["job.py", r"'[/red]\x1b]0;title\x07'"])
        first = row()
        assert (first[2], screen.title) == ("300M", "")
        wait_until(lambda: row() not in ([], first))
        top.send("q")
        top.expect(pexpect.EOF, timeout=TIMEOUT_SECONDS)
        assert top.wait() == 0


def resize(job, mib):
    """Sets the limit of the cgroup that CAPPED has made for the job."""
    group = Path(job.ask("str(detect_limits().cgroup.directory)").strip("'"))
    assert group.name == f"capped.{job.process.pid}"
    names = "memory.max", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"
    files = [group / name for name in names if (group / name).exists()]
    # In version 1, the last may never be below the one before it.
    for file in reversed(files) if mib * MIB > int(files[0].read_text()) else files:
        file.write_text(str(mib * MIB))


def test_the_budget_follows_a_resized_container(tmp_path):
    require_kernel_limit()
    with running_job(tmp_path, wrapper=[CAPPED, "128"]) as job:

        def follows(limit, budget):
            resize(job, limit)
            wait_until(lambda: job.figures()["budget_bytes"] == budget * MIB)

        digest = job.ask("digest()")
        follows(400, 400)
        assert job.ask("digest()") == digest
        assert anonymous_bytes(job.pid) > 160 * MIB
        job.ask("ebbtide.job.set_budget('50%')")
        follows(240, 120)
        wait_until(lambda: job.figures()["job_bytes"] < 120 * MIB)
        job.ask("ebbtide.job.set_budget('200M')")
        follows(180, 180)
        assert job.ask("digest()") == digest
        follows(300, 200)
        stderr = job.finish()
    assert "from 128 MiB to 400 MiB, since the cgroup's memory limit is now 400 MiB" in stderr
    assert "NOT held" not in stderr


def test_a_budget_that_was_broken_stays_broken():
    raised = BudgetRecord(100)
    raised.change(200, peak_bytes=110)
    assert not raised.is_held(110)
    assert verdicts_after_lowering(150, 140, 90, 110, 110, 90) == [False, True, True, False, False]


def test_a_survey_from_before_the_job_grew_does_not_end_its_time_to_shrink():
    assert verdicts_after_lowering(10, 150, 140, 90) == [False, False, True]


def verdicts_after_lowering(*surveys):
    """The budget goes from 200 to 100 after the first survey."""
    record = BudgetRecord(200)
    record.change(100, peak_bytes=150)
    verdicts = []
    for previous, latest in itertools.pairwise(surveys):
        record.observe(latest, previous_bytes=previous)
        verdicts.append(record.is_held(150))
    return verdicts
