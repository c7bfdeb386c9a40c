"""How many processors this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cpus() -> int:
    """The smaller of the affinity mask and the container's CPU limit, which is rounded down."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = cgroup_cpu_limit(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))
    return max(1, int(min(cpus, limit)))


def cgroup_cpu_limit(mount: Path, membership: Path) -> float:
    """The tightest quota, in processors, of this process's control group and those above it."""
    limit = math.inf
    for folder in _cgroups(mount, membership):
        version_1 = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        match _words(folder / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():  # No limit is "max", or -1.
                limit = min(limit, int(quota) / int(period))
    return limit


def _cgroups(mount: Path, membership: Path) -> Iterator[Path]:
    for entry in _words(membership):
        controllers, _, path = entry.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (mount / controllers / folder for folder in (group, *group.parents))


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
