"""Golden snapshots: what an operator gave once, to check later runs and other targets against."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tvmops.core import dtypes
from tvmops.core.files import PathLike, write_whole
from tvmops.graph.op import Op
from tvmops.graph.registry import built_in
from tvmops.harness.cases import rules_for
from tvmops.harness.commands import operator_name
from tvmops.harness.executor import GROUPS, Executor
from tvmops.harness.inputs import magnitudes
from tvmops.harness.inputs.positions import reads_in_range
from tvmops.harness.inputs.samples import as_op
from tvmops.harness.oracle.allowances import Allowances
from tvmops.harness.oracle.comparison import Rule, mismatch, reorders
from tvmops.harness.oracle.structure import expressions, has_reduction, only_copies
from tvmops.harness.report import Report, Result, concluded, outcome
from tvmops.harness.running.guards import observe
from tvmops.harness.running.names import one_of
from tvmops.harness.running.runners import TargetRunner, runners_for
from tvmops.harness.snapshots import golden_files
from tvmops.harness.snapshots.golden_files import StoredCall, StoredRun
from tvmops.harness.snapshots.golden_headers import header
from tvmops.records.log import Logs
from tvmops.runtime.arrays import Array, spec_of
from tvmops.runtime.program import Program

_STORED = (*GROUPS, "new_state")
_WORTH_FILLS = 1 << 20
"""Past this many bytes of inputs and outputs, further runs would swell a file that is committed."""


@dataclass(frozen=True, eq=False)
class Golden:
    """One run of an executor.

    Attributes:
        op, attrs, seed: what was run.
        groups: the five groups, with the state as it was before the run, and "new_state".
        fills: further forward runs, on inputs of other magnitudes.
    """

    call: StoredCall
    groups: dict[str, dict[str, Array]]
    path: Path | None = None
    fills: dict[str, StoredRun] = field(default_factory=dict)

    @property
    def op(self) -> str:
        return self.call.op

    @property
    def attrs(self) -> dict[str, Any]:
        return {key: _tuples(value) for key, value in self.call.attrs.items()}

    @property
    def seed(self) -> int:
        return self.call.seed

    @staticmethod
    def of(executor: Executor) -> Golden:
        """Runs both directions once, on the arrays that the executor holds."""
        executor.init_forward()
        before = {group: _copies(executor.group(group)) for group in ("inputs", "state")}
        executor.run()
        groups = {group: _copies(executor.group(group)) for group in GROUPS} | before
        filled = _filled(executor, before["inputs"] | before["state"])
        fills = dict(zip(filled, _runs(executor, list(filled.values()))))
        names = iter(executor.graph.inputs)
        call = StoredCall(
            executor.op.name,
            dict(executor.attrs),
            [next(names) if spec else None for spec in executor.specs],
            executor.seed,
            executor.runner.target,
            executor.accumulate,
            executor.backward_op.name if executor.backward_op else executor.has_backward,
            any(map(reorders, executor.kernels.values())),
        )
        return Golden(call, groups | {"new_state": _copies(executor.state)}, fills=fills)

    @staticmethod
    def load(file: PathLike) -> Golden:
        with golden_files.reading(file) as reader:
            groups = {group: reader.group(group) for group in _STORED}
            return Golden(reader.call, groups, Path(file), reader.fills())

    @staticmethod
    def load_group(file: PathLike, group: str) -> dict[str, Array]:
        with golden_files.reading(file) as reader:
            return reader.group(one_of("group", group, _STORED))

    @staticmethod
    def load_array(file: PathLike, group: str, name: str | int) -> Array:
        """By its name or position in the group."""
        with golden_files.reading(file) as reader:
            return reader.array(one_of("group", group, _STORED), name)

    def save(self, file: PathLike) -> Path:
        return golden_files.write(file, self.call, self.groups, self.fills)

    def save_header(self, file: PathLike) -> Path:
        """For C and C++. Its identifiers start with the file's stem."""
        return write_whole(file, header(Path(file).stem, self.call, self.groups).encode())

    def check(
        self,
        targets: object = "llvm",
        *,
        op: Op | str | None = None,
        threads: int | None = 1,
        logs: Logs = None,
    ) -> Report:
        """Run on the stored inputs, and raise `AssertionError` if a result has changed.

        `op` is by default the registered operator of the stored name.
        """
        __tracebackhide__ = True
        runners = [group[0] for group in runners_for(targets, "tuned", threads, logs=logs)]
        return concluded(self.results(runners, op))

    def departure_from(self, executor: Executor) -> str | None:
        """How the executor's call is another one than was stored, if it is."""
        arrays = self.groups["inputs"] | self.groups["state"]
        specs = [name and str(spec_of(arrays[name])) for name in self.call.tensors]
        pairs = {
            "operator": (self.op, executor.op.name),
            "attributes": (repr(self.attrs), repr(executor.attrs)),
            "inputs": (specs, [spec and str(spec) for spec in executor.specs]),
            "seed": (self.seed, executor.seed),
            "accumulation": (self.call.accumulate, executor.accumulate),
            "backward": (bool(self.call.backward), executor.has_backward),
        }
        changes = (
            f"it has the {k} {old}, not {new}" for k, (old, new) in pairs.items() if old != new
        )
        return next(changes, None)

    def results(self, runners: list[TargetRunner], op: Op | str | None = None) -> Iterator[Result]:
        op = as_op(op or self.op)
        for runner in runners:
            status, detail = outcome(partial(self._faults, op, runner))
            line = self._command(op, runner) if self.path and status == "failed" else ""
            yield Result(op.name, "golden", runner.target, runner.label, "", status, detail, line)

    def _command(self, op: Op, runner: TargetRunner) -> str:
        own = [] if built_in().get(self.op) is op else ["--op", operator_name(op)]
        words = ["tvmops", "check", str(self.path), *own, "--target", runner.target]
        words += ["--threads", str(runner.threads)]
        return shlex.join([*words, *(["--logs", str(runner.logs)] if runner.logs else [])])

    def _faults(self, op: Op, runner: TargetRunner) -> list[str]:
        given = {
            group: _copies(self.groups[group]) for group in ("inputs", "state", "output_grads")
        }
        arrays = given["inputs"] | given["state"]
        executor = Executor(
            op,
            [name and spec_of(arrays[name]) for name in self.call.tensors],
            self.attrs,
            dtype=next(iter(arrays.values())).dtype,
            accumulate=self.call.accumulate,
            target=runner,
            backward=self.call.backward,
            inputs=given["inputs"],
            state=given["state"],
            output_grads=given["output_grads"],
        )
        executor.run()
        rules, faults = self._rules(executor), []
        for group in ("outputs", "new_state", "input_grads"):
            now, then = executor.group(group.removeprefix("new_")), self.groups[group]
            specs = [{name: str(spec_of(a)) for name, a in side.items()} for side in (now, then)]
            if specs[0] != specs[1]:
                faults.append(f"its {group} are {specs[0]}, and were {specs[1]}")
                continue
            for name in then:
                if text := mismatch(
                    now[name], then[name], rules.get((group, name), Rule(0, "bits"))
                ):
                    faults.append(f"{group}[{name!r}]: {text}")
        return faults or self._fill_faults(executor)

    def _fill_faults(self, executor: Executor) -> list[str]:
        runs, faults = _runs(executor, [run.inputs for run in self.fills.values()]), []
        for (fill, then), now in zip(self.fills.items(), runs):
            rules = Allowances(executor.graph, list(then.inputs.values())).rules()
            for (name, array), rule in zip(now.outputs.items(), rules):
                rule = rule.between_programs(self._reordered(executor))
                if text := mismatch(array, then.outputs[name], rule):
                    faults.append(f"on {fill}: outputs[{name!r}]: {text}")
        return faults

    def _reordered(self, executor: Executor) -> bool:
        return self.call.reordered or any(map(reorders, executor.kernels.values()))

    def _rules(self, executor: Executor) -> dict[tuple[str, str], Rule]:
        """By group and name. A result without a rule is only copied, and must keep its bits."""
        graph, backward = executor.graph, executor.directions.backward
        keys = [
            *(("outputs", n) for n in graph.outputs),
            *(("new_state", n) for n in graph.updates),
        ]
        rules = rules_for(graph, executor.arguments("forward"))
        if only_copies(expressions(graph.nodes)):
            keys, rules = [], []
        if backward is not None:
            halves = {spec.dtype for spec in backward.inputs.values()} & set(dtypes.HALVES)
            shared = max([0.0, *(rule.share for rule in rules), *map(dtypes.epsilon, halves)])
            rules += rules_for(backward, executor.arguments("backward"), extra_share=shared)
            keys += [("input_grads", name) for name in executor.input_grads]
        reordered = self._reordered(executor)
        return {key: rule.between_programs(reordered) for key, rule in zip(keys, rules)}


