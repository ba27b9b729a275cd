"""An emulated AArch64 machine: its kernels, its disk, and the running of jobs in it."""

import json
import os
import re
import shlex
import shutil
from dataclasses import dataclass, field

import pytest
from host import BUILD_SECONDS, build, pip, require_programs
from toolchain import CACHE, Toolchain, python_prefix
from wheel_installs import wheel

from support import ROOT, Outcome, run

FOLDER = CACHE / "arm"
PYTHON = "3.11"
# The first series whose tensors come from mimalloc, and the last that needs no CUDA libraries.
TORCH = "torch==2.10.0"
_HOST_PROGRAMS = {"qemu-system-aarch64": "qemu-system-arm", "mke2fs": "e2fsprogs"}
_KERNEL_PROGRAMS = {"flex": "flex", "bison": "bison", "bc": "bc", "gcc": "gcc"}
# Debian has no kernel with 64 KiB pages. This is the least that the jobs need.
_KERNEL_OPTIONS = """
    ARM64_64K_PAGES ARM64_VA_BITS_48 SMP PRINTK BUG TTY SERIAL_AMBA_PL011 SERIAL_AMBA_PL011_CONSOLE
    PCI PCI_HOST_GENERIC BLOCK BLK_DEV_NVME EXT4_FS DEVTMPFS PROC_FS PROC_SYSCTL
    PROC_PAGE_MONITOR PROC_CHILDREN SYSFS SHMEM TMPFS BINFMT_ELF BINFMT_SCRIPT MULTIUSER FUTEX EPOLL
    SIGNALFD TIMERFD EVENTFD AIO ADVISE_SYSCALLS MEMBARRIER POSIX_TIMERS HIGH_RES_TIMERS NO_HZ_IDLE
    FILE_LOCKING CGROUPS MEMCG TRANSPARENT_HUGEPAGE USERFAULTFD CROSS_MEMORY_ATTACH NET UNIX INET
    POSIX_MQUEUE SYSVIPC INOTIFY_USER SLUB
"""
_INIT = """#!/bin/sh
export PATH=/python/bin:/bin PYTHONPATH=/packages:/wheel HOME=/tmp EBBTIDE_SPILL_DIR=/tmp
export _EBBTIDE_CHECKS=on OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
export LD_LIBRARY_PATH=/python/lib  # for libstdc++ and libgcc_s
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t devtmpfs devtmpfs /dev
mkdir /dev/shm && mount -t tmpfs tmpfs /dev/shm
ip link set lo up
echo +memory > /sys/fs/cgroup/cgroup.subtree_control
job() {
  mkdir /tmp/$1 /sys/fs/cgroup/$1
  cd /tmp/$1
  echo $2M > /sys/fs/cgroup/$1/memory.max
  (echo 0 > /sys/fs/cgroup/$1/cgroup.procs; exec sh -c "$3") < /dev/null > stdout 2> stderr
  echo $? > status
  for part in status stdout stderr stats.json; do
    echo "<$1 $part>$(cat $part 2> /dev/null)</$1>"
  done
}
cat /dev/nvme0n2 > /jobs
. /jobs
poweroff -f
"""


@dataclass(frozen=True)
class Job:
    limit_mib: int
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)


def debian_kernel():
    """Debian's own, with 4 KiB pages."""
    return next(_unpacked("linux-image-cloud-arm64").glob("boot/vmlinuz-*"))


def kernel_with_64_kib_pages():
    """Built from Debian's source, which takes some minutes the first time."""
    image = FOLDER / "Image-64k"
    if image.exists():
        return image
    require_programs(_KERNEL_PROGRAMS)
    (archive,) = _unpacked("linux-source").glob("usr/src/linux-source-*.tar.xz")
    source = FOLDER / archive.name.removesuffix(".tar.xz")
    if not (source / ".config").exists():
        build(["tar", "-xf", archive, "-C", FOLDER])
    make = ["make", "-s", "ARCH=arm64", f"CROSS_COMPILE={Toolchain.install('aarch64').tool('')}"]
    enable = [word for option in _KERNEL_OPTIONS.split() for word in ("-e", option)]
    disable = ["-d", "ARM64_4K_PAGES", "-d", "ARM64_VA_BITS_39", "-d", "SLOB", "-d", "IPV6"]
    for command in (
        [*make, "tinyconfig"],
        ["scripts/config", *enable, *disable],
        [*make, "olddefconfig"],
        [*make, f"-j{os.cpu_count()}", "Image"],
    ):
        build(command, cwd=source)
    shutil.move(source / "arch/arm64/boot/Image", image)
    shutil.rmtree(source)
    return image


