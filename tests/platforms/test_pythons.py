"""The wheels on each version of Python, with a GIL and without."""

import json

import pytest
from wheel_installs import python_with_wheel, run_capped, stock_output

from support import MIB, ROOT, code, run, run_stock
from support.parity import CASES

pytestmark = pytest.mark.platform

WHEELS = {"3.11": "3.11", "3.12": "3.12", "3.13": "3.12", "3.14": "3.12", "3.14t": "3.14t"}

# About 300 MiB of objects, none of them large enough to be a block of malloc's.
OBJECTS = """
import hashlib
from concurrent.futures import ThreadPoolExecutor

def make(seed):
    return [b"%15d" % (seed + index) * 30 for index in range(25_000)]

with ThreadPoolExecutor(2) as pool:
    parts = list(pool.map(make, range(24)))
digest = hashlib.sha256()
for part in parts:
    for item in part:
        digest.update(item)
print(digest.hexdigest())
"""

HOLDERS = """\
import threading, time
import numpy as np

def on_a_thread():
    size = 48 << 20
    kept.append(np.ones(size, np.uint8))

kept = [np.ones(64 << 20, np.uint8)]
thread = threading.Thread(target=on_a_thread)
thread.start()
thread.join()
time.sleep(0.2)
"""


@pytest.fixture(scope="module", params=WHEELS)
def python(request):
    return python_with_wheel(request.param, WHEELS[request.param])


def test_a_case_gives_stocks_digest(python):
    outcome = run_capped([python], 256, CASES / "threads_neighbour_slices.py")
    assert outcome.stdout == stock_output("threads_neighbour_slices")
    assert "GIL" not in outcome.stderr


def test_its_own_allocator_is_paged(python):
    outcome = run_capped([python], 160, *code(OBJECTS))
    assert outcome.stdout == run_stock(*code(OBJECTS)).succeeded().stdout
    assert outcome.stats["peak_live_bytes"] > 256 * MIB


def test_a_trace_names_the_lines_that_allocate(python, tmp_path):
    (tmp_path / "holders.py").write_text(HOLDERS)
    ebbtide = [python, "-m", "ebbtide"]
    flags = ["--budget", "512M", "--trace", "job.trace"]
    run([*ebbtide, "run", *flags, "holders.py"], cwd=tmp_path).succeeded()
    report = run([*ebbtide, "report", "job.trace", "--json"], cwd=tmp_path).succeeded()
    frames = [holder["frame"] for holder in json.loads(report.stdout)["holders"]]
    ours = [frame for frame in frames if frame and frame["file"].endswith("holders.py")]
    places = [(frame["line"], frame["function"]) for frame in ours[:2]]
    assert places == [(8, "<module>"), (6, "on_a_thread")]


def test_every_kind_of_frame_is_read_as_python_reads_it(python):
    test = f"{ROOT}/tests/reports/test_python_lines.py::test_sites_agree_with_python[{python}]"
    run_stock("-m", "pytest", test, env={"TEST_PYTHONS": str(python)}).succeeded()


def test_the_library_offloads_and_brings_back(python):
    assert run([python, ROOT / "examples/blocked_matmul.py"], timeout=600).succeeded().stdout
