"""The C interface of a library: its functions' names and parameters, and the header."""

import re
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvmops.core.dims.size import Dim, dims_in
from tvmops.core.errors import BadFile
from tvmops.core.spec import Spec, spec_at
from tvmops.deploy.backends import ExportBackend
from tvmops.deploy.names import KEYWORDS, field_names, identifiers, quoted
from tvmops.deploy.sizes import EntrySizes
from tvmops.graph.graph import Graph
from tvmops.runtime.exported.binding import STATUSES
from tvmops.runtime.stateful import KeptState

FUNCTIONS = (
    "create", "create_with", "destroy", "call", "target", "manifest", "last_error", "last_status",
)  # fmt: skip
_SIZED_FUNCTIONS = ("reserve", "call_sized")
_STATE_FUNCTIONS = ("length", "truncate", "reset")
_ROLES = {
    "given": "given",
    "decided": "decided by the data",
    "internal": "decided by the data, in no output",
}
_MACROS = ("EXPORTED_BY_TVMOPS_H", "INTERFACE", "ENTRIES")
_OPENING = re.compile(rb"/\* \w+: a library exported by tvmops\.")
"""How the header of every release starts."""
_OPENING_BYTES = 4096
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
    """`state` holds the positions of the updated inputs, in the order of their new values.

    With open sizes, `shapes_symbol` names the function that gives its outputs' shapes.
    """

    name: str
    symbol: str
    inputs: list[Parameter]
    outputs: list[Parameter]
    state: list[int]
    labels: Mapping[str, tuple[int | str, ...]]
    sizes: EntrySizes
    shapes_symbol: str | None
    kept: KeptState | None = None
    in_place: Sequence[str] = ()

    @property
    def parameters(self) -> list[Parameter]:
        return self.inputs + self.outputs

    @property
    def passed(self) -> list[Parameter]:
        """Those of its C function. The context has the state that is `kept`."""
        return self.inputs[: -self.kept.hidden if self.kept else None] + self.outputs

    @property
    def own_sizes(self) -> list[str]:
        """The `Dim`s that a run sets itself."""
        growth = self.kept and self.kept.growth
        return [growth.length.name, growth.spare.name] if growth else []


@dataclass(frozen=True)
class Interface:
    """`fields` gives the member of the struct of sizes for each `Dim`'s name, in their order."""

    name: str
    entries: list[EntrySignature]
    backend: ExportBackend
    fields: dict[str, str]

    @property
    def version(self) -> int:
        """The first that has all the library's functions: 2 adds open sizes, and 3 state."""
        return 3 if self.keeps_state else 2 if self.fields else 1

    @property
    def keeps_state(self) -> bool:
        return self.entries[0].kept is not None

    @property
    def symbols(self) -> list[str]:
        """All that the library exports."""
        entries = [entry.symbol for entry in self.entries]
        through_ffi = [f"__tvm_ffi_{symbol}" for symbol in entries]
        shapes = [entry.shapes_symbol for entry in self.entries if entry.shapes_symbol]
        words = (
            FUNCTIONS + _SIZED_FUNCTIONS * bool(self.fields) + _STATE_FUNCTIONS * self.keeps_state
        )
        return [*(f"{self.name}_{word}" for word in words), *entries, *shapes, *through_ffi]

    def prototype(self, entry: EntrySignature) -> str:
        parameters = [f"{self.name}_context *context"]
        parameters += [f"{self.name}_sizes *sizes"] * bool(entry.sizes.roles)
        parameters += [p.pointer + p.identifier for p in entry.passed]
        parameters += ["void *stream"] * self.backend.queues
        return _prototype(entry.symbol, parameters)

    def shapes_prototype(self, entry: EntrySignature) -> str:
        shapes = [f"int64_t {p.identifier}[{len(p.spec.shape) or ''}]" for p in entry.outputs]
        return _prototype(str(entry.shapes_symbol), [f"const {self.name}_sizes *sizes", *shapes])


def _prototype(symbol: str, parameters: list[str]) -> str:
    line = f"int {symbol}({', '.join(parameters)})"
    return line if len(line) < 100 else f"int {symbol}(\n    " + ",\n    ".join(parameters) + ")"


