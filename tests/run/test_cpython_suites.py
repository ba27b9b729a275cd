"""CPython's own tests end as they do on stock Python, while its objects keep leaving memory."""

import json
import sys

import pytest

from support import code, require, run_ebbtide, run_stock

pytestmark = pytest.mark.long

SUITE_SECONDS = 1500
BUDGET_MIB = 96

RUNNER = f"""
    import ctypes, fcntl, json, mmap, socket, struct, sys, unittest
    from pathlib import Path
    from test import support

    # In a network namespace with only a loopback, the tests reach nothing but their own sockets.
    CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))

    support.use_resources = []  # no network, and nothing that takes very long
    support.verbose = 0
    report = Path("verdicts.json").resolve()
    ballast = bytearray({BUDGET_MIB} << 20)
    marks = bytes([1]) * (len(ballast) // mmap.PAGESIZE)

    class Result(unittest.TestResult):
        def startTest(self, test):
            if self.testsRun % 16 == 0:
                ballast[:: mmap.PAGESIZE] = marks
            super().startTest(test)

    result = Result()
    unittest.defaultTestLoader.loadTestsFromNames(sys.argv[1:]).run(result)
    failed = result.failures + result.errors
    for test, trace in failed:
        print(test, trace)
    verdicts = dict(
        run=result.testsRun,
        failed=sorted(test.id() for test, _ in failed),
        skipped=sorted(test.id() for test, _ in result.skipped),
    )
    report.write_text(json.dumps(verdicts))
"""

SUITES = [
    *("os", "io", "mmap", "signal", "sqlite3", "subprocess", "threading"),
    *("socket", "ssl", "asyncio", "multiprocessing_fork", "multiprocessing_spawn"),
]


def run_suite(runner, name, directory, **options):
    directory.mkdir()
    outcome = runner(
        *code(RUNNER), f"test.test_{name}", cwd=directory, timeout=SUITE_SECONDS, **options
    )
    return outcome.succeeded(), json.loads((directory / "verdicts.json").read_text())


@pytest.mark.parametrize("name", SUITES)
def test_a_suite_ends_as_on_stock(tmp_path, name):
    require(sys.executable, "-c", "import test.test_os")
    require("unshare", "--net", "true")
    _, expected = run_suite(run_stock, name, tmp_path / "stock")
    outcome, verdicts = run_suite(run_ebbtide, name, tmp_path / "paged", budget=f"{BUDGET_MIB}M")
    assert verdicts == expected, outcome.stdout[-6000:]
    print(verdicts["run"], "tests ran, and these failed:", verdicts["failed"])
    assert verdicts["run"] > 30
    assert outcome.stats["spill_read_bytes"] > 0
