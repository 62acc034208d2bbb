"""How many cores this process can really use. A container often sees all of the host's and may use a few."""

import math
import os
from pathlib import Path

# Files that together hold a quota and its period, for cgroups v2 and v1.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def available_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _QUOTA_FILES:
        try:
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
        except (OSError, ValueError):  # No such file, or the quota is "max".
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores
