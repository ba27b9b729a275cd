"""The table of speed targets: whole jobs, slow disks, scattered reads and the plain path."""

import argparse
import functools
import importlib.util
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from statistics import median

from runs import (
    GIB,
    HERE,
    MIB,
    Run,
    RunFailed,
    alternate,
    compile_c,
    print_table,
    run,
    run_ebbtide,
    spread,
    verdict,
)
from traffic import SLOW_DISK_RATE, learned_traffic

from ebbtide._system.spill_dir import choose_spill_dir

SUBPAGE_BACKENDS = ("userfaultfd", "guards", "mappings")
PAIR_SIZES = (16, 64, 256, 1 << 10, 4 << 10, 16 << 10, 64 << 10)
LARGER_SCALE = 10

Line = dict[str, str]


class Goal(Enum):
    """What a target bounds. Each value names the method of `Targets` that measures it."""

    STEP = "step_over_stock"
    RUN = "run_over_stock"
    TRAFFIC = "traffic"
    FLOOR = "step_over_floor"
    MAPPING = "step_over_mapping"
    GLIBC = "pairs_over_glibc"
    UNCOMPRESSED = "step_over_uncompressed"
    GROWTH = "growth_over_data"


@dataclass(frozen=True)
class Target:
    program: str  # under benchmarks/, with its arguments
    mib: int | None  # the budget, and the kernel's limit
    goal: Goal
    highest: float
    packages: str = "numpy"
    megabytes_per_second: int | None = None  # of a throttled disk

    @property
    def command(self) -> list[str]:
        script, *arguments = self.program.split()
        return [str(HERE / script), *arguments]


TARGETS = {
    "finetune": Target("workloads/finetune.py", 640, Goal.STEP, 1.1, "torch transformers"),
    "learn": Target("workloads/learn.py", 640, Goal.STEP, 1.3, "sklearn"),
    "mirror": Target("jobs/access_mirror_product.py", 256, Goal.RUN, 5),
    "threads": Target("jobs/threads_many.py", 256, Goal.TRAFFIC, 6),
    "faiss": Target("jobs/faiss_ivf_search.py", 468, Goal.RUN, 2, "faiss"),
    "duckdb": Target("jobs/duckdb_to_frame.py", 637, Goal.RUN, 2, "duckdb pandas"),
    "embed": Target("jobs/sentence_embed.py", 426, Goal.RUN, 1.5, "sentence_transformers"),
    "lu": Target("jobs/scipy_sparse_lu.py", 361, Goal.RUN, 1.6, "scipy"),
    "lu-slow": Target("jobs/scipy_sparse_lu.py", 361, Goal.RUN, 4, "scipy", 250),
    "pandas-slow": Target(
        "jobs/pandas_merge_strings.py", 596, Goal.RUN, 1.3, "pandas pyarrow", 125
    ),
    "arrays-slow": Target("workloads/arrays.py", 480, Goal.FLOOR, 1.05),
    "gather": Target("workloads/scattered.py gather", 256, Goal.MAPPING, 1),
    "columns": Target("workloads/scattered.py columns", 256, Goal.MAPPING, 1),
    "malloc": Target("malloc_pairs.c", None, Goal.GLIBC, 1, packages=""),
    "arrays-codecs": Target("workloads/arrays.py", 480, Goal.UNCOMPRESSED, 1.05),
    "learn-codecs": Target("workloads/learn.py", 640, Goal.UNCOMPRESSED, 1.05, "sklearn"),
    "mirror-growth": Target("workloads/patterns.py mirror", 256, Goal.GROWTH, 1),
    "sort-growth": Target("workloads/patterns.py sort", 256, Goal.GROWTH, 1),
    "gather-growth": Target("workloads/patterns.py gather", 256, Goal.GROWTH, 1),
    "finetune-small": Target("workloads/finetune.py", 384, Goal.STEP, 1.6, "torch transformers"),
    "polars": Target("jobs/polars_window_sort.py", 700, Goal.RUN, 2, "polars"),
    "datasets": Target("jobs/datasets_map_parquet.py", 620, Goal.RUN, 2, "datasets"),
    "forest": Target("jobs/sklearn_forest_search.py", 388, Goal.RUN, 2, "sklearn"),
    "pandas-objects": Target("jobs/pandas_merge_strings.py object", 353, Goal.RUN, 2, "pandas"),
    "graph": Target("jobs/objects_json_graph.py", 719, Goal.RUN, 2, "networkx"),
    "graph-small": Target("jobs/objects_json_graph.py", 359, Goal.RUN, 4, "networkx"),
    "objects": Target("workloads/objects.py", None, Goal.STEP, 1.02, packages=""),
}


