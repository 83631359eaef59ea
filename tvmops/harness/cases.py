"""From one sample of an operator to its graphs, their inputs, and what they must give."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvmops.autodiff.vjp import vjp
from tvmops.core import dtypes
from tvmops.core.errors import Unsupported
from tvmops.core.spec import Spec
from tvmops.core.tolerance import term_sizes
from tvmops.graph.graph import Graph, Value
from tvmops.graph.op import Op
from tvmops.graph.samples import Sample, Uniform, random_array
from tvmops.graph.scopes import at_every_depth, has_scopes, has_tvm_code
from tvmops.graph.tracing import trace
from tvmops.harness.inputs import fills, magnitudes
from tvmops.harness.inputs.positions import reads_in_range, with_positions
from tvmops.harness.oracle import structure
from tvmops.harness.oracle.allowances import Allowances
from tvmops.harness.oracle.comparison import (
    Rule,
    Strictness,
    bits,
    is_float,
    mismatch,
    reorders,
    shares,
    widened,
)
from tvmops.harness.oracle.reference import all_values, evaluated
from tvmops.harness.oracle.stability import REFUSALS
from tvmops.harness.running.guards import observe
from tvmops.harness.running.isolation import Fault
from tvmops.harness.running.runners import TargetRunner
from tvmops.runtime.arrays import Array

_FIRST_TAG = 12345.25
"""Elements are numbered from here, where no constant of an operator is likely to lie."""


@dataclass(frozen=True)
class Case:
    """`expected` holds the outputs, then the new state."""

    fill: str
    inputs: list[Array]
    expected: list[Array]
    rules: list[Rule]

    def mismatches(self, graph: Graph, results: Sequence[Array], reordered: bool) -> list[str]:
        found = []
        names = [*graph.outputs, *graph.updates]
        for name, result, expected, rule in zip(names, results, self.expected, self.rules):
            if text := mismatch(result, expected, rule.for_program(reordered)):
                found.append(f"{name}: {text}")
        return found


def faults_on(runner: TargetRunner, graph: Graph, cases: Sequence[Case]) -> list[str]:
    """What goes wrong there, in the first case in which anything does."""
    state = list(graph.updates)
    try:
        kernels, observations = runner.run(
            graph, lambda p: (p.kernels, [observe(p, state, case.inputs) for case in cases])
        )
    except Fault as fault:
        return [str(fault)]
    for case, seen in zip(cases, observations):
        if found := seen.faults + case.mismatches(graph, seen.results, reorders(kernels)):
            return [f"on {case.fill}: {text}" for text in found]
    return []


def rules_for(
    graph: Graph,
    inputs: Sequence[Array],
    strictness: Strictness = "close",
    wide: Graph | None = None,
    extra_share: float = 0.0,
) -> list[Rule]:
    """For each end of `graph`. `wide` is the same graph without half types."""
    found, wide = shares(graph), wide or graph
    sizes = functools.cache(lambda: term_sizes(functools.partial(all_values, wide, inputs)))

    def terms(end: Value) -> Callable[[], float | Array]:
        return lambda: sizes().get(end, 0.0)

    return [
        Rule(found.get(end, 0.0) + extra_share, strictness, terms(twin))
        for end, twin in zip(graph.ends, wide.ends)
    ]


class SampleGraphs:
    """A sample of an operator in one dtype. The same seed gives the same inputs."""

    def __init__(self, op: Op, sample: Sample, dtype: str, seed: int = 0) -> None:
        self.op, self.sample, self.dtype, self.seed = op, sample, dtype, seed
        self.ranged = with_positions(op, sample, dtype)
        self._given = self.ranged.arrays(dtype, self.rng("forward"))
        self.inputs = [array for array in self._given if array is not None]
        self.graph = trace(op, *self._given, **sample.attrs)

    @functools.cached_property
    def wide(self) -> Graph:
        """Without the rounding to half types, which the evaluator would repeat."""
        specs = [
            None if a is None else Spec(a.shape, dtypes.arithmetic(a.dtype.name))
            for a in self._given
        ]
        if any(node.definition.function for node in at_every_depth(self.graph.nodes)):
            return self.graph  # its buffers have one dtype, and its oracle widens them itself
        return trace(self.op, *specs, **self.sample.attrs)

    @property
    def has_gradient(self) -> bool:
        return self._claims_gradient and not self.underivable

    @functools.cached_property
    def underivable(self) -> str | None:
        """Why no gradient can be derived, though the operator does not say that it has none."""
        try:
            if self._claims_gradient:
                self.backward  # noqa: B018
        except Unsupported as error:
            return str(error)
        except Exception:
            pass  # a fault of a written gradient, which the backward check reports
        return None

    @property
    def _claims_gradient(self) -> bool:
        sides = self.graph.inputs.values(), self.graph.outputs.values()
        floats = all(any(spec.dtype in dtypes.FLOATS for spec in side) for side in sides)
        return floats and (self.op.differentiable or self.op.gradient_rule is not None)

    @functools.cached_property
    def backward(self) -> Graph:
        return vjp(self.graph)

    def reference(self, inputs: Sequence[Array], widen: bool = True) -> list[Array]:
        """The outputs in float64: from the operator's reference, or else from its expressions.

        Without `widen`, the reference gets its inputs in the type that the operator computes in.
        """
        count = len(self.graph.outputs)
        if self.op.reference is None:
            return evaluated(self.wide, inputs)[:count]
        each = (widened(a) if widen else a.astype(dtypes.arithmetic(a.dtype.name)) for a in inputs)
        arguments = [None if a is None else next(each).copy() for a in self._given]
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # as of the mean of nothing
            result = self.op.reference(*arguments, **self.sample.attrs)
        results = result if isinstance(result, tuple | list) else [result]
        if len(results) != count:
            raise Fault(f"it has {count} outputs, but its reference has {len(results)}")
        return [np.asarray(array) for array in results]

    def forward_case(self, fill: str, inputs: list[Array], strictness: Strictness) -> Case:
        expected = self.reference(inputs)
        if self.graph.updates:
            expected += evaluated(self.wide, inputs)[len(expected) :]
        return Case(fill, inputs, expected, rules_for(self.graph, inputs, strictness, self.wide))

    @functools.cached_property
    def forward_cases(self) -> list[Case]:
        rng = self.rng("fills")
        cases = [self.forward_case("random values", self.inputs, "close")]
        if has_tvm_code(self.graph) or not any(is_float(a) and a.size for a in self.inputs):
            return cases
        values = *self.graph.arguments.values(), *self.graph.ends
        one_type = len({value.dtype for value in values} & set(dtypes.FLOATS)) == 1
        if one_type and structure.only_copies(structure.expressions(self.wide.nodes)):
            cases.append(self._copy_case(fills.random_bits(self.inputs, rng)))
        elif self._is_exact(self.wide, dtypes.arithmetic(self.dtype)):
            integers = fills.small_integers(self.inputs, rng)
            cases.append(self.forward_case("small integers", integers, "equal"))
        return [*cases, *self._special_cases(rng)]

    @functools.cached_property
    def magnitude_cases(self) -> list[Case]:
        """Each element is held to its own terms, also on inputs that no fill may change."""
        if not self._steps_are_known:
            return []
        reference = self.reference if self.op.reference else None
        cases = []
        for name, inputs in self._filled(magnitudes.FILLS) or [("its inputs", self.inputs)]:
            extreme = name in magnitudes.FILLS and magnitudes.FILLS[name].extreme
            try:
                bounds = Allowances(self.graph, inputs, self.wide, reference, extreme)
            except REFUSALS:
                continue  # the reference refuses such values, as `math.exp` does
            cases.append(Case(name, inputs, bounds.expected(), bounds.rules()))
        return cases

    @functools.cached_property
    def backward_magnitude_cases(self) -> list[Case]:
        """A derived gradient may overflow where its operator does not, as in PyTorch."""
        if not self._steps_are_known:
            return []
        upstream, cases = self.backward_cases[0].inputs[len(self.inputs) :], []
        for name, inputs in self._filled(magnitudes.FEW):
            inputs = [*inputs, *upstream]
            bounds = Allowances(self.backward, inputs, self.wide_backward, any_overflow=True)
            cases.append(Case(name, inputs, bounds.expected(), bounds.rules()))
        return cases

    @property
    def _steps_are_known(self) -> bool:
        """Whether the oracle can follow each rounding, which it does not into loops or TIR."""
        return not has_scopes(self.graph) and not has_tvm_code(self.graph)

    def _filled(self, names: Iterable[str]) -> list[tuple[str, list[Array]]]:
        """Each fill starts from a draw of its own, so indices take further values too."""
        domains, reduces = magnitudes.domains_of(self.ranged), structure.has_reduction(self.wide)
        found = []
        for name in names:
            rng = self.rng(name)
            drawn = [a for a in self.ranged.arrays(self.dtype, rng) if a is not None]
            inputs = magnitudes.filled(name, drawn, domains, reduces, rng)
            if inputs and reads_in_range(self.graph, inputs):
                found.append((name, inputs))
        return found

    @functools.cached_property
    def wide_backward(self) -> Graph:
        return vjp(self.wide)

    @functools.cached_property
    def backward_cases(self) -> list[Case]:
        return list(self.each_backward_case())

    def each_backward_case(self) -> Iterator[Case]:
        """What is expected is the backward graph in float64, which `slopes` vouches for."""
        rng, wide = self.rng("backward"), self.wide_backward
        seeds = list(self.backward.inputs.values())[len(self.inputs) :]
        ordinary = [*self.inputs, *(random_array(spec, rng) for spec in seeds)]
        filled: list[tuple[str, list[Array], Strictness]] = [("random values", ordinary, "close")]
        if self._is_exact(wide, self.dtype):
            filled.append(("small integers", fills.small_integers(ordinary, rng), "equal"))
        # A gradient may read the forward result, and round a term, in a half type.
        halves = {array.dtype.name for array in ordinary} & set(dtypes.HALVES)
        extra = 2 * max(map(dtypes.epsilon, halves), default=0)
        for fill, inputs, strictness in filled:
            rules = rules_for(self.backward, inputs, strictness, wide, extra)
            yield Case(fill, inputs, evaluated(wide, inputs), rules)

    def _is_exact(self, graph: Graph, dtype: str) -> bool:
        """On small integers, which an input with a range or values of its own cannot be given."""
        own = [
            a
            for s, a in zip(self.sample.inputs, self._given)
            if isinstance(s, Uniform | np.ndarray)
        ]
        if dtype not in dtypes.FLOATS or any(a is not None and is_float(a) for a in own):
            return False
        return structure.largest_integer(graph, fills.SMALL) <= 2 / dtypes.epsilon(dtype)

    def _copy_case(self, inputs: list[Array]) -> Case:
        """The reference moves numbered elements, since arithmetic would change a NaN's bits."""
        tags, start = [], _FIRST_TAG
        for array in inputs:
            tags.append(np.arange(array.size).reshape(array.shape) + start)
            start += array.size
        tagged = [np.asarray(t) if is_float(a) else a for t, a in zip(tags, inputs)]
        case = self.forward_case("random bits", tagged, "bits")
        expected = []
        for moved, end in zip(case.expected, self.graph.ends):
            if end.dtype in dtypes.FLOATS and is_float(moved):
                with np.errstate(over="ignore"):
                    result = moved.astype(dtypes.NUMPY[end.dtype])
                for tag, array in zip(tags, inputs):
                    if array.size and array.dtype == result.dtype:
                        here = np.isin(moved, tag)
                        origins = np.asarray(moved[here] - tag.min(), "int64")
                        bits(result)[here] = bits(array).ravel()[origins]
                moved = result
            expected.append(moved)
        return replace(case, inputs=inputs, expected=expected)

    def _special_cases(self, rng: np.random.Generator) -> Iterator[Case]:
        """A reduction gets one special value at a time, so that most of its results stay finite.

        It gets them only in its first input: whether a weight meets padding is left open.
        """
        positions = [n for n, array in enumerate(self.inputs) if is_float(array) and array.size]
        reduces = structure.has_reduction(self.wide)
        for position in positions[: 1 if reduces else 3]:
            for name, values in fills.SPECIALS.items():
                if not np.isfinite(values[0]) and structure.truncates_floats(self.wide):
                    continue
                inputs = fills.planted(self.inputs, position, values, 1 if reduces else 4, rng)
                fill = f"{name} in {list(self.graph.inputs)[position]}"
                signed = values[0] == 0 and self._agrees_on_signs(inputs)
                yield self.forward_case(fill, inputs, "signed" if signed else "close")

    def _agrees_on_signs(self, inputs: list[Array]) -> bool:
        """Whether the formula as written and the reference give their zeros the same signs."""
        if not structure.fixes_signs_of_zero(self.wide):
            return False
        return all(
            a.shape == b.shape and ((np.signbit(a) == np.signbit(b)) | (a != 0)).all()
            for a, b in zip(self.reference(inputs), evaluated(self.wide, inputs))
        )

    def rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, *purpose.encode()])


