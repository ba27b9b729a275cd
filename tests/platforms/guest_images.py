"""Builds the virtual machine's disks from Debian's packages, and keeps them in build/platforms."""

import hashlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from support import ROOT, run

CACHE = ROOT / "build" / "platforms"
HERE = Path(__file__).parent
_PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
_BUILD_SECONDS = 1800

_GUEST_PACKAGES = (
    "linux-image-cloud-amd64,systemd-sysv,udev,dbus,dbus-user-session,libpam-systemd,iproute2,"
    "python3,podman,crun,uidmap,e2fsprogs,xfsprogs,btrfs-progs,slurmctld,slurmd,slurm-client"
)
_IMAGE = "python3,libstdc++6"  # the container's packages
_SMALL_INITRAMFS = """
mkdir -p "$1/etc/initramfs-tools/conf.d"
echo MODULES=list > "$1/etc/initramfs-tools/conf.d/small"
"""
_SET_UP_GUEST = """
printf '%s\\n' virtio_pci virtio_blk >> "$1/etc/initramfs-tools/modules"
chroot "$1" update-initramfs -u
chroot "$1" useradd --create-home --uid 1000 user
echo guest > "$1/etc/hostname"
echo '127.0.0.1 localhost guest' > "$1/etc/hosts"
mkdir "$1/payload" "$1/scratch"
echo '/dev/vdb /payload ext4 ro 0 0' > "$1/etc/fstab"
echo '/dev/vdc /scratch ext4 defaults 0 0' >> "$1/etc/fstab"
cat > "$1/etc/systemd/system/agent.service" <<END
[Unit]
Wants=dbus.service systemd-logind.service systemd-user-sessions.service
After=dbus.service systemd-logind.service systemd-user-sessions.service
[Service]
ExecStart=/usr/bin/python3 /payload/guest_agent.py
Environment=PATH=/payload/site/bin:/usr/sbin:/usr/bin PYTHONPATH=/payload/site _EBBTIDE_CHECKS=on
OOMPolicy=continue
END
"""


def require_programs(packages):
    """Installs the Debian package of each missing program, or skips the test."""
    wanted = [package for program, package in packages.items() if shutil.which(program) is None]
    if not wanted:
        return
    if os.geteuid() != 0 or shutil.which("apt-get") is None:
        pytest.skip(f"needs Debian's {', '.join(wanted)}")
    apt = ["apt-get", "-o", "DPkg::Lock::Timeout=600", "--yes", "--no-install-recommends"]
    run([*apt, "update"], timeout=_BUILD_SECONDS)
    run([*apt, "install", *wanted], timeout=_BUILD_SECONDS).succeeded()


def system_disk():
    """Returns a directory with the `kernel`, its `initrd`, and the `root` file system."""

    def build(directory):
        root = directory / "tree"
        hooks = [f"--setup-hook={_SMALL_INITRAMFS}", f"--customize-hook={_SET_UP_GUEST}"]
        _bootstrap(_GUEST_PACKAGES, root, *hooks)
        shutil.copy(root / "vmlinuz", directory / "kernel")
        shutil.copy(root / "initrd.img", directory / "initrd")
        make_ext4(directory / "root", "4G", root)
        shutil.rmtree(root)

    return _cached("guest", build, _GUEST_PACKAGES, _SMALL_INITRAMFS, _SET_UP_GUEST)


def payload_disk(directory):
    """Returns an image with this checkout's wheel, both as a file and installed, and the cases."""
    tree = directory / "payload"
    wheels = tree / "wheels"
    # From the objects of `make build`.
    reuse = ["--no-build-isolation", "--config-settings=build-dir=build/editable"]
    reuse += ["--config-settings=cmake.build-type=RelWithDebInfo"]
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    _pip("wheel", "--no-deps", *reuse, "--wheel-dir", wheels, ROOT, env=path)
    (wheel,) = wheels.iterdir()

    def fetch(cache):
        _pip("download", "--only-binary=:all:", "--dest", cache / "wheels", wheel, "pip")
        (cache / "wheels" / wheel.name).unlink()
        _pip("install", "--no-deps", "--target", cache / "site", *(cache / "wheels").iterdir())

    dependencies = _cached("wheels", fetch, (ROOT / "pyproject.toml").read_text())
    _pip("install", "--no-deps", "--target", tree / "site", wheel)
    script = tree / "site/bin/ebbtide"
    script.write_text("#!/usr/bin/python3\n" + script.read_text().partition("\n")[2])
    shutil.copytree(dependencies, tree, dirs_exist_ok=True)
    base = _cached("container", lambda cache: _bootstrap(_IMAGE, cache / "base.tar"), _IMAGE)
    shutil.copy(base / "base.tar", tree)
    shutil.copytree(ROOT / "tests/cases", tree / "cases")
    shutil.copy(ROOT / "examples/heat.py", tree)
    shutil.copy(HERE / "guest_agent.py", tree)
    run(["chmod", "-R", "a+rX", tree]).succeeded()
    image = make_ext4(directory / "payload.img", "1G", tree)
    shutil.rmtree(tree)
    return image


def make_ext4(image, size, tree=None):
    contents = [] if tree is None else ["-d", tree]
    run(["mke2fs", "-q", "-t", "ext4", *contents, image, size], timeout=_BUILD_SECONDS).succeeded()
    return image


def _bootstrap(packages, target, *options):
    # How this machine reaches its mirrors.
    settings = run(["apt-config", "dump", "--no-empty", "Acquire"]).stdout.splitlines()
    command = ["mmdebstrap", "--variant=essential", f"--include={packages}", *options]
    command += [f"--aptopt={line}" for line in settings if "Check-" in line or "Proxy" in line]
    command += [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "locale", "man")]
    run([*command, "bookworm", target], timeout=_BUILD_SECONDS).succeeded()


def _pip(*arguments, **options):
    run([*_PIP, *arguments], timeout=_BUILD_SECONDS, **options).succeeded()


def _cached(name, build, *recipe):
    directory = CACHE / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    if not directory.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            draft = Path(scratch, name)
            draft.mkdir()
            build(draft)
            draft.rename(directory)
    return directory
