"""`ebbtide kernel install`, and the real kernel that it adds."""

import contextlib
import json
import sys
import sysconfig
import venv
from pathlib import Path

import ipykernel
import pytest
from jupyter_client.manager import start_new_kernel

from support import (
    EBBTIDE,
    MIB,
    PAGING_JOB,
    TIMEOUT_SECONDS,
    code,
    process_state,
    read_stats,
    run,
    run_stock,
    started,
    wait_until,
)


@pytest.fixture(autouse=True)
def _own_jupyter_directories(monkeypatch, tmp_path):
    for name in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))


def install(*flags, **options):
    return run([*EBBTIDE, "kernel", "install", *flags], **options)


def execute(client, cell, on_output=lambda text: None):
    """Returns the reply, and what the cell printed."""
    printed = []

    def collect(message):
        if message["msg_type"] == "stream":
            printed.append(message["content"]["text"])
            on_output(printed[-1])

    reply = client.execute_interactive(
        cell, output_hook=collect, stop_on_error=False, timeout=TIMEOUT_SECONDS
    )
    return reply["content"], "".join(printed)


def test_a_kernel_pages_survives_an_interrupt_and_shuts_down(monkeypatch, tmp_path):
    assert 'Installed "Python (ebbtide, 256M)"' in install("--budget", "256M").succeeded().stdout
    digest = run_stock(*code(PAGING_JOB)).succeeded().stdout
    monkeypatch.setenv("EBBTIDE_STATS", str(stats := tmp_path / "stats.json"))
    manager, client = start_new_kernel(TIMEOUT_SECONDS, kernel_name="ebbtide")
    try:
        assert execute(client, PAGING_JOB)[1] == digest
        endless = "print('begun', flush=True)\nwhile True: sum(a.sum() for a in arrays)"
        reply, _ = execute(client, endless, on_output=lambda _: manager.interrupt_kernel())
        assert reply["ename"] == "KeyboardInterrupt"
        again = "print(hashlib.sha256(np.concatenate(arrays).data).hexdigest())"
        assert execute(client, again)[1] == digest
        client.shutdown()
        wait_until(lambda: not manager.is_alive())
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    figures = read_stats(stats)
    assert (figures["budget_bytes"], figures["budget_held"]) == (256 * MIB, True)
    assert figures["spill_written_bytes"] > 256 * MIB
    assert figures["exit_status"] == 0


@contextlib.contextmanager
def running_kernel(**options):
    manager, client = start_new_kernel(TIMEOUT_SECONDS, kernel_name="ebbtide", **options)
    try:
        yield client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def wait_for_output(client, cell, kind):
    """Returns the first output of that kind that the cell gets, whether or not the cell ends."""
    request = client.execute(cell)
    while True:
        message = client.get_iopub_msg(timeout=TIMEOUT_SECONDS)
        if (message["msg_type"], message["parent_header"].get("msg_id")) == (kind, request):
            return message["content"]


def test_a_notebook_has_its_figures_its_budget_and_its_warnings(tmp_path):
    install("--budget", "256M").succeeded()
    (tmp_path / "zmq.py").write_text("raise SystemExit('the kernel imported a file of the user')")
    with running_kernel(cwd=tmp_path) as client:
        assert "in a budget of 256 MiB" in execute(client, "%ebbtide")[1]
        assert "in a budget of 200 MiB" in execute(client, "%ebbtide budget 200M")[1]
        assert "'lots' is not a size" in execute(client, "%ebbtide budget lots")[1]
        assert "write %ebbtide for" in execute(client, "%ebbtide 4G")[1]
        assert execute(client, "import ebbtide; ebbtide.ensure('1G')")[0]["status"] == "ok"

        unpageable = "import mmap; m = mmap.mmap(-1, 200 << 20); m[::4096] = bytes(200 << 8)"
        warning = wait_for_output(client, f"{unpageable}; __import__('time').sleep(600)", "stream")
        assert warning["name"] == "stderr"
        assert warning["text"].startswith("ebbtide: warning: ")
        assert "%ebbtide budget SIZE" in warning["text"]


