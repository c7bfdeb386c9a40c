import math
import os

import pytest

from actors import resources


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/pod/app", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "800000 100000"}, 2),
        ("0::/seen/from/the/host", {"cpu.max": "50000 100000"}, 0.5),
        (
            "3:memory:/\n2:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ("", {}, math.inf),
    ],
)
def test_the_tightest_quota_counts(tmp_path, membership, files, limit):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert resources.cgroup_cpu_limit(tmp_path, tmp_path / "membership") == limit


@pytest.mark.parametrize(("limit", "usable"), [(math.inf, 4), (2.5, 2), (0.5, 1)])
def test_usable_cpus_obeys_the_affinity_and_the_quota(monkeypatch, limit, usable):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 2, 4, 6}, raising=False)
    monkeypatch.setattr(resources, "cgroup_cpu_limit", lambda *paths: limit)
    assert resources.usable_cpus() == usable


@pytest.mark.parametrize(
    ("membership", "limit", "used"),
    [
        ("0::/pod", "pod/memory.max", "pod/memory.current"),
        ("3:memory:/", "memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
    ],
)
def test_spare_memory_stays_inside_the_containers_limit(tmp_path, membership, limit, used):
    (tmp_path / limit).parent.mkdir()
    stat = (tmp_path / limit).with_name("memory.stat")
    for file, text in {
        "membership": membership,
        limit: "1000",
        used: "900",
        stat: "anon 600\nactive_file 300",
    }.items():
        (tmp_path / file).write_text(text + "\n")
    spare = [resources.spare_memory_bytes(count, tmp_path, tmp_path / "membership") for count in (1, 5)]
    assert spare == [200, 100]
