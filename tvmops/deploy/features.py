"""The instructions that a target's code may use, and how a library asks the CPU for each."""

from pathlib import Path

from tvm.target import codegen

from tvmops.core.targets import Gpu, Target, host

_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM = 0x06, 0xE6
_EXTENDED, _HWCAP, _HWCAP2 = 0x80000001, 16, 26

Query = tuple[int, int, int, int, int]
"""The numbers of a `tvmops_feature`: leaf, subleaf, word, bit and register state."""

# Those that LLVM picks by itself: its name for each, that of /proc/cpuinfo, and the query.
_FEATURES: dict[str, dict[str, tuple[str, Query]]] = {
    "x86_64": {
        "sse3": ("pni", (1, 0, _ECX, 0, 0)),
        "pclmul": ("pclmulqdq", (1, 0, _ECX, 1, 0)),
        "ssse3": ("ssse3", (1, 0, _ECX, 9, 0)),
        "fma": ("fma", (1, 0, _ECX, 12, _YMM)),
        "sse4.1": ("sse4_1", (1, 0, _ECX, 19, 0)),
        "sse4.2": ("sse4_2", (1, 0, _ECX, 20, 0)),
        "movbe": ("movbe", (1, 0, _ECX, 22, 0)),
        "popcnt": ("popcnt", (1, 0, _ECX, 23, 0)),
        "avx": ("avx", (1, 0, _ECX, 28, _YMM)),
        "f16c": ("f16c", (1, 0, _ECX, 29, _YMM)),
        "bmi": ("bmi1", (7, 0, _EBX, 3, 0)),
        "avx2": ("avx2", (7, 0, _EBX, 5, _YMM)),
        "bmi2": ("bmi2", (7, 0, _EBX, 8, 0)),
        "avx512f": ("avx512f", (7, 0, _EBX, 16, _ZMM)),
        "avx512dq": ("avx512dq", (7, 0, _EBX, 17, _ZMM)),
        "avx512ifma": ("avx512ifma", (7, 0, _EBX, 21, _ZMM)),
        "avx512cd": ("avx512cd", (7, 0, _EBX, 28, _ZMM)),
        "avx512bw": ("avx512bw", (7, 0, _EBX, 30, _ZMM)),
        "avx512vl": ("avx512vl", (7, 0, _EBX, 31, _ZMM)),
        "avx512vbmi": ("avx512vbmi", (7, 0, _ECX, 1, _ZMM)),
        "avx512vbmi2": ("avx512_vbmi2", (7, 0, _ECX, 6, _ZMM)),
        "gfni": ("gfni", (7, 0, _ECX, 8, 0)),
        "avx512vnni": ("avx512_vnni", (7, 0, _ECX, 11, _ZMM)),
        "avx512bitalg": ("avx512_bitalg", (7, 0, _ECX, 12, _ZMM)),
        "avx512vpopcntdq": ("avx512_vpopcntdq", (7, 0, _ECX, 14, _ZMM)),
        "avx512fp16": ("avx512_fp16", (7, 0, _EDX, 23, _ZMM)),
        "avxvnni": ("avx_vnni", (7, 1, _EAX, 4, _YMM)),
        "avx512bf16": ("avx512_bf16", (7, 1, _EAX, 5, _ZMM)),
        "avxifma": ("avx_ifma", (7, 1, _EAX, 23, _YMM)),
        "avxvnniint8": ("avx_vnni_int8", (7, 1, _EDX, 4, _YMM)),
        "avxneconvert": ("avx_ne_convert", (7, 1, _EDX, 5, _YMM)),
        "avxvnniint16": ("avx_vnni_int16", (7, 1, _EDX, 10, _YMM)),
        "egpr": ("apx", (7, 1, _EDX, 21, 1 << 19)),
        "lzcnt": ("abm", (_EXTENDED, 0, _ECX, 5, 0)),
        "sse4a": ("sse4a", (_EXTENDED, 0, _ECX, 6, 0)),
        "xop": ("xop", (_EXTENDED, 0, _ECX, 11, _YMM)),
        "fma4": ("fma4", (_EXTENDED, 0, _ECX, 16, _YMM)),
        "tbm": ("tbm", (_EXTENDED, 0, _ECX, 21, 0)),
    },
    "aarch64": {
        "fullfp16": ("fphp", (_HWCAP, 0, 0, 9, 0)),
        "rdm": ("asimdrdm", (_HWCAP, 0, 0, 12, 0)),
        "complxnum": ("fcma", (_HWCAP, 0, 0, 14, 0)),
        "sha3": ("sha3", (_HWCAP, 0, 0, 17, 0)),
        "dotprod": ("asimddp", (_HWCAP, 0, 0, 20, 0)),
        "sve": ("sve", (_HWCAP, 0, 0, 22, 0)),
        "fp16fml": ("asimdfhm", (_HWCAP, 0, 0, 23, 0)),
        "sve2": ("sve2", (_HWCAP2, 0, 0, 1, 0)),
        "i8mm": ("i8mm", (_HWCAP2, 0, 0, 13, 0)),
        "bf16": ("bf16", (_HWCAP2, 0, 0, 14, 0)),
    },
}


def required_features(target: Target) -> dict[str, Query]:
    if isinstance(target, Gpu):
        return {}
    enabled = set(map(str, codegen.llvm_get_cpu_features(target.to_tvm())))
    known = _FEATURES[target.architecture]
    if target == host():
        # A hypervisor may hide some of the CPU's, and this machine must accept its own code.
        flags = Path("/proc/cpuinfo").read_text().split()
        known = {name: feature for name, feature in known.items() if feature[0] in flags}
    return {name: query for name, (_, query) in known.items() if name in enabled}
