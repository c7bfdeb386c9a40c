"""How many processors and how much memory this process may use, inside its container's limits."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MOUNT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_PAGE_CACHE = ("inactive_file", "active_file")  # In version 1, the "total_" ones include nested groups.
_HOST_SHARE = 0.5  # Of the memory at hand. The rest is for Ray, the page cache and whatever else runs here.


def usable_cpus() -> int:
    """The smaller of the affinity mask and the container's CPU limit, which is rounded down."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cpus, cgroup_cpu_limit(_MOUNT, _MEMBERSHIP))))


def cgroup_cpu_limit(mount: Path, membership: Path) -> float:
    """The tightest quota, in processors, of this process's control group and those above it."""
    limit = math.inf
    for folder in _cgroups("cpu", mount, membership):
        match _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():  # No limit is "max", or -1.
                limit = min(limit, int(quota) / int(period))
    return limit


def spare_memory_bytes(neighbours: int, mount: Path = _MOUNT, membership: Path = _MEMBERSHIP) -> int:
    """One of `neighbours` equal parts of the memory that may be pinned."""
    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
    for folder in _cgroups("memory", mount, membership):
        match _words(
            folder, "memory.max", "memory.current", "memory.limit_in_bytes", "memory.usage_in_bytes"
        ):
            case [limit, used] if limit.isdigit():
                stat = _words(folder, "memory.stat")
                counts = dict(zip(stat[::2], stat[1::2], strict=True))
                # The page cache, which holds the weights that were just read, can be reclaimed.
                cached = sum(int(counts.get(f"total_{key}", counts.get(key, 0))) for key in _PAGE_CACHE)
                total, available = min(total, int(limit)), min(available, int(limit) - int(used) + cached)
    # The share comes from the total, so that a replica gets no less for starting after its neighbours.
    return max(0, int(_HOST_SHARE * min(total / neighbours, available)))


def _cgroups(controller: str, mount: Path, membership: Path) -> Iterator[Path]:
    for entry in _words(membership.parent, membership.name):
        controllers, _, path = entry.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (mount / controllers / folder for folder in (group, *group.parents))


def _words(folder: Path, *names: str) -> list[str]:
    """Of those files that exist: a folder has the files of version 2 or of version 1."""
    words = []
    for name in names:
        with suppress(OSError):
            words += (folder / name).read_text().split()
    return words
