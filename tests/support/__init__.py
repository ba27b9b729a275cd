"""Runs real programs, on stock Python or under `ebbtide run`."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).resolve().parents[2]
CAPPED = ROOT / "benchmarks" / "capped"
EBBTIDE = (sys.executable, "-m", "ebbtide")
MIB = 1 << 20
GIB = 1 << 30

# This only guards against hangs: no test asserts a speed.
TIMEOUT_SECONDS = 120

Word = str | Path

# The environment of a job that behaves as on a machine where system calls cannot be trapped.
WITHOUT_TRAPS = {"_EBBTIDE_PAGE_ALL": "off"}

# Holds 512 MiB, and prints a digest of it.
PAGING_JOB = """
import hashlib
import numpy as np

arrays = [np.arange(start, start + (4 << 20), dtype=np.int64) for start in range(16)]
digest = hashlib.sha256()
for array in arrays:
    digest.update(array.data)
print(digest.hexdigest())
"""


@dataclass(frozen=True)
class Outcome:
    status: int  # minus the signal, if one ended it; 128 + the signal under a cap
    stdout: str
    stderr: str
    stats: dict[str, Any] = field(default_factory=dict)

    def succeeded(self) -> "Outcome":
        assert self.status == 0, f"exit status {self.status}\n{self.stdout}\n{self.stderr}"
        return self


def code(source: str) -> list[str]:
    """The arguments that run `source`, which may be indented."""
    return ["-c", textwrap.dedent(source)]


@contextlib.contextmanager
def started(
    command: Sequence[Word], *, env: Mapping[str, str] | None = None, **options: Any
) -> Iterator[subprocess.Popen[str]]:
    """Starts `command` in a session of its own, and ends what is left of it afterwards.

    `env` is added to the environment. `options` go to Popen; the streams are pipes by default.
    """
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        command,
        env={**os.environ, **(env or {})},
        text=True,
        errors="surrogateescape",
        start_new_session=True,
        **streams | options,
    ) as process:
        try:
            yield process
        finally:
            _end_group(process)


def run(
    command: Sequence[Word],
    *,
    cap_mib: int | None = None,
    stdin: str = "",
    timeout: float = TIMEOUT_SECONDS,
    **options: Any,
) -> Outcome:
    """Runs any command. With `cap_mib` it is under a kernel limit, or the test is skipped."""
    if cap_mib is not None:
        require_kernel_limit()
        command = [CAPPED, str(cap_mib), *command]
    with started(command, **options) as process:
        stdout, stderr = process.communicate(stdin, timeout)
        return Outcome(process.returncode, stdout, stderr)


def run_stock(*program: Word, **options: Any) -> Outcome:
    """Runs `python PROGRAM`. `options` are those of `run`."""
    return run([sys.executable, *program], **options)


def run_ebbtide(
    *program: Word, budget: str | None = "256M", flags: Sequence[Word] = (), **options: Any
) -> Outcome:
    """Runs `ebbtide run FLAGS PROGRAM` and reads its stats. `options` are those of `run`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "stats.json")
        budget_flags = [] if budget is None else ["--budget", budget]
        outcome = run(
            [*EBBTIDE, "run", *budget_flags, "--stats", path, *flags, *program], **options
        )
        return Outcome(outcome.status, outcome.stdout, outcome.stderr, read_stats(path))


def read_stats(path: Path) -> dict[str, Any]:
    """Empty if the file has not been written."""
    return json.loads(path.read_text()) if path.exists() else {}


def require(*probe: Word) -> None:
    """Skips the test, with the reason, unless the command `probe` succeeds on this machine."""
    if reason := _why_it_fails(probe):
        pytest.skip(reason)


def require_kernel_limit() -> None:
    """Skips the test where no memory limit can be set, and fails it if the cap script is at fault.

    Otherwise a broken script would leave the budget untested, with every run green.
    """
    if reason := _why_it_fails((CAPPED, "64", "true")):
        if group := writable_memory_cgroup():
            pytest.fail(f"a kernel limit can be set in {group}, but {CAPPED} failed: {reason}")
        pytest.skip(reason)


def writable_memory_cgroup(
    membership: Path = Path("/proc/self/cgroup"), mounts: Path = Path("/sys/fs/cgroup")
) -> Path | None:
    """Our cgroup, if we may give it a child with a memory limit. It shares no code with CAPPED."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        mount = mounts / controllers
        # A container may have its own group mounted in place of the root.
        group = own if (own := mount / path.lstrip("/")).is_dir() else mount
        delegated = group / "cgroup.subtree_control"
        offered = delegated.read_text().split() if delegated.exists() else controllers.split(",")
        if "memory" in offered and os.access(group, os.W_OK):
            return group
    return None


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def process_state(pid: int) -> str | None:
    """The kernel's letter for it, such as T for stopped and Z for a zombie; None if it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return None


@functools.cache
def _why_it_fails(probe: tuple[Word, ...]) -> str | None:
    try:
        outcome = run(probe)
    except OSError as error:
        return str(error)
    return None if outcome.status == 0 else outcome.stderr.strip() or f"{probe[0]} failed"


def _end_group(leader: subprocess.Popen[str]) -> None:
    if leader.poll() is None:
        # SIGTERM comes first, so that the cap script can remove its cgroup.
        os.killpg(leader.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            leader.wait(5)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)
