"""`Executor`: an operator with all its arrays, to run and time in both directions."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvmops.core import dtypes
from tvmops.core.errors import BadType, BadValue, Unsupported, suggestion
from tvmops.core.files import PathLike, write_whole
from tvmops.core.limits import require_memory
from tvmops.core.spec import Spec
from tvmops.graph.graph import Graph
from tvmops.graph.op import Op
from tvmops.graph.samples import random_array
from tvmops.graph.tracing import trace
from tvmops.harness import directions
from tvmops.harness.inputs.inference import as_shapes, complete
from tvmops.harness.inputs.samples import as_op
from tvmops.harness.running.names import one_of
from tvmops.harness.running.runners import runner_for
from tvmops.records.log import Logs
from tvmops.runtime.arrays import Array, CarriesLayout, aligned_empty, as_numpy, is_array, spec_of
from tvmops.runtime.program import KernelInfo, Program
from tvmops.runtime.torch_tensors import note_write

GROUPS = ("inputs", "outputs", "state", "output_grads", "input_grads")
Supplied = Mapping[str, Any] | Sequence[Any] | None


class Executor:
    """One operator on fixed shapes, with five groups of arrays, each a dict by name.

    Args:
        shapes: of the inputs. The last one repeats, and weights and biases are inferred.
        attrs: typed, or as text. Beside the operator's own, `kernel_size`, `filters`, `no_bias`
            and `num_args` describe the inputs.
        accumulate: a float type to compute in that is wider than the usual one.
        backward: True derives it if there is one; an operator or its name replaces it.
        mode: "train" or "inference". It sets the attribute `training`, if there is one.
        verbose: print the arrays before and after each direction.
        inputs, outputs, state, output_grads, input_grads: arrays to use, in order or by name.

    Attributes:
        inputs, outputs, state, output_grads, input_grads: the arrays, once initialised.
        timings: for "forward" and "backward", the seconds of each call.
        on_forward_reset, on_backward_reset: functions of the executor, to fill arrays their way.
    """

    def __init__(
        self,
        op: Op | str,
        shapes: Any = (),
        attrs: Mapping[str, Any] | None = None,
        *,
        dtype: object = "float32",
        accumulate: object = None,
        target: object = "llvm",
        threads: int | None = None,
        logs: Logs = None,
        backward: Op | str | bool | None = True,
        mode: str | None = None,
        verbose: bool = False,
        seed: int = 0,
        inputs: Supplied = None,
        outputs: Supplied = None,
        state: Supplied = None,
        output_grads: Supplied = None,
        input_grads: Supplied = None,
    ) -> None:
        self.op, self.verbose, self.seed = as_op(op), verbose, seed
        self.runner = runner_for(target, threads, seed, logs)
        self.dtype = dtypes.canonical(dtype)
        self.accumulate = None if accumulate is None else dtypes.canonical(accumulate)
        attrs = dict(attrs or {})
        self.mode = one_of("mode", mode or "train", ("train", "inference"))
        if "training" in self.op.signature.attributes and (mode or "training" not in attrs):
            attrs["training"] = self.mode == "train"
        given = as_shapes(shapes) or self._shapes_of(inputs, state)
        self.sample = complete(self.op, given, attrs, self.dtype)
        self.attrs = self.sample.attrs
        self.mode = self.mode if self.attrs.get("training", True) else "inference"
        self.specs = [x and Spec(x.shape, x.dtype) for x in self.sample.inputs]  # type: ignore[union-attr]
        require_memory(3 * sum(spec.nbytes for spec in self.specs if spec), "the executor")
        self.graph = self._graph()
        self._state = list(self._graph_in_training().updates)
        self.backward_op = (
            None if backward is None or isinstance(backward, bool) else as_op(backward)
        )
        self._no_backward = f"{self.op.name}: the backward is switched off, or there is no gradient"
        self.directions = self._directions(bool(backward))

        floats = directions.floats_of(self.graph.results) if self.has_backward else {}
        self._specs = {
            "inputs": {n: s for n, s in self.graph.inputs.items() if n not in self._state},
            "outputs": self.graph.outputs,
            "state": {name: self.graph.inputs[name] for name in self._state},
            "output_grads": {name: value.spec for name, value in floats.items()},
            "input_grads": {n: self.graph.inputs[n] for n in self._wrt() if self.has_backward},
        }
        supplied = inputs, outputs, state, output_grads, input_grads
        self._supplied = {g: self._accepted(g, arrays) for g, arrays in zip(GROUPS, supplied)}
        self.inputs: dict[str, Array] = {}
        self.outputs: dict[str, Array] = {}
        self.state: dict[str, Array] = {}
        self.output_grads: dict[str, Array] = {}
        self.input_grads: dict[str, Array] = {}
        self.on_forward_reset: list[Callable[[Executor], object]] = []
        self.on_backward_reset: list[Callable[[Executor], object]] = []
        self.timings: dict[str, list[float]] = {"forward": [], "backward": []}
        self.kernels: dict[str, tuple[KernelInfo, ...]] = {}
        self._programs: dict[str, Program] = {}
        self._saved: dict[str, Array] = {}
        self._regions: list[tuple[str, float, float]] = []
        self._ready: set[str] = set()
        self._has_run = False

    @property
    def has_backward(self) -> bool:
        return self.directions.backward is not None

    @property
    def supplied(self) -> set[str]:
        """The inputs and state that hold the caller's own arrays."""
        return {*self._supplied["inputs"], *self._supplied["state"]}

    def group(self, name: str) -> dict[str, Array]:
        return getattr(self, one_of("group", name, GROUPS))  # type: ignore[no-any-return]

    def init_forward(self) -> None:
        """Compile, allocate and fill. A second call does nothing."""
        if "forward" not in self._ready:
            self._prepare("forward", self.directions.forward, GROUPS[:3])
            saved = list(self.directions.forward.outputs.items())[len(self.outputs) :]
            self._saved = {name: _zeros(spec) for name, spec in saved}
            self.reset_forward()

    def init_backward(self) -> None:
        """The same for the backward direction, and so also for the forward one that it reads."""
        if self.directions.backward is None:
            raise BadValue(self._no_backward)
        self.init_forward()
        if "backward" not in self._ready:
            self._prepare("backward", self.directions.backward, GROUPS[3:])
            self.reset_backward()

    def reset_forward(self) -> None:
        """Fill inputs and state from the seed and zero the outputs, but not supplied arrays."""
        if "forward" not in self._ready:
            return self.init_forward()
        drawn = self.sample.arrays(self.dtype, np.random.default_rng([self.seed, 0]))
        values = dict(zip(self.graph.inputs, (array for array in drawn if array is not None)))
        self._fill({"inputs": values, "state": values, "outputs": {}}, self.on_forward_reset)
        self._has_run = False

    def reset_backward(self) -> None:
        """Fill the output gradients from the seed, and zero the input gradients."""
        if "backward" not in self._ready:
            return self.init_backward()
        rng = np.random.default_rng([self.seed, 1])
        values = {name: random_array(s, rng) for name, s in self._specs["output_grads"].items()}
        self._fill({"output_grads": values, "input_grads": {}}, self.on_backward_reset)

    def forward(self, count: int = 1) -> dict[str, Array]:
        """Run `count` times, recording the time of each, and give the outputs."""
        self.init_forward()
        self._run("forward", count)
        return self.outputs

    def backward(self, count: int = 1) -> dict[str, Array]:
        """The same for the input gradients, from what the last forward run has saved."""
        self.init_backward()
        if not self._has_run:
            self._run("forward", 1, timed=False)
        self._run("backward", count)
        return self.input_grads

    def run(self, count: int = 1) -> tuple[dict[str, Array], dict[str, Array]]:
        """Both directions. Without a backward, the input gradients are empty."""
        return self.forward(count), self.backward(count) if self.has_backward else {}

    def arguments(self, direction: str) -> list[Array]:
        """The inputs of that direction's program."""
        arrays = [(self.inputs | self.state)[name] for name in self.graph.inputs]
        if direction == "forward":
            return arrays
        shared = [(self.outputs | self._saved)[name] for name in self.directions.shared]
        return [*arrays, *shared, *self.output_grads.values()]

    def write_trace(self, file: PathLike) -> Path:
        """Write the timed calls as a Chrome trace, which Perfetto opens too."""
        about = {"target": self.runner.target, "inputs": [str(spec) for spec in self.specs if spec]}
        events = [
            {"name": f"{self.op.name} {direction}", "cat": direction, "ph": "X", "pid": 0, "tid": 0}
            | {"ts": (start - self._regions[0][1]) * 1e6, "dur": seconds * 1e6, "args": about}
            for direction, start, seconds in self._regions
        ]
        return write_whole(file, json.dumps({"traceEvents": events}).encode())

    def _shapes_of(self, inputs: Supplied, state: Supplied) -> list[Any]:
        if not isinstance(inputs, Mapping):
            return [
                None if a is None else spec_of(as_numpy(a, "an input")) for a in _listed(inputs)
            ]
        arrays = {**inputs, **(state if isinstance(state, Mapping) else {})}
        signature = self.op.signature
        count = len(signature.tensors) + (len(arrays) if signature.many else 0)
        names = map(signature.tensor_name, range(count))
        specs = [spec_of(as_numpy(arrays[n], n)) if n in arrays else None for n in names]
        while specs and specs[-1] is None:
            specs.pop()
        return specs

    def _graph(self) -> Graph:
        graph = trace(self.op, *self.specs, **self.attrs)
        floats = {spec.dtype for spec in graph.inputs.values()} & set(dtypes.FLOATS)
        usual = dtypes.arithmetic(dtypes.promote(*floats)) if floats else self.dtype
        if self.accumulate in (None, usual):
            return graph
        if not floats or self.accumulate != "float64":
            wider = ", or in float64 if asked" if floats and usual != "float64" else ""
            raise BadValue(
                f"{self.op.name} accumulates in {usual}{wider}, not in {self.accumulate}"
            )
        wide = [
            s and Spec(s.shape, "float64" if s.dtype in floats else s.dtype) for s in self.specs
        ]
        return directions.computed_in(trace(self.op, *wide, **self.attrs), graph)

    def _graph_in_training(self) -> Graph:
        """What an operator updates in training is its state in inference too."""
        if self.attrs.get("training", True):
            return self.graph
        try:
            return trace(self.op, *self.specs, **(self.attrs | {"training": True}))
        except BadValue:
            return self.graph  # these shapes cannot be trained on

    def _wrt(self) -> list[str]:
        return [n for n in directions.floats_of(self.graph.arguments) if n not in self._state]

    def _directions(self, backward: bool) -> directions.Directions:
        if self.backward_op is not None:
            return directions.named(self.graph, self._wrt(), self.backward_op, self.attrs)
        possible = self._wrt() and directions.floats_of(self.graph.results)
        if backward and possible and (self.op.differentiable or self.op.gradient_rule):
            try:
                return directions.derived(self.graph, self._wrt())
            except Unsupported as error:
                self._no_backward = str(error)
        return directions.Directions(self.graph)

    def _accepted(self, group: str, given: Supplied) -> dict[str, Array]:
        specs = self._specs[group]
        if not isinstance(given, Mapping):
            listed = [array for array in _listed(given) if array is not None]
            # A list of inputs may hold the state too, as a call of the operator does.
            whole = group == "inputs" and len(listed) > len(specs)
            names = list(self.graph.inputs if whole else specs)
            if len(listed) > len(names):
                raise BadValue(f"{len(listed)} {group} were given, but there are {len(names)}")
            given, specs = dict(zip(names, listed)), self.graph.inputs if whole else specs
        arrays = {}
        for name, value in given.items():
            if name not in specs:
                hint = suggestion(name, specs) or f"; they are {list(specs)}"
                raise BadValue(f"{self.op.name} has no {name!r} among its {group}{hint}")
            arrays[name] = array = as_numpy(value, f"{group}: {name!r}", lasting=True)
            if spec_of(array) != specs[name]:
                raise BadType(f"{group}: {name!r} must be {specs[name]}, not {spec_of(array)}")
            if isinstance(value, CarriesLayout):
                raise BadType(
                    f"{group}: {name!r} is blocked; give its numpy(), or use check_arrays"
                )
        return arrays

    def _own(self, group: str) -> dict[str, Array]:
        return self._supplied[group] | (self._supplied["inputs"] if group == "state" else {})

    def _prepare(self, direction: str, graph: Graph, groups: Sequence[str]) -> None:
        self.runner.require()
        if not self.runner.simulated:
            self._programs[direction] = self.runner.compile(graph)
            self.kernels[direction] = self._programs[direction].kernels
        for group in groups:
            own = self._own(group)
            for name, spec in self._specs[group].items():
                self.group(group)[name] = own[name] if name in own else _zeros(spec)
        self._ready.add(direction)

    def _fill(
        self, values: Mapping[str, Mapping[str, Array]], hooks: list[Callable[["Executor"], object]]
    ) -> None:
        for group, given in values.items():
            for name, array in self.group(group).items():
                if name not in self._own(group):
                    array[...] = given.get(name, 0)
        for hook in hooks:
            hook(self)

    def _run(self, direction: str, count: int, timed: bool = True) -> None:
        if not isinstance(count, int | np.integer) or count < 1:
            raise BadValue(f"count must be a whole number of at least 1, not {count!r}")
        ahead = direction == "forward"
        graph = self.directions.forward if ahead else self.directions.backward
        assert graph is not None
        arguments = self.arguments(direction)
        results = [*((self.outputs | self._saved) if ahead else self.input_grads).values()]
        self._show(f"before {direction}", ("inputs", "state") if ahead else ("output_grads",))
        written = [*results, *self.state.values()]
        for array in written:
            note_write(array)
        if self.runner.simulated:

            def calls(program: Program) -> tuple[tuple[KernelInfo, ...], list[Array]]:
                for _ in range(count):
                    program(*arguments, out=results)
                return program.kernels, written

            self.kernels[direction], values = self.runner.run(graph, calls)
            for array, value in zip(written, values):
                array[...] = value
        else:
            program = self._programs[direction]
            if not self.timings[direction]:
                # The first call allocates the arena and starts the threads.
                program(*(array.copy() for array in arguments))
            for _ in range(count):
                start, seconds = (
                    time.perf_counter(),
                    self.runner.seconds(program, arguments, results),
                )
                if timed:
                    self.timings[direction].append(seconds)
                    self._regions.append((direction, start, seconds))
        self._has_run = True
        self._show(f"after {direction}", ("outputs", "state") if ahead else ("input_grads",))

    def _show(self, moment: str, groups: Sequence[str]) -> None:
        for group in groups if self.verbose else ():
            for name, array in self.group(group).items():
                print(f"{self.op.name}, {moment}, {group}[{name!r}], {spec_of(array)}:\n{array}")


def _zeros(spec: Spec) -> Array:
    array = aligned_empty(spec.shape, dtypes.NUMPY[spec.dtype])
    array[...] = 0
    return array


def _listed(arrays: Any) -> list[Any]:
    return [] if arrays is None else [arrays] if is_array(arrays) else list(arrays)
