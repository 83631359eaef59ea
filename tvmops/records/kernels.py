"""A kernel as a short text for its record, so that the record can be rebuilt without its model."""

import base64
import math
import zlib

import msgspec

from tvmops.core.errors import BadValue
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Kernel, Stage
from tvmops.ir.storing import Term, TermWriter, read_terms
from tvmops.records.record import NewerFormat, Record

VERSION = 1
_MOST_BYTES = 16 << 20


class _Stored(msgspec.Struct, array_like=True):
    """The numbers are positions among the terms. A stage is its buffer and what fills it."""

    terms: list[Term]
    static: list[int]
    inputs: list[int]
    stages: list[tuple[int, int]]
    label: str


def pack(kernel: Kernel) -> str:
    """Its expressions and the sizes of its buffers. No weight's value is among them."""
    writer = TermWriter()
    inputs = [writer.add(tensor) for tensor in kernel.inputs]
    stages = [
        (writer.add(stage.out), writer.add(Tensor.computed(stage.shape, stage.body)))
        for stage in kernel.stages
    ]
    buffers = (*kernel.inputs, *(stage.out for stage in kernel.stages))
    static = [writer.add(tensor) for tensor in buffers if tensor.static]
    content = msgspec.msgpack.encode(_Stored(writer.terms, static, inputs, stages, kernel.label))
    return f"{VERSION}:{base64.b64encode(zlib.compress(content, 9)).decode()}"


def unpack(record: Record) -> Kernel | None:
    """None if the record holds no kernel."""
    if not record.kernel:
        return None
    version, _, text = record.kernel.partition(":")
    if version.isdecimal() and float(version) > VERSION:
        raise NewerFormat(f"its kernel is in version {version}, not {VERSION}; upgrade tvmops")
    try:
        content = zlib.decompressobj().decompress(base64.b64decode(text), _MOST_BYTES)
        stored = msgspec.msgpack.decode(content, type=_Stored)
        tensors = read_terms(stored.terms, set(stored.static))
        stages = tuple(_stage(tensors[out], tensors[filled]) for out, filled in stored.stages)
        kernel = Kernel(tuple(tensors[n] for n in stored.inputs), stages, stored.label)
    except (zlib.error, ArithmeticError, AssertionError, LookupError, TypeError, ValueError):
        raise BadValue("its kernel is damaged") from None
    if not stages or kernel.key != record.key:
        raise BadValue("its kernel is not the one that its key names")
    return kernel


def _stage(out: Tensor, filled: Tensor) -> Stage:
    if filled.body is None or (out.shape, out.dtype) != ((math.prod(filled.shape),), filled.dtype):
        raise ValueError("a stage does not fit its buffer")
    return Stage(out, filled.shape, filled.body)
