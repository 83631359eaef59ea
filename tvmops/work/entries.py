"""Reads `--entry`, which gives each function of an export its own sizes and inputs.

--entry one:x=1x128 --entry any:batch=1..64 --input one:example.npz
"""

import contextlib
import inspect
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from tvmops.core.errors import BadValue, nearest_or_some
from tvmops.frontends.onnx.files.input_specs import dimension_names
from tvmops.frontends.onnx.files.reading import naming, read_model
from tvmops.graph.op import Op
from tvmops.graph.registry import get_op
from tvmops.work.dimensions import UNSEEN, name_in_shape, written_dimensions
from tvmops.work.loading import from_file, names_model
from tvmops.work.options import GraphOptions

_FORMS = "NAME:SHAPE or NAME:DIM=SIZE, as in four:x=4x3x224x224 or any:batch=1..64"


@dataclass(frozen=True)
class EntryOptions:
    """As if they had been typed for this entry alone."""

    flags: GraphOptions
    inputs: list[str]


def entries(
    work: str, flags: GraphOptions, texts: list[str], inputs: list[str]
) -> dict[str, EntryOptions]:
    """An entry's own dimensions and inputs take the place of those that are given for all."""
    sizes: dict[str, list[str]] = {}
    for text in texts:
        key, colon, rest = (part.strip(UNSEEN) for part in text.partition(":"))
        if not key or (colon and not rest) or (not colon and not key.isidentifier()):
            raise BadValue(f"--entry takes {_FORMS}, not {text!r}")
        sizes.setdefault(key, []).extend([rest] if rest else [])
    files = _files(inputs, list(sizes))
    known = _dimension_names(work, flags, [text for own in sizes.values() for text in own])
    found = {}
    for key, own in sizes.items():
        dims = [text for text in own if _gives_dimensions(text, known)]
        for text in dims:
            if re.search(r"=\s*\d+\s*[xX,]\s*\d", text):
                raise BadValue(f"--entry takes one shape at a time; repeat it for each of {text!r}")
        shapes = [*(flags.shapes or ()), *(text for text in own if text not in dims)]
        written = written_dimensions(flags.dims) | written_dimensions(dims)
        merged = [f"{name}={size}" for name, size in written.items()]
        found[key] = EntryOptions(
            replace(flags, shapes=shapes, dims=merged), files[key] or files[""]
        )
    return found


def _files(inputs: list[str], names: list[str]) -> dict[str, list[str]]:
    """By entry, and under "" those for all. An input's own name may have a colon, as in `x:0`."""
    files: dict[str, list[str]] = {name: [] for name in ("", *names)}
    for text in inputs:
        key, colon, rest = (part.strip(UNSEEN) for part in text.partition(":"))
        if not colon or Path(text).exists():
            files[""].append(text)
        elif key in names:
            files[key].append(rest)
        elif Path(rest).expanduser().is_file():
            hint = nearest_or_some(key, names, "entries")
            raise BadValue(f"--input {text} names no entry{hint}")
        else:
            files[""].append(text)
    return files


def _dimension_names(work: str, flags: GraphOptions, texts: list[str]) -> set[str]:
    """Those that a model declares, or that a shape uses. An input of the same name comes first."""
    shapes = (text.rpartition("=")[2] for text in (*(flags.shapes or ()), *texts))
    used = " ".join(shapes)
    keys = {text.partition("=")[0].strip(UNSEEN) for text in texts if "=" in text}
    names = {key for key in keys if name_in_shape(key).search(used)}
    names -= {"x", "X"}  # between sizes
    if keys and names_model(work):
        with naming(work):
            graph = read_model(work.strip(UNSEEN)).proto.graph
        return (names | dimension_names(graph)) - {value.name for value in graph.input}
    if not names:
        return names
    file, _, attribute = work.rpartition(":")
    with contextlib.redirect_stdout(sys.stderr):
        function = from_file(Path(file), attribute) if file else get_op(work)
    if isinstance(function, Op):
        return names - set(function.signature.tensors)
    return names - set(inspect.signature(function).parameters if callable(function) else ())


def _gives_dimensions(text: str, known: set[str]) -> bool:
    several = text.count("=") > 1
    return several or ".." in text or text.partition("=")[0].strip(UNSEEN) in known
