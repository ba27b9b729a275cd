"""The thrashing warning: when it comes, whom it names, and what it advises."""

import re
from types import SimpleNamespace

import pytest

from ebbtide._launcher.job import JobStats
from ebbtide._launcher.slowdown import LossMeter, Reading
from ebbtide._launcher.thrashing import ThrashDetector
from support import EBBTIDE, GIB, MIB, started


def warnings_over(
    seconds, *, stalled, waiting, working, faults=0, processors=8, onset=0, touched=600 * MIB
):
    """From `onset` on, each second has these faults, and seconds of stall, waiting and work."""
    inquiry = SimpleNamespace(
        begin=lambda: None,
        ask=lambda: None,
        is_answered=True,
        touched_bytes=touched,
        block_bytes=500 * MIB,
        waiting_line=b"/work/job/train.py\t20\tstep\0",
        allocating_line=b"/work/job/train.py\t3\tload\0",
    )
    figures = {"budget_bytes": 256 * MIB, "unpageable_bytes": 50 * MIB}
    figures |= {"peak_live_bytes": 2 * GIB, "peak_spill_bytes": GIB, "resident_bytes": 192 * MIB}
    stats = JobStats(**dict.fromkeys(JobStats.__annotations__, 0) | figures)
    meter, detector, warnings = LossMeter(processors), ThrashDetector(inquiry), {}
    for now in (quarter / 4 for quarter in range(4 * seconds)):
        since = max(now - onset, 0)
        worked = working * since + min(now, onset)
        moved = int(300 * MIB * since)
        reading = Reading(now, stalled * since, waiting * since, worked, moved, faults * since)
        if warning := detector.observe(now, meter.measure(reading), stats):
            warnings[now] = warning
    return warnings


@pytest.mark.parametrize(
    "job",
    [
        {"stalled": 0.8, "waiting": 0.8, "working": 0.2},
        {"stalled": 1, "waiting": 6.4, "working": 1.6},
        {"stalled": 1, "waiting": 120, "working": 0.4, "processors": 2},
        {"stalled": 0.52, "waiting": 0.52, "working": 0.48, "faults": 70_000},
    ],
    ids=["one thread", "eight threads", "more threads than processors", "cheap faults"],
)
def test_a_job_that_is_five_times_slower_is_warned_once_and_soon(job):
    ((seconds, warning),) = warnings_over(120, **job).items()
    assert seconds < 15
    assert "lost 80% of" in warning
    assert "at 300 MiB/s" in warning


@pytest.mark.parametrize(
    "job",
    [
        {"stalled": 0.33, "waiting": 0.33, "working": 0.67},
        {"stalled": 1, "waiting": 1.2, "working": 2.8, "processors": 64},
        {"stalled": 1, "waiting": 100, "working": 1.5, "processors": 2},
        {"stalled": 0.1, "waiting": 0.8, "working": 0.01},
    ],
    ids=["one thread", "one of four always waits", "more threads than processors", "mostly asleep"],
)
def test_a_job_that_loses_a_third_of_its_time_is_left_alone(job):
    assert not warnings_over(120, **job)


def test_thrashing_that_begins_late_is_noticed():
    (seconds,) = warnings_over(700, stalled=0.97, waiting=0.97, working=0.03, onset=600)
    assert 600 < seconds < 617


def test_the_advice_holds_the_pages_in_use_and_stays_below_all_the_data():
    job = {"stalled": 0.9, "waiting": 0.9, "working": 0.1}
    (warning,) = warnings_over(10, **job).values()
    assert "touched 600 MiB in 3 s, which a budget of 800M would hold" in warning
    (warning,) = warnings_over(10, **job, touched=1200 * MIB).values()
    assert "A budget of 1216M" in warning


def test_the_warning_names_the_line_that_waits_and_the_one_that_allocated(tmp_path):
    script = tmp_path / "lookup.py"
    script.write_text(
        "import threading, numpy as np\n"
        "random = np.random.default_rng(0)\n"
        "table = random.integers(1 << 62, size=40 << 20)\n"
        "def look_up():\n"
        "    while True: table.take(random.integers(len(table), size=1 << 16))\n"
        "for _ in range(3): threading.Thread(target=look_up).start()\n"
        "look_up()\n"
    )
    # The engine's checks of its own records would count as the program's work.
    unchecked = ["env", "--unset=_EBBTIDE_CHECKS"]
    with started([*unchecked, *EBBTIDE, "run", "--budget=128M", script]) as launcher:
        warning = launcher.stderr.readline()
        launcher.terminate()
    place = r"\S+/lookup.py:(\d) in (?:look_up|<module>)"
    found = re.search(f"most at {place} for a block of 320 MiB, allocated at {place}", warning)
    assert found, warning
    assert found.groups() == ("5", "3")
    assert 256 <= int(re.search(r"budget of (\d+)M", warning)[1]) <= 384
