"""`ebbtide report` and `ebbtide export`, and `ebbtide replay` on our own traces."""

import contextlib
import json
import pickle
import random
import re
import shutil
from html.parser import HTMLParser

import pytest

from ebbtide._base.console import UsageError
from ebbtide._planning.simulator import Traffic
from ebbtide._replay import trace_reader
from ebbtide._replay.figures import measure
from ebbtide._replay.files import open_recording, read_allocations
from ebbtide._replay.snapshot_writer import snapshot_of
from ebbtide._report import charts, terminal
from ebbtide._report.analysis import analyse
from ebbtide._report.curve import Point, TimeModel, draw_curve
from ebbtide._report.packing import Packing, choose_packing
from ebbtide._report.page import render_page
from ebbtide._system.disk_speed import DiskSpeed
from ebbtide._tracing.events import Kind
from support import EBBTIDE, GIB, MIB, run, run_ebbtide
from support.traces import BASE, PAGE, TraceBuilder

JOB = """\
import numpy as np

def build():
    return [np.ones(2 << 20) for _ in range(12)]

layers = build()
inputs = bytearray(48 << 20)
for _ in range(3):
    total = sum(layer.sum() for layer in layers)
"""
HOSTILE = "<img src=x onerror=alert(1)><!--\"'[bold]:smile:$plotly\x1b[2J"
HOSTILE_SHOWN = HOSTILE.replace("\x1b", r"\x1b")


def ebbtide(*words, **options):
    return run([*EBBTIDE, *words], **options)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """The trace of JOB, and its stats."""
    folder = tmp_path_factory.mktemp("real")
    (folder / "job.py").write_text(JOB)
    outcome = run_ebbtide("job.py", budget="160M", flags=["--trace", "job.trace"], cwd=folder)
    return folder / "job.trace", outcome.succeeded().stats


def loop_trace(path, passes, **header):
    """Holds 400 MiB, and reads all of it in each pass."""
    builder = TraceBuilder(path, **header)
    builder.start(0)
    builder.allocate(0, PAGE, 400 * MIB, f"{HOSTILE}.py\t7\t</script>\n{HOSTILE}\t9\t{HOSTILE}")
    builder.touch(0, PAGE, 400 * MIB)
    for _ in range(passes):
        builder.sample(resident_bytes=200 * MIB, spilled_bytes=400 * MIB, live_bytes=400 * MIB)
        builder.allocate(0, GIB, 8 * MIB, "train.py\t20\tstep")
        builder.touch(0, PAGE, 400 * MIB, Kind.READ)
        builder.free(0, GIB, 8 * MIB)
    builder.close()
    return path


def test_a_real_jobs_memory_is_traced_to_its_lines(real):
    trace, stats = real
    report = json.loads(ebbtide("report", trace, "--json", "--budget", "160M").succeeded().stdout)
    first, second = report["holders"][:2]
    coloured = 12 * (16 * MIB + 1344)
    assert (first["frame"]["line"], first["size_bytes"], first["blocks"]) == (4, coloured, 12)
    assert first["frame"]["file"].endswith("job.py")
    assert first["through"]["function"] == "ones"
    assert (second["frame"]["line"], second["through"]) == (7, None)
    for name in ("peak_live_bytes", "peak_job_bytes", "spill_written_bytes", "exit_status"):
        assert report[name] == stats[name]
    assert report["stall_seconds"] == pytest.approx(stats["stall_seconds"], abs=0.002)
    curve = {point["budget_bytes"]: point for point in report["curve"]}
    assert curve[160 * MIB]["read_bytes"] > 0 == curve[max(curve)]["read_bytes"]
    assert curve[report["recommended_budget_bytes"]]["slowdown"] <= 1.1


def test_a_trace_replays_to_the_jobs_own_peak(real):
    trace, stats = real
    figures = json.loads(ebbtide("replay", trace, "--json").succeeded().stdout)
    assert figures["peak_live_bytes"] == stats["peak_live_bytes"]
    assert 0 <= figures["peak_physical_bytes"] - stats["peak_live_bytes"] <= 4 * PAGE


