"""pytest loads this wherever ebbtide is installed, so it imports nothing more until it is used.

The wrappers are of the older kind, which every version of pytest accepts.
"""

import sys
from collections.abc import Generator
from typing import Any

import pytest

_MARKER = "ebbtide_limit"
_OPTION = "--ebbtide-budget"


def pytest_addoption(parser: "pytest.Parser") -> None:
    parser.getgroup("ebbtide").addoption(
        _OPTION,
        metavar="SIZE",
        help=f"Run within this memory budget, like 4G or 80%%, and check {_MARKER} markers.",
    )


# This must come before pytest redirects the standard descriptors, and before conftest.py runs.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: "pytest.Config") -> Generator[None, Any, None]:
    options = early_config.known_args_namespace
    if options.ebbtide_budget is not None and not (options.help or options.version):
        _enter_job(options.ebbtide_budget, list(early_config.invocation_params.args))
    yield


def _enter_job(budget: str, arguments: list[str]) -> None:
    from ebbtide._base.console import Console, UsageError
    from ebbtide._launcher.budget import choose_budget
    from ebbtide._restart.ensure import is_in_job, restart
    from ebbtide._system.limits import detect_limits

    try:
        choose_budget(budget, _OPTION, detect_limits(), Console(quiet=True))
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    if is_in_job():
        return
    if arguments != sys.argv[1:]:
        raise pytest.UsageError(
            f"{_OPTION} would restart the program that called pytest.main(); "
            "start that program with `ebbtide run`"
        )
    restart([f"--budget={budget}"])


def pytest_configure(config: "pytest.Config") -> None:
    config.addinivalue_line(
        "markers",
        f"{_MARKER}(size): fail if the test's allocations peak above a size like '200M'. "
        f"It is checked under {_OPTION} or `ebbtide run`.",
    )


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_call(item: "pytest.Item") -> Generator[None, Any, None]:
    if (marker := item.get_closest_marker(_MARKER)) is None:
        yield
        return
    from ebbtide._pytest_plugin.limits import holding_to_limit

    with holding_to_limit(item, marker):
        yield


# This is the innermost wrapper, so that xfail sees the verdict.
@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_makereport(
    item: "pytest.Item", call: "pytest.CallInfo[None]"
) -> Generator[None, Any, None]:
    is_marked = call.when == "call" and item.get_closest_marker(_MARKER) is not None
    if not is_marked:
        yield
        return
    from ebbtide._pytest_plugin.limits import FAILURE, WHY_UNCHECKED

    if call.excinfo is None and item.stash.get(FAILURE, ""):
        try:
            pytest.fail(item.stash[FAILURE], pytrace=False)
        except pytest.fail.Exception:
            call.excinfo = pytest.ExceptionInfo.from_current()
    outcome = yield
    # Unlike the stash, a report's attributes reach the controller of pytest-xdist.
    outcome.get_result().ebbtide_unchecked = item.stash.get(WHY_UNCHECKED, None)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    passed = terminalreporter.stats.get("passed", [])
    if reasons := [why for each in passed if (why := getattr(each, "ebbtide_unchecked", None))]:
        tests = "1 test" if len(reasons) == 1 else f"{len(reasons):,} tests"
        terminalreporter.write_line(f"ebbtide: the limit of {tests} was not checked; {reasons[0]}")
