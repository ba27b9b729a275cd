"""`ebbtide replay`: the figures, and the pool behind them."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from ebbtide._replay.allocations import LARGEST_FILE, Allocations, steps_of
from ebbtide._replay.figures import measure
from ebbtide._replay.files import read_allocations
from ebbtide._replay.placement import place
from support import EBBTIDE, GIB, MIB, code, run, run_ebbtide

PAGE = 2 * MIB
TABLE = f"id,lower,upper,size\na,0,2,{50 * GIB}\nb,1,3,{30 * GIB}\nc,2,4,{40 * GIB}\n"


def replay(*words, **options):
    return run([*EBBTIDE, "replay", *words], **options)


def random_allocations(seed, count):
    rng = np.random.default_rng(seed)
    starts = rng.integers(0, 1000, count)
    sizes = (2 ** rng.uniform(16, 24.5, count)).astype(np.int64)
    return Allocations(sizes, steps_of(starts, starts + rng.integers(1, 200, count)))


def test_an_80_gb_job_replays_in_little_memory(tmp_path):
    (tmp_path / "job.csv").write_text(TABLE)
    outcome = replay(tmp_path / "job.csv", "--json", cap_mib=128).succeeded()
    assert json.loads(outcome.stdout) == {
        "format_version": 1,
        "blocks": 3,
        "page_bytes": PAGE,
        "largest_block_bytes": 50 * GIB,
        "peak_live_bytes": 80 * GIB,
        "peak_physical_bytes": 80 * GIB,
        "peak_offloaded_bytes": 0,
        "budget_bytes": None,
        "recorded_peak_bytes": None,
    }


@pytest.mark.parametrize(
    ("budget", "physical", "verdict"),
    [("64G", "64.0 GiB", "16.0 GiB is offloaded at the peak"), ("1T", "80.0 GiB", "fits")],
)
def test_a_budget_caps_physical_memory(budget, physical, verdict):
    text = replay("/dev/stdin", "--budget", budget, stdin=TABLE).succeeded().stdout
    assert f"peak physical  {physical}" in text
    assert verdict in text


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["gone\x1b[2J.csv"], r"cannot read gone\x1b[2J.csv: No such file"),
        (["."], "Is a directory"),
        (["job.csv", "--budget", "lots"], "--budget: 'lots' is not a size"),
        (["job.csv", "--budget", "512"], "512 bytes is less than one page"),
        (["job.csv", "--device", "1"], "only a memory snapshot has devices"),
        (["huge.csv"], "larger than the limit of 1,024 MiB"),
    ],
)
def test_bad_usage_is_refused(tmp_path, words, cause):
    (tmp_path / "job.csv").write_text(TABLE)
    with (tmp_path / "huge.csv").open("wb") as huge:
        huge.truncate(LARGEST_FILE + 1)
    outcome = replay(*words, cwd=tmp_path)
    assert (outcome.status, outcome.stdout) == (2, "")
    assert cause in outcome.stderr


def test_a_snapshot_is_known_by_its_contents_and_not_its_name(tmp_path):
    event = {"action": "alloc", "addr": 0, "size": 5}
    (tmp_path / "job.csv").write_bytes(pickle.dumps({"device_traces": [[event]]}))
    assert measure(read_allocations(tmp_path / "job.csv")).peak_live_bytes == 5


@pytest.mark.parametrize("seed", range(3))
def test_physical_memory_is_the_pages_that_hold_live_bytes(seed):
    allocations = random_allocations(seed, 200)
    placement = place(allocations)
    live = {}
    for step, physical in zip(allocations.steps, placement.physical_bytes, strict=True):
        if step >= 0:
            start = int(placement.addresses[step])
            end = start + int(allocations.sizes[step])
            assert all(end <= low or high <= start for low, high in live.values())
            live[step] = start, end
        else:
            del live[~step]
        pages = {p for low, high in live.values() for p in range(low // PAGE, -(-high // PAGE))}
        assert physical == len(pages) * PAGE


def test_blocks_go_where_a_real_job_puts_them():
    allocations = random_allocations(7, 150)
    # Nothing else in this program is large enough to be managed once the blocks begin.
    program = code(f"""
        import ctypes
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        sizes, blocks = {allocations.sizes.tolist()}, {{}}
        for step in {allocations.steps.tolist()}:
            if step >= 0:
                blocks[step] = libc.malloc(sizes[step])
            else:
                libc.free(ctypes.c_void_p(blocks[~step]))
        print([blocks[block] for block in range(len(sizes))])
    """)
    real = np.array(json.loads(run_ebbtide(*program).succeeded().stdout))
    replayed = place(allocations).addresses
    # The interpreter's own blocks are among the small ones, and shift those.
    large = replayed >= replayed[allocations.sizes.argmax()] // 2
    assert 50 < large.sum() < 150
    assert len(set(real[large] - replayed[large])) == 1


@pytest.mark.parametrize(
    ("name", "peak_live", "max_over_live", "recorded_over_live"),
    [
        ("A.1048576.csv", 1_048_576, 2, None),
        ("resnet50.csv", 1_515_472_556, 1.02, None),
        ("pangu_2.6B.csv", 5_530_099_775, 1.02, None),
        ("tiny_bert.csv", 758_936_113, 1.05, None),
        ("bert_base.csv", 15_734_934_689, 1.02, None),
        ("snapshot_1768383987920985470.pkl", 471_498_368, 1.05, 1.170),
        ("snapshot_expandable.pkl", 597_327_488, 1.05, 1.078),
        ("my_snapshot.pickle", 14_401_221_632, 1.02, 1.449),
        ("medium_512_training_memory_snapshot.pickle", 12_426_629_128, 1.019, 1.019),
    ],
)
def test_public_traces(name, peak_live, max_over_live, recorded_over_live):
    folder = os.environ.get("PUBLIC_TRACES")
    if folder is None:
        pytest.skip("set PUBLIC_TRACES to a folder of the traces in docs/reports.md")
    figures = measure(read_allocations(next(Path(folder).rglob(name))))
    assert figures.peak_live_bytes == peak_live
    assert peak_live <= figures.peak_physical_bytes <= max_over_live * peak_live
    if recorded_over_live is not None:
        assert round(figures.recorded_peak_bytes / peak_live, 3) == recorded_over_live
