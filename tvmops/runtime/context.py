"""`tvmops_context` of runtime.h, for whoever calls a CPU library from Python."""

import ctypes


class Context(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("entry", "constants", "arena", "scratch")),
        *((name, ctypes.c_int64) for name in ("scratch_bytes", "threads", "fault")),
        *((name, ctypes.c_void_p) for name in ("launch", "interrupted")),
        *((name, ctypes.c_int64) for name in ("salt", "run")),
        ("sizes", ctypes.c_void_p),
    )
