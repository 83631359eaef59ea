"""The size of a core's second-level cache, by which kernels are blocked."""

from pathlib import Path

from tvmops.core.affinity import usable_cpus

_KIB = {
    256: "sandybridge ivybridge haswell broadwell skylake",
    512: "cannonlake icelake-client rocketlake znver1 znver2 znver3 cortex-a76 cortex-a78",
    1024: "skylake-avx512 cascadelake cooperlake znver4 znver5 neoverse-n1 neoverse-n2 "
    "neoverse-v1 neoverse-v2",
    1280: "icelake-server tigerlake alderlake",
    2048: "sapphirerapids emeraldrapids graniterapids raptorlake meteorlake ampere1",
}
"""By LLVM's names. Of a CPU that is sold with several sizes or kinds of core, the usual one."""
_PLAUSIBLE_KIB = range(128, 3073)
"""A hypervisor may make up a size: QEMU's is 4 MiB."""


def named_l2_bytes(cpu: str) -> int | None:
    return next((kib << 10 for kib, names in _KIB.items() if cpu in names.split()), None)


def host_l2_bytes(cpus: Path = Path("/sys/devices/system/cpu")) -> int | None:
    """Of the first core that this process may use, over the cores that share it."""
    core = cpus / f"cpu{min(usable_cpus())}"
    try:
        cache = next(c for c in core.glob("cache/index*") if int((c / "level").read_text()) == 2)
        kib = int((cache / "size").read_text().strip().removesuffix("K"))
        sharing = _count(cache / "shared_cpu_map") // _count(core / "topology/thread_siblings")
    except (OSError, ValueError, StopIteration, ZeroDivisionError):
        return None
    kib //= max(1, sharing)
    return kib << 10 if kib in _PLAUSIBLE_KIB else None


def _count(mask: Path) -> int:
    return int(mask.read_text().replace(",", ""), 16).bit_count()
