"""Compiles one scheduled kernel to an object file, or finds it in the cache."""

import tempfile
from pathlib import Path

import msgspec

from tvmops.compiler.scheduling import Schedule, tvm_version
from tvmops.core.cache import cached_bytes, digest, source_digest
from tvmops.core.cuda_toolchain import compile_cubin
from tvmops.core.targets import Gpu, Target
from tvmops.runtime.simulator import compile_kernels
from tvmops.schedules.cuda.work import SKELETONS, DeviceCode, cuda_source
from tvmops.schedules.emit.codegen import generate
from tvmops.schedules.template import Phase


class Temporary(msgspec.Struct, frozen=True):
    size: int
    dtype: str
    static: bool


class Function(msgspec.Struct, frozen=True):
    """A phase. Its buffers go by their names in the kernel, or among its temporaries."""

    symbol: str
    buffers: tuple[str, ...]
    writes: str
    tasks: int
    scratch_bytes: int
    threads: int = 1
    """Of a block, on a GPU, where tasks are blocks and scratch is shared memory."""
    sizes: tuple[int, ...] = ()
    """The bytes of each buffer, to which the simulator holds it."""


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
    return f"k{digest(code, work)[:24]}"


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
    module = generate({symbol: phase.function for symbol, phase in phases.items()}, target)
    with tempfile.TemporaryDirectory() as folder:
        module.write_to_file(f"{folder}/kernel.o")
        return Path(folder, "kernel.o").read_bytes()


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
