"""Traces of real jobs, the file that holds them, and what the engine learns from them."""

import collections
import random
from pathlib import Path

import pytest

from ebbtide._planning.simulator import Simulator
from ebbtide._tracing.events import Kind, unpack
from ebbtide._tracing.trace_file import MAGIC, Batch, Sample, Trace, TraceError
from support import GIB, MIB, code, run_ebbtide, run_stock
from support.parity import assert_like_stock

VERSION_1 = Path(__file__).parent / "version-1.trace"

STEPS_THEN_A_CHANGE = """
import hashlib
import numpy as np

kept = [np.full(3 << 20, float(index)) for index in range(12)]
for step in range(9):
    order = kept if step < 6 else kept[::-1][step - 6 :]
    total = np.zeros(3 << 20)
    for index, array in enumerate(order):
        total = total * 0.5 + array
        if index % 4 == step // 6:
            array += total[step]
print(hashlib.sha256(total).hexdigest(), [array[-1] for array in kept])
"""


def events_of(trace):
    events = collections.defaultdict(list)
    for record in trace.records():
        if isinstance(record, Batch):
            events[record.process] += unpack(record.events)
    return events


def test_a_planned_job_that_changes_its_ways_stays_right_and_is_simulated_closely(tmp_path):
    path = tmp_path / "job.trace"
    outcome = assert_like_stock(256, *code(STEPS_THEN_A_CHANGE), env={"EBBTIDE_TRACE": str(path)})
    real = outcome.stats["spill_read_bytes"] + outcome.stats["spill_written_bytes"]
    simulator = Simulator(Trace(path))
    assert simulator.belady(256 * MIB).total_bytes <= real
    # Loosely: on a busy machine the plans come late.
    assert simulator.ours(256 * MIB).total_bytes == pytest.approx(real, rel=0.5)
    assert simulator.ours(GIB).total_bytes == 0


def test_a_trace_holds_every_block_of_every_process(tmp_path):
    program = """
        import os
        import numpy as np

        def churn(size):
            for _ in range(50_000):  # more than a journal holds
                np.empty(size, np.uint8)

        churn(100_032)
        if (child := os.fork()) == 0:
            churn(200_000)
            os._exit(0)
        os.waitpid(child, 0)
    """
    path = tmp_path / "job.trace"
    run_ebbtide(*code(program), flags=["--trace", path]).succeeded()
    trace = Trace(path)
    parent, child = events_of(trace).values()
    for events, size in (parent, 100_032), (child, 200_000):
        counts = collections.Counter(event.kind for event in events if event.size == size)
        assert counts == {Kind.ALLOCATE: 50_000, Kind.FREE: 50_000}
    assert child[0].size == parent[0].address  # the parent's id
    assert trace.ending["lost_events"] == 0
    assert path.stat().st_size < 200_000 * 4


def test_a_trace_of_version_1_opens_whole():
    trace = Trace(VERSION_1)
    (events,) = events_of(trace).values()
    assert [event.size for event in events if event.kind == Kind.ALLOCATE].count(48 * MIB) == 3
    assert any(isinstance(record, Sample) for record in trace.records())
    assert (trace.header["budget_bytes"], trace.ending["exit_status"]) == (128 * MIB, 0)
    assert Simulator(trace).belady(128 * MIB).written_bytes > 0


def test_a_cut_or_damaged_trace_is_read_up_to_there(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "cut.trace"
    records = list(Trace(VERSION_1).records())
    rng = random.Random(0)
    for _ in range(100):
        at = rng.randrange(400, len(whole) - 1)
        path.write_bytes(whole[:at] + rng.choice([b"", bytes(len(whole))]))
        trace = Trace(path)
        found = list(trace.records())
        assert found == records[: len(found)]
        assert trace.ending is None


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is not a trace"),
        (b"id,lower,upper,size\n1,0,1,64\n", "is not a trace"),
        (MAGIC + b"\2\0\0\0", "format version 2.*upgrade"),
        (MAGIC + b"\1\0\0\0H", "within its header"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, contents, message):
    (path := tmp_path / "other.trace").write_bytes(contents)
    with pytest.raises(TraceError, match=f"other.trace.*{message}"):
        Trace(path)


def test_a_column_walk_reads_subpages_and_not_whole_pages():
    program = """
        import hashlib
        import numpy as np

        table = np.arange(3000 * 12_000, dtype=np.int64).reshape(3000, -1)
        for column in range(300):
            table[:, column] += table[::-1, column + 1]
        print(hashlib.sha256(table).hexdigest())
    """
    outcome = run_ebbtide(*code(program), budget="192M", cap_mib=192, timeout=400).succeeded()
    assert outcome.stdout == run_stock(*code(program)).stdout
    # In whole pages, each of the 300 columns would read at least 100 MiB.
    assert outcome.stats["spill_read_bytes"] < 6 * GIB
