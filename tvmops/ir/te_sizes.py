"""Open sizes as TE sees them: each is one 64-bit variable, the same whenever it is asked for."""

from typing import Any

from tvm import te

from tvmops.core.dims.size import Size

_variables: dict[str, Any] = {}
_sizes: dict[Any, Size] = {}


def variable_for(size: Size) -> Any:
    if size.key not in _variables:
        _sizes[variable := te.var(size.text, "int64")] = size
        _variables.setdefault(size.key, variable)
    return _variables[size.key]


def size_of_variable(variable: Any) -> Size | None:
    return _sizes.get(variable)


Size.as_te = variable_for
