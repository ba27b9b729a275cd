"""Runs a real job under `ebbtide run`."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from ebbtide._base.sizes import MIB, format_size
from ebbtide._doctor import test_job
from ebbtide._doctor.finding import Finding
from ebbtide._system.capabilities import has_process_counters
from ebbtide._system.ulimits import blame_limit

_BUDGET = 96 * MIB
_BUDGET_IN_SANDBOX = 144 * MIB  # after a fork, gVisor copies 2 MiB around each write
_TIMEOUT_SECONDS = 120
_TOPIC = "round trip"
_FAILURE_TO_JOIN = re.compile(r"runs unpaged, and may break the budget: (.+)\.")
_CAUSE_AND_REMEDY = re.compile(r"(.+)[.;] (.+?)\.?")


def check_round_trip(spill_dir: Path, numa_node: int | None) -> Finding:
    try:
        with tempfile.TemporaryDirectory(dir=spill_dir) as scratch:
            stats_path = Path(scratch, "stats.json")
            job = _run_test_job(spill_dir, numa_node, stats_path)
            stats = json.loads(stats_path.read_text()) if job.returncode == 0 else {}
    except subprocess.TimeoutExpired:
        detail = f"a small job did not end within {_TIMEOUT_SECONDS} s"
        return Finding.error(_TOPIC, detail, "point --spill-dir at a local SSD")
    except OSError as error:
        detail = f"cannot work in {spill_dir}: {error.strerror}"
        remedy = blame_limit(error.errno) or "point --spill-dir at another disk"
        return Finding.error(_TOPIC, detail, remedy)

    held = format_size(test_job.BLOCKS * test_job.BLOCK_BYTES)
    if job.returncode != 0:
        return _explain(job, held)
    if stats["preloaded"] and (refusal := _FAILURE_TO_JOIN.search(job.stderr)):
        remedy = "try again without ulimit settings or a sandbox"
        return Finding.error(_TOPIC, f"nothing was paged, since {refusal[1]}", remedy)
    if not (stats["preloaded"] and stats["spill_read_bytes"]):
        return Finding.error(
            _TOPIC,
            f"{sys.executable} ran, but nothing of it was paged",
            "use a Python that links glibc dynamically, takes malloc from it, and is not set-uid",
        )
    budget = format_size(stats["budget_bytes"])
    if not stats["budget_held"]:
        return Finding.warning(
            _TOPIC,
            f"{held} came back intact, but the job took {format_size(stats['peak_job_bytes'])} "
            f"of a budget of {budget}",
            "look for a sitecustomize or a preload that holds memory, and allow for it in --budget",
        )
    return Finding.ok(_TOPIC, f"{held} went through a budget of {budget} and came back intact")


def _run_test_job(
    spill_dir: Path, numa_node: int | None, stats_path: Path
) -> subprocess.CompletedProcess[str]:
    budget = _BUDGET if has_process_counters() else _BUDGET_IN_SANDBOX
    flags = [f"--budget={budget}", f"--spill-dir={spill_dir}", f"--stats={stats_path}", "--quiet"]
    if numa_node is not None:
        flags.append(f"--numa={numa_node}")
    python = [sys.executable, "-P", "-m"]
    return subprocess.run(
        [*python, "ebbtide", "run", *flags, "--", *python, test_job.__name__],
        # The user's own stats and trace files are not for this job.
        env={name: value for name, value in os.environ.items() if not name.startswith("EBBTIDE_")},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_TIMEOUT_SECONDS,
    )


def _explain(job: subprocess.CompletedProcess[str], held: str) -> Finding:
    lines = job.stderr.splitlines()
    ours = [line.removeprefix("ebbtide: ") for line in lines if line.startswith("ebbtide: ")]
    said = ours[0] if ours else lines[-1] if lines else f"exit status {job.returncode}"
    if ours and (parts := _CAUSE_AND_REMEDY.fullmatch(said)):
        cause, remedy = parts.groups()
    else:
        cause, remedy = said, "try again without LD_PRELOAD, ulimit settings or a sandbox"
    return Finding.error(_TOPIC, f"a job of {held} failed: {cause}", remedy)