def interface_of(
    name: str,
    graphs: Mapping[str, Graph],
    sizes: Sequence[EntrySizes],
    backend: ExportBackend,
    kept: KeptState | None = None,
    in_place: Sequence[str] = (),
) -> Interface:
    dims = (dim for role in _ROLES for each in sizes for dim, r in each.roles.items() if r == role)
    fields = field_names(dict.fromkeys(dim.name for dim in dims), name)
    own = [*FUNCTIONS, *_MACROS, "context", *(*_SIZED_FUNCTIONS, "sizes") * bool(fields)]
    own += [*_statuses(bool(fields or kept)), *_STATE_FUNCTIONS * bool(kept)]
    words = identifiers(graphs, own, "entry")
    shapes = identifiers((f"{word}_shapes" for word in words), [*own, *words], "entry")
    entries = []
    for (entry, graph), word, shapes_word, each in zip(graphs.items(), words, shapes, sizes):
        sides = [
            (n, s, "updated" if n in graph.updates else "input") for n, s in graph.inputs.items()
        ]
        sides += [(n, s, "output") for n, s in graph.outputs.items()]
        # Lower case keeps them apart from the macros of the program that includes the header.
        taken = [*KEYWORDS, "context", "stream", f"{name}_context", "tvmops_call"]
        taken += ["tvmops_step", "tvmops_session"] * bool(kept)
        taken += ["sizes", f"{name}_sizes", "tvmops_shapes"] * bool(each.roles)
        names = identifiers((side[0].lower() for side in sides), taken, "array")
        parameters = [Parameter(n, c, spec, role) for (n, spec, role), c in zip(sides, names)]
        count, state = len(graph.inputs), list(map(list(graph.inputs).index, graph.updates))
        arrays = parameters[:count], parameters[count:], state, graph.labels
        shapes_symbol = f"{name}_{shapes_word}" if each.roles else None
        entries.append(
            EntrySignature(
                entry,
                f"{name}_{word}",
                *arrays,
                each,
                shapes_symbol,
                kept,
                in_place if kept else (),
            )
        )
    return Interface(name, entries, backend, fields)


def require_replaceable_header(path: Path) -> None:
    """An export may replace an empty file, or the header of an earlier one."""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(_OPENING_BYTES)
        if start.strip() and not _OPENING.match(start):
            raise BadFile(
                f"the export would replace {path}, which tvmops did not write; "
                "move that file, or give the library another name or folder"
            )


def _statuses(is_open: bool) -> tuple[str, ...]:
    return STATUSES if is_open else STATUSES[: STATUSES.index("BAD_SIZE")]


def header(interface: Interface, targets: list[str], weights_file: str | None) -> str:
    name, upper, is_open = interface.name, interface.name.upper(), bool(interface.fields)
    wanted = [
        word
        for e in interface.entries
        for word in (
            f"{e.symbol}_entry",
            *(f"{e.symbol}_{p.identifier}_size" for p in _of_fixed_shape(e)),
        )
    ]
    statuses = [f"{upper}_{word}" for word in _statuses(interface.version > 1)]
    macros = (word.upper() for word in identifiers(wanted, interface.symbols + statuses, upper))
    lines: list[str] = []
    for number, entry in enumerate(interface.entries):
        lines += _comment(entry, interface.fields)
        lines += [f"{interface.prototype(entry)};", f"#define {next(macros)} {number}"]
        lines += [f"#define {next(macros)} {p.spec.size}" for p in _of_fixed_shape(entry)]
        if entry.shapes_symbol:
            lines += [
                "",
                "/* The shapes of its outputs at these sizes. Any may be NULL. */",
            ]
            lines.append(f"{interface.shapes_prototype(entry)};")
        lines.append("")
    device = "gpu" if interface.backend.queues else "cpu"
    allocation = "" if interface.version > 1 else ", and allocates nothing"
    fields = "\n".join(
        f"  int64_t {field};" + f" /* named {quoted(dim)} */" * (dim != field)
        for dim, field in interface.fields.items()
    )
    return filled(
        "header.h.in",
        name=name,
        NAME=upper,
        version=interface.version,
        count=len(interface.entries),
        targets=", ".join(targets),
        weights=f"in the file {quoted(weights_file)} beside it" if weights_file else "inside it",
        device=filled(f"{device}.txt.in", allocation=allocation).rstrip(),
        statuses="\n".join(f"#define {word} {n}" for n, word in enumerate(statuses)),
        sizes=filled("sizes.h.in", name=name, NAME=upper, fields=fields) * is_open,
        state=filled("state.h.in", name=name) * interface.keeps_state,
        entries="\n".join(lines),
    )


def _of_fixed_shape(entry: EntrySignature) -> list[Parameter]:
    return [p for p in entry.passed if not dims_in(p.spec.shape)]


def _comment(entry: EntrySignature, fields: Mapping[str, str]) -> Iterator[str]:
    """Each `Dim` goes by its field, whose name cannot end a comment."""
    renamed = {d.name: Dim(fields[d.name], min=d.min, max=d.max) for d in entry.sizes.roles}
    members = [f"sizes->{fields[dim.name]}" for dim in entry.sizes.roles]
    width = max(map(len, [*members, *(p.identifier for p in entry.passed)]))
    yield f"/* The entry {quoted(entry.name)}."
    for member, (dim, role) in zip(members, entry.sizes.roles.items()):
        meaning = "set by the run, for its state" if dim.name in entry.own_sizes else _ROLES[role]
        yield f" *   {member:{width}}  {meaning}, from {dim.min} to {dim.max}"
    for p in entry.passed:
        original = f", named {quoted(p.name)}" * (p.name != p.identifier)
        yield f" *   {p.identifier:{width}}  {p.role:7} {spec_at(p.spec, renamed)}{original}"
    yield " */"


def filled(template: str, /, **values: object) -> str:
    text = Path(__file__).with_name(template).read_text()
    return string.Template(text).substitute(values)
