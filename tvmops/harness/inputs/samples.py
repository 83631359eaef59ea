"""Which samples and dtypes an operator is checked on."""

from collections.abc import Iterable

from tvmops.core import dtypes
from tvmops.core.errors import BadType, BadValue, Error
from tvmops.core.spec import Spec
from tvmops.graph.op import Op
from tvmops.graph.registry import get_op
from tvmops.graph.samples import Positions, Sample
from tvmops.graph.tracing import trace

_GUESSES = ((37,), (5, 37), (19, 19), (3, 5, 19), (3, 3, 9, 9))


def as_op(op: Op | str) -> Op:
    if not isinstance(op, Op | str):
        raise BadType(f"an operator or its name is needed, not {op!r}; decorate it with tvmops.op")
    return op if isinstance(op, Op) else get_op(op)


def dtypes_for(op: Op, given: object = None) -> list[str]:
    """The usual one comes first."""
    names = op.dtypes if given is None else given if isinstance(given, list | tuple) else [given]
    if not names:
        raise BadValue(f"{op.name}: there is no dtype to check it in")
    return sorted(dict.fromkeys(map(dtypes.canonical, names)), key=lambda name: name != "float32")


def samples_for(op: Op, given: Sample | Iterable[Sample] | None, dtype: str) -> list[Sample]:
    """Those given, else the operator's own, else a few shapes that it turns out to take."""
    samples = [given] if isinstance(given, Sample) else list(op.samples if given is None else given)
    if not all(isinstance(sample, Sample) for sample in samples):
        raise BadType(f"{op.name}: samples must be tvmops.Sample objects, as in Sample((4, 33))")
    samples = samples or [s for shape in _GUESSES if (s := _guess(op, shape, dtype))]
    if not samples:
        raise BadValue(
            f"{op.name} has no samples; add samples=[Sample(...)], or give shapes with --shape"
        )
    return samples


def _guess(op: Op, shape: tuple[int, ...], dtype: str) -> Sample | None:
    names = [*op.signature.required, *([op.signature.many] * 2 if op.signature.many else [])]
    try:
        specs = [Spec(shape, "int64" if name in op.indices else dtype) for name in names]
        if trace(op, *specs).nodes[0].definition.checks and not op.indices:
            return None  # on these shapes it reads out of range
    except Error:
        return None
    return Sample(*(Positions(shape, 0, 2, "int64") if n in op.indices else shape for n in names))