def make_disk(programs):
    """An image with glibc 2.28, Python, the wheel, the cases, and a copy of that directory."""
    require_programs(_HOST_PROGRAMS)
    root, disk = FOLDER / "root", FOLDER / "disk"
    if not (root / "bin/sh").exists():
        _make_base(root)
    for name in ("wheel", "cases", "programs"):
        shutil.rmtree(root / name, ignore_errors=True)
    _pip_install(root / "wheel", "--no-deps", wheel(PYTHON, "aarch64"))
    shutil.copytree(ROOT / "tests/cases", root / "cases")
    shutil.copytree(programs, root / "programs")
    (root / "init").write_text(_INIT)
    (root / "init").chmod(0o755)
    disk.unlink(missing_ok=True)
    make = ["mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", root, disk, "6G"]
    build(make)
    return disk


def run_jobs(kernel, disk, jobs, folder):
    """Boots once, runs each job under its limit, and gives their outcomes.

    The machine reads its jobs from a second disk, and prints how they end to `folder`/console.
    """
    script = ""
    for number, job in enumerate(jobs):
        command = shlex.join(["env", *(f"{k}={v}" for k, v in job.env.items()), *job.command])
        script += shlex.join(["job", f"job{number}", str(job.limit_mib), command]) + "\n"
    (folder / "jobs").write_text(script.ljust(64 << 10))
    qemu = ["qemu-system-aarch64", "-machine", "virt", "-cpu", "neoverse-n1", "-smp", "2"]
    qemu += ["-m", "3G", "-nic", "none", "-display", "none", "-no-reboot", "-kernel", kernel]
    qemu += ["-serial", f"file:{folder}/console", "-snapshot", "-device", "nvme,serial=disks"]
    for name, path in {"root": disk, "jobs": folder / "jobs"}.items():
        qemu += ["-drive", f"file={path},if=none,id={name},format=raw"]
        qemu += ["-device", f"nvme-ns,drive={name}"]
    qemu += ["-append", "root=/dev/nvme0n1 rw rootwait init=/init console=ttyAMA0 panic=-1 quiet"]
    run(qemu, timeout=BUILD_SECONDS).succeeded()
    console = (folder / "console").read_text(errors="replace")
    return [_outcome(f"job{number}", console) for number in range(len(jobs))]


def _outcome(name, console):
    parts = re.findall(f"<{name} \\S+?>(.*?)</{name}>", console, re.DOTALL)
    assert len(parts) == 4, console
    status, stdout, stderr, stats = parts
    return Outcome(int(status), f"{stdout}\n", stderr, json.loads(stats or "{}"))


def _make_base(root):
    shutil.rmtree(root, ignore_errors=True)
    for name in ("bin", "dev", "proc", "sys", "tmp", "usr"):
        (root / name).mkdir(parents=True)
    shutil.copytree(Toolchain.install("aarch64").sysroot / "lib64", root / "lib64", symlinks=True)
    (root / "lib").symlink_to("lib64")
    unused = shutil.ignore_patterns("*.a", "include", "share", "test")
    shutil.copytree(python_prefix(PYTHON, "aarch64"), root / "python", True, unused)
    _pip_install(root / "packages", "numpy", "rich", "typer", "typing-extensions")
    # pip would choose its requirements for this machine's processor, and fetch all of CUDA.
    _pip_install(root / "packages", "--no-deps", TORCH)
    # Compiling under emulation would take longer than the jobs.
    compile_all = [python_prefix(PYTHON) / "bin/python", "-m", "compileall", "-q"]
    unneeded = "pygments|/test|_inductor|_dynamo|onnx|f2py|distributed/"
    run([*compile_all, "-x", unneeded, root / "packages"], timeout=BUILD_SECONDS)
    shutil.copy(next(_unpacked("busybox-static").glob("**/bin/busybox")), root / "bin")
    applets = "cat cut env ip mkdir mount poweroff rm sleep sync timeout true sh"
    for name in applets.split():
        (root / "bin" / name).symlink_to("busybox")


def _pip_install(target, *arguments):
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 29)]
    options = ["--python-version", PYTHON, "--only-binary=:all:", "--no-compile", *platforms]
    pip("install", "--target", target, *options, *arguments)


def _unpacked(package):
    """Debian's arm64 package, or the one that it stands for. The system's apt state is not used."""
    folder = FOLDER / package
    if folder.exists():
        return folder
    require_programs({"apt-get": "apt", "dpkg-deb": "dpkg"})
    state = FOLDER / "apt"
    (state / "lists/partial").mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    settings = {"Dir::State": state, "Dir::State::status": state / "status", "Dir::Cache": state}
    settings |= {"APT::Architecture": "arm64", "APT::Architectures": "arm64"}
    options = [word for name, value in settings.items() for word in ("-o", f"{name}={value}")]
    run(["apt-get", *options, "update"], timeout=BUILD_SECONDS)  # other sources may lack arm64
    found = run(["apt-cache", *options, "depends", package])
    if found.status != 0 or not found.stdout:
        pytest.skip(f"this system's apt sources have no {package} for arm64")
    (name,) = re.findall(r"Depends: (linux-\S+)", found.stdout) or [package]
    build(["apt-get", *options, "download", name], cwd=state)
    (archive,) = state.glob(f"{name}_*.deb")
    run(["dpkg-deb", "-x", archive, state / package]).succeeded()
    archive.unlink()
    return (state / package).rename(folder)
