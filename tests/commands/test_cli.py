"""What `ebbtide run` accepts, refuses and reports."""

import ctypes.util
import os
import shutil
from pathlib import Path

import pytest

import ebbtide
from ebbtide._launcher.preload import find_preload_library, with_preload
from support import (
    EBBTIDE,
    MIB,
    PAGING_JOB,
    WITHOUT_TRAPS,
    code,
    read_stats,
    require,
    run,
    run_ebbtide,
    run_stock,
    started,
    wait_until,
)

HELLO = code("print('hello')")
SHOW_CONTEXT = "import sys; print(__name__, sys.argv, sys.path, sys.flags, sys.executable)"


def test_version():
    assert run([*EBBTIDE, "--version"]).succeeded().stdout == f"ebbtide {ebbtide.__version__}\n"


def test_help_shows_the_program_forms_and_the_public_options():
    text = run([*EBBTIDE, "run", "--help"], env={"COLUMNS": "200"}).succeeded().stdout
    for word in ("-m MODULE", "--budget", "--spill-dir", "--spill-limit", "--stats", "--quiet"):
        assert word in text
    assert "torture" not in text


@pytest.mark.parametrize(
    "program",
    [["tools/show.py"], ["-m", "tools.show"], ["-mtools.show"], ["-c", SHOW_CONTEXT], ["-"]],
    ids=["script", "module", "joined", "code", "stdin"],
)
def test_a_program_sees_what_it_would_under_python(tmp_path, program):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/show.py").write_text(SHOW_CONTEXT)
    words = [*program, "--budget", "0", "--help", "-c", "--", "", "a b", "[/red]", "\udcff"]
    stock = run_stock(*words, cwd=tmp_path, stdin=SHOW_CONTEXT).succeeded()
    assert run_ebbtide(*words, cwd=tmp_path, stdin=SHOW_CONTEXT).succeeded().stdout == stock.stdout


def test_any_command_runs_after_two_dashes():
    outcome = run_ebbtide("--", "printf", "%s,", "--quiet", "--", "a b").succeeded()
    assert outcome.stdout == "--quiet,--,a b,"


def test_a_script_without_an_interpreter_line_runs_as_in_a_shell(tmp_path):
    script = tmp_path / "plain"
    script.write_text('echo "got $1"')
    script.chmod(0o755)
    assert run_ebbtide("--", script, "this").succeeded().stdout == "got this\n"


@pytest.mark.parametrize("program", [["missing.py"], ["-m", "missing"]])
def test_a_missing_script_fails_as_under_python(program):
    stock, outcome = run_stock(*program), run_ebbtide(*program, flags=["--quiet"])
    assert (outcome.status, outcome.stderr) == (stock.status, stock.stderr)


@pytest.mark.parametrize(
    ("command", "status", "reason"),
    [("no-such-command", 127, "command not found"), (os.devnull, 126, "Permission denied")],
)
def test_a_command_that_cannot_start_fails_as_in_a_shell(command, status, reason):
    outcome = run_ebbtide("--", command)
    assert (outcome.status, outcome.stderr) == (status, f"ebbtide: error: {command}: {reason}\n")


def test_a_command_that_is_not_installed_gets_a_hint(tmp_path):
    assert "neither a script nor a command" in run_ebbtide("pytset", cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--budget", "lots"], "--budget: 'lots' is not a size"),
        (["--budget", "[/bold]"], "'[/bold]' is not a size"),
        (["--budget", "-1G"], "'-1G' is not a size"),
        (["--budget="], "'' is not a size"),
        (["--budget", "0"], "is zero"),
        (["--budget", "512"], "did you mean 512M?"),
        (["--budget", "63M"], "the smallest budget is 64 MiB"),
        (["--spill-limit", "much"], "--spill-limit: 'much' is not a size"),
        (["--spill-limit", "512"], "--spill-limit: '512' is too small"),
        (["--spill-dir", "[red]gone"], "--spill-dir: [red]gone does not exist"),
        (["--stats", "gone/stats.json"], "--stats: cannot write gone/stats.json"),
        (["--numa", "4096"], "--numa: there is no NUMA node 4096"),
        (["--trace", "gone/job.trace"], "--trace: cannot write gone/job.trace"),
        (["--stats", "."], "not a regular file"),
        (["--[/bold]"], "[/bold]"),
    ],
)
def test_a_bad_option_is_refused_before_the_program_starts(tmp_path, flags, cause):
    outcome = run([*EBBTIDE, "run", "--quiet", *flags, *HELLO], cwd=tmp_path)
    assert (outcome.status, outcome.stdout) == (2, "")
    assert cause in outcome.stderr
    assert "Traceback" not in outcome.stderr


