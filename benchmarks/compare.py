"""Times stock Python with no limit against ebbtide under a kernel limit equal to its budget.

Runs alternate, so that both sides meet the same noise. A run's figure is its median step after
the first. Exits with 1 if a run fails or a digest differs, and with 77 if no limit can be set.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
CANNOT_CAP = 77
MIB = 1 << 20
GIB = 1 << 30


@dataclass(frozen=True)
class Workload:
    budget_mib: int
    goal: float | None  # the highest acceptable ratio to stock


WORKLOADS = {
    "finetune": Workload(1150, 1.25),
    "arrays": Workload(480, 2.2),
    "learn": Workload(640, 2.0),
    "ragged": Workload(1024, None),
}


class RunFailed(Exception):
    pass


@dataclass(frozen=True)
class Run:
    step_seconds: float
    digest: str


@dataclass(frozen=True)
class Pair:
    stock: Run
    paged: Run
    stats: dict[str, float]


def run(command: list[str]) -> Run:
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if result.returncode != 0:
        raise RunFailed(f"{shlex.join(command)} exited with {result.returncode}:\n{result.stderr}")
    lines = [line.partition(" ") for line in result.stdout.splitlines()]
    steps = [float(value) for name, _, value in lines if name == "step"]
    digests = [value for name, _, value in lines if name == "digest"]
    if len(steps) < 2 or len(digests) != 1:
        raise RunFailed(
            f"{shlex.join(command)} must print two or more 'step SECONDS' lines and one "
            f"'digest TEXT', but printed:\n{result.stdout}"
        )
    return Run(median(steps[1:]), digests[0])


def run_pair(script: Path, budget_mib: int, cap: list[str]) -> Pair:
    stock = run([sys.executable, str(script)])
    with tempfile.TemporaryDirectory() as directory:
        stats = Path(directory, "stats.json")
        launcher = [sys.executable, "-m", "ebbtide", "run", f"--budget={budget_mib}M"]
        paged = run([*cap, str(budget_mib), *launcher, f"--stats={stats}", str(script)])
        return Pair(stock, paged, json.loads(stats.read_text()))


def median_and_range(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def digests_match(pairs: list[Pair]) -> bool:
    return len({side.digest for pair in pairs for side in (pair.stock, pair.paged)}) == 1


def table_row(name: str, budget_mib: int, pairs: list[Pair]) -> dict[str, str]:
    stock = [pair.stock.step_seconds for pair in pairs]
    paged = [pair.paged.step_seconds for pair in pairs]
    ratios = [ours / theirs for ours, theirs in zip(paged, stock, strict=True)]
    ratio = median(paged) / median(stock)
    goal = WORKLOADS[name].goal if budget_mib == WORKLOADS[name].budget_mib else None

    def typical(field: str) -> float:
        return median(pair.stats[field] for pair in pairs)

    return {
        "Workload": f"{name}.py",
        "Budget and cap": f"{budget_mib} MiB",
        "Stock, s/step": median_and_range(stock),
        "ebbtide, s/step": median_and_range(paged),
        "Ratio": f"{ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
        "At most": "" if goal is None else f"{goal}x, {'met' if ratio <= goal else 'MISSED'}",
        "Peak": f"{max(pair.stats['peak_job_bytes'] for pair in pairs) / MIB:.0f} MiB",
        "Written": f"{typical('spill_written_bytes') / GIB:.1f} GiB",
        "Read": f"{typical('spill_read_bytes') / GIB:.1f} GiB",
        "Stalled": f"{typical('stall_seconds'):.1f} s",
        "Digest": "same" if digests_match(pairs) else "DIFFERS",
    }


def print_markdown(rows: list[dict[str, str]]) -> None:
    headings = list(rows[0])
    rule = ["---"] + ["--:"] * (len(headings) - 1)
    for cells in (headings, rule, *(row.values() for row in rows)):
        print(f"| {' | '.join(cells)} |")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)} (default: all)"
    )
    parser.add_argument("--pairs", type=int, default=3, help="pairs of runs (default: 3)")
    parser.add_argument("--budget", type=int, metavar="MIB", help="instead of each workload's own")
    parser.add_argument(
        "--workloads", type=Path, default=HERE / "workloads", metavar="DIR", help="their folder"
    )
    parser.add_argument(
        "--cap",
        type=shlex.split,
        default=[str(HERE / "capped")],
        metavar="COMMAND",
        help="sets the limit, when called as COMMAND MIB PROGRAM...",
    )
    arguments = parser.parse_args()
    arguments.names = [name.removesuffix(".py") for name in arguments.names] or list(WORKLOADS)
    for name in arguments.names:
        if name not in WORKLOADS:
            parser.error(f"no workload is called {name}; choose from {', '.join(WORKLOADS)}")
        if not (arguments.workloads / f"{name}.py").is_file():
            parser.error(f"{arguments.workloads} holds no {name}.py")
    if arguments.pairs < 1:
        parser.error(f"--pairs is {arguments.pairs}, and must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    if subprocess.run([*arguments.cap, "64", "true"]).returncode != 0:
        print("a kernel limit is needed: run as root, or pass --cap", file=sys.stderr)
        return CANNOT_CAP

    rows = []
    all_correct = True
    for name in arguments.names:
        budget_mib = arguments.budget or WORKLOADS[name].budget_mib
        pairs = []
        try:
            for number in range(1, arguments.pairs + 1):
                pair = run_pair(arguments.workloads / f"{name}.py", budget_mib, arguments.cap)
                pairs.append(pair)
                print(
                    f"{name}, pair {number}: stock {pair.stock.step_seconds:.2f} s, "
                    f"ebbtide {pair.paged.step_seconds:.2f} s",
                    file=sys.stderr,
                )
        except RunFailed as failure:
            print(failure, file=sys.stderr)
            all_correct = False
        else:
            rows.append(table_row(name, budget_mib, pairs))
            all_correct &= digests_match(pairs)
    if rows:
        print_markdown(rows)
    return 0 if all_correct else 1


if __name__ == "__main__":
    sys.exit(main())
