"""Memory that a device may reach is never moved: it is wired, or the way to it is refused."""

import pytest

from support import require
from support.c_programs import library, program, run_paged


def test_locked_memory_stays_and_too_much_is_refused():
    outcome = run_paged(program("dma"), "locking").succeeded()
    assert "mlock() needs 128 MiB to stay in memory" in outcome.stderr
    assert "refused mlockall()" in outcome.stderr


def test_memory_registered_with_a_driver_stays_and_too_much_is_refused():
    extension = library("driver_user", library("fake_driver"))
    outcome = run_paged(program("dma"), "drivers", extension).succeeded()
    assert "cudaHostRegister() needs 128 MiB to stay in memory" in outcome.stderr


@pytest.mark.parametrize(
    ("scene", "facility"),
    [
        ("ring", "io_uring"),
        ("ring_by_library", "io_uring"),
        ("kernel_aio", "asynchronous I/O"),
        ("rdma", "RDMA"),
        ("fabric", "/dev/cxi"),
    ],
)
def test_a_way_that_cannot_be_followed_is_refused(scene, facility):
    outcome = run_paged(program("dma"), scene, library("fake_driver")).succeeded()
    assert f"ebbtide: refused {facility}" in outcome.stderr
    assert "EBBTIDE_ALLOW_DMA=1" in outcome.stderr


def test_a_direct_copy_from_paged_out_memory_fails_with_the_remedy():
    outcome = run_paged(program("dma"), "direct_copy").succeeded()
    if outcome.stdout == "forbidden\n":
        pytest.skip("process_vm_readv is forbidden here")
    assert "turn single-copy (CMA) transfers off" in outcome.stderr


def test_an_event_loops_probe_is_refused_in_silence():
    assert run_paged(program("dma"), "ring_for_libuv").succeeded().stderr == ""


def test_a_ring_that_is_vouched_for_has_its_buffers_wired():
    require(program("dma"), "has_rings")
    vouched = {"EBBTIDE_ALLOW_DMA": "1"}
    run_paged(program("dma"), "registered_ring_buffers", env=vouched).succeeded()
