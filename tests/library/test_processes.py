"""The library in whole programs: forks, exits, limits, `ebbtide run`, and the examples."""

import signal
import sys

import pytest

from support import ROOT, code, run_ebbtide, run_stock, started

# Pages 192 MiB through a budget of 32, half of it adopted.
PAGING = """
    import ebbtide, numpy as np

    with ebbtide.Device(budget="32M", host_cache="8M") as device, device.stream() as stream:
        homes = [np.full(2 << 20, seed, np.float32) for seed in range(12)]
        adopted = [device.adopt(home) for home in homes]
        made = [device.allocate("8M") for _ in homes]
        for source, target in zip(adopted, made):
            stream.copy(target, source)
            stream.submit(np.negative, target.view("f4"), out=source.view("f4"))
        stream.synchronize()
        for seed, buffer in enumerate(made):
            made[(seed + 1) % 12].prefetch()
            assert (buffer.view("f4", writable=False) == seed).all()
        assert device.stats().spill_written_bytes >= 56 << 20
    assert all((home == -seed).all() for seed, home in enumerate(homes))
    assert ebbtide.Device().budget < 100 << 20
    with ebbtide.numpy.pooled():
        arrays = [np.ones(4 << 20) for _ in range(6)]
    assert sum(array.sum() for array in arrays) == 24 << 20
"""


def test_the_library_works_inside_ebbtide_run():
    outcome = run_ebbtide(*code(PAGING), budget="200M", cap_mib=200).succeeded()
    assert outcome.stats["spill_written_bytes"] > 0


def test_the_budget_holds_under_a_kernel_limit():
    program = code("""
        import ebbtide
        with ebbtide.Device(budget="48M") as device:
            buffers = [device.allocate("16M") for _ in range(16)]
            for seed, buffer in enumerate(buffers):
                buffer.view()[:] = seed
            for seed, buffer in enumerate(buffers):
                view = buffer.view(writable=False)
                assert view.min() == view.max() == seed
    """)
    run_stock(*program, cap_mib=96).succeeded()


def test_idle_pages_go_back_when_the_system_runs_short():
    program = code("""
        import time, ebbtide, numpy as np
        from ebbtide._library.pressure import available_bytes

        device = ebbtide.Device(budget="64M")
        device.allocate("64M").view()[:] = 1
        assert device.stats().idle_bytes == 64 << 20
        others = np.ones(available_bytes() - (20 << 20), np.uint8)
        while device.stats().resident_bytes:
            time.sleep(0.02)
    """)
    run_stock(*program, cap_mib=256).succeeded()


@pytest.mark.parametrize("runner", [run_stock, run_ebbtide])
def test_a_fork_gets_an_error_and_harms_nothing(runner):
    program = code("""
        import os, sys, threading, ebbtide, numpy as np

        with ebbtide.Device(budget="4M") as device:
            spilled, viewed = device.allocate("2M"), device.allocate("1M")
            spilled.view()[:] = 1
            spilled.offload()
            view = viewed.view()
            view[:] = 2
            adopted = device.adopt(np.zeros(100))
            stream, gate = device.stream(), threading.Event()
            stream.submit(gate.wait)
            event, pin = stream.record(), device.pin(read=[adopted], stream=stream)
            arena = ebbtide.numa.arena()
            if os.fork() == 0:
                for use in (
                    spilled.view, spilled.free, spilled.offload, spilled.prefetch, device.stats,
                    device.stream, device.synchronize, device.trim, stream.synchronize,
                    event.synchronize, event.done, adopted.write_back, lambda: device.allocate(1),
                    lambda: stream.submit(print), lambda: device.workspace(1),
                ):
                    try:
                        use()
                        sys.exit(f"{use} did not fail")
                    except ebbtide.Error as error:
                        assert "fork" in str(error), error
                assert (view == 2).all()
                view[:] = 3
                pin.release()
                assert ebbtide.numa.arena() is not arena
                with ebbtide.Device(budget="1M") as own:
                    own.allocate("1M").view()[:] = 4
                sys.exit(0)
            status = os.wait()[1]
            gate.set()
            assert status == 0
            assert (spilled.view() == 1).all() and (view == 2).all()
    """)
    runner(*program).succeeded()


def test_exit_finishes_queued_work_and_survives_busy_daemon_threads():
    program = code("""
        import threading, time, ebbtide

        device = ebbtide.Device(budget="1M")
        busy = threading.Barrier(4)

        def churn():
            buffer = device.allocate("256K")
            busy.wait()
            while True:
                buffer.view()[:] = 1
                buffer.offload()

        for _ in range(3):
            threading.Thread(target=churn, daemon=True).start()
        busy.wait()
        stream = device.stream()
        stream.submit(time.sleep, 0.1)
        stream.submit(print, "finished")
    """)
    outcome = run_stock(*program).succeeded()
    assert (outcome.stdout, outcome.stderr) == ("finished\n", "")


def test_ctrl_c_interrupts_a_wait_for_room():
    program = code("""
        import os, threading, ebbtide

        device = ebbtide.Device(budget="1M")
        stream, first, second = device.stream(), device.allocate("1M"), device.allocate("1M")
        gate = threading.Event()
        with device.pin(write=[first], stream=stream):
            stream.submit(gate.wait)
        try:
            print("waiting", flush=True)
            second.view()
        except KeyboardInterrupt:
            gate.set()
        device.synchronize()
        assert device.stats().pinned_bytes == 0
    """)
    with started([sys.executable, *program]) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0, process.stderr.read()


def test_a_limit_on_file_size_is_out_of_memory_and_not_a_signal():
    program = code("""
        import resource, ebbtide
        resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, 4 << 20))
        device, buffers = ebbtide.Device(budget="4M"), []
        try:
            while True:
                buffers.append(device.allocate("1M"))
                buffers[-1].view()[:] = len(buffers)
        except ebbtide.OutOfMemory:
            assert [set(buffer.view()[::999]) for buffer in buffers] == [{n} for n in range(1, 8)]
    """)
    run_stock(*program).succeeded()


def test_a_limit_on_addresses_is_met_with_a_smaller_space():
    program = code("""
        import resource, ebbtide, numpy
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        ebbtide.Device(budget="64M").allocate("64M").view()[:] = 1
    """)
    run_stock(*program).succeeded()


@pytest.mark.parametrize("example", ["blocked_matmul.py", "executor.py"])
def test_an_example_agrees_with_numpy(example):
    outcome = run_stock(ROOT / "examples" / example).succeeded()
    assert "agrees with NumPy" in outcome.stdout
    assert " 0 bytes spill written" not in outcome.stdout
