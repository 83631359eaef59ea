"""What schedules and the simulator know of each architecture of NVIDIA's."""

from typing import NamedTuple

USUAL_ARCH = "sm_90"


class Limits(NamedTuple):
    """The multiprocessors of its largest card, and the most shared memory of a block."""

    multiprocessors: int
    shared_bytes: int


_LIMITS = {
    "sm_80": Limits(108, 163 << 10),
    "sm_89": Limits(128, 99 << 10),
    "sm_90": Limits(132, 227 << 10),
    "sm_100": Limits(148, 227 << 10),
}
_OTHERS = Limits(84, 99 << 10)


def limits_of(arch: str) -> Limits:
    return _LIMITS.get(arch, _OTHERS)
