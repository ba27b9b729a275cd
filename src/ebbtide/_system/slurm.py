"""What Slurm tells a task about its neighbours."""

import os
import re
from collections.abc import Mapping

_TASK_COUNTS = re.compile(r"(\d+)(?:\(x(\d+)\))?")


def tasks_on_this_node(environment: Mapping[str, str] = os.environ) -> int:
    """How many tasks of this `srun` share the node's memory limit, or 1 outside of one.

    Slurm writes the counts as "2(x3),1" for two tasks on each of three nodes, and one on a fourth.
    """
    node = environment.get("SLURM_NODEID", "")
    if not node.isdecimal():
        return 1
    earlier_nodes = int(node)
    for tasks, nodes in _TASK_COUNTS.findall(environment.get("SLURM_STEP_TASKS_PER_NODE", "")):
        earlier_nodes -= int(nodes or 1)
        if earlier_nodes < 0:
            return max(int(tasks), 1)
    return 1
