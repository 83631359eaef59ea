"""Turns the way that a command names its work into a graph, or into an export's program."""

import contextlib
import os
import re
import runpy
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tvmops.autodiff.vjp import vjp
from tvmops.core.dims.size import differ, dims_in
from tvmops.core.errors import BadFile, BadType, BadValue, Error, nearest_or_some, suggestion
from tvmops.core.spec import Spec
from tvmops.core.wording import listed, listed_names
from tvmops.frontends.onnx.files.cutting import (
    cut,
    unneeded_inputs,
    without_inputs,
    without_unusable,
)
from tvmops.frontends.onnx.files.input_specs import (
    constant_inputs,
    dimension_names,
    input_specs,
    run_time_inputs,
)
from tvmops.frontends.onnx.files.reading import Model, naming, read_model
from tvmops.frontends.onnx.importer import from_onnx
from tvmops.frontends.onnx.support import Support
from tvmops.graph.graph import Graph
from tvmops.graph.op import Op
from tvmops.graph.registry import get_op
from tvmops.graph.tracing import argument_names, trace
from tvmops.harness.inputs.attributes import parsed
from tvmops.runtime.arrays import Array, spec_of
from tvmops.runtime.exported.loading import load
from tvmops.runtime.program import Program
from tvmops.work.dimensions import UNSEEN, constants, dimensions, has_range, shapes
from tvmops.work.options import GraphOptions


@dataclass(frozen=True)
class Work:
    """`model` is set for an ONNX file, and `op` for an operator."""

    graph: Graph
    model: Model | None = None
    op: Op | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    constants: Mapping[str, Array] = field(default_factory=dict)


def load_work(name: str, flags: GraphOptions, inputs: Sequence[tuple[str, Array]] = ()) -> Work:
    """Inputs from files give their own shapes, unless shapes or a range are given too."""
    own = [(key, a) for key, a in inputs if not (flags.backward and key.startswith("grad_"))]
    # What a user's file prints must not end up in the JSON document.
    with contextlib.redirect_stdout(sys.stderr):
        work = _forward(name, flags, own)
        return Work(vjp(work.graph)) if flags.backward else work


def load_model(
    name: str, flags: GraphOptions, inputs: Sequence[tuple[str, Array]]
) -> tuple[Model, dict[str, Spec], dict[str, Array]]:
    """An ONNX file, the specs of its inputs, and the values of those that are fixed.

    With `--output-name` the model is cut, and files need not have the inputs that it does not read.
    """
    if flags.dtypes or flags.attrs:
        raise BadValue("--dtype and --attr are for operators; a model has its own")
    sizes, values = dimensions(flags.dims), constants(flags.constants)
    given = shapes(flags.shapes, sizes)
    # A name that only --shape has is not the model's.
    own = {dim.name for _, shape in given for dim in dims_in(shape)}
    with naming(name):
        model = read_model(name if os.path.lexists(name) else name.strip(UNSEEN))
        if flags.output_names:
            model = cut(model, dict.fromkeys(flags.output_names))
        Support(model, None)  # nobody should look up the sizes of a model that cannot run
        graph = model.proto.graph
        fixed = constant_inputs(graph, values)
        names = [value.name for value in run_time_inputs(graph) if value.name not in fixed]
        if inputs and (spare := unneeded_inputs(model).intersection(names)):
            inputs = _named_files(inputs, names, spare)
            model = without_inputs(model, spare - dict(inputs).keys())
        given = given or [(key, array.shape) for key, array in inputs if not has_range(sizes)]
        # A weight that is listed as an input can be given, but only by its name.
        names += [v.name for v in graph.input if v.name in dict(given) and v.name not in names]
        sizes = {
            key: size for key, size in sizes.items() if key not in own - dimension_names(graph)
        }
        shaped = by_name(given, names)
        model = without_unusable(model, shaped)
        specs = input_specs(graph, shaped, sizes, fixed, keep_open=True, left_out=model.left_out)
        for key, array in by_name(taken_by(model, inputs), list(specs)).items():
            shape = specs[key].shape
            if len(shape) != array.ndim or any(map(differ, shape, array.shape)):
                raise BadValue(f"input {key!r} is {specs[key]}, but its file has {spec_of(array)}")
        return model, specs, fixed


def taken_by(model: Model, inputs: Sequence[tuple[str, Array]]) -> list[tuple[str, Array]]:
    return [(key, array) for key, array in inputs if key not in model.left_out]


def _named_files(
    inputs: Sequence[tuple[str, Array]], names: list[str], spare: Collection[str]
) -> list[tuple[str, Array]]:
    """If there are too few for all inputs, those without a name pass over the `spare` ones."""
    keys = [key for key, _ in inputs if key and not isinstance(key, Numbered)]
    if len([key for key, _ in inputs if key not in keys or key in names]) < len(names):
        names = [name for name in names if name not in spare or name in dict(inputs)]
    # Any other name is a weight's, or is refused later with all the model's inputs at hand.
    return list(by_name(list(inputs), [*names, *(k for k in keys if k not in names)]).items())


