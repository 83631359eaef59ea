"""The C interface of a library: its functions' names and parameters, and the header."""

import string
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tvmops.core.spec import Spec
from tvmops.deploy.backends import ExportBackend
from tvmops.deploy.names import KEYWORDS, identifiers, quoted
from tvmops.graph.graph import Graph
from tvmops.runtime.exported.binding import STATUSES

VERSION = 1
FUNCTIONS = (
    "create", "create_with", "destroy", "call", "target", "manifest", "last_error", "last_status",
)  # fmt: skip
_MACROS = (*STATUSES, "EXPORTED_BY_TVMOPS_H", "INTERFACE", "ENTRIES")
_C_TYPES = {
    "float16": "uint16_t", "bfloat16": "uint16_t", "float32": "float", "float64": "double",
    "bool": "uint8_t",
}  # fmt: skip


@dataclass(frozen=True)
class Parameter:
    """`role` is "input", "output", or "updated" for an input that a run overwrites."""

    name: str
    identifier: str
    spec: Spec
    role: str

    @property
    def pointer(self) -> str:
        element = _C_TYPES.get(self.spec.dtype, f"{self.spec.dtype}_t")
        return f"{'const ' * (self.role == 'input')}{element} *"


@dataclass(frozen=True)
class EntrySignature:
    """`state` holds the positions of the updated inputs, in the order of their new values."""

    name: str
    symbol: str
    inputs: list[Parameter]
    outputs: list[Parameter]
    state: list[int]
    labels: Mapping[str, tuple[int | str, ...]]

    @property
    def parameters(self) -> list[Parameter]:
        return self.inputs + self.outputs


@dataclass(frozen=True)
class Interface:
    name: str
    entries: list[EntrySignature]
    backend: ExportBackend

    @property
    def symbols(self) -> list[str]:
        """All that the library exports."""
        entries = [entry.symbol for entry in self.entries]
        through_ffi = [f"__tvm_ffi_{symbol}" for symbol in entries]
        return [*(f"{self.name}_{word}" for word in FUNCTIONS), *entries, *through_ffi]

    def prototype(self, entry: EntrySignature) -> str:
        parameters = [f"{self.name}_context *context"]
        parameters += [p.pointer + p.identifier for p in entry.parameters]
        parameters += ["void *stream"] * self.backend.queues
        line = f"int {entry.symbol}({', '.join(parameters)})"
        broken = f"int {entry.symbol}(\n    " + ",\n    ".join(parameters) + ")"
        return line if len(line) < 100 else broken


def interface_of(name: str, graphs: Mapping[str, Graph], backend: ExportBackend) -> Interface:
    words = identifiers(graphs, [*FUNCTIONS, *_MACROS, "context"], "entry")
    entries = []
    for (entry, graph), word in zip(graphs.items(), words):
        sides = [
            (n, s, "updated" if n in graph.updates else "input") for n, s in graph.inputs.items()
        ]
        sides += [(n, s, "output") for n, s in graph.outputs.items()]
        # Lower case keeps them apart from the macros of the program that includes the header.
        taken = [*KEYWORDS, "context", "stream", f"{name}_context", f"{name}_call"]
        names = identifiers((side[0].lower() for side in sides), taken, "array")
        parameters = [Parameter(n, c, spec, role) for (n, spec, role), c in zip(sides, names)]
        count, state = len(graph.inputs), list(map(list(graph.inputs).index, graph.updates))
        inputs, outputs = parameters[:count], parameters[count:]
        entries.append(
            EntrySignature(entry, f"{name}_{word}", inputs, outputs, state, graph.labels)
        )
    return Interface(name, entries, backend)


def header(interface: Interface, targets: list[str], weights_file: str | None) -> str:
    upper = interface.name.upper()
    wanted = [
        word
        for e in interface.entries
        for word in (
            f"{e.symbol}_entry",
            *(f"{e.symbol}_{p.identifier}_size" for p in e.parameters),
        )
    ]
    macros = (word.upper() for word in identifiers(wanted, interface.symbols, upper))
    lines = []
    for number, entry in enumerate(interface.entries):
        width = max(len(p.identifier) for p in entry.parameters)
        lines.append(f"/* The entry {quoted(entry.name)}.")
        for p in entry.parameters:
            original = f", named {quoted(p.name)}" * (p.name != p.identifier)
            lines.append(f" *   {p.identifier:{width}}  {p.role:7} {p.spec}{original}")
        lines += [" */", f"{interface.prototype(entry)};", f"#define {next(macros)} {number}"]
        lines += [f"#define {next(macros)} {p.spec.size}" for p in entry.parameters]
        lines.append("")
    device = "gpu" if interface.backend.queues else "cpu"
    return filled(
        "header.h.in",
        name=interface.name,
        NAME=upper,
        version=VERSION,
        count=len(interface.entries),
        targets=", ".join(targets),
        weights=f"in the file {quoted(weights_file)} beside it" if weights_file else "inside it",
        device=filled(f"{device}.txt.in").rstrip(),
        statuses="\n".join(f"#define {upper}_{word} {n}" for n, word in enumerate(STATUSES)),
        entries="\n".join(lines),
    )


def filled(template: str, /, **values: object) -> str:
    text = Path(__file__).with_name(template).read_text()
    return string.Template(text).substitute(values)
