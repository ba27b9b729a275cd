"""Slurm on one node, which enforces `--mem` with cgroup v2."""

import shlex

import pytest
from guest import STATS, ebbtide_run
from jobs import SMALL_JOB, assert_intact, assert_like_stock

from support import MIB

pytestmark = [pytest.mark.platform, pytest.mark.timeout(3600)]

START = """
cat > /etc/slurm/slurm.conf <<END
ClusterName=test
SlurmctldHost=guest
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
JobContainerType=job_container/tmpfs
PrologFlags=Contain
MpiDefault=none
MessageTimeout=100
SlurmdParameters=config_overrides
NodeName=guest CPUs=2 RealMemory=1500
PartitionName=all Nodes=guest Default=YES
END
printf 'ConstrainRAMSpace=yes\\nConstrainSwapSpace=yes\\n' > /etc/slurm/cgroup.conf
printf 'AutoBasePath=true\\nBasePath=/scratch/jobs\\n' > /etc/slurm/job_container.conf
# Slurm resolves no name on a machine whose only address is 127.0.0.1.
ip address replace 192.0.2.1/32 dev lo
systemctl start munge slurmctld slurmd
until sinfo --noheader --format %T | grep -qx idle; do sleep 1; done
"""


@pytest.fixture(scope="module")
def srun(guest):
    guest.run(START, seconds=300).succeeded()
    user = "env -C /scratch HOME=/home/user setpriv --reuid user --regid user --init-groups"
    yield lambda arguments: guest.run(f"{user} srun --quiet {arguments}")
    guest.run("systemctl stop slurmd slurmctld munge").succeeded()


def test_a_case_gives_stocks_digest_with_mem_as_its_budget(srun):
    outcome = srun(f"--mem 256M {ebbtide_run('/payload/cases/threads_neighbour_slices.py')}")
    assert_like_stock(outcome, "threads_neighbour_slices")
    assert outcome.stats["budget_bytes"] == 256 * MIB


def test_the_default_spill_directory_is_the_jobs_own(srun):
    spills_in_private = """
import os
assert any("/jobs/" in line and " /tmp " in line for line in open("/proc/self/mountinfo"))
"""
    program = shlex.quote(spills_in_private + SMALL_JOB)
    outcome = srun(f"--mem 128M ebbtide run --stats {STATS} -c {program}")
    assert_intact(outcome, 128)
    assert outcome.stats["spill_dir"] == "/tmp"


@pytest.mark.parametrize("flags", ["", "--budget 50%"])
def test_the_tasks_of_a_node_divide_its_memory(srun, flags):
    outcome = srun(f"--ntasks 2 --mem 256M ebbtide run {flags} -c {shlex.quote(SMALL_JOB)}")
    assert outcome.succeeded().stdout == "intact\n" * 2
    assert outcome.stderr.count("within the budget of 128 MiB") == 2