@pytest.mark.parametrize("program", [[], ["--"], ["-m"], ["-c"]])
def test_a_program_is_required(program):
    outcome = run_ebbtide(*program)
    assert outcome.status == 2
    assert "nothing to run" in outcome.stderr


def test_a_job_runs_on_a_numa_node():
    node = next(node.id for node in ebbtide.numa.nodes() if node.total_bytes)
    assert run_ebbtide(*HELLO, flags=["--numa", str(node)]).succeeded().stdout == "hello\n"


def test_options_can_come_from_the_environment(tmp_path):
    path = tmp_path / "stats.json"
    env = {"EBBTIDE_BUDGET": "0.25 gb", "EBBTIDE_STATS": str(path), "EBBTIDE_QUIET": "1"}
    assert run([*EBBTIDE, "run", *HELLO], env=env).succeeded().stderr == ""
    assert read_stats(path)["budget_bytes"] == 256 * MIB
    run([*EBBTIDE, "run", "--budget=300M", *HELLO], env=env).succeeded()
    assert read_stats(path)["budget_bytes"] == 300 * MIB


@pytest.mark.parametrize("name", ["BUDGET", "SPILL_DIR", "SPILL_LIMIT", "STATS", "TRACE"])
def test_a_bad_variable_is_named(name):
    outcome = run([*EBBTIDE, "run", *HELLO], env={f"EBBTIDE_{name}": "/no/such/thing"})
    assert outcome.status == 2
    assert outcome.stderr.startswith(f"ebbtide: error: EBBTIDE_{name}: ")


@pytest.mark.parametrize(
    ("budget", "mib", "lowered"), [(None, 200, False), ("50%", 100, False), ("1G", 200, True)]
)
def test_the_budget_follows_a_real_limit(budget, mib, lowered):
    outcome = run_ebbtide(*HELLO, budget=budget, cap_mib=200).succeeded()
    assert outcome.stats["budget_bytes"] == mib * MIB
    assert ("budget lowered from 1,024 MiB to 200 MiB" in outcome.stderr) == lowered


def test_a_paging_job_ends_with_a_summary_and_stats():
    outcome = run_ebbtide(*code(PAGING_JOB)).succeeded()
    assert outcome.stdout == run_stock(*code(PAGING_JOB)).succeeded().stdout
    memory, traffic = outcome.stderr.splitlines()
    assert "within the budget of 256 MiB" in memory
    stats = outcome.stats
    assert stats["spill_dir"] in traffic
    assert (stats["format_version"], stats["budget_held"], stats["exit_status"]) == (1, True, 0)
    assert 0 < stats["peak_job_bytes"] <= stats["budget_bytes"] == 256 * MIB
    assert stats["peak_live_bytes"] >= 512 * MIB
    assert min(stats["spill_written_bytes"], stats["spill_read_bytes"]) >= 256 * MIB
    assert stats["stall_seconds"] > 0


def test_stats_are_current_when_the_launcher_is_killed(tmp_path):
    path = tmp_path / "stats.json"
    program = code("block = bytearray(100 << 20); input()")
    with started([*EBBTIDE, "run", "--budget=256M", "--stats", path, *program]) as launcher:
        wait_until(lambda: read_stats(path).get("peak_live_bytes", 0) >= 100 * MIB)
        launcher.kill()
    assert read_stats(path)["exit_status"] is None


def test_losing_the_stats_directory_does_not_harm_the_job(tmp_path):
    (tmp_path / "out").mkdir()
    words = ["--stats", "out/stats.json", "--", "mv", "out", "moved"]
    outcome = run([*EBBTIDE, "run", *words], cwd=tmp_path).succeeded()
    assert outcome.stderr.count("warning: cannot write") == 1


def test_the_launcher_imports_nothing_heavy():
    log = run([*EBBTIDE, "run", "--", "true"], env={"PYTHONPROFILEIMPORTTIME": "1"}).succeeded()
    parser, launcher = (
        {line.split("|")[-1].strip() for line in part.splitlines()}
        for part in log.stderr.split("imported package")[1:]
    )
    assert "ebbtide._launcher.job" in launcher
    assert not launcher & {"numpy", "rich", "typer"}
    assert not parser & {"numpy", "rich"}


def test_the_environment_gains_only_what_the_preload_library_needs():
    env = {"LANG": "C", "LC_ALL": "", "LD_PRELOAD": "libm.so.6"}
    stock = set(run(["env", "-0"], env=env).stdout.split("\0"))
    outcome = run_ebbtide("--", "env", "-0", env=env).succeeded()
    ours = set(outcome.stdout.split("\0"))
    tested_apart = ("EBBTIDE_", "POLARS_OVERRIDE_TOTAL_MEMORY_MB=")
    assert {entry for entry in stock ^ ours if not entry.startswith(tested_apart)} == {
        "LD_PRELOAD=libm.so.6",
        f"LD_PRELOAD={find_preload_library()}:libm.so.6",
        "ARROW_DEFAULT_MEMORY_POOL=system",
        f"JOBLIB_TEMP_FOLDER={outcome.stats['spill_dir']}",
    }


