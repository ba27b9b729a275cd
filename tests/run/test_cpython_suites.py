"""CPython's own tests end as they do on stock Python, while its objects keep leaving memory."""

import json
import sys

import pytest

from support import code, require, run_ebbtide, run_stock

pytestmark = pytest.mark.long

SUITE_SECONDS = 1500
BUDGET_MIB = 96

RUNNER = f"""
    import json, mmap, sys, unittest
    from pathlib import Path
    from test import support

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

# These use only sockets of their own, and look up no names.
SOCKET_CLASSES = [
    "BasicSocketPairTest",
    "BasicTCPTest",
    "BasicUDPTest",
    "BufferIOTest",
    "FileObjectClassTestCase",
    "InterruptedRecvTimeoutTest",
    "InterruptedSendTimeoutTest",
    "RecvmsgIntoSCMRightsStreamTest",
    "RecvmsgIntoUDPTest",
    "RecvmsgSCMRightsStreamTest",
    "RecvmsgTCPTest",
    "RecvmsgUDPTest",
    "SendmsgTCPTest",
    "SendmsgUDPTest",
    "TestUnixDomain",
]
SUITES = {
    name: [f"test.test_{name}"]
    for name in ("os", "io", "mmap", "signal", "sqlite3", "subprocess", "threading")
} | {"socket": [f"test.test_socket.{name}" for name in SOCKET_CLASSES]}


def run_suite(runner, name, directory, **options):
    directory.mkdir()
    outcome = runner(*code(RUNNER), *SUITES[name], cwd=directory, timeout=SUITE_SECONDS, **options)
    return outcome.succeeded(), json.loads((directory / "verdicts.json").read_text())


@pytest.mark.parametrize("name", SUITES)
def test_a_suite_ends_as_on_stock(tmp_path, name):
    require(sys.executable, "-c", "import test.test_os")
    _, expected = run_suite(run_stock, name, tmp_path / "stock")
    outcome, verdicts = run_suite(run_ebbtide, name, tmp_path / "paged", budget=f"{BUDGET_MIB}M")
    assert verdicts == expected, outcome.stdout[-6000:]
    assert verdicts["run"] > 30
    assert outcome.stats["spill_read_bytes"] > 0
