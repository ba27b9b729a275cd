"""A virtual machine with Debian 12, its own kernel, systemd and cgroup v2, and no network."""

import contextlib
import dataclasses
import json
import select
import shlex
import subprocess
import textwrap

from guest_images import make_ext4, payload_disk, system_disk

from support import GIB, Outcome, run, started

# These only guard against hangs: an emulated machine says nothing about speed.
BOOT_SECONDS = 600
SCRIPT_SECONDS = 900
SPARE_DISK = "/dev/vdd"
STATS = "/scratch/stats.json"
_BOOT_OPTIONS = "console=ttyS0 panic=-1 quiet root=/dev/vda rw systemd.unit=agent.service"
_QUICKER_EMULATION = "mitigations=off norandmaps init_on_alloc=0 cryptomgr.notests"


class Guest:
    def __init__(self, machine, console):
        self._machine = machine
        self._console = console
        self._receive(BOOT_SECONDS)
        self.run("chmod 1777 /scratch").succeeded()

    def run(self, script, seconds=SCRIPT_SECONDS):
        """Runs a bash script as root. The outcome has the stats that it left in STATS."""
        outcome = self._ask(f"rm -f {STATS}\n{textwrap.dedent(script)}", seconds)
        stats = self._ask(f"cat {STATS}", SCRIPT_SECONDS).stdout
        return dataclasses.replace(outcome, stats=json.loads(stats or "{}"))

    def run_limited(self, mib, command, *properties):
        """Runs a command line in a new cgroup with that `memory.max`."""
        settings = " ".join(f"-p {each}" for each in (f"MemoryMax={mib}M", *properties))
        return self.run(f"systemd-run --quiet --scope -p OOMPolicy=continue {settings} {command}")

    def _ask(self, script, seconds):
        print(json.dumps([script, seconds]), file=self._machine.stdin, flush=True)
        return Outcome(*self._receive(seconds + 60))

    def _receive(self, seconds):
        is_ready = select.select([self._machine.stdout], [], [], seconds)[0]
        line = self._machine.stdout.readline() if is_ready else ""
        assert line, f"the guest is silent:\n{self._console.read_text(errors='replace')[-4000:]}"
        return json.loads(line)


@contextlib.contextmanager
def booted(directory):
    system = system_disk()
    with open(directory / "spare.img", "wb") as spare:
        spare.truncate(GIB)
    disks = [
        f"{system / 'root'},snapshot=on",
        payload_disk(directory),
        make_ext4(directory / "scratch.img", "8G"),
        spare.name,
    ]
    console = directory / "console.log"
    # Emulated processors spin while they wait for each other.
    accelerator, processors = ("kvm", "2") if _kvm_boots(system) else ("tcg", "1")
    command = [*_qemu(system, accelerator), "-m", "2G", "-smp", processors]
    command += ["-initrd", system / "initrd", "-serial", f"file:{console}", "-serial", "stdio"]
    command += ["-append", f"{_BOOT_OPTIONS} {_QUICKER_EMULATION}"]
    for disk in disks:
        command += ["-drive", f"if=virtio,format=raw,cache=unsafe,file={disk}"]
    try:
        with started(command, stderr=None) as machine:
            yield Guest(machine, console)
    finally:
        for image in directory.glob("*.img"):
            image.unlink()


def ebbtide_run(*flags, spill_dir="/scratch"):
    return shlex.join(["ebbtide", "run", "--stats", STATS, "--spill-dir", spill_dir, *flags])


def _qemu(system, accelerator):
    # NumPy needs no more than this processor, and wider vectors are slower to emulate.
    machine = ["-accel", accelerator, "-cpu", "Westmere", "-nodefaults", "-display", "none"]
    return ["qemu-system-x86_64", *machine, "-no-reboot", "-kernel", system / "kernel"]


def _kvm_boots(system):
    """Some nested machines have a /dev/kvm that opens, and runs no ordinary kernel."""
    try:
        # Without a root file system the kernel panics, which ends the machine.
        return run([*_qemu(system, "kvm"), "-append", "panic=-1"], timeout=5).status == 0
    except subprocess.TimeoutExpired:
        return False
