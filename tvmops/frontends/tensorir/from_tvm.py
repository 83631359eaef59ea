"""`from_tvm`: an operator that runs a PrimFunc."""

import inspect
import keyword
import re
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import s_tir, te, tirx

from tvmops.core import dtypes
from tvmops.core.errors import BadType, BadValue, Error, last_line
from tvmops.core.exiting import inside_tvm
from tvmops.core.spec import Spec
from tvmops.core.wording import listed_names
from tvmops.graph.externs import FUNCTION, STARTS, require_fixed
from tvmops.graph.op import Op
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ir.from_te import extent_in_te
from tvmops.ir.tvm_functions import (
    accesses,
    is_buffer,
    require_standalone,
    spec_of_buffer,
    specialized,
)


def from_tvm(
    function: Any,
    /,
    *,
    name: str | None = None,
    inputs: Sequence[str] | None = None,
    **options: Any,
) -> Op:
    """An operator of a PrimFunc, of TVMScript's text, or of a module or a schedule that holds one.

    The buffers that it writes are its results, and the others its tensors. One that it reads before
    it writes is both, and the caller's array stays as it was. Numbers are attributes. The function
    has TVM's own semantics: nothing checks its subscripts.

    Args:
        name: in the registry; by default the function's.
        inputs: the buffers that are its tensors, where the order of its loads and stores misleads.
        options: those of `tvmops.op`.
    """
    with inside_tvm():
        made = _operator(_prim_func(function), name, inputs, options)
    made.home = sys._getframe(1).f_globals
    return made


def _operator(
    function: Any, name: str | None, inputs: Sequence[str] | None, options: dict[str, Any]
) -> Op:
    name = name or str(function.attrs.get("global_symbol", "main"))
    try:
        require_standalone(function)
        written, early = accesses(function)
    except Error as error:
        raise type(error)(f"{name}: {error}") from None
    if not written:
        raise BadValue(f"{name} writes none of its buffers, so it has no result")
    params, names = list(function.params), _names(function.params)
    if inputs is not None:
        early = _positions([inputs] if isinstance(inputs, str) else inputs, params, name)
    tensors = [n for n, p in enumerate(params) if is_buffer(p) and (n not in written or n in early)]
    numbers = [n for n, p in enumerate(params) if not is_buffer(p)]
    required = max(
        (at + 1 for at, n in enumerate(tensors) if n not in written), default=len(tensors)
    )
    sized = {
        size for n in tensors[:required] for size in params[n].shape if isinstance(size, tvm.ir.Var)
    }

    def call(*given: Any, **attrs: Any) -> Any:
        present = {n: tensor for n, tensor in zip(tensors, given) if tensor is not None}
        require_fixed(list(present.values()))
        specs = {
            n: Spec(list(map(extent_in_te, t.shape)), dtypes.canonical(t.dtype))
            for n, t in present.items()
        }
        fixed = specialized(
            function,
            specs,
            {n: attrs[names[n]] for n in numbers if attrs.get(names[n]) is not None},
        )
        buffers = [n for n in range(len(params)) if n not in numbers]
        starts = [[*present].index(n) if n in present else -1 for n in buffers]
        results = [spec_of_buffer(p) for n, p in zip(buffers, fixed.params) if n in written]
        return te.extern(
            [result.shape for result in results],
            list(present.values()),
            lambda *_: tirx.call_packed("tvmops.from_tvm"),  # only tvmops can build this
            name,
            [result.dtype for result in results],
            attrs={FUNCTION: fixed, STARTS: starts},
        )

    kinds = inspect.Parameter
    signature = [
        kinds(names[n], kinds.POSITIONAL_OR_KEYWORD, default=kinds.empty if at < required else None)
        for at, n in enumerate(tensors)
    ]
    for n in numbers:
        kind = _number_type(params[n], name)
        optional = params[n] in sized
        signature.append(
            kinds(
                names[n],
                kinds.KEYWORD_ONLY,
                default=None if optional else kinds.empty,
                annotation=kind,
            )
        )
    call.__signature__ = inspect.Signature(signature)  # type: ignore[attr-defined]
    call.__name__ = call.__qualname__ = name
    made: Op = op(name=name, **(_own_samples([params[n] for n in tensors], numbers) | options))(
        call
    )
    return made


def _prim_func(given: Any) -> Any:
    if isinstance(given, str):
        try:
            given = tvm.script.from_source(
                textwrap.dedent(given.removeprefix("\ufeff").replace("\r\n", "\n"))
            )
        except Exception as error:
            raise BadValue(f"from_tvm: the text is not TVMScript: {last_line(error)}") from error
    given = given.mod if isinstance(given, s_tir.Schedule) else given
    if isinstance(given, tvm.IRModule):
        functions = {variable.name_hint: each for variable, each in given.functions.items()}
        if len(functions) != 1 and "main" not in functions:
            names = listed_names(sorted(functions))
            raise BadValue(f"from_tvm: the module holds {names}; pass one, as module[name]")
        given = functions.get("main", next(iter(functions.values())))
    if not isinstance(given, tirx.PrimFunc):
        raise BadType(f"from_tvm takes a PrimFunc or TVMScript, not {type(given).__name__}")
    return given


def _positions(wanted: Sequence[str], params: Sequence[Any], name: str) -> set[int]:
    buffers = {p.name: n for n, p in enumerate(params) if is_buffer(p)}
    for unknown in (each for each in wanted if each not in buffers):
        raise BadValue(f"{name}: inputs names {unknown!r}, but its buffers are {list(buffers)}")
    return {buffers[each] for each in wanted}


def _names(params: Sequence[Any]) -> list[str]:
    """As Python's parameters, among which `out` and `req` are taken."""
    names: list[str] = []
    for parameter in params:
        name = re.sub(r"\W|^(?=\d)|^$", "_", parameter.name, flags=re.ASCII)
        while name in (*names, "out", "req") or keyword.iskeyword(name):
            name += "_"
        names.append(name)
    return names


def _number_type(parameter: Any, name: str) -> type:
    dtype = str(parameter.ty.dtype) if isinstance(parameter.ty, tvm.ir.PrimType) else ""
    if dtype not in dtypes.ALL:
        raise BadType(f"{name}: parameter {parameter.name!r} is neither a buffer nor a number")
    return float if dtype in dtypes.FLOATS else bool if dtype == "bool" else int


def _own_samples(buffers: Sequence[Any], numbers: Sequence[int]) -> dict[str, Any]:
    """The options with which it is checked on its own shapes and dtypes."""
    kinds = [dtypes.canonical(buffer.dtype) for buffer in buffers]
    options = {
        "dtypes": [next((kind for kind in kinds if kind in dtypes.FLOATS), [*kinds, "float32"][0])]
    }
    if numbers or not all(isinstance(n, tirx.IntImm) for buffer in buffers for n in buffer.shape):
        return options
    return options | {"samples": [Sample(*map(spec_of_buffer, buffers))]}
