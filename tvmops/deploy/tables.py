"""Writes the C source that describes one library to the runtime, in the tables of exported.h."""

from collections.abc import Iterable, Iterator, Sequence

from tvmops.core import dtypes
from tvmops.deploy.backends import export_for
from tvmops.deploy.interface import EntrySignature, Interface, Parameter, filled
from tvmops.deploy.names import literal
from tvmops.deploy.sizes import Terms
from tvmops.deploy.variants import HostFunction, Variant
from tvmops.deploy.weights import StoredWeights
from tvmops.runtime.exported.manifest import SECTION

_DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}


def library_source(
    interface: Interface, variants: Sequence[Variant], weights: StoredWeights, simulator: str | None
) -> str:
    """It embeds manifest.json, the weights and any GPU images from the folder of the build."""
    lines = [line for n, variant in enumerate(variants) for line in _code(n, variant)]
    if weights.embedded:
        lines.append(f'TVMOPS_EMBED(tvmops_weights, ".rodata.weights", "{weights.file.name}");')
    terms = [Terms(list(entry.sizes.roles)) for entry in interface.entries]
    # A signature lists its entry's terms, so it is written after the variants have added theirs.
    tables = [_variant(n, variant, terms) for n, variant in enumerate(variants)]
    kept = _kept(interface.entries[0], terms[0], [*interface.fields])
    signatures = [_signature(*each, [*interface.fields]) for each in zip(interface.entries, terms)]
    functions = [line for n in range(len(signatures)) for line in _entry(interface, n)]
    functions += [filled("sizes.c.in", name=interface.name)] * bool(interface.fields)
    fields = {
        "entry_count": len(interface.entries),
        "variant_count": len(variants),
        "field_count": len(interface.fields),
        "signatures": _array("const tvmops_signature", signatures),
        "variants": _array("tvmops_variant", tables),
        "weights": "tvmops_weights" if weights.embedded else "NULL",
        "weights_file": literal(weights.file.name),
        "weights_bytes": weights.nbytes,
        "weights_digest": _braces(*weights.sha256),
        "weights_checksum": f"{weights.checksum}u",
        "simulator": literal(simulator) if simulator else "NULL",
        "kept": kept,
    }
    lines.append("const tvmops_description tvmops_library = {")
    lines += [*(f"    .{key} = {value}," for key, value in fields.items()), "};"]
    return filled(
        "library.c.in",
        name=interface.name,
        host=interface.backend.header,
        section=SECTION,
        definitions="\n".join(lines),
        entries="\n".join(functions),
    )


def _entry(interface: Interface, number: int) -> Iterator[str]:
    entry = interface.entries[number]
    arrays = [f"(void *){p.identifier}" for p in entry.parameters]
    arrays += [arrays[n] for n in entry.state]
    sizes = "sizes" if entry.sizes.roles else "NULL"
    stream = "stream" if interface.backend.queues else "NULL"
    prototype = interface.prototype(entry)
    if entry.kept:
        given = ", ".join(f"(void *){p.identifier}" for p in entry.passed)
        yield filled(
            "state.c.in", name=interface.name, prototype=prototype, sizes=sizes, arrays=given
        )
    else:
        rest = f"(void *){sizes}, {_array('void *const', arrays)}, {stream}"
        yield f"{prototype} {{ return tvmops_call((void *)context, {number}, {rest}); }}"
    yield f"TVMOPS_THROUGH_FFI({entry.symbol}, {number})"
    if entry.shapes_symbol:
        shapes = _array("int64_t *const", (p.identifier for p in entry.outputs))
        body = f"return tvmops_shapes({number}, (const void *)sizes, {shapes});"
        yield f"{interface.shapes_prototype(entry)} {{ {body} }}"


def _kept(entry: EntrySignature, terms: Terms, fields: list[str]) -> str:
    if entry.kept is None:
        return "NULL"
    growth, axes = entry.kept.growth, (-1 if n is None else n for n in entry.kept.axes.values())
    places = (
        [fields.index(dim.name) for dim in (growth.length, growth.spare)] if growth else [-1, -1]
    )
    sizes = (growth.needed, growth.following) if growth else (0, 0)
    return _array(
        "const tvmops_kept", [_braces(_array("const int", axes), *places, *map(terms, sizes))]
    )


