"""Open sizes in C. Each atom is a variable, named by its number: no user's text is written."""

from collections.abc import Sequence
from typing import Any

from tvmops.core.dims.conditions import Condition
from tvmops.core.dims.size import Dim, Size
from tvmops.core.errors import Unsupported

_FUNCTIONS = {"floordiv": "tvmops_divide", "min": "tvmops_min", "max": "tvmops_max"}


class CSizes:
    """`array` is the C expression for the values of `dims`."""

    def __init__(self, dims: Sequence[int], array: str) -> None:
        self._names: dict[Any, str] = {dim: f"size{n}" for n, dim in enumerate(dims)}
        self._values: dict[Any, str] = {dim: f"{array}[{n}]" for n, dim in enumerate(dims)}

    def __call__(self, size: int) -> str:
        """An operand."""
        if not isinstance(size, Size):
            return str(size)
        if size.op == "sum":
            terms = (
                " * ".join([*[str(c)] * (c != 1 or not monomial), *map(self, monomial)])
                for monomial, c in size.terms.items()
            )
            return f"({' + '.join(terms)})"
        if size not in self._names:
            if isinstance(size, Dim):
                raise Unsupported(
                    f"no input's shape tells the value of {size.name!r}; "
                    "let it be an axis of an input"
                )
            self._values[size] = f"{_FUNCTIONS[size.op]}({', '.join(map(self, size.args))})"
            self._names[size] = f"size{len(self._names)}"
        return self._names[size]

    def fails(self, condition: Condition) -> str:
        relation = "!=" if condition.relation == "==" else ">"
        return f"{self(condition.left)} {relation} {self(condition.right)}"

    def declarations(self) -> list[str]:
        """Of all that have been asked for so far."""
        return [
            f"__attribute__((unused)) int64_t {name} = {self._values[atom]};"
            for atom, name in self._names.items()
        ]

    def updates(self, dim: Dim) -> list[str]:
        """For when its entry in the array has changed."""
        changed = [atom for atom in self._names if dim in atom.dims]
        return [f"{self._names[atom]} = {self._values[atom]};" for atom in changed]