def _forward(name: str, flags: GraphOptions, inputs: list[tuple[str, Array]]) -> Work:
    if names_model(name):
        model, specs, fixed = load_model(name, flags, inputs)
        with naming(name):
            graph = from_onnx(model, shapes={k: s.shape for k, s in specs.items()}, constants=fixed)
        return Work(graph, model=model, constants=fixed)
    if name.lower().endswith(".py"):
        raise BadValue(f"say which operator of {name} is meant, as in {name}:my_operator")
    if flags.constants:
        raise BadValue("--constant is for the inputs of an ONNX model; an operator has --attr")
    refuse_output_names(flags, name)
    sizes = dimensions(flags.dims)
    if unused := [key for key in sizes if key not in " ".join(flags.shapes or ())]:
        raise BadValue(f"--dim {unused[0]} is in no --shape; write it there, as in {unused[0]},768")
    given: list[tuple[str, Any]] = [*shapes(flags.shapes, sizes)]
    given = given or [(key, spec_of(array)) for key, array in inputs]
    file, _, attribute = name.rpartition(":")
    return _traced(from_file(Path(file), attribute) if file else get_op(name), given, flags)


def refuse_output_names(flags: GraphOptions, work: str) -> None:
    if flags.output_names:
        raise BadValue(f"--output-name picks a value inside an ONNX model, but {work} is not one")


def names_model(name: str) -> bool:
    file = name.rpartition(":")[0]
    in_python = name.lower().endswith(".py") or file.lower().endswith(".py")
    return not in_python and not names_operator(name)


def names_operator(name: str) -> bool:
    return bool(re.fullmatch(r"[\w\s-]+", name)) and not _holds_model(Path(name))


def _holds_model(path: Path) -> bool:
    """A folder that merely shares an operator's name does not hide it."""
    return os.access(path, os.F_OK) and (path.is_file() or any(path.glob("*.onnx")))


class Numbered(str):
    """`arr_0`, `arr_1` and so on, as np.savez calls the arrays that it is given without names."""


def by_name(given: list[tuple[str, Any]], names: list[str]) -> dict[str, Any]:
    """Entries without a name take, in order, the names that no other has.

    So do those that are `Numbered`, unless each is the name of an input.
    """
    numbered = [key for key, _ in given if isinstance(key, Numbered)]
    if len(set(numbered).intersection(names)) < len(numbered):
        given = [("" if isinstance(key, Numbered) else key, value) for key, value in given]
    spare = iter([name for name in names if name not in dict(given)])
    named: dict[str, Any] = {}
    for key, value in given:
        key = key or next(spare, "")
        if not key:
            raise BadValue(f"{len(given)} inputs were given, but there are only {listed(names)}")
        if key not in names:
            hint = suggestion(key, names) or f"; the inputs are {listed(names)}"
            raise BadValue(f"there is no input {key!r}{hint}")
        if key in named:
            raise BadValue(f"input {key!r} was given twice")
        named[str(key)] = value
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
        hint = nearest_or_some(name, known, "operators")
        raise BadValue(f"{file} defines no {name!r}{hint}")
    return defined[name]


def _traced(
    function: Callable[..., Any] | Graph, given: list[tuple[str, Any]], flags: GraphOptions
) -> Work:
    if isinstance(function, Graph):
        return Work(function)
    op, dtypes = function if isinstance(function, Op) else None, flags.dtypes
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
    attrs = parsed(attributes(flags.attrs), op)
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


def exported_program(
    name: str, target: str, threads: int | None, flags: GraphOptions
) -> Program | None:
    """For libmodel.so or libmodel.so:entry."""
    found = re.fullmatch(r"(.+?\.(?:so|a))(?::(.*))?", name, re.IGNORECASE)
    if found is None:
        return None
    if flags.output_names:
        raise BadValue(
            f"{found[1]} is compiled, so its outputs are fixed; give --output-name with the ONNX "
            "model, to tvmops run or tvmops export"
        )
    if flags:
        raise BadValue(
            f"the entries of {found[1]} are fixed; --shape, --dim, --constant, --dtype, --attr and "
            "--backward go to tvmops export"
        )
    named = None if target == "llvm" else target.strip().lower()
    program = load(found[1], entry=found[2], threads=threads, target=named)
    if not isinstance(program, Program):
        example = f"{found[1]}:{next(iter(program))}"
        raise BadValue(
            f"say which of the entries {listed_names(program)} is meant, as in {example}"
        )
    return program
