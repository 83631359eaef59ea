"""The operators that a command names, and the samples that its options ask for."""

from pathlib import Path
from typing import Any

from tvmops.core.dtypes import canonical
from tvmops.core.errors import BadValue
from tvmops.core.spec import Spec
from tvmops.graph.op import Op
from tvmops.graph.registry import built_in, get_op
from tvmops.graph.samples import Sample
from tvmops.harness.inputs.attributes import parsed
from tvmops.harness.inputs.inference import complete
from tvmops.work.loading import attributes, by_name, definitions, from_file, names_operator
from tvmops.work.options import GraphOptions


def named_operators(name: str | None) -> list[Op]:
    """Those that `name` stands for. There are none if it names a graph."""
    if name is None:
        return [op for _, op in sorted(built_in().items())]
    file, colon, attribute = name.rpartition(":")
    if colon and file.lower().endswith(".py"):
        return [found] if isinstance(found := from_file(Path(file), attribute), Op) else []
    if not name.lower().endswith(".py"):
        return [get_op(name)] if names_operator(name) else []
    defined = [value for value in definitions(Path(name)).values() if isinstance(value, Op)]
    if own := [op for op in dict.fromkeys(defined) if built_in().get(op.name) is not op]:
        return own
    raise BadValue(f"{name} defines no operator; decorate one with @tvmops.op")


def samples_given(op: Op, flags: GraphOptions, number: int | None) -> tuple[Any, list[str] | None]:
    """The samples and the dtypes to check. None stands for the operator's own."""
    shapes, attrs = flags.shapes, flags.attrs
    dtypes = [canonical(word) for text in flags.dtypes or () for word in text.split(",")] or None
    if not shapes:
        if number is not None and number >= len(op.samples):
            raise BadValue(f"--sample {number}: {op.name} has {len(op.samples)} samples")
        own = op.samples if number is None else op.samples[number : number + 1]
        if attrs and not own:
            raise BadValue(f"{op.name} has no samples, so --attr needs --shape")
        changes = parsed(attributes(attrs), op)
        return [Sample(*s.inputs, **s.attrs | changes) if attrs else s for s in own] or None, dtypes
    if dtypes and len(dtypes) not in (1, len(shapes)):
        raise BadValue(f"give --dtype once, or once for each of the {len(shapes)} inputs")
    each = dtypes is not None and len(dtypes) > 1
    given = [
        (key.strip(), Spec(sizes, dtypes[n]) if each and dtypes else Spec(sizes).shape)
        for n, (key, _, sizes) in enumerate(text.rpartition("=") for text in shapes)
    ]
    count = len(op.signature.tensors)
    count = max(count, len(given)) if op.signature.many else count
    names = [op.signature.tensor_name(n) for n in range(count)]
    named = by_name(given, names)
    last = max(map(names.index, named))
    usual = next((name for name in dtypes or () if "float" in name), (dtypes or ["float32"])[0])
    made = complete(op, [named.get(name) for name in names[: last + 1]], attributes(attrs), usual)
    return [made], [usual]
