"""The usual mistakes in writing TE, each with what to write instead.

Most raise an error in Python's or NumPy's words, which `advice` rewords. A few pass in stock TVM
and compute something else: `if i == j` is always false, and `te.sum(x[i], axis=1)` adds 1. TVM's
classes and reducers are wrapped to refuse those, only while an operator's function runs.
"""

import contextlib
import dis
import functools
import inspect
import numbers
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import tvm
from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.dims.peeking import is_noting, note_peek
from tvmops.core.dims.size import dims_in
from tvmops.core.errors import BadType, BadValue
from tvmops.core.spec import Spec
from tvmops.core.wording import listed
from tvmops.ir.te_sizes import size_of_variable

_watched = ContextVar("watched", default=False)

_ELEMENT = "an element of a tensor"
_NO_TRUTH = (
    "Python's if, and, or, not, min and max need the values, which are not known until it runs; "
    "write te.if_then_else(condition, a, b), te.all, te.any, tirx.Not, te.min or te.max"
)
_WHOLE_TENSORS = (
    "== and != on a whole tensor do not compare its values; subscript it, as in x[i] or x(), "
    "or write ops.equal"
)
_TE_TYPE = r"\b(Call|TensorSlice|Tensor|IterVar|EqualOp|NotEqualOp|{})\b".format(
    "|".join(n for n, k in vars(tirx).items() if isinstance(k, type) and issubclass(k, tvm.ir.Expr))
)
_ADVICE = {
    r"Cannot use and / or / not": _NO_TRUTH,
    r"for \*\* or pow\(\).*'Tensor'": "TE has no **; write ops.power(x, y)",
    r"for \*\* or pow\(\)": "TE has no **; write te.power(x, y), or x * x",
    r"for abs\(\): 'Tensor'": "Python's abs cannot take a tensor; write ops.abs(x)",
    r"for abs\(\)": f"Python's abs cannot take {_ELEMENT}; write te.abs(x)",
    r"define __round__": f"Python's round cannot take {_ELEMENT}; write te.round(x)",
    r"^(int|float)\(\) argument": f"int and float cannot take {_ELEMENT}; write x.astype(dtype)",
    r"'IntImm' object cannot be interpreted": "a size is a TVM constant; write int(x.shape[0])",
    r"interpreted as an integer|list indices must|tuple indices must": (
        "a Python loop or list needs a Python number; write te.reduce_axis or te.if_then_else"
    ),
}
_NO_NUMBER = (
    "Python needs a number, but this is an axis or a size that is chosen at run time; keep it "
    "in TE, as in te.reduce_axis((0, n)) and n.astype(dtype), or trace with a fixed size"
)
_OF_TVM = {
    r"(not|^) ?'Var'": _NO_NUMBER,
    r"MatchesCode\(.*kDLInt": "// and % need integers; for floats write te.floor(a / b) or te.fmod",
    r"power only applies to float": "te.power needs floats; cast with astype, or write ops.power",
    r"module 'tvm\.te' has no attribute '(log1p|hypot|atan2|exp2|exp10|copysign|ldexp)'": (
        "that function is not in te, but in tvm.tirx"
    ),
    r"IterVar.*uint": "an axis cannot have unsigned bounds; write offsets[g].astype('int64')",
    r"Reductions are only allowed at the top level": (
        "a reduction must be the whole body of its te.compute; put the rest in a second one"
    ),
}
_IN_TE = {"fabs": "abs", "absolute": "abs", "pow": "power", "rint": "round"}
_IN_TE |= {"where": "if_then_else", "maximum": "max", "minimum": "min"}
_REDUCTIONS = ("sum", "mean", "max", "min", "prod", "var", "std", "argmax", "argmin", "cumsum")


@contextlib.contextmanager
def watching() -> Iterator[None]:
    token = _watched.set(True)
    try:
        yield
    finally:
        _watched.reset(token)


