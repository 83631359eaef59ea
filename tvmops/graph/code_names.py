"""The names that a function's bytecode uses, with those of the functions inside it."""

import dis
import functools
import inspect
import itertools
import types
from typing import NamedTuple

from tvmops.ir.expr import topological


class Names(NamedTuple):
    """`bare` are the variables that are used other than to get one of their attributes."""

    globals: tuple[str, ...]
    imports: tuple[str, ...]
    attributes: frozenset[str]
    bare: frozenset[str]


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> Names:
    """Any text among its constants may name an attribute too."""
    codes = list(topological([code], lambda c: filter(inspect.iscode, c.co_consts)))
    steps = [step for each in codes for step in dis.get_instructions(each)]
    variables = (step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    imports = (step.argval for step in steps if step.opname == "IMPORT_NAME")
    words = (word for each in codes for word in (*each.co_names, *each.co_consts))
    bare = (
        name
        for step, after in itertools.pairwise(steps)
        if any(kind in step.opname for kind in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"))
        for name in (step.argval if isinstance(step.argval, tuple) else [step.argval])
        if isinstance(step.argval, tuple) or after.opname not in ("LOAD_ATTR", "LOAD_METHOD")
    )
    attributes = frozenset(word for word in words if isinstance(word, str))
    return Names(tuple(dict.fromkeys(variables)), tuple(imports), attributes, frozenset(bare))