def test_a_kernel_in_another_environment_says_why_it_was_stopped(tmp_path):
    # The environment borrows ipykernel. An editable install of ebbtide does not come with it.
    venv.create(environment := tmp_path / "their env", symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": environment})
    Path(packages, "borrowed.pth").write_text(str(Path(ipykernel.__file__).parents[1]))
    Path(packages, "ebbtide.py").write_text("whose = 'theirs'")
    install("--budget=200M", "--spill-limit=8M", "--python", environment).succeeded()
    with running_kernel() as client:
        cell = "import sys, ebbtide; print(sys.prefix, ebbtide.whose)"
        assert execute(client, cell)[1] == f"{environment} theirs\n"
        assert "in a budget of 200 MiB" in execute(client, "%ebbtide")[1]
        overflow = """
            import ctypes
            calloc = ctypes.CDLL(None).calloc
            calloc.restype = ctypes.c_void_p
            ctypes.memset(calloc(400 << 20, 1), 1, 400 << 20)
        """
        (line,) = wait_for_output(client, overflow, "error")["traceback"]
        assert line.startswith("ebbtide: stopped: the spill file")


def test_a_plain_kernel_is_told_how_to_get_a_budget():
    manager, client = start_new_kernel(TIMEOUT_SECONDS)
    try:
        reply, _ = execute(client, "import ebbtide; ebbtide.ensure('1G')")
        assert "ebbtide kernel install" in reply["evalue"]
        assert "ebbtide kernel install" in execute(client, "%load_ext ebbtide\n%ebbtide")[1]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_kernel_ends_when_its_server_is_killed():
    install("--budget", "256M").succeeded()
    server = code(f"""
        from jupyter_client.manager import start_new_kernel
        manager, client = start_new_kernel({TIMEOUT_SECONDS}, kernel_name="ebbtide")
        print(manager.provisioner.pid, flush=True)
        input()
    """)
    with started([sys.executable, *server]) as process:
        launcher = int(process.stdout.readline())
        process.kill()
    wait_until(lambda: process_state(launcher) in (None, "Z"))


def test_installing_again_replaces_only_our_own_kernel(tmp_path):
    spec = tmp_path / "env/share/jupyter/kernels/big/kernel.json"
    flags = ["--prefix", "env", "--name", "Big", "--spill-dir", "."]
    install(*flags, "--budget", "100M", cwd=tmp_path).succeeded()
    install(*flags, "--budget", "50%", cwd=tmp_path).succeeded()
    command = " ".join(json.loads(spec.read_text())["argv"])
    assert f"--budget 50% --spill-dir {tmp_path} --" in command

    spec.write_text(theirs := '{"argv": ["julia"]}')
    outcome = install(*flags, cwd=tmp_path)
    assert (outcome.status, spec.read_text()) == (2, theirs)
    assert "holds another kernel" in outcome.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--budget", "lots"], "'lots' is not a size"),
        (["--name", ".."], "will not do for Jupyter"),
        (["--prefix", "/dev/null"], "cannot install in /dev/null"),
        (["--python", "no/such/python"], "there is no Python at no/such/python"),
        (["--python", "true"], "is not a working Python 3.11"),
    ],
)
def test_a_bad_option_installs_nothing(tmp_path, flags, cause):
    outcome = install(*flags)
    assert (outcome.status, list(tmp_path.iterdir())) == (2, [])
    assert cause in outcome.stderr


def test_a_missing_ipykernel_comes_with_its_remedy(tmp_path):
    (tmp_path / "ipykernel.py").write_text("raise ImportError")
    outcome = install(env={"PYTHONPATH": str(tmp_path)})
    assert outcome.status == 2
    assert "-m pip install ipykernel" in outcome.stderr
