"""Private anonymous mappings are paged, and otherwise behave as the kernel's do."""

import mmap
import resource
import shutil

import pytest

from ebbtide._system.capabilities import can_trap_system_calls
from ebbtide._tracing.events import Kind, unpack
from ebbtide._tracing.trace_file import Batch, Trace
from support import MIB, WITHOUT_TRAPS, code, run_ebbtide
from support.c_programs import cases_of, library, program, run_paged, run_plainly
from support.parity import assert_like_stock

TORTURE_PAGE = max(16 * 1024, mmap.PAGESIZE)

pytestmark = pytest.mark.skipif(not can_trap_system_calls(), reason="no Syscall User Dispatch")


@pytest.mark.parametrize(("name", "case"), cases_of("anonymous"))
def test_case_passes_as_on_stock(name, case):
    run_plainly(program(name), case).succeeded()
    outcome = run_paged(program(name), case).succeeded()
    assert outcome.stats["spill_written_bytes"] > 0


@pytest.mark.parametrize(
    ("page", "pages", "seeds"),
    [
        (TORTURE_PAGE, 24, 40),
        (2 * MIB, 48, 2),
        pytest.param(TORTURE_PAGE, 24, 1000, marks=pytest.mark.long),
        pytest.param(2 * MIB, 48, 40, marks=pytest.mark.long),
    ],
)
def test_seeded_calls_end_as_on_stock(page, pages, seeds):
    command = (program("anonymous_calls"), "seeded_calls", str(page), str(pages), str(seeds))
    stock = run_plainly(*command).succeeded()
    outcome = run_paged(*command, torture=page == TORTURE_PAGE).succeeded()
    assert outcome.stdout.splitlines() == stock.stdout.splitlines()
    assert outcome.stats["spill_read_bytes"] > 0


def test_seeded_calls_end_as_on_stock_with_few_addresses():
    def limit_addresses():
        resource.setrlimit(resource.RLIMIT_AS, (4096 * MIB, 4096 * MIB))

    command = (program("anonymous_calls"), "seeded_calls", str(TORTURE_PAGE), "24", "10")
    outcome = run_paged(*command, preexec_fn=limit_addresses).succeeded()
    assert outcome.stdout == run_plainly(*command).succeeded().stdout
    assert outcome.stats["spill_read_bytes"] > 0


def test_pythons_own_objects_may_outgrow_the_budget():
    source = "x = [bytes([i % 251]) * 400 for i in range(400_000)]; print(sum(b[-1] for b in x))"
    outcome = run_ebbtide(*code(source), budget="96M").succeeded()
    assert int(outcome.stdout) == sum(i % 251 for i in range(400_000))
    assert outcome.stats["budget_held"]
    assert outcome.stats["peak_live_bytes"] > 160 * MIB


# It calls malloc() too seldom for any of its blocks to be paged.
CHAIN_OF_OBJECTS = """
import os, sys

def make_chain():
    global chain
    chain = None
    for index in range(200_000):
        chain = (bytes([index % 251]) * 400, chain)
"""


def test_an_idle_process_that_holds_only_objects_gives_way():
    source = """
make_chain()
os.system(sys.executable + " -c 'x = bytes([1]) * (96 << 20); x.count(0); x.count(0)'")
print(open("/proc/self/statm").read().split()[1], flush=True)
os._exit(0)
"""
    outcome = run_ebbtide(*code(CHAIN_OF_OBJECTS + source), budget="160M").succeeded()
    assert int(outcome.stdout) * mmap.PAGESIZE < 90 * MIB
    assert outcome.stats["budget_held"]


def test_the_objects_of_a_forked_child_count_as_live():
    source = "os.wait() if os.fork() else make_chain()\nos._exit(0)"
    outcome = run_ebbtide(*code(CHAIN_OF_OBJECTS + source), budget="512M").succeeded()
    assert 80 * MIB < outcome.stats["peak_live_bytes"] < 128 * MIB


def test_a_trace_names_the_line_of_a_frame_that_is_paged_out(tmp_path):
    source = """
import ctypes, threading

libc = ctypes.CDLL(None)

# A generator holds its frame. These are large enough to have new pages, which malloc() evicts.
names = " = ".join(f"local_{index}" for index in range(4000))
exec(f"def allocate():\\n yield libc.malloc(1234 << 10)\\n {names} = 0")
kept = []

def run():
    for _ in range(4):
        kept.append(allocate())
        next(kept[-1])

thread = threading.Thread(target=run)
thread.start()
thread.join()
"""
    path = tmp_path / "job.trace"
    run_ebbtide(*code(source), budget="128M", flags=["--torture", "--trace", path]).succeeded()
    batches = [record for record in Trace(path).records() if isinstance(record, Batch)]
    events = [event for batch in batches for event in unpack(batch.events)]
    blocks = [event for event in events if event.kind == Kind.ALLOCATE and event.size >> 12 == 308]
    assert len(blocks) == 4
    assert len({block.site for block in blocks}) == 1
    assert blocks[0].site != 0


@pytest.mark.parametrize(
    "source",
    [
        """
        import polars as pl
        columns = [pl.int_range(start, start + 1_000_000, eager=True) for start in range(40)]
        print(sum(column.sum() for column in columns))
        """,
        """
        import pyarrow as pa, pyarrow.compute as pc
        pa.set_memory_pool(pa.mimalloc_memory_pool())
        columns = [pa.repeat(value, 1_000_000) for value in range(40)]
        print(sum(pc.sum(column).as_py() for column in columns))
        """,
    ],
    ids=["jemalloc", "mimalloc"],
)
def test_a_librarys_own_allocator_is_paged(source):
    assert_like_stock(192, *code(source))


def test_what_is_given_back_is_never_written():
    stats = (
        run_paged(program("anonymous"), "gives_everything_back", torture=False).succeeded().stats
    )
    assert stats["spill_written_bytes"] == 0
    assert 8 * MIB <= stats["peak_live_bytes"] < 16 * MIB


def test_small_arenas_share_pages():
    stats = run_paged(program("anonymous"), "uses_small_arenas", torture=False).succeeded().stats
    assert 128 * MIB <= stats["peak_live_bytes"] < 136 * MIB


def fate_of_mapping_by(path, **env):
    outcome = run_paged(program("anonymous"), "maps_in_a_library", path, env=env)
    return outcome.succeeded().stdout.strip()


@pytest.mark.parametrize(("name", "fate"), [("libother.so", "paged"), ("libcuda.so.1", "kept")])
def test_a_drivers_own_memory_is_not_paged(tmp_path, name, fate):
    assert fate_of_mapping_by(shutil.copy(library("mapping_library"), tmp_path / name)) == fate


def test_the_memory_of_the_allocator_that_serves_libc_is_not_paged():
    path = library("mapping_library", "-DALLOCATOR")
    assert fate_of_mapping_by(path, LD_PRELOAD=str(path)) == "kept"


@pytest.mark.parametrize("env", [WITHOUT_TRAPS, {"EBBTIDE_ALLOW_DMA": "1"}])
def test_no_mapping_is_paged_where_the_kernel_could_use_it_unseen(env):
    assert fate_of_mapping_by(library("mapping_library"), **env) == "kept"
