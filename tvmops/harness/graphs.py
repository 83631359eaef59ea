"""`check_graph`: runs a graph on several runners, and names the first node at which two part."""

import bisect
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tvmops.autodiff.vjp import vjp
from tvmops.core.errors import BadType, BadValue
from tvmops.core.spec import spec_at
from tvmops.core.wording import listed_names
from tvmops.graph.evaluation import fixed_for
from tvmops.graph.graph import Graph, Node, Value, require_graph
from tvmops.graph.resizing import decided_dims, input_dims, sizes_given
from tvmops.graph.run_keys import is_unseeded, reseeded
from tvmops.graph.samples import random_array
from tvmops.graph.scopes import has_scopes, has_tvm_code
from tvmops.harness.cases import Case, faults_on, rules_for
from tvmops.harness.inputs import magnitudes
from tvmops.harness.inputs.positions import inputs_with_positions, reads_in_range
from tvmops.harness.inputs.sizes import at_awkward_sizes, values_at
from tvmops.harness.oracle import structure
from tvmops.harness.oracle.allowances import Allowances
from tvmops.harness.oracle.comparison import reorders, widened
from tvmops.harness.oracle.reference import all_values
from tvmops.harness.report import Report, Result, concluded, outcome
from tvmops.harness.running.guards import observe
from tvmops.harness.running.isolation import Fault
from tvmops.harness.running.runners import TargetRunner, runners_for, why_not
from tvmops.records.log import Logs
from tvmops.runtime.arrays import Array, as_numpy, spec_of

_GIVEN = "its inputs, element by element"
_WORTH_UNSCHEDULED = 1 << 24
"""Past this many values, a graph in scalar loops under an emulator would take many minutes."""
_WORTH_FILLS = 1 << 22
"""Each fill evaluates a graph several times in float64, which past this many values is slow."""


def check_graph(
    graph: Graph,
    targets: object = "llvm",
    *,
    inputs: Sequence[Any] | Mapping[str, Any] | None = None,
    backward: bool = False,
    against: object = None,
    schedules: str | Iterable[str] | None = None,
    threads: int | None = None,
    seed: int = 0,
    logs: Logs = None,
) -> Report:
    """Check a graph or a model, and raise `AssertionError` with the first node that is wrong.

    Args:
        inputs: in order or by name; by default random, and then large, tiny and mixed ones. Open
            sizes are then also tried at 0, 1, primes, their bounds, and around vectors' widths.
        backward: check its `vjp` too.
        against: a target to compare with; by default the graph's expressions in float64.
    """
    __tracebackhide__ = True
    require_graph(graph)
    runners = runners_for(targets, schedules, threads, seed, logs)
    other = None if against is None else runners_for([against], seed=seed, logs=logs)[0][0]
    arrays = checked_inputs(graph, inputs, seed)
    fills = {} if inputs is not None else filled_inputs(graph, arrays, seed)
    sizes = None if inputs is not None else seed
    results = list(
        graph_results("the graph", graph, arrays, runners, other, fills=fills, sizes=sizes)
    )
    if backward:
        whole, rng = vjp(graph), np.random.default_rng([seed, 1])
        values, specs = sizes_given(graph, arrays), list(whole.inputs.values())[len(arrays) :]
        upstream = [random_array(spec_at(spec, values), rng) for spec in specs]
        fills = {name: fills[name] + upstream for name in magnitudes.FEW if name in fills}
        results += graph_results(
            "the graph",
            whole,
            arrays + upstream,
            runners,
            other,
            "backward",
            fills=fills,
            sizes=sizes,
        )
    return concluded(results)


def graph_results(
    subject: str,
    graph: Graph,
    arrays: list[Array],
    targets: Sequence[Sequence[TargetRunner]],
    against: TargetRunner | None = None,
    check: str = "forward",
    work: Callable[[TargetRunner], str] = lambda runner: "",
    fills: Mapping[str, list[Array]] = {},
    sizes: int | None = None,
) -> Iterator[Result]:
    """`work` gives the command that repeats the check on a runner. `fills` are further inputs.

    `sizes` is a seed for inputs at other values of the graph's open sizes.
    """
    graph = reseeded(graph, targets[0][0].seed) if is_unseeded(graph) else graph
    baselines, size = [_Baseline(graph, arrays, against)], values_at(graph, {})
    for fill, inputs in (fills or {_GIVEN: arrays}).items() if _takes_fills(graph) else ():
        extreme = fill in magnitudes.FILLS and magnitudes.FILLS[fill].extreme
        baselines.append(_Baseline(graph, inputs, against, fill, extreme or check == "backward"))
    if sizes is not None and input_dims(graph):
        others = at_awkward_sizes(graph, sizes)
        baselines += [_Baseline(graph, inputs, against, name=name) for name, inputs in others]
    for runners in targets:
        if reason := why_not(runners[0]):
            yield Result(subject, check, runners[0].target, "", "", "skipped", reason)
            continue
        for runner in runners:
            where = runner.target, runner.label, ""
            if runner.simulated and runner.schedule == "unscheduled" and size > _WORTH_UNSCHEDULED:
                yield Result(subject, check, *where, "skipped", "it is too large to emulate so")
                continue
            status, detail = outcome(functools.partial(_faults, graph, baselines, runner))
            line = work(runner) if status == "failed" else ""
            yield Result(subject, check, *where, status, detail, line)


