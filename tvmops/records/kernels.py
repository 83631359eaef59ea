"""A kernel as a short text for its record, which can then be rebuilt and keyed without its model.

A key is the digest of a simplified kernel, so it changes with the simplifier. If a new rule turns
`max(x, x)` into `x`, a stored kernel is simplified by it too as it is read, and gets the new key.
"""

import base64
import dataclasses
import functools
import math
import zlib
from typing import Annotated

import msgspec

from tvmops.core.errors import BadValue
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Kernel, Stage, canonical, is_banded
from tvmops.ir.storing import Term, TermWriter, read_terms
from tvmops.ir.streamed_scores import as_scores
from tvmops.records.record import NewerFormat, Record, key_version

VERSION = 2
"""Version 2 adds open sizes. A kernel without any is written as version 1."""
_MOST_BYTES = 16 << 20
_MALFORMED = (zlib.error, ArithmeticError, AssertionError, LookupError, TypeError, ValueError)


class _Stored(msgspec.Struct, array_like=True):
    """The numbers are positions among the terms. A stage is its buffer and what fills it."""

    terms: list[Term]
    invariant: list[int]
    inputs: list[int]
    stages: Annotated[list[tuple[int, int]], msgspec.Meta(min_length=1)]
    label: str


def with_kernel(record: Record, kernel: Kernel) -> Record:
    return msgspec.structs.replace(
        record, key=kernel.record_key, key_version=key_version(), kernel=pack(kernel)
    )


def pack(kernel: Kernel) -> str:
    """Its expressions and the sizes of its buffers. No weight's value is among them.

    A user's TVM code is not stored, since to check the record would then be to run code from it.
    """
    if kernel.tvm is not None:
        return ""
    writer = TermWriter()
    inputs = [writer.add(tensor) for tensor in kernel.inputs]
    stages = [
        (writer.add(stage.out), writer.add(Tensor.computed(stage.shape, stage.body)))
        for stage in kernel.stages
    ]
    buffers = (*kernel.inputs, *(stage.out for stage in kernel.stages))
    invariant = [writer.add(tensor) for tensor in buffers if tensor.invariant]
    content = msgspec.msgpack.encode(_Stored(writer.terms, invariant, inputs, stages, kernel.label))
    version = VERSION if kernel.dims else 1
    return f"{version}:{base64.b64encode(zlib.compress(content, 9)).decode()}"


def unpack(record: Record) -> Kernel | None:
    """None if the record holds no kernel."""
    if not record.kernel:
        return None
    kernel = _read(record.kernel)
    if kernel.record_key == record.key:
        return kernel
    if record.key_version == key_version():
        raise BadValue("its kernel is not the one that its key names")
    return canonical_kernel(kernel)


@functools.lru_cache(maxsize=4096)
def current_keys(packed: str) -> frozenset[str]:
    """The keys that a stored kernel may have here: a pass can keep axes that `canonical` merges."""
    kernel = _read(packed)
    return frozenset([kernel.record_key, canonical_kernel(kernel).record_key])


def static_twin(kernel: Kernel) -> Kernel:
    """What a graph with fixed shapes would have in the place of an open kernel."""
    return canonical_kernel(kernel.twin)


def canonical_kernel(kernel: Kernel) -> Kernel:
    if is_banded(kernel.stages[0]):
        return kernel
    rows = int(len(kernel.stages) > 1)
    try:
        if as_scores(kernel.stages):  # planning gives them their axes
            return kernel
        stages = tuple(canonical(s.out, s.axes, s.body, fixed=rows) for s in kernel.stages)
    except _MALFORMED:
        raise BadValue("its kernel is damaged") from None
    return dataclasses.replace(kernel, stages=stages)


def _read(packed: str) -> Kernel:
    version, _, text = packed.partition(":")
    if version.isdecimal() and float(version) > VERSION:
        raise NewerFormat(f"its kernel is in version {version}, not {VERSION}; upgrade tvmops")
    try:
        content = zlib.decompressobj().decompress(base64.b64decode(text), _MOST_BYTES)
        stored = msgspec.msgpack.decode(content, type=_Stored)
        tensors = read_terms(stored.terms, set(stored.invariant))
        stages = tuple(_stage(tensors[out], tensors[filled]) for out, filled in stored.stages)
        return Kernel(tuple(tensors[n] for n in stored.inputs), stages, stored.label)
    except _MALFORMED:
        raise BadValue("its kernel is damaged") from None


def _stage(out: Tensor, filled: Tensor) -> Stage:
    if filled.body is None or (out.shape, out.dtype) != ((math.prod(filled.shape),), filled.dtype):
        raise ValueError("a stage does not fit its buffer")
    return Stage(out, filled.shape, filled.body)
