"""`ebbtide doctor`, on this machine and on ones with something wrong."""

import json
import shutil

import pytest

from ebbtide._doctor import disk, drivers, machine
from ebbtide._doctor.finding import Finding
from ebbtide._system.disk_speed import DiskSpeed, measure_disk
from ebbtide._system.spill_dir import choose_spill_dir
from support import EBBTIDE, GIB, MIB, WITHOUT_TRAPS, require, run
from support.accelerators import build_fake

TOPICS = [
    "installation",
    "memory limit",
    "budget",
    "huge pages",
    "overcommit",
    "system calls",
    "process locks",
    "measurement",
    "NUMA",
    "drivers",
    "allocators",
    "spill directory",
    "spill space",
    "spill speed",
    "compression",
    "subpages",
    "round trip",
]


def examine(*flags, before=(), **options):
    """Returns the exit status, and the findings by topic."""
    outcome = run([*before, *EBBTIDE, "doctor", "--json", *flags], **options)
    report = json.loads(outcome.stdout)
    assert (report["format_version"], report["run_works"]) == (1, outcome.status == 0)
    assert all((each["verdict"] == "ok") != bool(each["remedy"]) for each in report["findings"])
    return outcome.status, {finding["topic"]: finding for finding in report["findings"]}


def test_a_healthy_container_passes_and_its_limit_is_traced_to_its_cgroup(tmp_path):
    stats = tmp_path / "stats.json"
    status, findings = examine("--budget", "50%", cap_mib=256, env={"EBBTIDE_STATS": str(stats)})
    findings.pop("cgroup", None)  # only under version 2
    assert (status, list(findings)) == (0, TOPICS)
    assert findings["memory limit"]["detail"].startswith("256 MiB, from cgroup v")
    assert findings["budget"]["detail"].startswith("128 MiB, from --budget")
    assert findings["round trip"]["detail"].endswith("budget of 96 MiB and came back intact")
    assert not stats.exists()


def test_each_error_is_shown_with_its_remedy():
    flags = ["--spill-dir", "\x1b[2Jgone", "--numa", "4096"]
    outcome = run([*EBBTIDE, "doctor", *flags], env={"EBBTIDE_BUDGET": "512"})
    assert outcome.status == 1
    lines = outcome.stdout.splitlines()
    errors = [at for at, line in enumerate(lines) if line.startswith("error")]
    causes = ["EBBTIDE_BUDGET: '512' is too small", "no NUMA node 4096", r"\x1b[2Jgone does not"]
    assert all(cause in lines[at] for at, cause in zip(errors, causes, strict=True))
    assert all(lines[at + 1].lstrip().startswith("remedy: ") for at in errors)
    assert lines[-1] == "ebbtide run would NOT work here."
    assert "\x1b" not in outcome.stdout


def test_a_disk_that_takes_too_little_fails_the_round_trip():
    require("prlimit", "--version")
    status, findings = examine(before=["prlimit", f"--fsize={8 * MIB}"])
    assert (status, findings["round trip"]["verdict"]) == (1, "error")
    assert "ulimit -f" in findings["round trip"]["remedy"]


def test_the_disk_is_measured_without_leaving_a_file(tmp_path):
    speed = measure_disk(tmp_path)
    assert min(speed.read_bytes_per_second, speed.write_bytes_per_second) > 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("speed", "verdict", "ending"),
    [
        (DiskSpeed(2 * GIB, GIB), "ok", "writes 1,024 MiB/s, reads 2,048 MiB/s"),
        (DiskSpeed(128 * MIB, 64 * MIB), "warning", "goes out and back costs 24 s"),
        (DiskSpeed(GIB, GIB, direct=False), "warning", "through the page cache"),
    ],
)
def test_a_poor_disk_gets_a_warning(speed, verdict, ending):
    finding = disk.judge_speed(speed)
    assert finding.verdict == verdict
    assert finding.detail.endswith(ending)


def test_a_spill_limit_beyond_the_free_space_gets_a_warning():
    directory = choose_spill_dir(None, "--spill-dir")
    assert disk.check_space(directory, 2 * shutil.disk_usage(directory).total).verdict == "warning"


@pytest.mark.parametrize(
    ("mode", "enabled", "remedy"),
    [
        ("always [madvise] never", 1, None),
        ("always madvise [never]", 0, "echo madvise"),
        ("[always] madvise never", 0, "PR_SET_THP_DISABLE"),
    ],
)
def test_huge_pages(tmp_path, mode, enabled, remedy):
    (tmp_path / "self").mkdir()
    (tmp_path / "self/status").write_text(f"THP_enabled:\t{enabled}\n")
    (tmp_path / "mode").write_text(mode)
    finding = machine.check_huge_pages(tmp_path / "mode", tmp_path)
    assert remedy in finding.remedy if remedy else finding.verdict == "ok"


def test_strict_overcommit_gets_a_warning(tmp_path):
    (tmp_path / "sys/vm").mkdir(parents=True)
    (tmp_path / "sys/vm/overcommit_memory").write_text("2\n")
    assert machine.check_overcommit(tmp_path).verdict == "warning"


def test_other_allocators_are_told_apart(tmp_path):
    (preload := tmp_path / "ld.so.preload").write_text("/lib/libasan.so.8\n")
    environment = {"LD_PRELOAD": "libm.so:/lib/libjemalloc.so.2", "ARROW_DEFAULT_MEMORY_POOL": "x"}
    findings = machine.check_allocators(environment | WITHOUT_TRAPS, preload)
    assert [(each.detail.split()[0], each.remedy) for each in findings] == [
        ("libjemalloc.so.2", None),
        ("libasan.so.8", f"take it out of {preload}"),
        ("Arrow", "unset ARROW_DEFAULT_MEMORY_POOL"),
    ]


def test_a_broken_driver_is_a_warning_and_harms_nothing(monkeypatch, tmp_path):
    require("cc", "--version")
    sources = {
        "libcuda.so.1": "int no_driver_here;",
        "libascendcl.so": "__attribute__((constructor)) void fail(void) { __builtin_trap(); }",
    }
    for name, source in sources.items():
        run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name], stdin=source).succeeded()
    (tmp_path / "libgmem.so").write_text("not a library")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    cuda, ascend, gmem = findings = list(drivers.check_drivers())
    assert {finding.verdict for finding in findings} == {"warning"}
    assert "libcuda.so.1" in cuda.detail
    assert ascend.detail == "ascend:0 crashes its process"
    assert gmem.detail.startswith("libgmem.so does not load")


def test_a_working_driver_is_opened(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(build_fake("ascend").parent))
    assert Finding.ok("drivers", "ascend:0 opens through libascendcl.so") in drivers.check_drivers()


@pytest.mark.parametrize(("zstd", "verdict"), [("1.5.4", "ok"), (None, "warning")])
def test_one_codec_is_enough(zstd, verdict):
    finding = disk.check_compression({"liblz4.so.1": None, "libzstd.so.1": zstd})
    assert finding.verdict == verdict
    assert "liblz4.so.1 is missing" in finding.detail
