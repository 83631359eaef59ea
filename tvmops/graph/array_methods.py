"""NumPy's operators and methods, for traced values."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import is_open
from tvmops.core.dims.spans import Span, counts_from_the_end, span_of
from tvmops.core.errors import BadIndex, BadType, BadValue, Unsupported
from tvmops.core.spec import Shape
from tvmops.graph import routes


def _method(name: str) -> Callable[..., Any]:
    return lambda *args, **attrs: routes.built_in()[name](*args, **attrs)


def _both_ways(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _method(name), lambda a, b: routes.built_in()[name](b, a)


def _packed(sizes: tuple[Any, ...]) -> Any:
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes


class ArrayMethods:
    # NumPy then leaves `array + value` to us.
    __array_ufunc__ = None

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("power")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lt__, __gt__ = _both_ways("less")
    __le__, __ge__ = _both_ways("less_equal")
    __eq__, __ne__ = _method("equal"), _method("not_equal")
    __neg__, __abs__, __invert__ = _method("negative"), _method("abs"), _method("invert")
    sum, mean, max, min = _method("sum"), _method("mean"), _method("max"), _method("min")
    argmax, argmin, astype = _method("argmax"), _method("argmin"), _method("cast")

    def __hash__(self) -> int:
        return id(self)

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    def transpose(self, *axes: Any) -> Any:
        return routes.built_in()["transpose"](self, axes=_packed(axes) if axes else None)

    def reshape(self, *shape: Any) -> Any:
        return routes.built_in()["reshape"](self, shape=_packed(shape))

    def __len__(self) -> int:
        if not self.shape:
            raise BadType("a traced value of rank 0 has no length")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise BadType(
            "a traced value is not known until the program runs, so Python cannot test it; "
            "branch with tvmops.cond, loop with tvmops.while_loop, or choose with ops.where"
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BadType("NumPy cannot read a traced value; use the function in tvmops.ops")

    def __getitem__(self, key: Any) -> Any:
        """Integers, slices, None and `...`, or one array of indices among slices."""
        entries = list(key) if isinstance(key, tuple) else [key]
        spare = self.ndim - sum(e is not None and e is not Ellipsis for e in entries)
        dots = [n for n, entry in enumerate(entries) if entry is Ellipsis]
        if spare < 0 or len(dots) > 1:
            raise BadIndex(f"too many indices for shape {self.shape}")
        at = dots[0] if dots else len(entries)
        entries[at : at + 1] = [slice(None)] * spare

        cuts: list[slice] = []
        shape: list[int] = []
        picks = []
        for entry in entries:
            if entry is None:
                shape.append(1)
                continue
            extent = self.shape[len(cuts)]
            if isinstance(entry, slice):
                cuts.append(entry)
                shape.append(_span(entry, extent).length)
            elif isinstance(entry, list | ArrayMethods) or getattr(entry, "ndim", 0) > 0:
                if getattr(entry, "dtype", None) == "bool":
                    raise BadType("a mask cannot index a traced value; choose with ops.where")
                picks.append((entry, len(shape)))
                cuts.append(slice(None))
                shape.append(extent)
            else:
                position = _position(entry, extent)
                cuts.append(slice(position, position + 1))
        if len(picks) > 1 or (picks and len(shape) != len(entries)):
            raise Unsupported("an array index combines only with slices; use ops.take")
        cuts = list(map(_plain, cuts, self.shape))
        result = routes.built_in()["slice"](
            self,
            starts=[cut.start for cut in cuts],
            stops=[cut.stop for cut in cuts],
            steps=[cut.step for cut in cuts],
        ).reshape(shape)
        return routes.built_in()["take"](result, picks[0][0], axis=picks[0][1]) if picks else result


def _plain(cut: slice, extent: int) -> slice:
    """With a start and a step, and counted from the front, unless something in it is open."""
    if any(map(is_open, (extent, cut.start, cut.stop))):
        return slice(cut.start, cut.stop, 1 if cut.step is None else cut.step)
    span = range(extent)[cut] or range(0)
    return slice(span.start, span.stop if span.stop >= 0 else None, span.step)


def _span(entry: slice, extent: int) -> Span:
    try:
        return span_of(entry, extent)
    except TypeError:
        raise BadType(
            f"{entry} must hold whole numbers that are known when tracing; "
            "to read from a traced position, use ops.take"
        ) from None
    except ValueError:
        raise BadValue(f"the step of {entry} must not be 0") from None


def _position(entry: Any, size: int) -> int:
    if isinstance(entry, bool) or not hasattr(entry, "__index__"):
        raise BadType(f"{entry!r} is not an index")
    given: int = entry if is_open(entry) else operator.index(entry)
    position = given + size if counts_from_the_end(given) else given
    if not (assume(0, "<=", position) and assume(position + 1, "<=", size)):
        raise BadIndex(f"index {entry} is out of range for an axis of size {size}")
    return position
