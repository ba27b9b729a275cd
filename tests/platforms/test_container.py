"""A container of an ordinary user's: podman with crun, and its stock seccomp profile.

It is in the virtual machine, since only cgroup v2 lets such a user limit a container's memory.
"""

import re
import shlex

import pytest
from guest import STATS
from jobs import SMALL_JOB, assert_intact, findings_of

from support import MIB, ROOT
from support.parity import assert_paged

pytestmark = [pytest.mark.platform, pytest.mark.timeout(7200)]

# The overlay's upper layer goes into the runroot, which is a tmpfs by default.
STORAGE = "--root /scratch/podman/root --runroot /scratch/podman/run"
PODMAN = f"podman --runtime crun --events-backend none {STORAGE}"
# Building an image takes minutes under emulation, so most tests put an overlay on a directory.
ROOT_FILE_SYSTEM = ("--rootfs", "/payload/base:O")
INSTALLED = ("-ePYTHONPATH=/payload/site", "-ePATH=/payload/site/bin:/bin")


def as_user(script):
    environment = "HOME=/home/user PATH=/usr/bin XDG_RUNTIME_DIR=/run/user/1000"
    session = f"env -i -C /home/user {environment} systemd-run --quiet --user --scope"
    enter = "echo $$ > /sys/fs/cgroup/user.slice/user-1000.slice/user@1000.service/init.scope"
    user = "setpriv --reuid user --regid user --init-groups"
    return f"{enter}/cgroup.procs\n{user} {session} bash -ec {shlex.quote(script)}"


@pytest.fixture(scope="module")
def podman_run(guest):
    start = "modprobe overlay; systemctl start user@1000; mkdir -pm 777 /scratch/spill"
    guest.run(start).succeeded()

    def podman_run(mib, *command, options=INSTALLED, image=ROOT_FILE_SYSTEM, then=""):
        flags = ["--rm", "--network=none", f"--memory={mib}m", f"--memory-swap={mib}m"]
        flags += ["-v/scratch/spill:/spill", "-v/scratch:/scratch", "-v/payload:/payload:ro"]
        flags += [f"-eEBBTIDE_STATS={STATS}", "-e_EBBTIDE_CHECKS=on"]
        flags += ["--user=nobody", "--shm-size=64k", *options]
        script = f"{PODMAN} run {shlex.join([*flags, *image, *command])} {then}"
        return guest.run(as_user(script), seconds=3000)

    return podman_run


def build_image(guest, name, job):
    """Its Dockerfile ends with the manual's recipe, and `job` is its train.py."""
    manual = (ROOT / "docs/containers.md").read_text()
    (recipe,) = re.findall(r"```dockerfile\n(.*?)```", manual, re.DOTALL)
    dockerfile = f"FROM scratch\nCOPY --from=base / /\nWORKDIR /app\nCOPY train.py .\n{recipe}"
    flags = f"--layers=false --network=none --build-context base=/payload/base --tag {name}"
    script = f"""
        cd $(mktemp -d)
        echo {shlex.quote(dockerfile)} > Dockerfile
        echo {shlex.quote(job)} > train.py
        {PODMAN} build {flags} .
    """
    guest.run(as_user(script), seconds=3000).succeeded()


def test_the_manuals_dockerfile_spills_with_no_privilege_and_no_userfaultfd(guest, podman_run):
    surroundings = """
import ctypes, os
assert os.getppid() == 1 and os.getuid() != 0
status = open("/proc/self/status").read().split()
assert [int(status[status.index(name) + 1], 16) for name in ("CapEff:", "Seccomp:")] == [0, 2]
assert ctypes.CDLL(None).syscall(323, 1) == -1  # userfaultfd, in user mode only
"""
    build_image(guest, "my-image", surroundings + SMALL_JOB)
    outcome = podman_run(128, image=["my-image"])
    assert_intact(outcome, 128)
    assert outcome.stats["spill_dir"] == "/spill"


def test_doctor_passes_with_userfaultfd_refused(podman_run):
    findings = findings_of(podman_run(256, "ebbtide", "doctor", "--json"))
    assert findings["memory limit"]["detail"] == "256 MiB, from cgroup v2 /sys/fs/cgroup"
    assert "overlay" in findings["spill directory"]["detail"]
    assert findings["subpages"]["detail"].startswith("by mappings")
    assert findings["system calls"]["verdict"] == "ok"


def test_a_read_only_root_is_no_place_to_spill_to(podman_run):
    outcome = podman_run(128, "ebbtide", "run", "-c", "pass", options=[*INSTALLED, "--read-only"])
    assert outcome.status == 2
    assert "/var/tmp is in RAM (tmpfs)" in outcome.stderr


def test_as_pid_1_it_reaps_orphans_and_passes_a_stop_on(podman_run):
    program = """
import os, pathlib, subprocess, time
assert os.getppid() == 1
orphan = subprocess.check_output("sleep 1 >/dev/null & echo $!", shell=True, text=True)
while os.path.exists(f"/proc/{orphan.strip()}"):
    time.sleep(0.1)
pathlib.Path("/spill/ready").touch()
time.sleep(600)
"""
    stop = f"""& until [ -e /scratch/spill/ready ]; do sleep 1; kill -0 $!; done
        {PODMAN} stop --time 300 stopped; wait $!"""
    outcome = podman_run(
        256, "ebbtide", "run", "-c", program, options=[*INSTALLED, "--name=stopped"], then=stop
    )
    assert (outcome.status, outcome.stats["exit_status"]) == (143, 143)


def test_the_wheel_runs_the_example_in_512_mib_where_there_is_no_compiler(podman_run):
    script = """
        if which cc gcc c++ g++ clang; then exit 1; fi
        python3 $(echo /payload/wheels/pip-*.whl)/pip install -q --no-compile --user ebbtide
        exec ~/.local/bin/ebbtide run /payload/heat.py
    """
    options = ["-eHOME=/tmp", "-ePIP_NO_INDEX=1", "-ePIP_FIND_LINKS=/payload/wheels"]
    options += ["-ePIP_BREAK_SYSTEM_PACKAGES=1"]
    outcome = podman_run(512, "sh", "-ec", script, options=options).succeeded()
    assert "correct: every cell" in outcome.stdout
    assert (outcome.stats["budget_bytes"], outcome.stats["spill_dir"]) == (512 * MIB, "/var/tmp")
    assert_paged(outcome)
