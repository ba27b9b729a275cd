"""Sets what `ebbtide report` predicts against what then happens. Run it with nothing else running.

Each job is traced in half of its peak. It then runs once in a third and in two thirds, on this disk
and on a slow one, and once in the recommended budget. A run that gets the thrashing warning is
repeated in the budget that it names. Each budget is also the kernel's limit.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runs import HERE, MIB, Run, RunFailed, print_table, run, run_ebbtide

SLOW_MEGABYTES_PER_SECOND = 250
MAX_ERROR = 0.25

Line = dict[str, str]


class Job:
    def __init__(self, words: str, arguments: argparse.Namespace, folder: Path) -> None:
        self.command = shlex.split(words)
        self.name = shlex.join([Path(self.command[0]).stem, *self.command[1:]])
        self.arguments = arguments
        self.folder = folder / self.name.replace(" ", "-")
        self.folder.mkdir(parents=True, exist_ok=True)
        self.trace = self.folder / "job.trace"
        self.stock = run([sys.executable, *self.command])
        self.peak = arguments.peak or self.stock.peak_bytes // MIB
        self.budgets = (self.peak // 3, 2 * self.peak // 3)
        self.limited(self.peak // 2, None, f"--trace={self.trace}")

    def limited(self, mib: int, rate: int | None, *flags: str) -> Run:
        limits = [*self.arguments.cap, str(mib), "timeout", "-k5", str(self.arguments.timeout)]
        if rate is not None:
            limits = [*self.arguments.throttle, str(rate), *limits]
            flags += ("--spill-dir=/var/tmp",)  # the throttled disk
        done = run_ebbtide(self.command, cap=limits, flags=flags)
        if done.digest != self.stock.digest:
            sys.exit(f"{self.name} has the wrong digest in {mib} MiB")
        (self.folder / f"{mib}-{rate or 'fast'}.json").write_text(json.dumps(done.stats))
        return done

    def report(self, rate: int | None) -> dict[str, Any]:
        flags = [f"--budget={mib}M" for mib in self.budgets]
        if rate is not None:
            flags.append(f"--disk-speed={rate * 10**6}")
        command = [sys.executable, "-m", "ebbtide", "report", self.trace, "--json", *flags]
        return json.loads(subprocess.check_output(command))

    def lines(self) -> Iterator[Line]:
        for rate in (None, SLOW_MEGABYTES_PER_SECOND):
            report = self.report(rate)
            curve = {at["budget_bytes"] // MIB: at["seconds"] for at in report["curve"]}
            budgets = [(mib, "") for mib in self.budgets]
            if rate is None:
                budgets.append((report["recommended_budget_bytes"] // MIB, ", recommended"))
            for mib, remark in budgets:
                line, done = self.measure(mib, remark, rate)
                declined = "" if report["is_predictable"] else ", declined"
                line["Predicted, s"] = f"{curve[mib]:.1f}{declined}"
                if done is not None:
                    error = curve[mib] / done.stats["elapsed_seconds"] - 1
                    line["Error"] = f"{error:+.0%}" + (", MISSED" if abs(error) > MAX_ERROR else "")
                yield line
                if done is not None and (advice := re.search(r"budget of (\d+)M", done.warning)):
                    yield self.measure(int(advice[1]), ", as warned", rate)[0]

    def measure(self, mib: int, remark: str, rate: int | None) -> tuple[Line, Run | None]:
        line = {
            "Job": self.name,
            "Peak, MiB": str(self.peak),
            "Budget, MiB": f"{mib}{remark}",
            "Disk": "fast" if rate is None else f"{rate} MB/s",
            "Predicted, s": "",
            "Measured, s": "unfinished",
            **dict.fromkeys(("Error", "Over stock", "Warned at, s"), ""),
        }
        try:
            done = self.limited(mib, rate)
        except RunFailed as failure:
            print(failure, file=sys.stderr)
            return line, None
        return line | {
            # Like a prediction, this leaves out the launcher's start.
            "Measured, s": f"{done.stats['elapsed_seconds']:.1f}",
            "Over stock": f"{done.seconds / self.stock.seconds:.2f}x",
            "Warned at, s": "" if done.warned_after is None else f"{done.warned_after:.0f}",
        }, done


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", help="scripts that print `digest TEXT`, with arguments")
    parser.add_argument("--timeout", type=int, default=600, metavar="SECONDS", help="of one run")
    parser.add_argument("--peak", type=int, metavar="MIB", help="of a job with several processes")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for the traces and stats files")
    parser.add_argument("--cap", type=shlex.split, default=[str(HERE / "capped")])
    parser.add_argument("--throttle", type=shlex.split, default=[str(HERE / "throttled")])
    arguments = parser.parse_args()
    lines, status = [], 0
    with tempfile.TemporaryDirectory() as scratch:
        for words in arguments.jobs:
            try:
                for line in Job(words, arguments, arguments.keep or Path(scratch)).lines():
                    lines.append(line)
                    print(*line.values(), sep=" | ", file=sys.stderr)
            except RunFailed as failure:
                print(failure, file=sys.stderr)
                status = 1
    if lines:
        print_table("Predictions", lines)
    return status


if __name__ == "__main__":
    sys.exit(main())