class Targets:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments = arguments
        self.scratch = scratch

    def print_table(self, names: Sequence[str]) -> None:
        """A row that fails says so, and the others still run. Then this raises RunFailed."""
        lines, failures = [], []
        for name in names:
            target = TARGETS[name]
            if reason := self.reason_to_skip(target):
                lines.append(_line(name, target) | {"Goal": f"skipped: {reason}"})
                continue
            try:
                for line in getattr(self, target.goal.value)(name, target):
                    lines.append(line)
                    print(*filter(None, line.values()), sep=" | ", file=sys.stderr)
            except RunFailed as failure:
                lines.append(_line(name, target) | {"Goal": "FAILED"})
                failures.append(str(failure))
        print_table("Targets", lines)
        if failures:
            raise RunFailed("\n".join(failures))

    def reason_to_skip(self, target: Target) -> str | None:
        if missing := [
            each for each in target.packages.split() if not importlib.util.find_spec(each)
        ]:
            return f"cannot import {' or '.join(missing)}"
        probe = subprocess.run([*self.limits(target), "true"], capture_output=True, text=True)
        if probe.returncode != 0:
            return " ".join(probe.stderr.split()) or "its limits cannot be set"
        return None

    def limits(self, target: Target) -> list[str]:
        """The words that put a command on the target's disk, and under its memory limit."""
        rate = target.megabytes_per_second
        return [
            *([] if rate is None else [*self.arguments.throttle, str(rate)]),
            *([] if target.mib is None else [*self.arguments.cap, str(target.mib)]),
            *("timeout", "--kill-after=5", str(self.arguments.timeout)),
        ]

    def limited(self, target: Target, *flags: str, **env: str) -> Run:
        if target.megabytes_per_second:
            flags += ("--spill-dir=/var/tmp",)  # the throttled disk
        return run_ebbtide(target.command, cap=self.limits(target), flags=flags, env=env)

    def with_stock(self, name: str, target: Target) -> tuple[list[Run], list[Run]]:
        variants = {
            "stock": functools.partial(run, [sys.executable, *target.command]),
            "ebbtide": functools.partial(self.limited, target),
        }
        runs = alternate(name, variants, self.arguments.rounds)
        return runs["stock"], runs["ebbtide"]

    def step_over_stock(self, name: str, target: Target) -> Iterator[Line]:
        stock, ours = self.with_stock(name, target)
        times = _compare(target, "stock", _steps(stock), _steps(ours), "s a step")
        yield _line(name, target, ours) | times

    def run_over_stock(self, name: str, target: Target) -> Iterator[Line]:
        stock, ours = self.with_stock(name, target)
        times = _compare(target, "stock", _seconds(stock), _seconds(ours), "s")
        yield _line(name, target, ours) | times

    def traffic(self, name: str, target: Target) -> Iterator[Line]:
        stock, ours = self.with_stock(name, target)
        times = _compare(target, "stock", _seconds(stock), _seconds(ours), "s")
        goal = verdict(median(each.moved_bytes for each in ours) / GIB, target.highest, " GiB")
        yield _line(name, target, ours) | times | {"Goal": goal}

    def step_over_uncompressed(self, name: str, target: Target) -> Iterator[Line]:
        variants = {
            "off": functools.partial(self.limited, target, "--no-compress"),
            "on": functools.partial(self.limited, target),
        }
        runs = alternate(name, variants, self.arguments.rounds)
        times = _compare(
            target, "--no-compress", _steps(runs["off"]), _steps(runs["on"]), "s a step"
        )
        yield _line(name, target, runs["on"]) | times

    def growth_over_data(self, name: str, target: Target) -> Iterator[Line]:
        """One run each. The budget grows with the data, and the larger costs are scaled back."""
        larger = replace(
            target,
            program=f"{target.program} --scale={LARGER_SCALE}",
            mib=LARGER_SCALE * target.mib,
        )
        small, large = self.limited(target), self.limited(larger)
        costs = {
            "s of processor": lambda each: each.processor_seconds,
            "MiB unpageable": lambda each: each.stats["peak_unpageable_bytes"] / MIB,
        }
        for unit, cost in costs.items():
            growth = _compare(target, "small", [cost(small)], [cost(large) / LARGER_SCALE], unit)
            yield _line(name, larger, [large]) | growth

    def step_over_floor(self, name: str, target: Target) -> Iterator[Line]:
        """The floor is the longer of a step with plenty of memory, and of Belady's traffic."""
        slow_disk = compile_c("slow_disk.c", self.scratch, "-shared", "-fPIC")
        variants = {
            "plenty": functools.partial(run_ebbtide, target.command),
            "ebbtide": functools.partial(self.limited, target, LD_PRELOAD=str(slow_disk)),
        }
        runs = alternate(name, variants, self.arguments.rounds)
        learned = learned_traffic(*target.command, target.mib, self.limits(target), self.scratch)
        floors = [max(step, learned.belady / SLOW_DISK_RATE) for step in _steps(runs["plenty"])]
        times = _compare(target, "floor", floors, _steps(runs["ebbtide"]), "s a step")
        disk = {"Disk": f"{SLOW_DISK_RATE / 1e6:.0f} MB/s"}
        yield _line(name, target, runs["ebbtide"]) | times | disk

    def step_over_mapping(self, name: str, target: Target) -> Iterator[Line]:
        mapped = [*target.command, f"--mapped={choose_spill_dir(None, '--spill-dir')}"]
        variants = {
            "file mapping": functools.partial(run, [*self.limits(target), sys.executable, *mapped]),
            **{
                backend: functools.partial(self.limited, target, _EBBTIDE_SUBPAGES=backend)
                for backend in self.arguments.backends
            },
        }
        runs = alternate(name, variants, self.arguments.rounds)
        mapping = _steps(runs.pop("file mapping"))
        for backend, ours in runs.items():
            times = _compare(target, "file mapping", mapping, _steps(ours), "s a step")
            yield _line(f"{name}, {backend}", target, ours) | times

    def pairs_over_glibc(self, name: str, target: Target) -> Iterator[Line]:
        program = str(compile_c(target.program, self.scratch))
        for size in PAIR_SIZES:
            variants = {
                "glibc": functools.partial(run, [program, str(size)]),
                "ebbtide": functools.partial(run_ebbtide, ["--", program, str(size)]),
            }
            row = f"{name}, {size:,} bytes"
            runs = alternate(row, variants, self.arguments.rounds)
            times = _compare(target, "glibc", _steps(runs["glibc"]), _steps(runs["ebbtide"]), "ns")
            yield _line(row, target) | times


