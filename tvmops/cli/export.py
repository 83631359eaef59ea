"""`tvmops export` and `tvmops manifest`."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tvmops.cli import options
from tvmops.cli.output import print_json, print_table
from tvmops.core.errors import BadValue, prefixing


def export(
    name: options.Name,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="libNAME.so or libNAME.a; by default named after the work."),
    ] = None,
    flags: options.GraphOptions = options.NO_FLAGS,
    with_backward: Annotated[
        bool, Option("--with-backward", help="Export the work and its gradient, as two entries.")
    ] = False,
    entry: Annotated[
        list[str] | None,
        Option(help="An entry's shape or dimensions: four:x=4x128 or any:batch=1..64. Repeat it."),
    ] = None,
    target: Annotated[
        list[str] | None,
        Option(help="llvm, llvm:<cpu>, portable, cuda or cuda:<arch>. Repeat it for several."),
    ] = None,
    state: Annotated[
        list[str] | None,
        Option(help="INPUT=OUTPUT, a pair that a context keeps; or auto, for past and present."),
    ] = None,
    weights: Annotated[str, Option(help="embedded, or in a file beside the library.")] = "embedded",
    wheel: Annotated[bool, Option("--wheel", help="Also write a Python package.")] = False,
    version: Annotated[str | None, Option(help="Of that package; by default 1.0.")] = None,
    check: Annotated[bool, Option(help="Whether to compare the library with float64.")] = True,
    inputs: Annotated[
        list[str] | None,
        Option("--input", help="For the check: FILE.npz, NAME=FILE.npy, or ENTRY: and either."),
    ] = None,
    threads: options.Threads = None,
    logs: options.Logs = None,
    seed: options.Seed = 0,
    winograd: options.Winograd = True,
    json: options.Json = False,
) -> None:
    """Write a library and a C header that need neither Python nor TVM."""
    from tvmops.autodiff.vjp import vjp
    from tvmops.deploy import exporting
    from tvmops.work.entries import EntryOptions, entries
    from tvmops.work.inputs import inputs_for, read_inputs
    from tvmops.work.loading import load_work

    if flags.backward and with_backward:
        raise BadValue("--backward exports only the gradient and --with-backward both; give one")
    only = {"forward" if with_backward else "run": EntryOptions(flags, inputs or [])}
    graphs, arrays = {}, {}
    for key, own in (entries(name, flags, entry, inputs or []) if entry else only).items():
        with prefixing(f"entry {key!r}") if entry else contextlib.nullcontext():
            given = read_inputs(own.inputs)
            graphs[key] = graph = load_work(name, own.flags, given).graph
            arrays[key] = inputs_for(graph.inputs, given, seed) if given else None
        if with_backward:
            graphs[f"{key}_backward" if entry else "backward"] = vjp(graph)
    done = exporting.export(
        graphs,
        output or f"lib{Path(name.rpartition(':')[2]).stem}.so",
        target or "llvm",
        threads=threads,
        logs=logs,
        winograd=winograd,
        weights=weights,
        wheel=wheel,
        version=version,
        check=check,
        inputs=arrays,
        seed=seed,
        state=_state(state or []),
    )
    if json:
        paths = {"library": str(done.library), "header": str(done.header)}
        print_json(dataclasses.asdict(done) | paths | {"files": list(map(str, done.files))})
        return
    kernels = {each["name"]: each["kernels"] for each in done.manifest["targets"]}
    rows = []
    for each in done.checks:
        tuned = [kernel["tuned"] for kernel in kernels[each.target][each.entry]]
        outcome = each.detail if each.checked else "not checked"
        rows.append([each.entry, each.target, outcome, f"{sum(tuned)} of {len(tuned)}"])
    print_table(["entry", "target", "check", "kernels tuned"], rows, left=3)
    for file in done.files:
        print(f"Wrote {file} ({file.stat().st_size:,} bytes).")


def manifest(library: Annotated[Path, Argument(help="An exported .so or .a.")]) -> None:
    """Print an exported library's manifest as JSON, without running the library."""
    from tvmops.runtime.exported.manifest import read_manifest

    print_json(read_manifest(library))


def _state(texts: list[str]) -> bool | dict[str, str]:
    if [text.strip().lower() for text in texts] == ["auto"]:
        return True
    pairs = [
        [name.strip() for name in part.split("=")] for text in texts for part in text.split(",")
    ]
    for pair in pairs:
        if len(pair) != 2:
            raise BadValue(f"--state takes auto alone, or INPUT=OUTPUT, not {'='.join(pair)!r}")
    if len(dict(pairs)) < len(pairs):
        raise BadValue("--state names one input twice")
    return dict(pairs)
