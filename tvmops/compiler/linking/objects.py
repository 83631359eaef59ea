"""Compiles one scheduled kernel to an object file, or finds it in the cache."""

import ctypes
import os
import resource
from typing import Any

import msgspec

from tvmops.compiler.planning.steps import Function
from tvmops.compiler.scheduling import Schedule, tvm_version
from tvmops.core.cache import cached_bytes, digest, source_digest
from tvmops.core.cuda_toolchain import compile_cubin
from tvmops.core.errors import BadFile
from tvmops.core.exiting import inside_tvm
from tvmops.core.targets import Gpu, Target
from tvmops.runtime.simulator import compile_kernels
from tvmops.schedules.cuda.work import SKELETONS, DeviceCode, cuda_source
from tvmops.schedules.emit.codegen import generate
from tvmops.schedules.template import Phase

_HEADER_BYTES, _LARGEST_OBJECT = 4 << 10, 64 << 20
_CLOSE_ON_EXEC = 1


class Temporary(msgspec.Struct, frozen=True):
    size: int
    dtype: str
    static: bool


class Object(msgspec.Struct, frozen=True):
    code: bytes
    functions: tuple[Function, ...]
    temporaries: dict[str, Temporary]
    needs_tvm_hooks: bool


def object_name(schedule: Schedule) -> str:
    template = schedule.template
    machine, knobs = template.machine, sorted(schedule.knobs.items())
    code = source_digest("ir", "schedules", "runtime/simulator"), tvm_version()
    work = template.kernel.key, template.name, knobs, machine.target.name, machine.threads
    return f"k{digest(code, work, machine.target.unused)[:24]}"


@inside_tvm()
def build_object(schedule: Schedule) -> Object:
    template, name = schedule.template, object_name(schedule)
    phases = {f"{name}_{n}": phase for n, phase in enumerate(template.phases(schedule.knobs))}
    code = _code(phases, template.machine.target)
    functions = tuple(_function(symbol, phase) for symbol, phase in phases.items())
    own = [p.writes for p in phases.values() if p.writes not in template.kernel.results]
    temporaries = {t.name: Temporary(t.size, t.dtype, t.static) for t in own}
    return Object(code, functions, temporaries, template.depends_on_tvm)


def _code(phases: dict[str, Phase], target: Target) -> bytes:
    if isinstance(target, Gpu):
        return _image(cuda_source(list(phases.values())), target)
    functions = {symbol: phase.function for symbol, phase in phases.items()}
    return _object_file(generate(functions, target))


def _object_file(module: Any) -> bytes:
    """LLVM ends the process if it cannot write, so it gets a file in memory."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    # That limit holds for such a file too. Machine code is shorter than its assembly.
    if 0 <= limit < _LARGEST_OBJECT and limit < _HEADER_BYTES + len(module.inspect_source("asm")):
        raise BadFile(
            f"cannot compile while files are limited to {limit:,} bytes; raise `ulimit -f`"
        )
    libc = ctypes.CDLL(None, use_errno=True)  # conda's Python lacks os.memfd_create
    if (descriptor := libc.memfd_create(b"kernel.o", _CLOSE_ON_EXEC)) < 0:
        raise BadFile(f"cannot open a file to compile into: {os.strerror(ctypes.get_errno())}")
    with os.fdopen(descriptor, "rb") as file:
        module.write_to_file(f"/proc/self/fd/{descriptor}", "o")
        return file.read()


def _image(source: str, target: Gpu) -> bytes:
    """Kernels and knobs that give the same source share it."""

    def make() -> bytes:
        if target.simulated:
            return compile_kernels(source, SKELETONS)
        return compile_cubin(source, SKELETONS, target.cpu)

    headers = source_digest("schedules/cuda/kernels", "runtime/simulator")
    return cached_bytes(f"images/{digest(source, headers, target.name)}", make)


def _function(symbol: str, phase: Phase) -> Function:
    names, sizes = zip(*((tensor.name, tensor.nbytes) for tensor in phase.buffers))
    threads = phase.function.threads if isinstance(phase.function, DeviceCode) else 1
    return Function(
        symbol, names, phase.writes.name, phase.tasks, phase.scratch_bytes, threads, sizes
    )


def cached_object(schedule: Schedule) -> Object:
    name = f"kernels/{object_name(schedule)}.msgpack"
    content = cached_bytes(name, lambda: msgspec.msgpack.encode(build_object(schedule)))
    return msgspec.msgpack.decode(content, type=Object)