def _signature(entry: EntrySignature, terms: Terms, fields: list[str]) -> str:
    arguments = [_argument(p, -1, terms) for p in entry.parameters]
    arguments += [
        _argument(entry.inputs[n], n, terms, entry.inputs[n].name in entry.in_place)
        for n in entry.state
    ]
    roles = entry.sizes.roles
    dims = [
        _braces(literal(d.name), f"TVMOPS_{role.upper()}", fields.index(d.name), d.min, d.max)
        for d, role in roles.items()
    ]
    readings = [
        _braces(list(roles).index(r.dim), r.input, r.axis, terms(r.rest), r.slope)
        for r in entry.sizes.readings
    ]
    conditions = [
        _braces(literal(str(c)), terms(c.left), terms(c.right), int(c.relation == "=="))
        for c in entry.sizes.conditions
    ]
    listed = [_braces(f"TVMOPS_{op}", a, b) for op, a, b in terms.listed]
    return _braces(
        literal(entry.symbol),
        len(entry.inputs),
        len(entry.outputs),
        len(arguments),
        _array("const tvmops_argument", arguments),
        len(dims),
        len(listed),
        _array("const tvmops_dim", dims),
        _array("const tvmops_reading", readings),
        _array("const tvmops_term", listed),
        _array("const tvmops_condition", [*conditions, "{0}"]),
    )


def _argument(parameter: Parameter, state_of: int, terms: Terms, in_place: bool = False) -> str:
    spec = parameter.spec
    return _braces(
        literal(f"{parameter.identifier} ({spec})"),
        terms.bytes_of(spec),
        _DLPACK_CODES[spec.dtype.rstrip("0123456789")],
        dtypes.itemsize(spec.dtype),
        len(spec.shape),
        _array("const int", map(terms.axis, spec.shape)),
        state_of,
        int(in_place),
    )


def _code(number: int, variant: Variant) -> Iterator[str]:
    """Each graph's functions have the same two names, so a macro renames them."""
    for n, compiled in enumerate(variant.entries):
        for function in compiled.functions:
            symbol = function.entry.symbol
            yield f"#define {symbol} {symbol}_{number}_{n}\n{function.source}#undef {symbol}"
    for name, built in variant.objects.items():
        yield from export_for(variant.target).definitions(name, built, name in variant.ptx)
    yield f"static void *tvmops_addresses_{number}[{len(variant.blocks) + 1}];"


def _variant(number: int, variant: Variant, terms: Sequence[Terms]) -> str:
    backend = export_for(variant.target)
    features = [_braces(literal(name), *query) for name, query in variant.features.items()]
    kernels = [
        _braces(f"&{function.symbol}", f"{name}_ptx" if name in variant.ptx else "NULL")
        for name, built in variant.objects.items()
        for function in built.functions
        if backend.queues
    ]
    programs = [
        _braces(
            *(_function(f, f"{number}_{n}") for f in (each.main, each.prepare)),
            _array("const int", [*each.folded, -1]),
            *map(terms[n].bytes, variant.memory(each.main)),
        )
        for n, each in enumerate(variant.entries)
    ]
    blocks = [_braces(block.offset, block.nbytes, int(block.kept)) for block in variant.blocks]
    return _braces(
        literal(variant.target.name),
        backend.capability(),
        *map(int, variant.needs),
        _array("const tvmops_feature", [*features, "{0}"]),
        _array("const tvmops_gpu_kernel", [*kernels, "{0}"]),
        _array("const tvmops_program", programs),
        *variant.typical_memory(each.prepare for each in variant.entries if each.prepare),
        len(blocks),
        _array("const tvmops_block", blocks),
        f"tvmops_addresses_{number}",
        0,
    )


def _function(function: HostFunction | None, suffix: str) -> str:
    if function is None:
        return "{0}"
    faults = []
    for number, message in enumerate(function.entry.faults, 1):
        before, index, after = message.partition("{index}")
        status = "TOO_MANY_STEPS" if number in function.entry.overruns else "BAD_INDEX"
        status = "BAD_SIZE" if number in function.entry.misfits else status
        faults.append(_braces(f"TVMOPS_{status}", literal(before), literal(after) if index else 0))
    return _braces(
        f"(void (*)(void)){function.entry.symbol}_{suffix}",
        _array("const int", [*function.constants, -1]),
        _array("const tvmops_fault", faults),
    )


def _array(element: str, items: Iterable[object]) -> str:
    listed = list(items)
    return f"({element}[]){_braces(*listed)}" if listed else "NULL"


def _braces(*items: object) -> str:
    return "{" + ", ".join(map(str, items)) + "}"
