"""Makes the tables and the plot of docs/benchmarks.md. Run it with nothing else running.

Each round runs every variant of a workload once, so that all meet the same noise, and figures are
medians over the rounds. Exits with 1 if a run fails or a digest differs, and with 77 if no kernel
limit can be set.
"""

import argparse
import ctypes.util
import functools
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import geometric_mean, median, median_low

from plot import Point, draw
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
from targets import SUBPAGE_BACKENDS, TARGETS, Targets
from traffic import SLOW_DISK_RATE, Learned, learned_traffic

from ebbtide._planning.simulator import Simulator
from ebbtide._system.disk_speed import measure_disk
from ebbtide._system.spill_dir import choose_spill_dir
from ebbtide._tracing.trace_file import Trace

CANNOT_CAP = 77
PARTS = ("headline", "capped", "plenty", "tracing", "patterns", "pairs", "targets")

# For each workload, its budgets in MiB, with the highest acceptable ratio to stock.
BUDGETS: dict[str, dict[int, float | None]] = {
    "finetune": {640: 1.2, 1150: 1.0, 2300: None},
    "arrays": {240: None, 480: 1.5, 960: None},
    "learn": {320: None, 640: 1.4, 1280: None},
    "ragged": {},
}
# The headline is each workload's middle budget.
HEADLINE_BUDGETS = {name: median_low(budgets) for name, budgets in BUDGETS.items() if budgets}
SLOW_DISK = ("arrays", 480)
MAX_OVER_BELADY = 1.15
PATTERN_BUDGET = 256
# A cost of a few percent is lost in the noise of a workload's usual two to five steps.
TRACED_STEPS = 7
ALLOCATORS = {"tcmalloc": "tcmalloc_minimal", "mimalloc": "mimalloc", "jemalloc": "jemalloc"}
TUNED_JEMALLOC = (
    "oversize_threshold:1,background_thread:true,metadata_thp:auto,"
    "dirty_decay_ms:-1,muzzy_decay_ms:-1"
)

Variant = str | int