@pytest.mark.parametrize(("chosen", "seen"), [(None, "1280"), ("99", "99")])
def test_polars_is_told_of_the_spill_space_under_a_limit(chosen, seen):
    name = "POLARS_OVERRIDE_TOTAL_MEMORY_MB"
    env = {} if chosen is None else {name: chosen}
    outcome = run_ebbtide("--", "printenv", name, flags=["--spill-limit=1G"], cap_mib=256, env=env)
    assert outcome.succeeded().stdout.strip() == seen


def test_the_users_arrow_pool_is_kept():
    chosen = {"ARROW_DEFAULT_MEMORY_POOL": "mimalloc"}
    assert with_preload(chosen, find_preload_library()).items() >= chosen.items()


def test_the_cxx_runtime_goes_before_another_allocator():
    if ctypes.util.find_library("stdc++") is None:
        pytest.skip("libstdc++ is not installed")
    library = find_preload_library()
    preload = with_preload({"LD_PRELOAD": f"{library} libjemalloc.so.2"}, library)["LD_PRELOAD"]
    assert preload == f"{library}:libstdc++.so.6:libjemalloc.so.2"


@pytest.fixture(params=["with space", "with:colon", "with$LIB"])
def oddly_placed_library(request, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / request.param).mkdir()
    return Path(shutil.copy(find_preload_library(), tmp_path / request.param))


def test_the_library_loads_from_a_path_that_ld_preload_cannot_spell(oddly_placed_library):
    """The launcher has ended, and each program in the chain still gets the library just once."""
    launcher = code(f"""
        from pathlib import Path
        from ebbtide._launcher.preload import with_preload

        print(with_preload({{}}, Path({str(oddly_placed_library)!r}))["LD_PRELOAD"])
    """)
    preload = run_stock(*launcher).succeeded().stdout.strip()
    env = {"LD_PRELOAD": preload, "EBBTIDE_JOB": "1:65536:/nonexistent"}
    outcome = run(["env", "env", "sh", "-c", "echo $LD_PRELOAD; cat /proc/self/maps"], env=env)
    assert (outcome.stdout.splitlines()[0], outcome.stderr) == (preload, "")
    assert str(oddly_placed_library) in outcome.stdout


def test_the_library_is_not_linked_where_others_can_write(oddly_placed_library, tmp_path):
    links = tmp_path / f"ebbtide-{os.geteuid()}"
    links.mkdir()
    links.chmod(0o777)
    link = Path(with_preload({}, oddly_placed_library)["LD_PRELOAD"])
    assert link.resolve() == oddly_placed_library.resolve()
    assert not any(links.iterdir())
    shutil.rmtree(link.parent)


def test_a_preload_with_a_similar_name_is_not_taken_for_ours(tmp_path):
    other = tmp_path / "libebbtide.so.notes"
    outcome = run_ebbtide(
        "--", "env", f"LD_PRELOAD={other}", "printenv", "LD_PRELOAD", budget="64M"
    )
    assert outcome.stdout == f"{find_preload_library()}:{other}\n"


def test_a_static_program_runs_with_a_warning(tmp_path):
    source, program = tmp_path / "static.c", tmp_path / "static"
    source.write_text("int main(void) { return 3; }")
    require("cc", "-static", source, "-o", program)
    outcome = run_ebbtide("--", program)
    assert (outcome.status, outcome.stats["preloaded"]) == (3, False)
    assert outcome.stderr.count("the preload did not take") == 1


def test_unpageable_memory_gets_one_warning_and_the_job_goes_on():
    program = code("objects = [str(number) for number in range(3_000_000)]; input(); print('done')")
    with started([*EBBTIDE, "run", "--budget=128M", *program], env=WITHOUT_TRAPS) as launcher:
        warning = launcher.stderr.readline()
        stdout, stderr = launcher.communicate("\n")
    assert "MiB cannot be paged" in warning
    assert "cannot page Python's objects. Keep bulk data in arrays" in warning
    assert (launcher.returncode, stdout) == (0, "done\n")
    assert "warning" not in stderr
    assert "NOT held" in stderr


def test_a_kill_by_the_kernel_is_explained_even_when_quiet():
    program = code("objects = [str(number) for number in range(20_000_000)]")
    outcome = run_ebbtide(
        *program, budget="128M", cap_mib=128, flags=["--quiet"], env=WITHOUT_TRAPS
    )
    assert outcome.status == outcome.stats["exit_status"] == 137
    assert "the kernel killed a process in the job's cgroup, whose limit is 128" in outcome.stderr
    assert "could not be paged" in outcome.stderr
