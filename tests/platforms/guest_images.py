"""Builds the virtual machine's disks from Debian's packages, and keeps them in build/platforms."""

import shutil
from pathlib import Path

from host import bootstrap, build, cached, pip
from wheel_installs import wheel

from support import ROOT

_GUEST_PACKAGES = (
    "linux-image-cloud-amd64,systemd-sysv,udev,dbus,dbus-user-session,libpam-systemd,iproute2,"
    "python3,podman,crun,uidmap,e2fsprogs,xfsprogs,btrfs-progs,slurmctld,slurmd,slurm-client"
)
_IMAGE_PACKAGES = "python3,libstdc++6"  # the container's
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


def system_disk():
    """Returns a directory with the `kernel`, its `initrd`, and the `root` file system."""

    def fill(directory):
        root = directory / "tree"
        hooks = [f"--setup-hook={_SMALL_INITRAMFS}", f"--customize-hook={_SET_UP_GUEST}"]
        bootstrap(_GUEST_PACKAGES, root, *hooks)
        shutil.copy(root / "vmlinuz", directory / "kernel")
        shutil.copy(root / "initrd.img", directory / "initrd")
        make_ext4(directory / "root", "4G", root)
        shutil.rmtree(root)

    return cached("guest", fill, _GUEST_PACKAGES, _SMALL_INITRAMFS, _SET_UP_GUEST)


def payload_disk(directory):
    tree = directory / "payload"
    _fill_payload(tree)
    image = make_ext4(directory / "payload.img", "1G", tree)
    shutil.rmtree(tree)
    return image


def make_ext4(image, size, tree=None):
    contents = [] if tree is None else ["-d", tree]
    build(["mke2fs", "-q", "-t", "ext4", *contents, image, size])
    return image


def _fill_payload(tree):
    """Fills the new directory `tree`, for any user to read.

    `wheels` has ours, its requirements' and pip's, and `site` has them installed. `base` is a
    container's root file system, with Python and no compiler.
    """
    ours = wheel("3.11")

    def fetch(cache):
        pip("download", "--only-binary=:all:", "--dest", cache / "wheels", ours, "pip")
        (cache / "wheels" / ours.name).unlink()
        pip("install", "--no-deps", "--target", cache / "site", *(cache / "wheels").iterdir())

    def make_base(cache):
        bootstrap(_IMAGE_PACKAGES, cache / "base.tar")

    pip("install", "--no-deps", "--target", tree / "site", ours)
    script = tree / "site/bin/ebbtide"
    script.write_text("#!/usr/bin/python3\n" + script.read_text().partition("\n")[2])
    requirements = cached("wheels", fetch, (ROOT / "pyproject.toml").read_text())
    shutil.copytree(requirements, tree, dirs_exist_ok=True)
    shutil.copy(ours, tree / "wheels")
    shutil.copytree(ROOT / "tests/cases", tree / "cases")
    shutil.copy(ROOT / "examples/heat.py", tree)
    shutil.copy(Path(__file__).with_name("guest_agent.py"), tree)
    build(["chmod", "-R", "a+rX", tree])
    base = cached("container", make_base, _IMAGE_PACKAGES) / "base.tar"
    (tree / "base").mkdir()
    build(["tar", "--extract", "--file", base, "--directory", tree / "base", "--exclude=./dev/*"])
    build(["chown", "-hR", "1000:1000", tree / "base"])  # the guest's user is the container's root
