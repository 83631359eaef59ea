"""The limits of this process's control groups, as a container, systemd or Slurm sets them.

A group is held to the limits of all its ancestors. Version 2 has one hierarchy of groups, and
version 1 has one for each controller.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")
"""The folder that holds /proc and /sys."""


def memory_limit() -> float:
    """In bytes, and infinite if there is none."""
    limits = (_numbers(group, "memory.max", "memory.limit_in_bytes") for group in _groups("memory"))
    return min((limit[0] for limit in limits if limit), default=math.inf)


def cpu_quota() -> float:
    """In cores, and infinite if there is none."""
    names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    quotas = (_numbers(group, *names) for group in _groups("cpu"))
    return min((quota[0] / quota[1] for quota in quotas if len(quota) == 2), default=math.inf)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's groups, and of their ancestors."""
    top = ROOT / "sys/fs/cgroup"
    paths = {top: "", top / controller: ""}
    # A line is "4:cpu,cpuacct:/a/b" in version 1, and "0::/a/b" in version 2.
    for line in _text(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths[top / controller if controllers else top] = path
    for mount, path in paths.items():
        names = Path(path).parts[1:]
        # A container may have only its own part mounted, so the first names may be missing.
        while names and not os.access(mount.joinpath(*names), os.F_OK):
            names = names[1:]
        yield from (mount.joinpath(*names[:n]) for n in range(len(names) + 1))


def _numbers(group: Path, *names: str) -> list[int]:
    """Those in the files that exist. "max" and -1, for no limit, are left out."""
    return [int(word) for name in names for word in _text(group / name).split() if word.isdigit()]


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
