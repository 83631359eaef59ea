"""Which axes of its arrays `jit(dynamic=True)` and `to_torch` leave open.

All that may be are at first. One whose size Python needs becomes a number, and so do those of size
1 if the call broadcasts them. The function is then compiled for each value of those.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tvmops.core.dims.size import Dim
from tvmops.core.errors import BadType, BadValue, NeedsSize
from tvmops.core.spec import Shape

Axis = tuple[int, int]
"""The number of an array, and of its axis."""

_Traced = TypeVar("_Traced")


def opened(shapes: Sequence[Shape], fixed: frozenset[Axis]) -> list[Shape]:
    return [
        tuple(
            size if (n, axis) in fixed else Dim(_name(n, axis), typical=size or None)
            for axis, size in enumerate(shape)
        )
        for n, shape in enumerate(shapes)
    ]


def most_open(
    shapes: Sequence[Shape],
    trace: Callable[[list[Shape]], _Traced],
    fixed: frozenset[Axis] = frozenset(),
) -> tuple[_Traced, frozenset[Axis], str]:
    """What `trace` gives, the axes that had to be fixed, and why, if Python needed a size.

    `trace` raises if its graph does not take `shapes`. With every axis fixed, the error stands.
    """
    sizes = {(n, axis): size for n, shape in enumerate(shapes) for axis, size in enumerate(shape)}
    reason = ""
    while True:
        try:
            return trace(opened(shapes, fixed)), fixed, reason
        except (NeedsSize, BadType, BadValue) as error:
            if fixed == sizes.keys():
                raise
            names = {name for each in _causes(error) for name in getattr(each, "names", ())}
            needed = {axis for axis in sizes if _name(*axis) in names} - fixed
            ones = {axis for axis, size in sizes.items() if size == 1} - fixed
            reason = str(error).partition(";")[0] if needed or not ones else reason
            fixed |= needed or ones or set(sizes)


def sizes_by_name(shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """The values, in a call of these shapes, of the `Dim`s that `opened` makes."""
    return {_name(n, k): size for n, shape in enumerate(shapes) for k, size in enumerate(shape)}


def _name(array: int, axis: int) -> str:
    return f"input{array}_{axis}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
