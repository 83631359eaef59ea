"""Compiles one scheduled kernel to an object file, or finds it in the cache."""

import tempfile
from pathlib import Path

import msgspec

from tvmops.compiler.scheduling import Schedule, tvm_version
from tvmops.core.cache import cached, digest, source_digest
from tvmops.schedules.emit.codegen import generate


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


class Object(msgspec.Struct, frozen=True):
    code: bytes
    functions: tuple[Function, ...]
    temporaries: dict[str, Temporary]
    needs_tvm_hooks: bool


def object_name(schedule: Schedule) -> str:
    template = schedule.template
    machine, knobs = template.machine, sorted(schedule.knobs.items())
    code = source_digest("ir", "schedules"), tvm_version()
    work = template.kernel.key, template.name, knobs, machine.target.name, machine.threads
    return f"k{digest(code, work)[:24]}"


def build_object(schedule: Schedule) -> Object:
    template, name = schedule.template, object_name(schedule)
    phases = {f"{name}_{n}": phase for n, phase in enumerate(template.phases(schedule.knobs))}
    module = generate({symbol: p.function for symbol, p in phases.items()}, template.machine.target)
    with tempfile.TemporaryDirectory() as folder:
        module.write_to_file(f"{folder}/kernel.o")
        code = Path(folder, "kernel.o").read_bytes()
    functions = tuple(
        Function(symbol, tuple(b.name for b in p.buffers), p.writes.name, p.tasks, p.scratch_bytes)
        for symbol, p in phases.items()
    )
    own = [p.writes for p in phases.values() if p.writes is not template.kernel.output]
    temporaries = {t.name: Temporary(t.size, t.dtype, t.static) for t in own}
    return Object(code, functions, temporaries, template.depends_on_tvm)


def cached_object(schedule: Schedule) -> Object:
    def build(draft: Path) -> None:
        draft.write_bytes(msgspec.msgpack.encode(build_object(schedule)))

    path = cached(f"kernels/{object_name(schedule)}.msgpack", build)
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=Object)
    except msgspec.DecodeError:
        path.unlink(missing_ok=True)
        return build_object(schedule)