class Comparison:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments = arguments
        self.scratch = scratch
        self.spill_dir = choose_spill_dir(None, "--spill-dir")
        self.runs: dict[str, dict[Variant, list[Run]]] = {}

    def cap(self, mib: int) -> list[str]:
        return [*self.arguments.cap, str(mib)]

    def script(self, name: str) -> str:
        return str(self.arguments.workloads / f"{name}.py")

    def rounds(
        self, name: str, variants: Mapping[Variant, Callable[[], Run]]
    ) -> dict[Variant, list[Run]]:
        return alternate(name, variants, self.arguments.rounds)

    def variants(self, name: str) -> dict[Variant, Callable[[], Run]]:
        """The ways to run a workload that the chosen parts need."""
        program = [self.script(name)]
        stock = functools.partial(run, [sys.executable, *program])
        ours = functools.partial(run_ebbtide, program)
        limited = {mib: functools.partial(ours, cap=self.cap(mib)) for mib in BUDGETS[name]}
        needs: dict[Variant, Callable[[], Run]] = {}
        if "headline" in self.arguments.parts and limited:
            needs |= {"stock": stock, HEADLINE_BUDGETS[name]: limited[HEADLINE_BUDGETS[name]]}
        if "capped" in self.arguments.parts and limited:
            needs |= {"stock": stock, **limited, "ebbtide": ours}
        if "plenty" in self.arguments.parts:
            others = {each: functools.partial(stock, _preloading(each)) for each in ALLOCATORS}
            needs |= {"stock": stock, **others, "ebbtide": ours}
        return needs

    def time_workloads(self) -> None:
        for name in self.arguments.only:
            if variants := self.variants(name):
                self.runs[name] = self.rounds(name, variants)

    def step(self, name: str, variant: Variant) -> float:
        return median(each.step_seconds for each in self.runs[name][variant])

    def slowdown(self, name: str, runs: list[Run]) -> float:
        return median(each.step_seconds for each in runs) / self.step(name, "stock")

    def headline(self) -> None:
        """The main rows of `capped` alone, in a fraction of its time."""
        rows = []
        for name, mib in HEADLINE_BUDGETS.items():
            if name in self.runs:
                runs = self.runs[name][mib]
                row = self.time_row(name, f"{mib} MiB", runs, None, BUDGETS[name][mib])
                rows.append(row | {"Stock's peak": f"{self.peak_mib(name):,} MiB"})
        print_table("Under a kernel limit", rows)

    def peak_mib(self, name: str) -> int:
        return self.runs[name]["stock"][0].peak_bytes // MIB

    def capped(self) -> None:
        disk = measure_disk(self.spill_dir)
        rate = max(disk.read_bytes_per_second, disk.write_bytes_per_second)
        times, traffic, curves = [], [], {}
        for name in self.arguments.only:
            for mib, goal in BUDGETS[name].items():
                learned = learned_traffic(self.script(name), mib, self.cap(mib), self.scratch)
                floor = self.floor(name, learned, rate)
                runs = self.runs[name][mib]
                curves.setdefault(name, []).append(Point(mib, self.slowdown(name, runs), floor))
                times.append(self.time_row(name, f"{mib} MiB", runs, floor, goal))
                traffic.append(_traffic_row(name, mib, learned, goal is not None))
                if (name, mib) == SLOW_DISK:
                    slow = compile_c("slow_disk.c", self.scratch, "-shared", "-fPIC")
                    environment = {"LD_PRELOAD": str(slow)}
                    runs = [run_ebbtide([self.script(name)], cap=self.cap(mib), env=environment)]
                    floor = self.floor(name, learned, SLOW_DISK_RATE)
                    times.append(self.time_row(name, f"{mib} MiB, 250 MB/s", runs, floor, None))
        print_table(f"Under a kernel limit, on a disk of {rate / 1e9:.1f} GB/s", times)
        print_table("Disk traffic per step, once learned", traffic)
        peaks = {name: self.peak_mib(name) for name in curves}
        draw(curves, peaks, self.arguments.plot)
        print_table("Predictions from a trace with plenty of memory", [*map(self.predict, curves)])

    def predict(self, name: str) -> dict[str, str]:
        path = self.scratch / "run.trace"
        run_ebbtide([self.script(name)], flags=[f"--trace={path}"])
        simulator, errors = Simulator(Trace(path)), []
        for mib in BUDGETS[name]:
            moved = median(each.moved_bytes for each in self.runs[name][mib])
            errors.append(f"{simulator.ours(mib * MIB).total_bytes / moved - 1:+.0%} at {mib} MiB")
        return {"Workload": f"{name}.py", "Predicted traffic over measured": ", ".join(errors)}

    def tracing(self) -> None:
        rows = []
        for name in filter(BUDGETS.get, self.arguments.only):
            ours = functools.partial(run_ebbtide, [self.script(name), f"--steps={TRACED_STEPS}"])
            traced = functools.partial(ours, flags=[f"--trace={self.scratch / 'run.trace'}"])
            runs = self.rounds(name, {"untraced": ours, "traced": traced})
            before, after = ([each.step_seconds for each in series] for series in runs.values())
            rows.append(
                {
                    "Workload": f"{name}.py",
                    "Untraced, s/step": spread(before),
                    "Traced, s/step": spread(after),
                    "Ratio": f"{median(after) / median(before):.2f}x",
                }
            )
        print_table("Tracing, with plenty of memory", rows)

    def floor(self, name: str, learned: Learned, rate: float) -> float:
        return max(self.step(name, "ebbtide"), learned.belady / rate) / self.step(name, "stock")

    def time_row(
        self, name: str, budget: str, runs: list[Run], floor: float | None, goal: float | None
    ) -> dict[str, str]:
        ratio = self.slowdown(name, runs)
        return {
            "Workload": f"{name}.py",
            "Budget and limit": budget,
            "Stock, s/step": spread([each.step_seconds for each in self.runs[name]["stock"]]),
            "ebbtide, s/step": spread([each.step_seconds for each in runs]),
            "Ratio": f"{ratio:.2f}x",
            **({} if floor is None else {"Floor": f"{floor:.2f}x"}),
            "Goal": verdict(ratio, goal),
        }

    def plenty(self) -> None:
        rows, ratios = [], []
        for name, runs in self.runs.items():
            best = min(self.step(name, allocator) for allocator in ALLOCATORS)
            ratios.append(self.step(name, "ebbtide") / best)
            row = {"Workload": f"{name}.py"}
            for variant in ("stock", *ALLOCATORS, "ebbtide"):
                peak = median(each.peak_bytes for each in runs[variant]) / MIB
                row[variant] = f"{self.step(name, variant):.2f} s, {peak:,.0f} MiB"
            rows.append(row | {"Over the best": f"{ratios[-1]:.2f}x"})
        print_table("With plenty of memory: time per step, and the program's peak", rows)
        mean = geometric_mean(ratios)
        print(f"\nGeometric mean: {mean:.2f}x (goal {verdict(mean, 1.0)}).")

    def patterns(self) -> None:
        rows = []
        cap = self.cap(PATTERN_BUDGET)
        for pattern in ("mirror", "sort", "gather"):
            program = [str(HERE / "workloads" / "patterns.py"), pattern]
            mapped = [*cap, sys.executable, *program, f"--mapped={self.spill_dir}"]
            variants: dict[Variant, Callable[[], Run]] = {
                "Stock, no limit": functools.partial(run, [sys.executable, *program]),
                "ebbtide": functools.partial(run_ebbtide, program, cap=cap),
            }
            if pattern == "mirror":
                variants["Shared file mapping"] = functools.partial(run, mapped)
            row = {"Pattern": pattern, "Stock, no limit": "", "Shared file mapping": ""}
            for variant, runs in self.rounds(pattern, variants).items():
                row[str(variant)] = spread([each.seconds for each in runs], 1)
            rows.append(row)
        print_table(f"Hard patterns under {PATTERN_BUDGET} MiB: seconds for the whole run", rows)

    def pairs(self) -> None:
        program = str(compile_c("malloc_pairs.c", self.scratch))
        rows = []
        for size in (64, 64 << 10, 1 << 20, 16 << 20):
            command = [program, str(size)]
            variants: dict[Variant, Callable[[], Run]] = {
                "glibc": functools.partial(run, command),
                **{each: functools.partial(run, command, _preloading(each)) for each in ALLOCATORS},
                "ebbtide": functools.partial(run_ebbtide, ["--", *command]),
            }
            row = {"Bytes": f"{size:,}"}
            for variant, runs in self.rounds(f"{size} bytes", variants).items():
                row[str(variant)] = f"{median(each.step_seconds for each in runs):,.0f}"
            rows.append(row)
        print_table("One malloc and free, in nanoseconds", rows)

    def targets(self) -> None:
        Targets(self.arguments, self.scratch).print_table(self.arguments.rows or list(TARGETS))