def filled_inputs(graph: Graph, arrays: list[Array], seed: int) -> dict[str, list[Array]]:
    """`arrays` under each fill of another magnitude that keeps every index in range."""
    anywhere, found = dict.fromkeys(range(len(arrays)), magnitudes.ANYWHERE), {}
    for name in magnitudes.FILLS if _takes_fills(graph) else ():
        rng = np.random.default_rng([seed, *name.encode()])
        inputs = magnitudes.filled(name, arrays, anywhere, structure.has_reduction(graph), rng)
        if inputs and reads_in_range(fixed_for(graph, inputs), inputs):
            found[name] = inputs
    return found


def _takes_fills(graph: Graph) -> bool:
    """A loop might not end on them, and a size that the data decides might be huge."""
    plain = not has_scopes(graph) and not has_tvm_code(graph) and not decided_dims(graph)
    return plain and values_at(graph, {}) <= _WORTH_FILLS


def _faults(graph: Graph, baselines: Sequence["_Baseline"], runner: TargetRunner) -> list[str]:
    found = faults_on(runner, graph, [baseline.whole for baseline in baselines])
    failed = [b for b in baselines if found and found[0].startswith(f"on {b.whole.fill}:")]
    if found and (parting := (failed or baselines)[0].first_parting(runner)):
        return [parting, *found]
    return found


class _Baseline:
    """What a graph's values should be: its float64 evaluation, or what one runner makes of them.

    With the name of a `fill`, each element is held to its own terms.
    """

    def __init__(
        self,
        graph: Graph,
        arrays: list[Array],
        runner: TargetRunner | None,
        fill: str = "",
        any_overflow: bool = False,
        name: str = "",
    ) -> None:
        self._given, self._arrays, self._runner = graph, arrays, runner
        self._label = name or fill or "its inputs"
        self._fill, self._any_overflow = fill, any_overflow
        self._name = "float64" if runner is None else f"{runner.target} ({runner.label})"

    @functools.cached_property
    def _graph(self) -> Graph:
        return fixed_for(self._given, self._arrays)

    @functools.cached_property
    def _values(self) -> dict[Value, Array]:
        return all_values(self._graph, self._arrays)

    @functools.cached_property
    def whole(self) -> Case:
        case = self._case(self._graph)
        vars(self).pop("_values", None)  # a model's values at every size would not fit in memory
        return case

    def _case(self, graph: Graph) -> Case:
        fill, arrays = self._label, self._arrays
        if self._fill:
            rules = Allowances(graph, arrays, any_overflow=self._any_overflow).rules()
        else:
            rules = rules_for(graph, arrays)
        if self._runner is None:
            return Case(fill, arrays, [widened(self._values[v]) for v in graph.ends], rules)
        self._runner.require()
        expected, reordered = self._results(self._runner, graph)
        rules = [rule.between_programs(reordered) for rule in rules]
        return Case(fill, arrays, expected, rules)

    def _results(self, runner: TargetRunner, graph: Graph) -> tuple[list[Array], bool]:
        state, arrays = list(graph.updates), self._arrays
        return runner.run(graph, lambda p: (observe(p, state, arrays).results, reorders(p.kernels)))

    def first_parting(self, runner: TargetRunner) -> str | None:
        """With every value as an output; or, as that undoes fusion, with ever fewer nodes."""
        nodes = self._graph.nodes

        def mismatches(values: Sequence[Value]) -> list[str]:
            names = {f"{nodes.index(v.node)}.{v.position}": v for v in values}
            part = Graph(self._graph.arguments, names)
            try:
                return self._case(part).mismatches(part, *self._results(runner, part))
            except Fault as fault:
                return [f"?: {fault}"]

        def alive(count: int) -> list[Value]:
            """What the first nodes hand on to the rest."""
            used = {*self._graph.ends, *(v for node in nodes[count:] for v in node.operands)}
            return [value for node in nodes[:count] for value in node.outputs if value in used]

        found = mismatches([value for node in nodes for value in node.outputs]) if nodes else []
        if found and not found[0].startswith("?"):
            label, _, text = found[0].partition(": ")
            number = int(label.partition(".")[0])
        else:
            numbers = range(len(nodes))
            number = bisect.bisect(numbers, False, key=lambda n: bool(mismatches(alive(n + 1))))
            if number == len(nodes):
                return None
            text = mismatches(alive(number + 1))[0].partition(": ")[2]
        return (
            f"it first parts from {self._name} at node {number}, {_describe(nodes[number])}: {text}"
        )


def _describe(node: Node) -> str:
    inputs, outputs = (
        ", ".join(str(v.spec) for v in side) for side in (node.operands, node.outputs)
    )
    return f"{node.op.name}({inputs}) -> {outputs}"


def checked_inputs(
    graph: Graph, given: Sequence[Any] | Mapping[str, Any] | None, seed: int
) -> list[Array]:
    if given is None:
        return list(inputs_with_positions(graph, seed).values())
    named = given if isinstance(given, Mapping) else dict(zip(graph.inputs, given))
    if len(given) != len(graph.inputs) or set(named) != set(graph.inputs):
        raise BadValue(f"inputs must be one array for each of {listed_names(graph.inputs)}")
    arrays = [as_numpy(named[name], f"input {name!r}") for name in graph.inputs]
    values = sizes_given(graph, arrays) if input_dims(graph) else {}
    for array, (name, spec) in zip(arrays, graph.inputs.items()):
        if spec_of(array) != spec_at(spec, values):
            raise BadType(f"input {name!r} must be {spec}, not {spec_of(array)}")
    return arrays