def require_function(function: Any) -> None:
    if isinstance(function, tvm.ir.BaseFunc | tvm.IRModule | te.Tensor):
        raise BadType(
            f"tvmops.op takes a Python function from TE tensors to TE tensors, not a "
            f"{type(function).__name__}; write a function that returns its te.compute, or "
            "give a PrimFunc to tvmops.from_tvm"
        )
    if not callable(function):
        raise BadType(f"tvmops.op decorates a function, not {function!r}")


def advice(error: Exception) -> str | None:
    """What to write instead, if `error` came from a usual mistake in an operator's function."""
    text, called = str(error), _failed_call(error)
    about_te = re.search(rf"{_TE_TYPE}|to Expr", text) is not None
    module, _, name = called.rpartition(".")
    if (about_te and "must be real number" in text) or (
        module in ("np", "numpy") and (about_te or "array element with a sequence" in text)
    ) or (about_te and "ufunc" in text):  # fmt: skip
        if "type Tensor " in text:
            return f"{called} cannot take a TE tensor; write ops.{name}, or use te.compute"
        return f"{called} needs a Python number, but got {_ELEMENT}; write {_spelling(name)}"
    found = (words for pattern, words in _ADVICE.items() if re.search(pattern, text))
    known = (words for pattern, words in _OF_TVM.items() if re.search(pattern, text))
    return next(known, next(found, None) if about_te else None)


def with_sizes(message: str, specs: Sequence[Spec | None]) -> str:
    """With the `Dim`s that may be the values that Python lacked."""
    names = sorted(repr(dim.name) for dim in dims_in([spec.shape for spec in specs if spec]))
    lacked = names and message in (_NO_TRUTH, _NO_NUMBER)
    return f"{message} (sizes chosen at run time: {listed(names)})" if lacked else message


def _spelling(name: str) -> str:
    name = _IN_TE.get(name, name.replace("arc", "a"))
    homes = [home for home, module in (("te", te), ("tirx", tirx)) if hasattr(module, name)]
    return f"{homes[0]}.{name}" if homes else "it with the functions of te"


def _failed_call(error: Exception) -> str:
    """Such as "math.exp": what the user's code was calling. Its names begin where the call does."""
    called, link = "a function", error.__traceback__
    while link is not None:
        if not _in_library(link.tb_frame):
            steps = list(dis.get_instructions(link.tb_frame.f_code))
            last = [step for step in steps if step.offset <= link.tb_lasti][-1]
            names = [
                step.argval
                for step in steps
                if step.opname.startswith("LOAD") and _start(step) == _start(last)
            ]
            called = ".".join(name for name in names if isinstance(name, str)) or called
        link = link.tb_next
    return called


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _in_library(frame: Any) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in ("tvm", "tvm_ffi", "tvmops", "numpy")


def _by_user() -> bool:
    """Whether an operator's own code called the wrapper that asks."""
    return _watched.get() and not _in_library(sys._getframe(2))


def _is_value(other: Any) -> bool:
    return isinstance(other, numbers.Number | te.TensorSlice | tirx.IterVar | tvm.ir.Expr)


