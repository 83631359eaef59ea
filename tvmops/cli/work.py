"""Turns the way that a command names its work into a graph."""

import contextlib
import re
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tvmops.autodiff.vjp import vjp
from tvmops.core.errors import BadFile, BadType, BadValue, Error, suggestion
from tvmops.core.spec import Spec, as_shape
from tvmops.frontends.onnx.importer import from_onnx
from tvmops.frontends.onnx.reading import naming, read_model, run_time_inputs
from tvmops.graph.graph import Graph
from tvmops.graph.op import Op
from tvmops.graph.registry import get_op
from tvmops.graph.tracing import argument_names, trace
from tvmops.harness.attributes import parsed
from tvmops.runtime.arrays import Array, spec_of


@dataclass(frozen=True)
class Work:
    """`model` is set for an ONNX file, and `op` for an operator."""

    graph: Graph
    model: Path | None = None
    op: Op | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)


def load_work(
    name: str,
    shapes: list[str] | None,
    dtypes: list[str] | None,
    attrs: list[str] | None,
    backward: bool,
    inputs: Sequence[tuple[str, Array]] = (),
) -> Work:
    """Inputs from files give their own shapes, unless `shapes` are given too."""
    own = [
        (key, spec_of(array)) for key, array in inputs if not (backward and key.startswith("grad_"))
    ]
    # What a user's file prints must not end up in the JSON document.
    with contextlib.redirect_stdout(sys.stderr):
        work = _forward(name, shapes, dtypes, attrs, own)
        return Work(vjp(work.graph)) if backward else work


def _forward(
    name: str,
    shapes: list[str] | None,
    dtypes: list[str] | None,
    attrs: list[str] | None,
    arrays: list[tuple[str, Spec]],
) -> Work:
    pairs = [text.rpartition("=") for text in shapes or ()]
    given: list[tuple[str, Any]] = [(key.strip(), as_shape(sizes)) for key, _, sizes in pairs]
    file, colon, attribute = name.rpartition(":")
    if name.lower().endswith(".py"):
        raise BadValue(f"say which operator of {name} is meant, as in {name}:my_operator")
    if colon and file.lower().endswith(".py"):
        return _traced(from_file(Path(file), attribute), given or arrays, dtypes, attrs)
    if names_operator(name):
        return _traced(get_op(name), given or arrays, dtypes, attrs)
    if dtypes or attrs:
        raise BadValue("--dtype and --attr are for operators; a model has its own")
    given = given or [(key, spec.shape) for key, spec in arrays]
    names = [key for key, _ in given]
    if not all(names):
        with naming(name):
            names = [value.name for value in run_time_inputs(read_model(name).proto.graph)]
    return Work(from_onnx(name, shapes=by_name(given, names)), model=Path(name).expanduser())


def names_operator(name: str) -> bool:
    return bool(re.fullmatch(r"[\w\s-]+", name)) and not Path(name).is_file()


def by_name(given: list[tuple[str, Any]], names: list[str]) -> dict[str, Any]:
    """Entries without a name take, in order, the names that no other has."""
    spare = iter([name for name in names if name not in dict(given)])
    named: dict[str, Any] = {}
    for key, value in given:
        key = key or next(spare, "")
        if not key:
            raise BadValue(f"{len(given)} inputs were given, but there are only {', '.join(names)}")
        if key not in names:
            hint = suggestion(key, names) or f"; the inputs are {', '.join(names)}"
            raise BadValue(f"there is no input {key!r}{hint}")
        if key in named:
            raise BadValue(f"input {key!r} was given twice")
        named[key] = value
    return named


def definitions(file: Path) -> dict[str, Any]:
    """Runs a user's Python file, and gives the names that it defines."""
    file = file.expanduser()
    if not file.is_file():
        raise BadFile(f"{file}: there is no such file")
    sys.path.insert(0, str(file.resolve().parent))
    try:
        return runpy.run_path(str(file), run_name=file.stem)
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise BadValue(f"{file} failed to load: {type(error).__name__}: {error}") from error


def from_file(file: Path, name: str) -> Any:
    defined = definitions(file)
    if name not in defined:
        known = [key for key, value in defined.items() if isinstance(value, Op)]
        hint = suggestion(name, known) or f"; its operators are {known}"
        raise BadValue(f"{file} defines no {name!r}{hint}")
    return defined[name]


def _traced(
    function: Callable[..., Any] | Graph,
    given: list[tuple[str, Any]],
    dtypes: list[str] | None,
    texts: list[str] | None,
) -> Work:
    if isinstance(function, Graph):
        return Work(function)
    op = function if isinstance(function, Op) else None
    if not given:
        raise BadValue("give each input's shape, as in --shape 128x768 --shape 768x3072")
    names = (
        op.signature.tensors
        if op and not op.signature.many
        else argument_names(function, len(given))
    )
    if dtypes and isinstance(given[0][1], Spec):
        raise BadValue(f"--dtype {dtypes[0]} goes with --shape; an input file has its own dtype")
    if dtypes and len(dtypes) not in (1, len(given)):
        raise BadValue(f"give --dtype once, or once for each of the {len(given)} inputs")
    specs = {}
    for n, (name, value) in enumerate(by_name(given, names).items()):
        common = "int64" if op and name in op.indices else (dtypes or ["float32"])[0]
        dtype = dtypes[n] if dtypes and len(dtypes) == len(given) else common
        specs[name] = value if isinstance(value, Spec) else Spec(value, dtype)
    attrs = parsed(attributes(texts), op)
    try:
        graph = trace(function, *map(specs.get, names), **attrs)
    except Error:
        raise
    except Exception as error:
        raise BadType(f"tracing failed: {type(error).__name__}: {error}") from error
    return Work(graph, op=op, attrs=op.signature.check_attributes(attrs) if op else attrs)


def attributes(texts: list[str] | None) -> dict[str, str]:
    return dict(map(_attribute, texts or ()))


def _attribute(text: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise BadValue(f"--attr takes NAME=VALUE, as in stride=2, not {text!r}")
    return key, value
