"""Compiles one scheduled kernel to an object file, or finds it in the cache."""

import functools
import itertools
from collections.abc import Mapping

import msgspec
import tvm_ffi

from tvmops.compiler.backends.registry import backend_for
from tvmops.compiler.linking.assembly import Object, Temporary
from tvmops.compiler.planning.steps import CompiledPhase
from tvmops.compiler.scheduling import Schedule, tvm_version
from tvmops.core.cache import cached_bytes, digest, source_digest
from tvmops.core.dims.storing import from_data, to_data
from tvmops.core.exiting import inside_tvm
from tvmops.schedules.template import Machine, Phase, Template

_parts = itertools.count()


def object_name(schedule: Schedule) -> str:
    template = schedule.template
    machine, knobs = template.machine, sorted(schedule.knobs.items())
    code = source_digest("core/dims", "ir", "schedules", "runtime/simulator"), tvm_version()
    work = template.kernel.key, template.name, knobs, machine.threads, machine.common_layout
    return f"k{digest(code, work, machine.target.code_name)[:24]}"


@inside_tvm()
def build_object(schedule: Schedule) -> Object:
    template, name = schedule.template, object_name(schedule)
    phases = {f"{name}_{n}": phase for n, phase in enumerate(template.phases(schedule.knobs))}
    return _object(template, phases, backend_for(template.machine).machine_code(phases))


@inside_tvm()
def build_in_parts(schedule: Schedule) -> list[Object]:
    """The kernel's object, and others with the code of some of its phases, to link beside it.

    Candidates for a kernel mostly pack their weights alike, which is then compiled only once.
    """
    template, name = schedule.template, object_name(schedule)
    phases, parts = dict[str, Phase](), list[Object]()
    for n, phase in enumerate(template.phases(schedule.knobs)):
        known = phase.layout and _compiled_alone(template.machine, _Code(phase))
        if known and known[0] not in phases:
            phases[known[0]] = phase
            parts.append(Object(known[1], (), {}, False))
        else:
            phases[f"{name}_{n}"] = phase
    own = {symbol: phase for symbol, phase in phases.items() if symbol.startswith(name)}
    return [_object(template, phases, backend_for(template.machine).machine_code(own)), *parts]


class _Code:
    """A phase that is equal to any other with the same function."""

    def __init__(self, phase: Phase) -> None:
        self.phase = phase

    def __hash__(self) -> int:
        return int(tvm_ffi.structural_hash(self.phase.function))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Code) and bool(
            tvm_ffi.structural_equal(self.phase.function, other.phase.function)
        )


@functools.lru_cache(maxsize=256)
def _compiled_alone(machine: Machine, code: _Code) -> tuple[str, bytes]:
    symbol = f"part{next(_parts)}"
    return symbol, backend_for(machine).machine_code({symbol: code.phase})


def _object(template: Template, phases: Mapping[str, Phase], code: bytes) -> Object:
    functions = tuple(_function(symbol, phase) for symbol, phase in phases.items())
    own = [p.writes for p in phases.values() if p.writes not in template.kernel.results]
    temporaries = {t.name: Temporary(t.size, t.dtype, t.invariant) for t in own}
    return Object(code, functions, temporaries, template.depends_on_tvm)


def _function(symbol: str, phase: Phase) -> CompiledPhase:
    names, sizes = zip(*((tensor.name, tensor.nbytes) for tensor in phase.buffers))
    launch = phase.tasks, phase.scratch_bytes, phase.threads, sizes
    rest = phase.layout, phase.parameters, phase.maps, phase.cluster
    return CompiledPhase(symbol, names, phase.writes.name, *(*launch, *rest))


def cached_object(schedule: Schedule) -> Object:
    name = f"kernels/{object_name(schedule)}.msgpack"
    content = cached_bytes(name, lambda: _encode(build_object(schedule)))
    return _decode(content)


_encode = msgspec.msgpack.Encoder(
    enc_hook=lambda size: msgspec.msgpack.Ext(0, msgspec.msgpack.encode(to_data(size)))
).encode
_decode = msgspec.msgpack.Decoder(
    Object, ext_hook=lambda _, data: from_data(msgspec.msgpack.decode(data))
).decode