def test_a_cut_trace_is_read_up_to_the_cut(real, tmp_path):
    data, cut = real[0].read_bytes(), tmp_path / "cut.trace"
    blocks = []
    for length in range(400, len(data), len(data) // 40):
        cut.write_bytes(data[:length])
        blocks.append(measure(read_allocations(cut)).blocks)
    assert blocks == sorted(blocks)
    assert blocks[0] == 0 < blocks[-1]
    cut.write_bytes(data[:-1])
    outcome = ebbtide("report", cut, "--disk-speed", "1G").succeeded()
    assert "read up to the cut" in outcome.stderr
    assert "The trace is cut short" in outcome.stdout
    assert "job.py:4 in build" in outcome.stdout


def test_processes_have_their_own_pools_and_their_blocks_end_with_them(tmp_path):
    builder = TraceBuilder(tmp_path / "trace")
    builder.start(0)
    builder.allocate(0, PAGE, 100)
    for worker in (1, 2):
        builder.start(worker)
        builder.free(worker, PAGE, 100)  # it came with the fork
        builder.allocate(worker, PAGE, 20)
        builder.add(worker, Kind.RESIZE, BASE + PAGE, 30)
        builder.add(worker, Kind.END, 0)
    builder.close()
    allocations = read_allocations(tmp_path / "trace")
    assert allocations.live_bytes().tolist() == [100, *[120, 100, 130, 100] * 2]
    assert measure(allocations).peak_physical_bytes == 2 * PAGE


def test_torchs_viewer_reads_an_export(real, tmp_path):
    viewer = pytest.importorskip("torch.cuda._memory_viz")
    trace, stats = real
    ebbtide("export", trace, "-o", exported := tmp_path / "snapshot.pickle").succeeded()
    assert measure(read_allocations(exported)).peak_live_bytes == stats["peak_live_bytes"]
    events = viewer.trace(pickle.loads(exported.read_bytes()))
    assert len(re.findall(r"^\w+ = \w+\[\d+:16.0MiB]", events, re.MULTILINE)) == 12

    # Here a block is still live at the end.
    snapshot = snapshot_of(open_recording(loop_trace(tmp_path / "loop.trace", 2)))
    assert "total_allocated: 400.0MiB" in viewer.segsum(snapshot)
    assert f".py:7:</script>;{HOSTILE}:9:" in viewer.memory(snapshot, format_flamegraph=str)
    assert "Active Memory Timeline" in viewer.trace_plot(snapshot)


def test_names_stay_text_in_the_terminal(tmp_path):
    trace = loop_trace(tmp_path / "trace", 2, command=[HOSTILE])
    text = ebbtide("report", trace, "--disk-speed", "1G").succeeded().stdout
    assert f"{HOSTILE_SHOWN}.py:7 in </script>\n" in text
    assert "\x1b" not in text


class Outline(HTMLParser):
    """A page's elements, and the text outside its scripts."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += "" if self.cdata_elem else data

    def count(self, name):
        return sum(name in attrs.get("class", "").split() for _, attrs in self.elements)


def test_a_browser_draws_the_page_and_names_stay_text(tmp_path):
    browsers = filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser")))
    browser = next(browsers, None) or pytest.skip("Chromium is not installed")
    trace = loop_trace(tmp_path / "trace", 5, command=["python", HOSTILE])
    ebbtide("report", trace, "-o", page := tmp_path / "page.html", "--disk-speed", "1G").succeeded()
    flags = [
        "--headless",
        "--no-sandbox",  # it refuses to run as root otherwise
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}",
        "--enable-logging=stderr",
        "--virtual-time-budget=5000",
    ]
    outcome = run([browser, *flags, "--dump-dom", page.as_uri()]).succeeded()
    # Script errors come here, and so does any attempt to load something.
    assert ":CONSOLE" not in outcome.stderr
    drawn = Outline(outcome.stdout)
    assert drawn.count("js-plotly-plot") == 4
    assert drawn.count("scatter") == 13
    for words in ("unpageable", "spilled", "stalled", "recommended", "train.py:20 in step"):
        assert words in drawn.text
    assert f"{HOSTILE_SHOWN}.py:7 in </script>" in drawn.text
    assert not [attrs for tag, attrs in drawn.elements if tag == "img" or "onerror" in attrs]


def test_the_page_stays_small_and_keeps_the_peak_of_a_long_trace(tmp_path):
    builder = TraceBuilder(tmp_path / "trace")
    builder.start(0)
    for step in range(10_000):
        size = 900 * MIB if step == 6789 else PAGE
        builder.allocate(0, PAGE, size, f"train.py\t{step % 50}\tstep")
        builder.sample(resident_bytes=size)
        builder.free(0, PAGE, size)
    builder.close()
    analysis = analyse(tmp_path / "trace", [], GIB)
    assert len(render_page(analysis).encode()) < 6_000_000
    for series in (
        charts.memory_chart(analysis)["data"][1],
        charts.lines_chart(analysis)["data"][0],
    ):
        assert (len(series["y"]), max(series["y"])) == (1000, 900)


def test_the_recommendation_is_just_above_the_knee():
    def predict(budget):
        moved = max(3000 * MIB - budget, 0)
        return Point(budget, moved, moved, 1, 1 + moved / GIB)

    curve = draw_curve(
        predict, unpageable=300 * MIB, peak_physical=GIB << 4, page_size=PAGE, also=[]
    )
    assert curve.smallest_budget == 368 * MIB
    assert 3000 * MIB - GIB // 10 <= curve.recommended.budget_bytes <= 3200 * MIB
    assert len(curve.points) <= 12


@pytest.mark.parametrize(
    ("calibrate", "gib_each_way", "stalled", "seconds"),
    [
        (TimeModel.on_same_disk, 0, 1, 20 + 16),  # it never paged, so nothing is known to be hidden
        (TimeModel.on_same_disk, 4, 2, 18 + 4),  # it waited for a quarter of the disk's time
        (TimeModel.on_same_disk, 20, 10, 10 + 4),  # it found the disk twice as fast
        (TimeModel.on_same_disk, 2, 8, 12 + 32),  # its misses cost twice the disk's time
        (TimeModel.on_another_disk, 4, 2, 18 + 8),  # it writes while it reads
    ],
)
def test_time_is_predicted_from_how_long_the_run_waited(calibrate, gib_each_way, stalled, seconds):
    moved = Traffic(gib_each_way * GIB, gib_each_way * GIB)
    model = calibrate(DiskSpeed(GIB, GIB), Packing(), moved, 20, stalled)
    assert model.point(GIB, Traffic(8 * GIB, 8 * GIB)).seconds == seconds


@pytest.mark.parametrize(("megabytes_per_second", "share"), [(3000, 1), (500, 0.5), (50, 0.2)])
def test_a_slower_disk_is_predicted_with_a_stronger_codec(megabytes_per_second, share):
    trials = [
        {"sampled_bytes": 1000, "packed_bytes": 500, "nanoseconds": 700},
        {"sampled_bytes": 1000, "packed_bytes": 200, "nanoseconds": 2500},
    ]
    rate = megabytes_per_second * 10**6
    assert choose_packing(trials, DiskSpeed(rate, rate)).share == share


@pytest.mark.parametrize(
    "trials", [None, "lz4", [7], [{"sampled_bytes": 0}], [{"packed_bytes": 1}]]
)
def test_nothing_is_assumed_of_data_that_was_never_sampled(trials):
    assert choose_packing(trials, DiskSpeed(MIB, MIB)) is None


@pytest.mark.parametrize(
    ("contents", "least", "most"), [("np.arange(N) % 1000", 0, 0.3), ("rng.bytes(8 * N)", 1, 1)]
)
def test_a_run_that_pages_shows_how_its_data_compresses(tmp_path, contents, least, most):
    program = (
        "import numpy as np; N = 1 << 20; rng = np.random.default_rng(0); "
        f"kept = [{contents} for _ in range(60)]"
    )
    trace = tmp_path / "job.trace"
    run_ebbtide("-c", program, budget="160M", flags=["--trace", trace]).succeeded()
    assert least <= analyse(trace, [], 125 * 10**6).packing.share <= most


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["report", "job.py"], "job.py is not a trace"),
        (["report", "gone"], "cannot read gone"),
        (["report", "job.trace", "--budget", "1M"], "--budget: 1 MiB is too small"),
        (["report", "job.trace", "--disk-speed", "500"], "--disk-speed: 500 bytes is too small"),
        (["report", "job.trace", "-o", "gone/page.html"], "cannot write gone/page.html"),
        (["export", "job.trace", "-o", "./job.trace"], "is the trace itself"),
        (["run", "--trace", "job.py", "data.csv"], "job.py is not a trace, and would be lost"),
        (["run", "--trace", "x", "--stats", "x", "job.py"], "cannot both go to x"),
    ],
)
def test_bad_usage_is_refused_and_nothing_is_lost(real, words, cause):
    folder = real[0].parent
    before = {path: path.read_bytes() for path in folder.iterdir()}
    outcome = ebbtide(*words, cwd=folder)
    assert (outcome.status, outcome.stdout) == (2, "")
    assert cause in outcome.stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_trace_past_the_limit_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(trace_reader, "MAX_EVENTS", 100)
    with pytest.raises(UsageError, match="more than 100 events"):
        read_allocations(loop_trace(tmp_path / "trace", 1))


ODD_VALUES = [0, -1, 1, 5e9, 1 << 61, 10**400, float("nan"), None, "x\0", ["\udcff", 1], True]
SAMPLED = ["microseconds", "unpageable_bytes", "spill_written_bytes", "stall_microseconds"]


@pytest.mark.parametrize("rounds", [80, pytest.param(5000, marks=pytest.mark.long)])
def test_a_senseless_trace_is_reported_or_refused(tmp_path, rounds):
    reported = 0
    for seed in range(rounds):
        rng = random.Random(seed)
        builder = TraceBuilder(path := tmp_path / "trace", command=rng.choice(ODD_VALUES))
        for process in range(rng.randrange(3)):
            builder.start(process)
        for _ in range(rng.randrange(40)):
            address = BASE + rng.randrange(8) * rng.choice([64, PAGE])
            size = rng.choice([0, 64, PAGE, 9 * MIB])
            if rng.random() < 0.03:
                address, size = (rng.choice([old, rng.getrandbits(64)]) for old in (address, size))
            builder.now = max(builder.now + rng.choice([0, 0, -5000]), 0)
            builder.add(rng.randrange(2), rng.choice([3, 3, 7, *range(16)]), address, size, 1)
            if rng.random() < 0.1:
                builder.sample(**{rng.choice(SAMPLED): rng.choice(ODD_VALUES)})
        builder.close(exit_status=rng.choice(ODD_VALUES), lost_events=rng.choice(ODD_VALUES))
        with contextlib.suppress(UsageError):
            analysis = analyse(path, [], GIB)
            json.dumps(analysis.to_json(), allow_nan=False)
            terminal.print_summary(analysis)
            for chart in (charts.memory_chart, charts.traffic_chart, charts.lines_chart):
                json.dumps([chart(analysis), charts.curve_chart(analysis)], allow_nan=False)
            snapshot_of(analysis.recording)
            reported += 1
    assert reported > rounds // 4


def test_no_budget_is_recommended_from_a_killed_job(tmp_path):
    program = "import os; data = b'x' * (200 << 20); os.kill(os.getpid(), 9)"
    run_ebbtide("-c", program, flags=["--trace", tmp_path / "job.trace"])
    command = ("report", tmp_path / "job.trace", "--disk-speed", "1G")
    text = ebbtide(*command).succeeded().stdout
    assert "No budget can be recommended\nThe job was killed" in text
    assert "--budget" not in text
    assert not json.loads(ebbtide(*command, "--json").stdout)["is_predictable"]


def test_traffic_that_the_trace_cannot_explain_is_not_predicted(real, tmp_path):
    assert analyse(real[0], [], GIB).to_json()["is_predictable"]
    builder = TraceBuilder(tmp_path / "job.trace", budget_bytes=256 * MIB)
    builder.start(0)
    builder.allocate(0, PAGE, 400 * MIB, "train.py\t1\tload")
    builder.touch(0, PAGE, 400 * MIB)
    builder.close(spill_read_bytes=46 * GIB, spill_written_bytes=GIB)
    analysis = analyse(tmp_path / "job.trace", [], GIB)
    assert 0 < analysis.mispredicted_bytes < 400 * MIB
    (traced,) = (point for point in analysis.curve.points if point.budget_bytes == 256 * MIB)
    assert traced.read_bytes + traced.written_bytes == 47 * GIB
    assert analysis.curve.recommended.written_bytes == 0
    assert "traffic cannot be predicted" in render_page(analysis)
