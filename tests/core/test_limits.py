"""Cores and memory, as Python and an exported library read them from /proc and /sys."""

import math
import os
import subprocess

import pytest

from tvmops.core import cgroups, limits
from tvmops.core.toolchain import link_program
from tvmops.runtime.native import SOURCES

V1 = "5:cpuset:/other\n4:cpu,cpuacct:/slurm/job/step\n3:memory:/slurm/job/step\n0::/\n"
# The process's groups, the files under /sys/fs/cgroup, and the cores and bytes that they leave.
TREES = {
    "none": ("", {}, math.inf, math.inf),
    "unlimited": (
        "0::/a\n",
        {"a/cpu.max": "max 100000", "a/memory.max": "max"},
        math.inf,
        math.inf,
    ),
    "container": ("0::/\n", {"cpu.max": "250000 100000", "memory.max": "4096"}, 2.5, 4096),
    "systemd": (
        "0::/system.slice/a:b.service\n",
        {
            "system.slice/cpu.max": "300000 100000",
            "system.slice/memory.max": "9000",
            "system.slice/a:b.service/cpu.max": "500000 100000",
            "system.slice/a:b.service/memory.max": "7000",
            "a:b.service/cpu.max": "100000 100000",
        },
        3,
        7000,
    ),
    "slurm": (
        V1,
        {
            "cpu/slurm/job/cpu.cfs_quota_us": "100000",
            "cpu/slurm/job/cpu.cfs_period_us": "50000",
            "cpu/slurm/job/step/cpu.cfs_quota_us": "-1",
            "cpu/slurm/job/step/cpu.cfs_period_us": "100000",
            "memory/slurm/memory.limit_in_bytes": "5000",
            "memory/slurm/job/step/memory.limit_in_bytes": "9223372036854771712",
        },
        2,
        5000,
    ),
    "partly_mounted": (
        V1,
        {
            "cpu/step/cpu.cfs_quota_us": "50000",
            "cpu/step/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "6000",
        },
        0.5,
        6000,
    ),
}
# A machine with more CPUs than any of the trees has.
MAIN = """
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <string.h>
int tvmops_default_threads(void);
int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *set) { return !memset(set, 255, size); }
int main(void) { printf("%d", tvmops_default_threads()); }
"""


@pytest.fixture(scope="module")
def exported_threads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cores")
    (folder / "main.c").write_text(MAIN)
    sources = [folder / "main.c", SOURCES / "exported" / "cores.c"]
    link_program(folder / "cores", sources, ['-DTVMOPS_ROOT="."'])
    return lambda root: int(subprocess.check_output([folder / "cores"], cwd=root))


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def write_cpus(root, siblings):
    files = {f"cpu{n}/topology/thread_siblings_list": text for n, text in enumerate(siblings)}
    write(root / "sys/devices/system/cpu", files)


@pytest.mark.parametrize("tree", TREES)
def test_the_least_limit_of_any_ancestor_holds(tree, tmp_path, monkeypatch, exported_threads):
    groups, files, quota, memory = TREES[tree]
    write(tmp_path, {"proc/self/cgroup": groups})
    write(tmp_path / "sys/fs/cgroup", files)
    write_cpus(tmp_path, map(str, range(8)))
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    assert limits.usable_cores() == exported_threads(tmp_path) == math.ceil(min(8, quota))
    assert cgroups.memory_limit() == memory
    assert limits.usable_memory.__wrapped__() <= memory


@pytest.mark.parametrize(
    ("siblings", "cores"),
    [(["0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7"], 6), (["0,2", "1,3", "0,2", "1,3"], 2)],
)
def test_an_export_counts_each_core_once(siblings, cores, tmp_path, exported_threads):
    write_cpus(tmp_path, siblings)
    assert exported_threads(tmp_path) == cores
