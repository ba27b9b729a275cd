"""What the machine offers: its limits, disks, NUMA nodes and system calls."""
