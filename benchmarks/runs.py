"""One timed run of a workload: on some allocator, or under ebbtide."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import TextIO, TypeVar

HERE = Path(__file__).resolve().parent
MIB = 1 << 20
GIB = 1 << 30

Variant = TypeVar("Variant")


class RunFailed(Exception):
    pass


@dataclass(frozen=True)
class Run:
    steps: list[float]
    step_ends: list[int]  # microseconds of the monotonic clock, as in a trace
    seconds: float
    processor_seconds: float
    digest: str
    peak_bytes: int
    warned_after: float | None  # the seconds until the thrashing warning, if there was one
    warning: str
    stats: dict[str, float] = field(default_factory=dict)

    @property
    def step_seconds(self) -> float:
        """The median step after the first."""
        return median(self.steps[1:])

    @property
    def moved_bytes(self) -> float:
        return self.stats["spill_read_bytes"] + self.stats["spill_written_bytes"]


def run(command: Sequence[str], env: Mapping[str, str] | None = None) -> Run:
    """The program prints `step SECONDS` after each step, if it has any, and `digest TEXT`."""
    steps, ends, digest = [], [], ""
    started = time.perf_counter()
    process = subprocess.Popen(
        command,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    with ThreadPoolExecutor(1) as listener, process.stdout:
        said = listener.submit(_timed_lines, process.stderr, started)
        for line in process.stdout:
            name, _, value = line.strip().partition(" ")
            if name == "step":
                steps.append(float(value))
                ends.append(time.monotonic_ns() // 1000)
            elif name == "digest":
                digest = value
        _, status, usage = os.wait4(process.pid, 0)
        seconds, busy = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0 or not digest:
        raise RunFailed(
            f"{shlex.join(command)} exited with {process.returncode} and "
            f"{'a' if digest else 'no'} digest:\n{''.join(line for _, line in said.result())}"
        )
    warned, warning = next((each for each in said.result() if "thrashing" in each[1]), (None, ""))
    return Run(steps, ends, seconds, busy, digest, usage.ru_maxrss * 1024, warned, warning)


def _timed_lines(stream: TextIO, started: float) -> list[tuple[float, str]]:
    with stream:
        return [(time.perf_counter() - started, line) for line in stream]


def run_ebbtide(
    program: Sequence[str],
    *,
    cap: Sequence[str] = (),
    flags: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
) -> Run:
    """The budget is the cap's limit, or else the available memory."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "stats.json")
        launcher = [sys.executable, "-m", "ebbtide", "run", f"--stats={path}", *flags]
        return replace(run([*cap, *launcher, *program], env), stats=json.loads(path.read_text()))


def alternate(
    name: str, variants: Mapping[Variant, Callable[[], Run]], rounds: int
) -> dict[Variant, list[Run]]:
    """Runs each variant once a round, and checks that all give one digest."""
    runs: dict[Variant, list[Run]] = {variant: [] for variant in variants}
    order = list(variants)
    for _ in range(rounds):
        order.reverse()  # so that a drift in the machine's speed favours none
        for variant in order:
            runs[variant].append(done := variants[variant]())
            print(f"{name}, {variant}: {done.steps or round(done.seconds, 1)}", file=sys.stderr)
    if len({each.digest for series in runs.values() for each in series}) != 1:
        raise RunFailed(f"the digests of {name} differ")
    return runs


def compile_c(name: str, directory: Path, *flags: str) -> Path:
    built = directory / Path(name).stem
    subprocess.run(["cc", "-O2", *flags, HERE / name, "-o", built], check=True)
    return built


def spread(values: Sequence[float], digits: int = 2) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def verdict(value: float, goal: float | None, unit: str = "x") -> str:
    return "" if goal is None else f"{goal}{unit}, {'met' if value <= goal else 'MISSED'}"


def print_table(title: str, rows: Sequence[Mapping[str, str]]) -> None:
    headings = list(rows[0])
    print(f"\n## {title}\n")
    for cells in (headings, ["---"] + ["--:"] * (len(headings) - 1), *map(dict.values, rows)):
        print(f"| {' | '.join(cells)} |", flush=True)
