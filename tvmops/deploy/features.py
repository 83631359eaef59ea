"""The instructions that a target's code may use, and how a library asks the CPU for each."""

import ctypes
import dataclasses
import functools
from pathlib import Path

from tvm.target import codegen

from tvmops.core.cache import cached, digest, source_digest
from tvmops.core.targets import Cpu, host
from tvmops.core.toolchain import link_library
from tvmops.runtime.native import SOURCES

_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM = 0x06, 0xE6
_AVX10, _EXTENDED, _HWCAP, _HWCAP2 = 0x24, 0x80000001, 16, 26
_APX = ("egpr", "ndd", "nf", "ccmp", "cf", "zu", "push2pop2", "ppx")
_SOURCE = Path(__file__).with_suffix(".c")

Query = tuple[int, int, int, int, int]
"""The numbers of a `tvmops_feature`: leaf, subleaf, word, bit and register state."""

# Those that LLVM picks by itself: its name for each, and the query.
_FEATURES: dict[str, dict[str, Query]] = {
    "x86_64": {
        "sse3": (1, 0, _ECX, 0, 0),
        "pclmul": (1, 0, _ECX, 1, 0),
        "ssse3": (1, 0, _ECX, 9, 0),
        "fma": (1, 0, _ECX, 12, _YMM),
        "sse4.1": (1, 0, _ECX, 19, 0),
        "sse4.2": (1, 0, _ECX, 20, 0),
        "movbe": (1, 0, _ECX, 22, 0),
        "popcnt": (1, 0, _ECX, 23, 0),
        "avx": (1, 0, _ECX, 28, _YMM),
        "f16c": (1, 0, _ECX, 29, _YMM),
        "bmi": (7, 0, _EBX, 3, 0),
        "avx2": (7, 0, _EBX, 5, _YMM),
        "bmi2": (7, 0, _EBX, 8, 0),
        "avx512f": (7, 0, _EBX, 16, _ZMM),
        "avx512dq": (7, 0, _EBX, 17, _ZMM),
        "avx512ifma": (7, 0, _EBX, 21, _ZMM),
        "avx512cd": (7, 0, _EBX, 28, _ZMM),
        "avx512bw": (7, 0, _EBX, 30, _ZMM),
        "avx512vl": (7, 0, _EBX, 31, _ZMM),
        "avx512vbmi": (7, 0, _ECX, 1, _ZMM),
        "avx512vbmi2": (7, 0, _ECX, 6, _ZMM),
        "gfni": (7, 0, _ECX, 8, 0),
        "avx512vnni": (7, 0, _ECX, 11, _ZMM),
        "avx512bitalg": (7, 0, _ECX, 12, _ZMM),
        "avx512vpopcntdq": (7, 0, _ECX, 14, _ZMM),
        "avx512fp16": (7, 0, _EDX, 23, _ZMM),
        "avxvnni": (7, 1, _EAX, 4, _YMM),
        "avx512bf16": (7, 1, _EAX, 5, _ZMM),
        "avxifma": (7, 1, _EAX, 23, _YMM),
        "avxvnniint8": (7, 1, _EDX, 4, _YMM),
        "avxneconvert": (7, 1, _EDX, 5, _YMM),
        "avxvnniint16": (7, 1, _EDX, 10, _YMM),
        "avx10.1": (_AVX10, 0, _EBX, 1, _ZMM),
        "avx10.2": (_AVX10, 0, _EBX, 2, _ZMM),
        **dict.fromkeys(_APX, (7, 1, _EDX, 21, 1 << 19)),
        "lzcnt": (_EXTENDED, 0, _ECX, 5, 0),
        "sse4a": (_EXTENDED, 0, _ECX, 6, 0),
        "xop": (_EXTENDED, 0, _ECX, 11, _YMM),
        "fma4": (_EXTENDED, 0, _ECX, 16, _YMM),
        "tbm": (_EXTENDED, 0, _ECX, 21, 0),
    },
    "aarch64": {
        "fullfp16": (_HWCAP, 0, 0, 9, 0),
        "rdm": (_HWCAP, 0, 0, 12, 0),
        "complxnum": (_HWCAP, 0, 0, 14, 0),
        "sha3": (_HWCAP, 0, 0, 17, 0),
        "dotprod": (_HWCAP, 0, 0, 20, 0),
        "sve": (_HWCAP, 0, 0, 22, 0),
        "fp16fml": (_HWCAP, 0, 0, 23, 0),
        "sve2": (_HWCAP2, 0, 0, 1, 0),
        "i8mm": (_HWCAP2, 0, 0, 13, 0),
        "bf16": (_HWCAP2, 0, 0, 14, 0),
        "fptoint": (_HWCAP2, 0, 0, 8, 0),
        "cssc": (_HWCAP2, 0, 0, 34, 0),
        "sve2p1": (_HWCAP2, 0, 0, 36, 0),
        "mops": (_HWCAP2, 0, 0, 43, 0),
        "sve-b16b16": (_HWCAP2, 0, 0, 45, 0),
        "faminmax": (_HWCAP2, 0, 0, 50, 0),
    },
}


def required_features(target: Cpu) -> dict[str, Query]:
    enabled = set(map(str, codegen.llvm_get_cpu_features(target.to_tvm())))
    return {
        name: query for name, query in _FEATURES[target.architecture].items() if name in enabled
    }


def without_hidden_features(target: Cpu) -> Cpu:
    """A hypervisor may hide features of this CPU's model, which code for it then must not use.

    The CPU itself is asked, since /proc/cpuinfo never lists some of them.
    """
    if target != host():
        return target
    hidden = [name for name, query in required_features(target).items() if not _present(query)]
    return dataclasses.replace(target, unused=tuple(hidden))


def _present(query: Query) -> bool:
    return bool(_asking().present(*map(ctypes.c_uint, query)))


@functools.cache
def _asking() -> ctypes.CDLL:
    name = f"runtime/{digest(_SOURCE.read_bytes(), source_digest('runtime'), host().triple)}.so"
    path = cached(name, lambda draft: link_library(draft, [_SOURCE], [f"-I{SOURCES}"]))
    return ctypes.CDLL(str(path))
