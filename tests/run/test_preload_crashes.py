"""A real crash, or a real interruption, looks as it does without the pager."""

import os
import signal

import pytest

from support import EBBTIDE, TIMEOUT_SECONDS, code, read_stats, run_ebbtide, started, wait_until
from support.c_programs import program, run_paged, run_plainly


@pytest.mark.parametrize(
    ("name", "scene", "fatal"),
    [
        ("signals", "null_pointer", signal.SIGSEGV),
        ("signals", "wild_pointer", signal.SIGSEGV),
        ("signals", "stack_overflow", signal.SIGSEGV),
        ("signals", "jump_into_data", signal.SIGSEGV),
        ("signals", "aborts", signal.SIGABRT),
        ("signals", "sent_signal", signal.SIGSEGV),
        ("signals", "ignored_crash", signal.SIGSEGV),
        ("signals", "one_shot_handler", signal.SIGSEGV),
        ("signals", "handler_raises_again", signal.SIGSEGV),
        ("signals", "handler_crashes", signal.SIGSEGV),
        ("memory", "write_to_a_protected_mapping", signal.SIGSEGV),
        ("memory", "touch_beyond_the_file", signal.SIGBUS),
    ],
)
def test_a_crash_is_the_same_crash(name, scene, fatal):
    stock = run_plainly(program(name), scene)
    paged = run_paged(program(name), scene)
    assert paged.status == stock.status == -fatal, paged.stderr
    assert paged.stdout == stock.stdout


def test_a_double_free_aborts():
    outcome = run_paged(program("memory"), "double_free")
    assert outcome.status == -signal.SIGABRT
    assert "free(): invalid pointer or double free" in outcome.stderr


def test_faulthandler_reports_the_crash_and_none_of_the_paging(tmp_path):
    outcome = run_ebbtide(
        *code("""
            import ctypes, faulthandler

            faulthandler.enable()
            blocks = [bytearray([index]) * (8 << 20) for index in range(10)]
            assert all(block.count(index) == 8 << 20 for index, block in enumerate(blocks))

            def culprit():
                ctypes.string_at(0)

            culprit()
        """),
        budget="64M",
        cwd=tmp_path,
    )
    assert outcome.status == -signal.SIGSEGV
    assert outcome.stderr.count("Fatal Python error: Segmentation fault") == 1
    assert "in culprit" in outcome.stderr
    assert outcome.stats["spill_read_bytes"] > 0


def test_ctrl_c_interrupts_paging_and_loses_nothing(tmp_path):
    stats = tmp_path / "stats.json"
    job = code("""
        import signal

        signal.signal(signal.SIGINT, signal.default_int_handler)
        blocks = [bytearray([index]) * (8 << 20) for index in range(10)]

        def is_whole():
            return all(block.count(index) == 8 << 20 for index, block in enumerate(blocks))

        try:
            print("ready", flush=True)
            while is_whole():
                pass
        finally:
            print(is_whole())
    """)
    with started([*EBBTIDE, "run", "--budget", "64M", "--stats", stats, *job]) as process:
        assert process.stdout.readline() == "ready\n"
        wait_until(lambda: read_stats(stats).get("spill_read_bytes"))
        os.killpg(process.pid, signal.SIGINT)
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert (process.returncode, stdout) == (-signal.SIGINT, "True\n")
    assert stderr.count("KeyboardInterrupt") == 1
