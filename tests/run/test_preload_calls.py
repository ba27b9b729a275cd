"""libc and the kernel treat paged-out memory as they treat any other."""

import pytest

from support import MIB, code, run_ebbtide
from support.c_programs import cases_of, library, program, run_paged, run_plainly

PROGRAMS = ("transfers", "small_calls", "threads", "signals", "memory", "descriptors")


@pytest.mark.parametrize(("name", "case"), cases_of(*PROGRAMS))
def test_case_passes_as_on_stock(name, case):
    run_plainly(program(name), case).succeeded()
    outcome = run_paged(program(name), case).succeeded()
    assert outcome.stats["spill_written_bytes"] > 0


@pytest.mark.parametrize(("name", "case"), cases_of("bulk"))
def test_case_larger_than_the_budget_passes_under_a_cap(name, case):
    run_plainly(program(name), case).succeeded()
    outcome = run_paged(program(name), case, torture=False, cap_mib=64).succeeded()
    assert outcome.stats["peak_live_bytes"] > 64 * MIB
    assert outcome.stats["spill_written_bytes"] > 0
    assert outcome.stats["budget_held"]


def test_zeros_cost_neither_memory_nor_disk():
    flags = ["--spill-limit", "8M"]
    outcome = run_paged(program("bulk"), "lazy_zeros", torture=False, cap_mib=64, flags=flags)
    assert outcome.succeeded().stats["spill_written_bytes"] == 0


@pytest.mark.parametrize(("torture", "stride", "rounds"), [(False, 2 * MIB, 4), (True, MIB, 400)])
def test_many_threads_lose_no_update_and_finish(torture, stride, rounds):
    outcome = run_paged(
        program("threads"), "many_threads", f"{stride}", f"{rounds}", torture=torture
    )
    assert outcome.succeeded().stats["spill_read_bytes"] > 0


@pytest.mark.parametrize("order", ["{tracer}:$LD_PRELOAD", "$LD_PRELOAD:{tracer}"])
def test_another_interposer_finds_its_next_function(order):
    neighbour = library("fake_driver")
    preload = order.format(tracer=library("tracer", f"-Wl,-rpath,{neighbour.parent}"))
    script = f'LD_PRELOAD="{preload}" exec "$@"'
    command = [program("linking"), "calls_pass_both_interposers", neighbour.name]
    run_plainly("sh", "-c", script, "sh", *command).succeeded()
    run_paged("sh", "-c", script, "sh", *command).succeeded()


def test_deep_binding_gets_a_warning():
    outcome = run_paged(program("linking"), "deep_binding", library("fake_driver")).succeeded()
    assert f"{library('fake_driver')} is loaded with RTLD_DEEPBIND" in outcome.stderr


def test_numpy_files_larger_than_the_budget(tmp_path):
    outcome = run_ebbtide(
        *code("""
            import numpy as np

            def check(array, shift=0):
                for start in range(0, len(array), 1 << 18):
                    part = array[start : start + (1 << 18)]
                    assert (part == np.arange(start, start + len(part)) + shift).all()
                assert len(array) == 14 << 20

            np.save("data.npy", np.arange(14 << 20))
            check(np.load("data.npy"))
            check(np.fromfile("data.npy", dtype=np.int64, offset=128))
            copy = np.load("data.npy", mmap_mode="c")
            copy += 1
            copy.tofile("copy")
            check(np.memmap("copy", dtype=np.int64, mode="r"), 1)
            check(np.load("data.npy", mmap_mode="r"))
        """),
        budget="96M",
        cap_mib=96,
        cwd=tmp_path,
    ).succeeded()
    assert outcome.stats["spill_read_bytes"] > 100 * MIB


def test_torch_files_are_saved_from_and_loaded_into_paged_memory(tmp_path):

    outcome = run_ebbtide(
        *code("""
            import torch

            def check(tensors, shift=0):
                for index, tensor in enumerate(tensors):
                    assert torch.equal(tensor, torch.arange(1 << 20) + index + shift)

            torch.save([torch.arange(1 << 20) + index for index in range(24)], "model.pt")
            check(torch.load("model.pt"))
            mapped = torch.load("model.pt", mmap=True)
            for tensor in mapped:
                tensor += 1
            check(mapped, 1)
        """),
        budget="320M",
        cwd=tmp_path,
    ).succeeded()
    assert outcome.stats["spill_read_bytes"] > 100 * MIB