def edge_trials(
    op: Op, sample: Sample, dtype: str, seed: int
) -> Iterator[tuple[str, SampleGraphs]]:
    """The sample with an empty first axis, and with no axes, if the operator takes those."""
    shapes = [a.shape for a in sample.arrays(dtype, np.random.default_rng(0)) if a is not None]
    if not shapes or not shapes[0] or any(isinstance(x, np.ndarray) for x in sample.inputs):
        return

    def emptied(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (0, *shape[1:]) if shape[:1] == shapes[0][:1] else shape

    for name, change in (("empty", emptied), ("rank-0", lambda shape: ())):
        changed = Sample(*(_reshaped(given, change) for given in sample.inputs), **sample.attrs)
        try:
            trial = SampleGraphs(op, changed, dtype, seed)
            expected = [array.shape for array in trial.reference(trial.inputs)]
        except Exception:
            continue  # the operator or its reference does not take such shapes
        given = [spec.shape for spec in trial.graph.outputs.values()]
        usual = [
            spec.shape for spec in SampleGraphs(op, sample, dtype, seed).graph.outputs.values()
        ]
        # Sizes that are written into an operator do not follow its inputs, as the reference's do.
        fixed = any(shape == old != wanted for shape, old, wanted in zip(given, usual, expected))
        if not fixed and reads_in_range(trial.graph, trial.inputs):
            yield name, trial


def _reshaped(given: Any, change: Callable[[Any], tuple[int, ...]]) -> Any:
    if isinstance(given, Uniform):
        return replace(given, shape=change(given.shape))
    if isinstance(given, Spec):
        return Spec(change(given.shape), given.dtype)
    return None if given is None else change(Spec(given).shape)