def _steps(runs: Sequence[Run]) -> list[float]:
    return [each.step_seconds for each in runs]


def _seconds(runs: Sequence[Run]) -> list[float]:
    return [each.seconds for each in runs]


def _line(name: str, target: Target, ours: Sequence[Run] = ()) -> Line:
    """Every column, of which those that `_compare` fills are blank."""
    rate = target.megabytes_per_second
    return {
        "Row": name,
        "Budget, MiB": str(target.mib or "plenty"),
        "Disk": "" if target.mib is None else "fast" if rate is None else f"{rate} MB/s",
        **dict.fromkeys(("Baseline", "ebbtide", "Ratio"), ""),
        "GiB moved": f"{median(each.moved_bytes for each in ours) / GIB:.1f}" if ours else "",
        "Warned": _warnings(ours) if ours else "",
        "Goal": "",
    }


def _warnings(runs: Sequence[Run]) -> str:
    times = [each.warned_after for each in runs if each.warned_after is not None]
    return f"{len(times)} of {len(runs)}" + (f", by {max(times):.0f} s" if times else "")


def _compare(
    target: Target, baseline: str, theirs: Sequence[float], ours: Sequence[float], unit: str
) -> Line:
    """The ratio is the median of each round's own, so that a drift between rounds cancels."""
    ratio = median(mine / other for mine, other in zip(ours, theirs, strict=True))
    return {
        "Baseline": f"{baseline}: {spread(theirs)} {unit}",
        "ebbtide": f"{spread(ours)} {unit}",
        "Ratio": f"{ratio:.2f}x",
        "Goal": verdict(ratio, target.highest),
    }
