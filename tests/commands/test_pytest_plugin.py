"""The pytest plug-in, in real runs of pytest."""

import re

import pytest

from support import code, run_stock

TESTS = """
import subprocess, sys
import pytest

limit = pytest.mark.ebbtide_limit

@pytest.fixture
def large():
    return b"x" * (80 << 20)

@limit("150M")
def test_a_larger_than_the_budget():
    assert b"x" * (140 << 20)

@limit("20M")
def test_b_brief_and_below_an_earlier_peak():
    bytes(30 << 20)

@limit(size=20 << 20)
def test_c_fixtures_and_freed_memory_do_not_count(large):
    for _ in range(10):
        bytes(10 << 20)

@limit("20M")
def test_d_child():
    subprocess.run([sys.executable, "-c", "bytes(50 << 20)"])

@limit("20M")
def test_e_own_failure():
    assert not bytes(30 << 20)[:1], "its own message"

@pytest.mark.xfail(strict=True)
@limit("20M")
def test_f_expected():
    bytes(30 << 20)

@limit("lots")
def test_g_bad_limit():
    pass
"""


@pytest.fixture(autouse=True)
def _warnings_are_errors(tmp_path):
    """An editable install's import hook causes one, which a wheel does not."""
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\nfilterwarnings =\n  error\n  ignore:Module already imported.*_editable"
    )


def run_pytest(folder, *flags):
    (folder / "test_it.py").write_text(TESTS)
    return run_stock("-m", "pytest", "-v", "--strict-markers", *flags, cwd=folder)


def verdicts_of(outcome):
    return dict(re.findall(r"^test_it.py::test_(\w)_\w+ ([A-Z]+)", outcome.stdout, re.MULTILINE))


def test_a_run_has_a_budget_and_each_marked_test_its_limit(tmp_path):
    (tmp_path / "conftest.py").write_text("open('log', 'a').write('loaded\\n')")
    outcome = run_pytest(tmp_path, "--ebbtide-budget", "160M")
    failed = dict.fromkeys("bdeg", "FAILED")
    assert verdicts_of(outcome) == {"a": "PASSED", "c": "PASSED", "f": "XFAIL", **failed}
    assert re.search(r"peaked at [23]\d MiB, which is \d+ MiB over its limit", outcome.stdout)
    assert "its own message" in outcome.stdout
    assert "ebbtide_limit: 'lots' is not a size" in outcome.stdout
    assert "within the budget of 160 MiB; the program had up to 1" in outcome.stderr
    assert (outcome.status, (tmp_path / "log").read_text()) == (1, "loaded\n")


def test_without_a_job_it_says_that_limits_were_not_checked(tmp_path):
    outcome = run_pytest(tmp_path, "-k", "test_b").succeeded()
    assert "the limit of 1 test was not checked; give --ebbtide-budget" in outcome.stdout


def test_unasked_it_loads_nothing_and_says_nothing(tmp_path):
    (tmp_path / "test_plain.py").write_text("def test(): pass")
    program = code("""
        import sys, ebbtide, pytest
        assert pytest.main(["-q"]) == 0
        print(*sorted(name for name in sys.modules if name.startswith("ebbtide")))
    """)
    *lines, modules = run_stock(*program, cwd=tmp_path).succeeded().stdout.splitlines()
    assert modules == "ebbtide ebbtide._pytest_plugin ebbtide._pytest_plugin.hooks"
    assert "ebbtide" not in "".join(lines)


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (["-m", "pytest", "--ebbtide-budget=lots"], "--ebbtide-budget: 'lots' is not a size"),
        (code("import pytest; exit(pytest.main(['--ebbtide-budget=1G']))"), "pytest.main()"),
    ],
    ids=["size", "embedded"],
)
def test_a_mistake_is_a_usage_error(tmp_path, program, cause):
    outcome = run_stock(*program, cwd=tmp_path)
    assert outcome.status == pytest.ExitCode.USAGE_ERROR
    assert cause in outcome.stderr