def _filled(executor: Executor, held: dict[str, Array]) -> dict[str, dict[str, Array]]:
    """Its inputs under each fill. Those that the caller supplied stay as they are."""
    graph, names = executor.graph, list(executor.graph.inputs)
    if sum(s.nbytes for s in (*graph.inputs.values(), *graph.outputs.values())) > _WORTH_FILLS:
        return {}
    domains = magnitudes.domains_of(executor.sample)
    domains = {n: domain for n, domain in domains.items() if names[n] not in executor.supplied}
    arrays, found = [held[name] for name in names], {}
    for fill in magnitudes.FEW:
        rng = np.random.default_rng([executor.seed, *fill.encode()])
        inputs = magnitudes.filled(fill, arrays, domains, has_reduction(graph), rng)
        if inputs and reads_in_range(graph, inputs):
            found[fill] = _copies(dict(zip(names, inputs)))
    return found


def _runs(executor: Executor, inputs: list[dict[str, Array]]) -> list[StoredRun]:
    """Of its forward program, which leave the executor's own arrays and timings alone."""
    graph = executor.directions.forward

    def run(program: Program) -> list[list[Array]]:
        return [
            observe(program, list(graph.updates), list(each.values())).results for each in inputs
        ]

    results = executor.runner.run(graph, run) if inputs else []
    return [
        StoredRun(each, dict(zip(executor.outputs, arrays)))
        for each, arrays in zip(inputs, results)
    ]


def _copies(arrays: dict[str, Array]) -> dict[str, Array]:
    return {name: array.copy() for name, array in arrays.items()}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value
