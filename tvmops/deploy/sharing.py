"""Builds the entries of an export so that they read one copy of each weight.

Alone, `x @ w` packs `w` in panels as wide as its register tile, which differs with the rows of `x`:

    1 row: [n / 64, k, 64]    16 rows: [n / 24, k, 24]    together: [n / 8, k, 8]

Any tile can read panels that are one vector wide. So can a kernel that would read the matrix as it
lies, such as the lookup in an embedding table that is also multiplied by.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from tvmops.compiler.build import Artifact, build, plan_for
from tvmops.compiler.linking.contents import ContentKeys
from tvmops.compiler.planning.grouping import Call
from tvmops.compiler.planning.planner import Plan
from tvmops.compiler.planning.steps import Step, expanded, walk
from tvmops.compiler.scheduling import Chooser, Recorded, Schedule, alternatives
from tvmops.compiler.tied_weights import SMALL_BYTES
from tvmops.graph.graph import Graph
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Kernel, Stage, buffer, with_loads
from tvmops.ir.rewrite import find
from tvmops.schedules.cpu.products.contraction import Contraction
from tvmops.schedules.cpu.products.dot_products import DotProducts
from tvmops.schedules.cpu.products.operands import pack_rhs
from tvmops.schedules.cpu.products.product import Product
from tvmops.schedules.template import WINOGRAD, Machine


def build_entries(
    graphs: Collection[Graph], machine: Machine, records: Recorded, keys: ContentKeys
) -> list[Artifact]:
    if len(graphs) == 1:
        return [build(graph, machine, records) for graph in graphs]
    plans = [plan_for(graph, machine, records.choices(graph, machine)) for graph in graphs]
    uses = (key for each in plans for key in set(map(keys.of, each.constants.values())))
    if max(Counter(uses).values(), default=0) < 2:
        return [build(each, machine, records) for each in plans]

    machine = replace(machine, common_layout=True)
    choose = _with_one_algorithm(plans, machine, records, keys)
    entries = [build(each, machine, choose) for each in plans]
    packings = dict(pair for each in entries for pair in _packings(each, keys))
    return [_reading_packed(each, packings, choose, keys) for each in entries]


def _with_one_algorithm(
    plans: Iterable[Plan], machine: Machine, choose: Chooser, keys: ContentKeys
) -> Chooser:
    """Filters that one entry takes through Winograd's algorithm take it in all of them."""
    weights: dict[Kernel, set[str]] = defaultdict(set)
    for each in plans:
        origins = {tensor: keys.of(array) for tensor, array in each.constants.items()}
        for call in each.calls:
            if known := [tensor for tensor in _main_inputs(call) if tensor in origins]:
                origin = origins[max(known, key=lambda tensor: tensor.size)]
                if call.output.invariant:
                    origins[call.output] = origin
                else:
                    weights[call.kernel].add(origin)
    chosen = dict(choose(list(weights), machine))
    direct = [kernel for kernel in weights if chosen[kernel].template.name != WINOGRAD]
    transformed = {key for kernel in weights.keys() - direct for key in weights[kernel]}
    for kernel in (kernel for kernel in direct if weights[kernel] & transformed):
        for template in alternatives(chosen[kernel].template):
            if template.name == WINOGRAD:
                chosen[kernel] = Schedule(template, template.default())

    def choose_rest(kernels: list[Kernel], machine: Machine) -> dict[Kernel, Schedule]:
        chosen.update(choose([kernel for kernel in kernels if kernel not in chosen], machine))
        return {kernel: chosen[kernel] for kernel in kernels}

    return choose_rest


def _main_inputs(call: Call) -> list[Tensor]:
    """Without those of an epilogue, such as a bias."""
    stage = call.kernel.stages[-1]
    read = {
        load.value for load in find(stage.body if stage.reduced is None else stage.reduced, "load")
    }
    return [actual for own, actual in zip(call.kernel.inputs, call.inputs) if own in read]


