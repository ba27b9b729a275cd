"""`make test-gpu`: how it treats failures and time, and its rehearsal on the fakes."""

import os
import sys
import time

import gpu_check
import pytest
from gpu_check import Check, Results, run_all

from support import code, process_state, run, wait_until


def verdicts_of(tmp_path, *checks, seconds=100):
    results = Results(tmp_path / "results.md")
    passed = run_all(checks, os.environ, time.monotonic() + seconds, results)
    return passed, results.path.read_text()


def test_a_failure_or_a_hang_leaves_its_output_and_the_other_checks_run(tmp_path):
    starts_a_child = """
        import os, sys, time
        if child := os.fork():
            print(child, "is left", flush=True)
            sys.exit(3)
        time.sleep(1000)
    """
    passed, text = verdicts_of(
        tmp_path,
        Check("fails", code(starts_a_child), 100),
        Check("hangs", code("import time; time.sleep(1000)"), 0.1),
        Check("reads", code(f"assert 'is left' in open('{tmp_path}/results.md').read()"), 100),
    )
    assert not passed
    assert (
        "| fails | FAILED with status 3 |\n| hangs | STOPPED after 0 s |\n| reads | passed" in text
    )
    child = int(text.partition(" is left")[0].split()[-1])
    wait_until(lambda: process_state(child) in (None, "Z"))


def test_nothing_starts_after_an_essential_failure_or_the_deadline(tmp_path):
    later = Check("later", code("pass"), 100)
    passed, text = verdicts_of(tmp_path, Check("build", code("1/0"), 100, is_essential=True), later)
    assert not passed
    assert "| later | NOT RUN: build did not pass |" in text
    passed, text = verdicts_of(tmp_path, later, seconds=0)
    assert not passed
    assert "| later | NOT RUN: the time is up |" in text


@pytest.mark.long
def test_the_rehearsal_passes(tmp_path):
    path = tmp_path / "results.md"
    flags = "--rehearse", "--no-build", "--results", path, "--seconds", "3000"
    run([sys.executable, gpu_check.__file__, *flags], timeout=3100).succeeded()
    text = path.read_text()
    assert "No GPU was used" in text
    for check in gpu_check.checks(is_rehearsal=True):
        assert f"| {check.name} | {'skipped' if check.needs_hardware else 'passed'}" in text
    assert "| Unmap in one call |" in text
    assert "| offload(), a third of the peak |" in text
