"""Holds tvmops and its peers to AVX2, whatever else this CPU has.

ONNX Runtime has no such setting, so with AVX-512 it keeps that advantage.
"""

import os
import sys

TARGET = "llvm:x86-64-v3"
_SETTINGS = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # for OpenVINO too
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}


def hold_peers():
    """OpenBLAS has read its setting by now, so the command starts again."""
    if not _SETTINGS.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | _SETTINGS)