def _packings(entry: Artifact, keys: ContentKeys) -> Iterator[tuple[str, Product]]:
    """The key of each large matrix that a product packs whole, and that product."""
    for call in entry.plan.calls:
        template = entry.schedules[call.kernel].template
        if not isinstance(template, Contraction) or call.output.invariant:
            continue
        product, (_, _, n, k) = template.product, template.product.sizes
        if product.rhs.op != "load" or product.rhs.value not in call.kernel.inputs:
            continue
        tensor = call.inputs[call.kernel.inputs.index(product.rhs.value)]
        column, (depth, *others), (offset,) = product.column, product.depth, product.rhs.args
        whole = offset in (column * k + depth, depth * n + column) and tensor.size == n * k
        if whole and not others and tensor in entry.plan.constants and tensor.nbytes > SMALL_BYTES:
            yield keys.of(entry.plan.constants[tensor]), product


def _reading_packed(
    entry: Artifact, packings: Mapping[str, Product], choose: Chooser, keys: ContentKeys
) -> Artifact:
    """Kernels that would read one of these matrices as it lies read its panels instead."""
    planned = entry.plan
    for tensor in entry.library.constants:
        if tensor in planned.constants:
            product = packings.get(keys.of(planned.constants[tensor]))
            if product and product.rhs.dtype == tensor.dtype:
                planned = _with_panels(planned, tensor, product, entry)
    return entry if planned is entry.plan else build(planned, entry.machine, choose)


def _with_panels(planned: Plan, matrix: Tensor, product: Product, entry: Artifact) -> Plan:
    (_, _, n, k), lanes = product.sizes, entry.machine.lanes(matrix.dtype)
    stage, packed, _ = pack_rhs(product, lanes)
    panels = buffer(f"{matrix.name}_panels", packed.size, packed.dtype, invariant=True)
    by_columns = product.rhs.args[0] is product.column * k + product.depth[0]

    def position(offset: Expr) -> Expr:
        column, depth = (offset // k, offset % k) if by_columns else (offset % n, offset // n)
        return (column // lanes * k + depth) * lanes + column % lanes

    def redirected(call: Step) -> Iterator[Step]:
        if isinstance(call, Call) and not call.output.invariant and not any(call.starts):
            for own, actual in zip(call.kernel.inputs, call.inputs):
                if actual is matrix and _can_read_panels(entry, call.kernel, own):
                    call = _reading(call, own, panels, position)
        yield call

    packing = Call(Kernel((product.rhs.value,), (stage,)), (matrix,), panels)
    steps = (packing, *expanded(planned.steps or planned.calls, redirected))
    return replace(planned, calls=[s for s in walk(steps) if isinstance(s, Call)], steps=steps)


def _can_read_panels(entry: Artifact, kernel: Kernel, matrix: Tensor) -> bool:
    """Whether it only looks up parts of the matrix, or is a product that does not pack it."""
    if kernel.is_fixed:
        return False
    loads = [load for stage in kernel.stages for load in stage.loads if load.value is matrix]
    if all(find(load.args[0], "load") for load in loads):
        return True
    template = entry.schedules[kernel].template if kernel in entry.schedules else None
    if isinstance(template, Contraction):
        return template.product.lhs in loads
    return isinstance(template, DotProducts)


def _reading(call: Call, old: Tensor, actual: Tensor, position: Callable[[Expr], Expr]) -> Call:
    """The call, with `actual` for its parameter `old`, whose elements lie there at `position`."""
    kernel, new = call.kernel, buffer(old.name, actual.size, old.dtype, old.invariant)

    def redirect(load: Expr) -> Expr:
        return new[position(load.args[0])] if load.value is old else load

    stages = tuple(Stage(s.out, s.shape, with_loads(s.body, redirect)) for s in kernel.stages)
    own = tuple(new if parameter is old else parameter for parameter in kernel.inputs)
    given = tuple(actual if p is old else tensor for p, tensor in zip(kernel.inputs, call.inputs))
    kernel = replace(kernel, inputs=own, stages=stages, stands_for=())
    return replace(call, kernel=kernel, inputs=given)
