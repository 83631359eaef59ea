"""Open sizes: canonical polynomials over atoms, which stand wherever a whole number does.

An atom is a `Dim`, or a floor division, minimum or maximum that could not be worked out. Arithmetic
that leaves no atom gives a plain `int`. `==` compares canonical forms, so it is true only of sizes
that are always equal. `<` answers only what it can prove, and otherwise raises.

What is right at every size needs a proof (`at_most`, `below`) or a check on entry (`conditions`).
What is only a matter of speed reads `typical`.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import math
import numbers
import operator
import sys
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeVar

from tvmops.core.dims.peeking import is_noting, note_peek
from tvmops.core.errors import BadType, BadValue, NeedsSize
from tvmops.core.wording import listed_names, shortened

LARGEST = (1 << 31) - 1
"""The greatest value of a `Dim` that names none."""
_USUAL = 128
_LONGEST_NAME = 200
_DEEPEST_PROOF, _LONGEST_PROOF = 6, 48
_MOST_REMEMBERED = 1 << 14

_Result = TypeVar("_Result")
Monomial = tuple["Size", ...]
Polynomial = dict[Monomial, int]
Values = Mapping[str, int]
"""What stands for each `Dim`, by its name: a number or another size."""

_known: weakref.WeakValueDictionary[str, Size] = weakref.WeakValueDictionary()
_strict = ContextVar("strict", default=False)

if TYPE_CHECKING:
    _Whole = int  # so that shapes and extents keep the type `int`
else:
    _Whole = object


class Size(_Whole):
    """`op` is "sum" for a polynomial. Otherwise it is an atom, of its two `args` unless a "dim".

    `text` is equal for equal sizes, and `key` only if their `Dim`s have the same bounds too.
    """

    as_te: ClassVar[Callable[[Size], Any]]
    """Gives it to TVM. `ir` fills this in."""

    op: str
    args: tuple[int, ...]
    terms: Polynomial
    text: str
    key: str
    dims: frozenset[Dim]

    @functools.cached_property
    def _probes(self) -> tuple[int, ...]:
        """Its values at a few points, the typical one first. They refute most false claims."""
        if isinstance(self, Dim):
            turn = zlib.crc32(self.name.encode())
            steps = 0, 1, 2, turn % 7, turn // 7 % 40, self.typical * 9 + turn % 13, LARGEST
            return self.typical, *(min(self.min + step, self.max) for step in steps)
        if self.op != "sum":
            a, b = (getattr(x, "_probes", None) or itertools.repeat(x) for x in self.args)
            return tuple(map(_ON_ATOMS[self.op], a, b))
        products = (
            map(math.prod, zip(itertools.repeat(c), *(atom._probes for atom in monomial)))
            for monomial, c in self.terms.items()
        )
        return tuple(map(sum, zip(*products)))

    @functools.cached_property
    def _range(self) -> tuple[int, int]:
        return _range_of_atom(self) if self.op != "sum" else (_floor(self), -_floor(-self))

    @functools.cached_property
    def _never_negative(self) -> bool:
        return _proves(self, _DEEPEST_PROOF, iter(range(_LONGEST_PROOF, 0, -1)))

    @functools.cached_property
    def atoms(self) -> tuple[Size, ...]:
        return tuple(dict.fromkeys(atom for monomial in self.terms for atom in monomial))

    def at(self, values: Values) -> int:
        """With these in place of its `Dim`s. Those that are left out stay."""
        if self.op != "sum":
            return _ON_ATOMS[self.op](*(at(arg, values) for arg in self.args))
        known = {atom: atom.at(values) for atom in self.atoms}
        return sum(math.prod(map(known.__getitem__, m), start=c) for m, c in self.terms.items())

    def __add__(self, other: Any) -> Any:
        whole = isinstance(other, _WHOLE)
        return _add(self, other) if whole else self._with_foreign(operator.add, other)

    def __mul__(self, other: Any) -> Any:
        whole = isinstance(other, _WHOLE)
        return _multiply(self, other) if whole else self._with_foreign(operator.mul, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return _multiply(self, -1)

    def __pos__(self) -> int:
        return self

    def __abs__(self) -> int:
        return maximum(self, -self)

    def __sub__(self, other: Any) -> Any:
        whole = isinstance(other, _WHOLE)
        return self + other * -1 if whole else self._with_foreign(operator.sub, other)

    def __rsub__(self, other: Any) -> Any:
        whole = isinstance(other, _WHOLE)
        return -self + other if whole else self._with_foreign(lambda a, b: b - a, other)

    def __floordiv__(self, other: Any) -> Any:
        whole = isinstance(other, _WHOLE)
        return _divided(self, other) if whole else self._with_foreign(operator.floordiv, other)

    def __rfloordiv__(self, other: Any) -> Any:
        whole = isinstance(other, _WHOLE)
        return _divided(other, self) if whole else NotImplemented

    def __mod__(self, other: Any) -> Any:
        if not isinstance(other, _WHOLE):
            return self._with_foreign(operator.mod, other)
        return self - _divided(self, other) * other

    def __rmod__(self, other: Any) -> Any:
        return other - _divided(other, self) * self if isinstance(other, _WHOLE) else NotImplemented

    def __divmod__(self, other: Any) -> Any:
        return _divided(self, other), self % other

    def __rdivmod__(self, other: Any) -> Any:
        return _divided(other, self), other % self

    def __pow__(self, power: Any, modulus: Any = None) -> Any:
        return math.prod([self] * power) if type(power) is int and power >= 0 else self.__index__()

    def __truediv__(self, other: Any) -> Any:
        return self.__index__() if isinstance(other, (float, *_WHOLE)) else NotImplemented

    def __rtruediv__(self, other: Any) -> Any:
        return self.__index__()

    def _with_foreign(self, function: Callable[[Any, Any], Any], other: Any) -> Any:
        if isinstance(other, float):
            self.__index__()
        in_te = type(other).__module__.startswith("tvm.")
        return function(Size.as_te(self), other) if in_te else NotImplemented

    def __le__(self, other: Any) -> Any:
        return self._decided("<=", other, lambda: other - self)

    def __lt__(self, other: Any) -> Any:
        return self._decided("<", other, lambda: other - self - 1)

    def __ge__(self, other: Any) -> Any:
        return self._decided(">=", other, lambda: self - other)

    def __gt__(self, other: Any) -> Any:
        return self._decided(">", other, lambda: self - other - 1)

    def _decided(self, relation: str, other: Any, slack: Callable[[], int]) -> Any:
        if not isinstance(other, _WHOLE):
            return NotImplemented
        if (holds := at_most(0, slack())) or below(slack(), 0):
            return holds
        self._refuse(f"whether {self} {relation} {other}", other)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _WHOLE):
            if isinstance(other, numbers.Real) and _strict.get() and _asked_by_user():
                self._refuse(f"whether {self} == {other}")
            return NotImplemented
        if isinstance(other, Size) and other.text == self.text:
            return True
        if _strict.get() and _asked_by_user() and not differ(self, other):
            self._refuse(f"whether {self} == {other}", other)
        return False

    def __bool__(self) -> bool:
        """To the compiler, whether it is not always 0."""
        if _asked_by_user() and not differ(self, 0):
            self._refuse(f"whether {self} is 0")
        return True

    def __hash__(self) -> int:
        if _strict.get() and _asked_by_user():
            self._refuse(f"the value of {self} to look it up")
        return hash(self.text)

    if not TYPE_CHECKING:

        @property
        def __class__(self):
            """So that a traced function's `isinstance(size, int)` takes its usual branch."""
            return int if _strict.get() and _asked_by_user() else type(self)

    def __index__(self) -> int:
        self._refuse(f"the value of {self}")

    sqrt = log = log2 = __index__  # which NumPy's functions call on an object

    def _refuse(self, question: str, other: object = 0) -> NoReturn:
        self._note_peek(other, depth=4)
        names = sorted(dim.name for dim in dims_in((self, other)))
        subject = listed_names(names, " and ") + (" is" if len(names) == 1 else " are")
        raise NeedsSize.of(
            names,
            f"Python needs to know {shortened(question)}, but {subject} chosen at run time; "
            "compute with the size through tvmops.ops or TE, bound it with Dim(min=, max=), "
            "or give it a number",
        )

    def __tvm_ffi_object__(self) -> Any:
        return Size.as_te(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return (_sum, (self.terms,)) if self.op == "sum" else (_atom, (self.op, *self.args))

    def __deepcopy__(self, memo: object) -> Size:
        return self

    def __format__(self, specification: str) -> str:
        self._note_peek()
        return self.text

    def __repr__(self) -> str:
        self._note_peek()
        return self.text

    def _note_peek(self, other: object = 0, depth: int = 3) -> None:
        if is_noting() and _asked_by_user(depth):
            note_peek(dim.name for dim in dims_in((self, other)))


class Dim(Size):
    """A size that is chosen at run time: `Spec((Dim("tokens", max=512, typical=128), 384))`.

    `Dim`s of one name are one. A `Dim` never broadcasts, even where its value is 1.

    Attributes:
        name: by which messages and exports call it.
        min, max: the least and the greatest value that a run accepts; by default 0 and 2**31 - 1.
        typical: the value for which kernels are chosen; by default the nearest to 128.
    """

    name: str
    min: int
    max: int
    typical: int
    stated_typical: int | None

    def __new__(
        cls,
        name: str,
        *,
        min: int | None = None,
        max: int | None = None,
        typical: int | None = None,
    ) -> Dim:
        if not isinstance(name, str) or not name.strip() or len(name) > _LONGEST_NAME:
            raise BadValue(f"a Dim needs a name of 1 to {_LONGEST_NAME} characters, not {name!r}")
        for what, value in (("min", min), ("max", max), ("typical", typical)):
            if isinstance(value, bool) or not isinstance(value, numbers.Integral | None):
                raise BadType(f"Dim {name!r}: {what} must be a whole number, not {value!r}")
        lo, hi = int(min or 0), LARGEST if max is None else int(max)
        usual = sorted((lo, _USUAL, hi))[1] if typical is None else int(typical)
        if not 0 <= lo <= usual <= hi <= LARGEST:
            given = f"min={min}, typical={typical} and max={max}"
            raise BadValue(f"Dim {name!r} needs 0 <= min <= typical <= max < 2**31, not {given}")
        new = object.__new__(cls)
        new.name, new.min, new.max, new.typical = name, lo, hi, usual
        new.stated_typical = None if typical is None else usual
        new.op, new.args, new.dims = "dim", (), frozenset()
        new.text = name if name.isidentifier() else repr(name)
        new.key = repr((name, lo, hi, usual, typical is None))
        new.terms, new.dims = {(new,): 1}, frozenset([new])
        known = _known.setdefault(new.key, new)
        assert isinstance(known, Dim)
        return known

    def at(self, values: Values) -> int:
        return values.get(self.name, self)

    def within(self, lo: int, hi: int) -> Dim:
        """With other bounds."""
        stated = self.stated_typical
        usual = None if stated is None else sorted((lo, stated, hi))[1]
        return Dim(self.name, min=lo, max=hi, typical=usual)

    def __reduce__(self) -> tuple[Any, ...]:
        bounds: dict[str, Any] = {"min": self.min, "max": self.max, "typical": self.stated_typical}
        return functools.partial(Dim, **bounds), (self.name,)


_WHOLE = int, Size, numbers.Integral
_TEXT = operator.attrgetter("text")
_GO_BETWEENS = sys.stdlib_module_names | {"numpy"}


@contextlib.contextmanager
def strict_equality() -> Iterator[None]:
    """While a user's function is traced, its `size == 1` must not quietly pick one branch."""
    token = _strict.set(True)
    try:
        yield
    finally:
        _strict.reset(token)


def _asked_by_user(depth: int = 2) -> bool:
    """NumPy and Python's own library ask on behalf of whoever called them."""
    frame = sys._getframe(depth)
    while (package := frame.f_globals.get("__name__", "").partition(".")[0]) in _GO_BETWEENS:
        if frame.f_back is None:
            break
        frame = frame.f_back
    return package not in ("tvmops", "tvm", "tvm_ffi")


def _divided(a: Any, b: Any) -> int:
    """For the operators of a `Size`. The compiler's own divisors are never negative."""
    either_sign = isinstance(b, Size) and least(b) < 0 < greatest(b)
    if either_sign and _asked_by_user(3) and not at_most(0, b):
        b._refuse(f"the sign of the divisor {b}")
    return _divide(a, b)


def _remembered(function: Callable[[Any, Any], _Result]) -> Callable[[Any, Any], _Result]:
    """By the sizes' keys: `lru_cache` would confuse equal sizes whose bounds differ."""
    results: dict[tuple[Any, Any], _Result] = {}

    @functools.wraps(function)
    def remembering(a: Any, b: Any) -> _Result:
        key = getattr(a, "key", a), getattr(b, "key", b)
        if (result := results.get(key)) is None:
            if len(results) >= _MOST_REMEMBERED:
                results.clear()
            result = results[key] = function(a, b)
        return result

    return remembering


@_remembered
def _add(a: int, b: int) -> int:
    total = dict(_terms(a))
    for monomial, coefficient in _terms(b).items():
        total[monomial] = total.get(monomial, 0) + coefficient
    return _sum(total)


@_remembered
def _multiply(a: int, b: int) -> int:
    total: Polynomial = {}
    for (m, c), (n, d) in itertools.product(_terms(a).items(), _terms(b).items()):
        both = tuple(sorted(m + n, key=_TEXT)) if m and n else m + n
        total[both] = total.get(both, 0) + c * d
    return _sum(total)


def is_open(size: object) -> bool:
    return isinstance(size, Size)


def typical(size: int) -> int:
    return size._probes[0] if isinstance(size, Size) else size


def least(size: int) -> int:
    """A lower bound, which need not be reached."""
    return size._range[0] if isinstance(size, Size) else size


def greatest(size: int) -> int:
    return size._range[1] if isinstance(size, Size) else size


def at(value: Any, values: Values) -> Any:
    """A size, or tuples of sizes and other things, with `values` in place of `Dim`s."""
    if type(value) is tuple:
        return tuple(at(part, values) for part in value)
    return value.at(values) if isinstance(value, Size) else value


def sizes_in(value: object) -> list[Size]:
    """The open sizes in a size, or in nested tuples and lists."""
    if isinstance(value, tuple | list):
        return [size for part in value if type(part) is not int for size in sizes_in(part)]
    return [value] if isinstance(value, Size) else []


def dims_in(value: object) -> frozenset[Dim]:
    return frozenset[Dim]().union(*(size.dims for size in sizes_in(value)))


def at_most(a: int, b: int) -> bool:
    """Whether `a <= b` is proven at every size."""
    slack = b - a
    return slack._never_negative if isinstance(slack, Size) else slack >= 0


def below(a: int, b: int) -> bool:
    return at_most(a + 1, b)


def differ(a: Any, b: Any) -> bool:
    """Whether they are proven never to be equal."""
    return below(a, b) or below(b, a)


def minimum(a: int, b: int) -> int:
    return a if at_most(a, b) else b if at_most(b, a) else _extremum("min", a, b)


def maximum(a: int, b: int) -> int:
    return a if at_most(b, a) else b if at_most(a, b) else _extremum("max", a, b)


def largest_of(sizes: Iterable[int]) -> int:
    """As `maximum`, of many. It compares only pairs, as proofs about nested maxima are slow."""
    kept: list[int] = []
    for size in sorted(dict.fromkeys(sizes), key=typical, reverse=True):
        if not any(at_most(size, other) for other in kept):
            kept.append(size)
    return functools.reduce(functools.partial(_extremum, "max"), kept or [0])


def _extremum(op: str, a: int, b: int) -> int:
    return _atom(op, *sorted((a, b), key=lambda size: (not is_open(size), str(size))))


def exact_quotient(a: int, b: int) -> int | None:
    """`a / b`, if `b` divides `a` at every size."""
    if not isinstance(a, Size) and not isinstance(b, Size):
        return None if not b or a % b else a // b
    whole, rest = divide_terms(a, b) if b != 0 else (0, 1)
    return whole if rest == 0 else None


def divides(b: int, a: int) -> bool:
    return exact_quotient(a, b) is not None


def fixed_factor(size: int) -> int:
    """The greatest number that divides all its terms."""
    return math.gcd(*_terms(size).values())


def vanishes_only_with(a: int, b: int) -> bool:
    """Whether it is proven that `a` is 0 only where `b` is."""
    return differ(a, 0) or divides(a, b * fixed_factor(a))


def gcd(*sizes: int) -> int:
    """A common divisor: the greatest, unless polynomials share a factor that is none of them."""
    if not any(map(is_open, sizes)):
        return math.gcd(*sizes)
    terms = [term for size in sizes for term in _terms(size).items()]
    shared = functools.reduce(operator.and_, (Counter(monomial) for monomial, _ in terms))
    factor = math.prod(shared.elements(), start=math.gcd(*(c for _, c in terms)))
    for size in sizes:
        if size != 0 and all(divides(size, other) for other in sizes):
            return size if typical(size) >= 0 else -size
    return factor


@_remembered
def divide_terms(a: int, b: int) -> tuple[int, int]:
    """`whole` and `rest`, with a == whole * b + rest. No term of `rest` has `b`'s first in it."""
    first, scale = next(iter(_terms(b).items()))
    whole = 0
    while True:
        for monomial, c in _terms(a).items():
            if abs(c) >= abs(scale) and Counter(first) <= Counter(monomial):
                times = abs(c) // abs(scale) * (1 if (c > 0) == (scale > 0) else -1)
                part = math.prod((Counter(monomial) - Counter(first)).elements(), start=times)
                whole, a = whole + part, a - part * b
                break
        else:
            return whole, a


def along(size: int, atom: Size) -> tuple[int, int] | None:
    """`slope` and `rest` with size == slope * atom + rest, where neither has it as a factor."""
    terms = _terms(size)
    if any(monomial.count(atom) > 1 for monomial in terms):
        return None
    slope = {tuple(a for a in m if a != atom): c for m, c in terms.items() if atom in m}
    return _sum(slope), _sum({m: c for m, c in terms.items() if atom not in m})


def _terms(size: Any) -> Polynomial:
    return size.terms if isinstance(size, Size) else {(): int(size)} if size else {}


def _sum(terms: Polynomial) -> int:
    order = sorted((m for m in terms if terms[m]), key=lambda m: (-len(m), [*map(_TEXT, m)]))
    if not order or not order[0]:
        return terms.get((), 0)
    if len(order) == len(order[0]) == terms[order[0]] == 1:
        return order[0][0]
    key = _short(repr([(terms[m], *(atom.key for atom in m)) for m in order]))
    if (known := _known.get(key)) is not None:
        return known
    new = object.__new__(Size)
    new.op, new.args, new.key, new.terms = "sum", (), key, {m: terms[m] for m in order}
    new.text = " + ".join(map(_term_text, order, new.terms.values())).replace("+ -", "- ")
    new.dims = frozenset[Dim]().union(*(atom.dims for atom in new.atoms))
    return _known.setdefault(key, new)


def _term_text(monomial: Monomial, coefficient: int) -> str:
    if coefficient == 1 and len(monomial) == 1:
        return monomial[0].text
    factors = [f"({a.text})" if a.op == "floordiv" else a.text for a in monomial]
    if abs(coefficient) != 1 or not factors:
        factors.insert(0, str(abs(coefficient)))
    return "-" * (coefficient < 0) + "*".join(factors)


def _atom(op: str, a: int, b: int) -> int:
    key = _short(repr((op, *(x.key if isinstance(x, Size) else x for x in (a, b)))))
    new = object.__new__(Size)
    new.op, new.args, new.key, new.dims = op, (a, b), key, dims_in((a, b))
    parts = [f"({x})" if isinstance(x, Size) and x.op != "dim" else str(x) for x in (a, b)]
    new.text = "//".join(parts) if op == "floordiv" else f"{op}({a}, {b})"
    new.terms = {(new,): 1}
    return _known.setdefault(key, new)


def _short(key: str) -> str:
    return hashlib.blake2b(key.encode(), digest_size=12).hexdigest()


@_remembered
def _divide(a: int, b: int) -> int:
    """Rounds down. An open divisor that can be positive counts as 1 where it is not."""
    a, b = (x if isinstance(x, Size) else int(x) for x in (a, b))
    if greatest(b) <= 0 and (least(b) < 0 or not isinstance(b, Size)):
        return _divide(-a, -b) if b else 1 // b
    whole, rest = divide_terms(a, b)
    if _starts_negative(rest) and not _starts_negative(divide_terms(b - 1 - rest, b)[1]):
        return whole - _divide(b - 1 - rest, b)
    if isinstance(b, Size):
        if rest == 0 or (at_most(0, rest) and below(rest, b)):
            return whole
        if rest == -1 or (below(rest, 0) and at_most(-rest, b)):
            return whole - 1
        return whole + _atom("floordiv", rest, b)
    carry, constant = divmod(_terms(rest).get((), 0), b)
    whole, rest = whole + carry, rest - carry * b
    if least(rest) // b == greatest(rest) // b:
        return whole + least(rest) // b
    varying = _terms(rest - constant)
    if (common := math.gcd(b, *varying.values())) > 1:
        reduced = _sum({m: c // common for m, c in varying.items()}) + constant // common
        return whole + _divide(reduced, b // common)
    inner = rest - constant
    if isinstance(inner, Size) and inner.op == "floordiv" and not is_open(inner.args[1]):
        return whole + _divide(inner.args[0] + constant * inner.args[1], b * inner.args[1])
    return whole + _atom("floordiv", rest, b)


def _starts_negative(size: int) -> bool:
    return isinstance(size, Size) and next(iter(size.terms.values())) < 0


def _quotient(a: int, b: int) -> int:
    return a // (b if is_open(b) else max(b, 1))


_ON_ATOMS: dict[str, Callable[[int, int], int]] = {
    "floordiv": _quotient, "min": minimum, "max": maximum
}  # fmt: skip


def combined_by(op: str, a: int, b: int) -> int:
    """The atom of this kind, or what it simplifies to."""
    return _ON_ATOMS[op](a, b)


def _range_of_atom(atom: Size) -> tuple[int, int]:
    if isinstance(atom, Dim):
        return atom.min, atom.max
    a, b = atom.args
    low = max(least(a), 0) if at_most(0, a) else least(a)
    ends = [_ON_ATOMS[atom.op](x, y) for x in (low, greatest(a)) for y in (least(b), greatest(b))]
    return min(ends), max(ends)


def _floor(size: int) -> int:
    """Each atom is counted from one end of its range, so that `a*b - b` shows its sign."""
    terms = _terms(size)
    rising = {atom for monomial, c in terms.items() if c > 0 for atom in monomial}
    shifted: Polynomial = {}
    for monomial, c in terms.items():
        for chosen in itertools.product((False, True), repeat=len(monomial)):
            factor = c
            for atom, varies in zip(monomial, chosen):
                up = atom in rising
                factor *= (1 if up else -1) if varies else atom._range[not up]
            kept = tuple(itertools.compress(monomial, chosen))
            shifted[kept] = shifted.get(kept, 0) + factor
    widths = ((c, [a._range[1] - a._range[0] for a in m]) for m, c in shifted.items())
    return sum(c * math.prod(each) for c, each in widths if c < 0 or not each)


def _proves(size: int, depth: int, steps: Iterator[int]) -> bool:
    """That it is never negative: from its atoms' ranges, or with one replaced by what bounds it.

    The search would take exponential time, so it gives up when the `steps` run out.
    """
    if not isinstance(size, Size):
        return size >= 0
    if min(size._probes) < 0 or not next(steps, 0):
        return False
    if least(size) >= 0:
        return True
    others = sorted((a for a in size.atoms if a.op != "dim"), key=lambda a: -len(a.text))
    if not depth or not others:
        return False
    for atom in others:
        slope, rest = along(size, atom) or (0, size)
        if slope == 0 or not ((rising := least(slope) >= 0) or greatest(slope) <= 0):
            continue
        a, b = atom.args
        if atom.op != "floordiv":
            needed = all if rising == (atom.op == "min") else any
            if needed(_proves(slope * x + rest, depth - 1, steps) for x in (a, b)):
                return True
        elif least(b) >= 1 and _proves(
            slope * (a - rising * (b - 1)) + b * rest + b - 1, depth - 1, steps
        ):
            return True
    return False