def _truth(original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def truth(test: Any) -> bool:
        if _by_user() and _is_value(test.b):
            # A dict compares an axis with itself. Only a float can differ from itself.
            itself = isinstance(test.b, tvm.runtime.Object) and test.a.same_as(test.b)
            if not itself or str(test.a.expr_ty().dtype) in dtypes.FLOATS:
                raise BadType(_NO_TRUTH)
        return original(test)

    return truth


class _Identity:
    """Whether two tensors are one. Python may test it, as `in` does, but it is no operand."""

    def __init__(self, holds: bool) -> None:
        self._holds = holds

    def __bool__(self) -> bool:
        return self._holds

    def __dlpack__(self, **options: Any) -> NoReturn:
        raise BadType(_WHOLE_TENSORS)

    __dlpack_device__ = __dlpack__


def _tensor_comparison(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def compare(tensor: Any, other: Any) -> Any:
        if _by_user() and isinstance(other, numbers.Number | te.TensorSlice):
            raise BadType(_WHOLE_TENSORS)
        result = original(tensor, other)
        return _Identity(bool(result)) if _by_user() and isinstance(other, te.Tensor) else result

    return compare


def _computing(original: Callable[..., Any]) -> Callable[..., Any]:
    """TVM crashes on a body that is None."""

    @functools.wraps(original)
    def compute(shape: Any, fcompute: Any, *args: Any, **named: Any) -> Any:
        def element(*indices: Any) -> Any:
            if (body := fcompute(*indices)) is None:
                raise BadType(
                    "the function given to te.compute returned None; is a return missing?"
                )
            return body

        if not _by_user():
            return original(shape, fcompute, *args, **named)
        vars(element)["__signature__"] = inspect.signature(fcompute)
        return original(shape, element, *args, **named)

    return compute


def _reducer(original: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Given anything but axes, TVM's reducer combines its two arguments, as in te.max(x, 0)."""

    @functools.wraps(original)
    def reduce(*args: Any, **named: Any) -> Any:
        axis: Any = named.get("axis", args[1] if len(args) > 1 else None)
        listed = isinstance(axis, list | tuple)
        meant = "axis" in named or listed or axis is None or (name == "sum" and type(axis) is int)
        given = list(axis) if listed else [axis]
        if meant and _by_user() and not all(isinstance(each, tirx.IterVar) for each in given):
            raise BadType(
                f"the axis of te.{name} must come from te.reduce_axis, and is not a number; write "
                f"k = te.reduce_axis((0, n)) and te.{name}(x[i, k], axis=k), or use tvmops.ops"
            )
        result = original(*args, **named)
        if name == "sum" and _by_user() and str(getattr(result, "ty", "")).endswith("bool"):
            raise BadType("te.sum of bools is a bool; to count, write .astype('int32') first")
        return result

    return reduce


def _custom_reducers(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def comm_reducer(*args: Any, **named: Any) -> Any:
        return _reducer(original(*args, **named), "comm_reducer(...)")

    return comm_reducer


def _missing_reduction(name: str) -> property:
    """NumPy looks for the method first. Without one, np.sum(x) would give back x."""

    def look_up(tensor: Any) -> Any:
        if _watched.get():
            raise BadValue(f"np.{name} and .{name} cannot take a TE tensor; write ops.{name}(x)")
        raise AttributeError(name)

    return property(look_up)


def _peeking(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """What a fixed size answers, and an open one answers otherwise or not at all."""

    def peek(variable: Any) -> Any:
        if is_noting() and _by_user() and (size := size_of_variable(variable)) is not None:
            note_peek(dim.name for dim in size.dims)
        return original(variable)

    return peek


def _no_int(variable: Any) -> NoReturn:
    raise TypeError("int() argument must be a number, not 'Var'")


def _no_value(variable: Any) -> NoReturn:
    raise AttributeError("'Var' object has no attribute 'value'")


def _wrap_tvm() -> None:
    for method in ("__hash__", "__repr__"):
        setattr(tirx.Var, method, _peeking(getattr(tirx.Var, method)))
    tirx.Var.__int__, tirx.Var.value = _peeking(_no_int), property(_peeking(_no_value))
    for kind in (tirx.expr.EqualOp, tirx.expr.NotEqualOp):
        kind.__bool__ = _truth(kind.__bool__)
    for method in ("__eq__", "__ne__"):
        setattr(te.Tensor, method, _tensor_comparison(getattr(te.Tensor, method)))
    for name in _REDUCTIONS:
        setattr(te.Tensor, name, _missing_reduction(name))
    te.compute = _computing(te.compute)
    for module in (te, tirx):
        for name in ("sum", "min", "max"):
            setattr(module, name, _reducer(getattr(module, name), name))
        module.comm_reducer = _custom_reducers(module.comm_reducer)


_wrap_tvm()
