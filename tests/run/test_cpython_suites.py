"""CPython's own tests end as they do on stock Python, while its objects keep leaving memory."""

import json
import sys

import pytest

from support import code, require, run_ebbtide, run_stock

pytestmark = pytest.mark.long

SUITE_SECONDS = 1500

RUNNER = """
    import ctypes, fcntl, json, mmap, os, socket, struct, sys, unittest
    from pathlib import Path
    from test import support

    # In a network namespace with only a loopback, no packet leaves the machine.
    CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))

    support.use_resources = []  # no network, and nothing that takes very long
    support.verbose = 0
    report = Path("verdicts.json").resolve()
    ballast = bytearray(int(os.environ["BALLAST_MIB"]) << 20)
    marks = bytes([1]) * (len(ballast) // mmap.PAGESIZE)

    class Result(unittest.TestResult):
        def startTest(self, test):
            if self.testsRun % 16 == 0:
                ballast[:: mmap.PAGESIZE] = marks
            super().startTest(test)

    result = Result()
    loader = unittest.TestLoader()
    loader.testNamePatterns = sys.argv[2:] or None
    loader.loadTestsFromName(sys.argv[1]).run(result)
    failed = result.failures + result.errors
    for test, trace in failed:
        print(test, trace)
    verdicts = dict(
        run=result.testsRun,
        failed=sorted({test.id() for test, _ in failed}),  # a test with threads may fail twice
        skipped=sorted(test.id() for test, _ in result.skipped),
    )
    report.write_text(json.dumps(verdicts))
"""

SUITES = [
    *("os", "io", "mmap", "signal", "sqlite3", "subprocess", "threading"),
    *("socket", "ssl", "asyncio", "multiprocessing_fork", "multiprocessing_spawn"),
]
# Other families of sockets, such as VSOCK, are not confined by a network namespace.
SOCKET_CLASSES = [
    "TCP",
    "UDP",
    "Unix",
    "SocketPair",
    "FileObject",
    "BufferIO",
    "Interrupted",
    "SCMRights",
    "Sendfile",
]


def run_suite(runner, name, directory, **options):
    directory.mkdir()
    module = f"test.test_{name}"
    if name.startswith("multiprocessing_"):  # some releases do not install these modules
        module, method = f"test_{name}", name.partition("_")[2]
        (directory / f"{module}.py").write_text(
            "from test._test_multiprocessing import install_tests_in_module_dict\n"
            f"install_tests_in_module_dict(globals(), {method!r})\n"
        )
    patterns = [f"{module}.*{word}*.*" for word in SOCKET_CLASSES] if name == "socket" else []
    outcome = runner(
        *code(RUNNER), module, *patterns, cwd=directory, timeout=SUITE_SECONDS, **options
    )
    return outcome.succeeded(), json.loads((directory / "verdicts.json").read_text())


@pytest.mark.parametrize("name", SUITES)
def test_a_suite_ends_as_on_stock(tmp_path, name):
    require(sys.executable, "-c", "import test.test_os")
    require("unshare", "--net", "true")
    budget_mib = 256 if name.startswith("multiprocessing") else 96  # its pools need the room
    env = {"BALLAST_MIB": str(budget_mib)}
    _, expected = run_suite(run_stock, name, tmp_path / "stock", env=env)
    outcome, verdicts = run_suite(
        run_ebbtide, name, tmp_path / "paged", budget=f"{budget_mib}M", env=env
    )
    assert verdicts == expected, outcome.stdout[-6000:]
    print(verdicts["run"], "tests ran, and these failed:", verdicts["failed"])
    assert verdicts["run"] > 30
    assert outcome.stats["spill_read_bytes"] > 0
