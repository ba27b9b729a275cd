"""Builds ebbtide and checks it on an NVIDIA GPU, with no network. This is `make test-gpu`.

The most telling checks come first, and each line goes to the results as soon as it is known. So a
run that is cut short still leaves what it found. It imports only the standard library.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HERE = ROOT / "tests" / "frameworks"
BUILD = ROOT / "build" / "gpu"
# By module, with the name that pip knows.
NEEDED = {
    "scikit_build_core": "scikit-build-core",
    **{name: name for name in ("pip", "nanobind", "numpy", "pytest", "torch")},
}
PASSED, SKIPPED_STATUS = "passed", 77


@dataclass(frozen=True)
class Check:
    name: str
    arguments: list  # for Python
    seconds: float  # after which it counts as hung
    is_essential: bool = False  # if it fails, no other can pass
    needs_hardware: bool = False
    uses_torch: bool = False


def build_check():
    offline = ["--no-index", "--no-build-isolation", "--no-deps", "--disable-pip-version-check"]
    places = ["--upgrade", "--target", BUILD / "site", f"--config-settings=build-dir={BUILD}/cmake"]
    arguments = ["-m", "pip", "install", "--quiet", *offline, *places, ROOT]
    return Check("build", arguments, 300, is_essential=True)


def checks(is_rehearsal):
    def program(name, seconds=45, **options):
        return Check(name, [HERE / "cuda_programs.py", name], seconds, uses_torch=True, **options)

    def pytest(name, path, keywords, **options):
        quiet = ["-q", "--tb=short", "-p", "no:cacheprovider"]
        return Check(name, ["-m", "pytest", *quiet, ROOT / path, "-k", keywords], 60, **options)

    def training(name, *options):
        small = (
            ["--layers", "2", "--width", "256", "--batch", "4", "--length", "128"]
            if is_rehearsal
            else []
        )
        arguments = [ROOT / "benchmarks/accelerator.py", "--rounds", "1", *small, *options]
        return Check(name, arguments, 150, uses_torch=True)

    paging = [ROOT / "benchmarks/cuda_paging.py", "--mib", "64" if is_rehearsal else "512"]
    other_pages = ["512"] if is_rehearsal else ["2048", "32768"]
    return [
        Check("machine", [HERE / "gpu_machine.py"], 60, is_essential=True, uses_torch=True),
        pytest("contract", "tests/library/test_backend_contract.py", "on_hardware and cuda"),
        program("hugging_face_model", 120),
        program("transformer_in_bfloat16"),
        Check("paging_costs", paging, 45),
        training("training_speed", "--pages", *other_pages),
        program("side_streams", needs_hardware=True),
        program("convolutions"),
        program("running_out", needs_hardware=True),
        program("recurrent_network"),
        program("libraries"),
        program("threads", needs_hardware=True),
        program("host_copies", needs_hardware=True),
        program("triton_kernel", needs_hardware=True),
        program("two_devices", needs_hardware=True),
        program("cupy_arrays", needs_hardware=True),
        training("training_speed_in_bfloat16", "--bfloat16"),
        pytest("ebbtide_run", "tests/frameworks/test_cuda.py", "host_memory", needs_hardware=True),
    ]


class Results:
    """Writes to the file and to the terminal, a line at a time."""

    def __init__(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
        self.path = path

    def add(self, text):
        with self.path.open("a") as file:
            print(text, file=file)
        print(text, flush=True)


def run(arguments, environment, seconds, results):
    """Returns a verdict. The command's output goes to the results, and its children end with it."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        copier = threading.Thread(
            target=lambda: [results.add(line.rstrip()) for line in process.stdout]
        )
        copier.start()
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return f"STOPPED after {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            copier.join()
    return {0: PASSED, SKIPPED_STATUS: "skipped"}.get(status, f"FAILED with status {status}")


def run_all(chosen, environment, deadline, results, fakes=None):
    """Returns whether all that could run here did, and passed. With `fakes` it is a rehearsal."""
    verdicts, obstacle = {}, None
    for check in chosen:
        start = time.monotonic()
        if obstacle is None and start >= deadline:
            obstacle = "the time is up"
        if fakes and check.needs_hardware:
            verdicts[check.name] = "skipped: it cannot be rehearsed"
        elif obstacle is not None:
            verdicts[check.name] = f"NOT RUN: {obstacle}"
        else:
            results.add(f"\n## {check.name}\n")
            launcher = [HERE / "rehearse.py", fakes] if fakes and check.uses_torch else []
            seconds = deadline - start if fakes else min(check.seconds, deadline - start)
            verdict = run([*launcher, *check.arguments], environment, seconds, results)
            if check.is_essential and verdict != PASSED:
                obstacle = f"{check.name} did not pass"
            verdicts[check.name] = verdict
            results.add(f"\n**{verdict}** ({time.monotonic() - start:.0f} s)")
    results.add("\n## Summary\n\n| Check | Verdict |\n|---|---|")
    for name, verdict in verdicts.items():
        results.add(f"| {name} | {verdict} |")
    return all(verdict.startswith((PASSED, "skipped")) for verdict in verdicts.values())


def build_fakes():
    sys.path.insert(0, str(ROOT / "tests"))
    from support.accelerators import build_fake

    (BUILD / "fakes").mkdir(parents=True, exist_ok=True)
    for kind in "cuda", "framework":
        shutil.copy(build_fake(kind), BUILD / "fakes")
    return BUILD / "fakes"


def prepend(environment, name, *folders):
    environment[name] = os.pathsep.join(filter(None, [*map(str, folders), environment.get(name)]))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=Path, default=BUILD / "results.md", metavar="FILE")
    parser.add_argument("--seconds", type=float, default=470, help="the limit, with the build")
    names = [check.name for check in checks(is_rehearsal=False)]
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="CHECK")
    parser.add_argument("--no-build", action="store_true", help="use the installed ebbtide")
    parser.add_argument("--rehearse", action="store_true", help="use the fake driver, and no GPU")
    return parser.parse_args()


def main():
    options = parse_options()
    deadline = time.monotonic() + options.seconds
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # which ends the check too
    missing = [name for module, name in NEEDED.items() if not importlib.util.find_spec(module)]
    if missing:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Name another Python with PYTHON=.")

    chosen = [check for check in checks(options.rehearse) if check.name in options.only]
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    environment["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    prepend(environment, "PATH", Path(sys.executable).parent)
    prepend(environment, "PYTHONPATH", ROOT / "tests")
    if not options.no_build:
        chosen.insert(0, build_check())
        prepend(environment, "PYTHONPATH", BUILD / "site")
    results, fakes = Results(options.results), None
    if options.rehearse:
        results.add("# A rehearsal on a fake driver\n\nNo GPU was used. The times mean nothing.")
        fakes = build_fakes()
        prepend(environment, "LD_LIBRARY_PATH", fakes)
    else:
        results.add("# ebbtide on a GPU")
    all_passed = run_all(chosen, environment, deadline, results, fakes)
    print(f"\nThe results are in {options.results}")
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