def _traffic_row(name: str, mib: int, learned: Learned, has_goal: bool) -> dict[str, str]:
    ratio = learned.measured / max(learned.belady, 1)
    return {
        "Workload": f"{name}.py",
        "Budget": f"{mib} MiB",
        "ebbtide": f"{learned.measured / GIB:.2f} GiB",
        "Belady": f"{learned.belady / GIB:.2f} GiB",
        "Ratio": f"{ratio:.2f}x",
        "Goal": verdict(ratio, MAX_OVER_BELADY if has_goal else None),
    }


def _preloading(allocator: str) -> dict[str, str]:
    library = ctypes.util.find_library(ALLOCATORS[allocator])
    if library is None:
        raise RunFailed(
            f"{allocator} is not installed; on Debian: "
            "apt-get install libtcmalloc-minimal4 libmimalloc2.0 libjemalloc2"
        )
    return {"LD_PRELOAD": library, "MALLOC_CONF": TUNED_JEMALLOC}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS)
    parser.add_argument("--rows", nargs="+", choices=TARGETS, help="these rows of the targets")
    parser.add_argument(
        "--backends",
        nargs="+",
        choices=SUBPAGE_BACKENDS,
        default=SUBPAGE_BACKENDS,
        help="of subpages, for the rows gather and columns",
    )
    parser.add_argument(
        "--timeout", type=int, default=900, metavar="SECONDS", help="of a target's limited run"
    )
    parser.add_argument("--only", nargs="+", choices=BUDGETS, default=BUDGETS, help="workloads")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--workloads", type=Path, default=HERE / "workloads", metavar="DIR")
    parser.add_argument("--plot", type=Path, default=HERE.parent / "docs" / "slowdown.svg")
    parser.add_argument(
        "--cap",
        type=shlex.split,
        default=[str(HERE / "capped")],
        metavar="COMMAND",
        help="sets the limit, when called as COMMAND MIB PROGRAM...",
    )
    parser.add_argument(
        "--throttle",
        type=shlex.split,
        default=[str(HERE / "throttled")],
        metavar="COMMAND",
        help="slows the disk, when called as COMMAND MB_PER_S PROGRAM...",
    )
    arguments = parser.parse_args()
    default_parts = () if arguments.rows else PARTS[1:]
    arguments.parts = [
        *(arguments.parts or default_parts),
        *(["targets"] if arguments.rows else []),
    ]
    return arguments


def main() -> int:
    arguments = parse_arguments()
    parts = [part for part in PARTS if part in arguments.parts]
    if not any(BUDGETS[name] for name in arguments.only):
        parts = [part for part in parts if part not in ("headline", "capped", "tracing")]
    if {"headline", "capped", "patterns"} & {*parts} and subprocess.run(
        [*arguments.cap, "64", "true"]
    ).returncode:
        print("a kernel limit is needed: run as root, or pass --cap", file=sys.stderr)
        return CANNOT_CAP
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(arguments, Path(scratch))
        try:
            comparison.time_workloads()
            for part in parts:
                getattr(comparison, part)()
        except RunFailed as failure:
            print(failure, file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
