"""`ebbtide.ensure`."""

import pytest

import ebbtide
from support import MIB, code, run_ebbtide, run_stock

SCRIPT = """
import os, sys, ebbtide
print("before")
os.environ.pop("EBBTIDE_JOB", None)
ebbtide.ensure("200M", spill_limit=1 << 30)
print(__name__, sys.argv, sys.flags.optimize, input(), ebbtide.job.stats().budget_bytes >> 20)
sys.exit(7)
"""
ENSURE = "import ebbtide; ebbtide.ensure('200M')"


@pytest.mark.parametrize("program", [["job.py"], ["-m", "job"]], ids=["script", "module"])
def test_a_program_starts_again_as_it_was_started(tmp_path, program):
    (script := tmp_path / "job.py").write_text(SCRIPT)
    outcome = run_stock("-O", *program, "--budget", "a b", cwd=tmp_path, stdin="typed")
    argv = [str(script) if "-m" in program else "job.py", "--budget", "a b"]
    assert (outcome.status, outcome.stdout) == (7, f"before\nbefore\n__main__ {argv} 1 typed 200\n")
    assert "within the budget of 200 MiB" in outcome.stderr


def test_inside_a_job_it_does_nothing():
    outcome = run_ebbtide(*code(f"print('once'); {ENSURE}"), budget="300M").succeeded()
    assert (outcome.stdout, outcome.stats["budget_bytes"]) == ("once\n", 300 * MIB)


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        (
            "from threading import *; Thread(target=Event().wait, daemon=True).start()",
            "running threads",
        ),
        ("import os\nif os.fork(): os._exit(os.wait()[1] >> 8)", "has forked or spawned"),
        ("import os; os.chdir('/')", "before os.chdir()"),
    ],
    ids=["thread", "fork", "chdir"],
)
def test_a_restart_that_would_go_wrong_is_refused(tmp_path, before, cause):
    (tmp_path / "job.py").write_text(f"{before}\n{ENSURE}")
    outcome = run_stock("job.py", cwd=tmp_path)
    assert outcome.status == 1
    assert "ebbtide.Error: ebbtide.ensure() cannot restart" in outcome.stderr
    assert cause in outcome.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["-i"], "`ebbtide run python`"), ([], "through stdin"), (["/dev/stdin"], "through stdin")],
    ids=["prompt", "stdin", "pipe"],
)
def test_a_program_that_cannot_be_read_again_is_refused(flags, cause):
    assert cause in run_stock(*flags, stdin=f"{ENSURE}\n").stderr


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"budget": "lots"}, ValueError, "budget: 'lots' is not a size"),
        ({"budget": 4}, ValueError, "the smallest budget is 64 MiB"),
        ({"budget": 1.5}, TypeError, "a size like '4G'"),
        ({"spill_dir": "/no/such/place"}, ValueError, "spill_dir: /no/such/place does not exist"),
        ({"spill_limit": "1K"}, ValueError, "spill_limit: '1K' is too small"),
        ({}, ebbtide.Error, "give it --ebbtide-budget"),
    ],
)
def test_a_mistake_raises_at_the_call(arguments, error, cause):
    with pytest.raises(error, match=cause):
        ebbtide.ensure(**arguments)
