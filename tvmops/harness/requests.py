"""Runs an operator over the matrix of input kind, output kind and write request."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tvmops.core import dtypes
from tvmops.core.errors import Error, Unavailable
from tvmops.core.tolerance import share_of
from tvmops.graph.graph import Graph
from tvmops.graph.op import Op
from tvmops.graph.samples import Sample
from tvmops.harness.cases import Case, SampleGraphs
from tvmops.harness.commands import command, operator_words
from tvmops.harness.inputs.kinds import KINDS, Held, hold
from tvmops.harness.inputs.samples import as_op, dtypes_for, samples_for
from tvmops.harness.oracle.comparison import Rule, bits, mismatch, reorders, widened
from tvmops.harness.report import Report, Result, concluded, outcome
from tvmops.harness.running.names import selection
from tvmops.harness.running.runners import TargetRunner, runner_for
from tvmops.runtime.arrays import Array
from tvmops.runtime.program import Program

REQUESTS = ("write", "in_place", "add", "null")
_ENOUGH_FAULTS = 5

Names = str | Iterable[str] | None
Cell = tuple[str, str, str]


def check_arrays(
    op: Op | str,
    samples: Sample | Iterable[Sample] | None = None,
    *,
    inputs: Names = None,
    outputs: Names = None,
    requests: Names = None,
    crossed: bool = True,
    backward: bool = True,
    dtype: object = None,
    target: object = "llvm",
    threads: int | None = 1,
    seed: int = 0,
) -> Report:
    """Check an operator on every kind of array, and raise `AssertionError` on a fault.

    Args:
        inputs, outputs: the kinds of array; by default all.
        requests: among "write", "in_place", "add" and "null"; by default all.
        crossed: with False, each kind meets each request but only some of the other kinds.
        backward: whether the gradient is run over the matrix too.
    """
    __tracebackhide__ = True
    op, runner, results = as_op(op), runner_for(target, threads), []
    name = dtypes_for(op, dtype)[0]
    cells = matrix(inputs, outputs, requests, crossed)
    for sample in samples_for(op, samples, name):
        faults = partial(_faults, SampleGraphs(op, sample, name, seed), runner, cells, backward)
        status, detail = outcome(faults)
        line = command([*operator_words(op, sample, name), "--full"], runner, seed, "arrays")
        where = runner.target, runner.label, f"{sample} in {name}"
        results.append(Result(op.name, "arrays", *where, status, detail, line))
    return concluded(results)


def matrix(inputs: Names, outputs: Names, requests: Names, crossed: bool) -> list[Cell]:
    """In place, the output is an input, and so has its kind."""
    ins, outs = (selection("array kind", side, list(KINDS)) for side in (inputs, outputs))
    cells: list[Cell] = []
    for n, request in enumerate(selection("request", requests, REQUESTS)):
        if request == "in_place":
            pairs = list(zip(ins, ins))
        elif crossed:
            pairs = list(itertools.product(ins, outs))
        else:
            count = max(len(ins), len(outs))
            pairs = [(ins[k % len(ins)], outs[(k + 2 * n) % len(outs)]) for k in range(count)]
        cells += [(*pair, request) for pair in pairs]
    return cells


def array_faults(trial: SampleGraphs, runner: TargetRunner, crossed: bool) -> list[str]:
    return _faults(trial, runner, matrix(None, None, None, crossed), True)


def _faults(
    trial: SampleGraphs, runner: TargetRunner, cells: Sequence[Cell], backward: bool
) -> list[str]:
    runner.require()
    if runner.simulated:
        raise Unavailable(f"{runner.target} is simulated, and only ever sees copies of arrays")
    work = [("forward", trial.graph, trial.forward_case("", trial.inputs, "close"))]
    if backward and trial.has_gradient:
        work.append(("backward", trial.backward, next(trial.each_backward_case())))
    faults = []
    for direction, graph, case in work:
        program = runner.compile(graph)

        def run(program: Program = program, graph: Graph = graph, case: Case = case) -> list[str]:
            return list(itertools.islice(_run(program, graph, case, cells), _ENOUGH_FAULTS))

        faults += [f"{direction}, {text}" for text in runner.shielded(run)]
    return faults


def _run(program: Program, graph: Graph, case: Case, cells: Sequence[Cell]) -> Iterator[str]:
    """Plain arrays must give the reference's result, and all others the same bits as those."""
    arrays = dict(zip(graph.inputs, (array.copy() for array in case.inputs)))
    returned = program(*arrays.values())
    results = list(returned) if isinstance(returned, tuple) else [returned]
    state = [arrays[name] for name in graph.updates]
    if wrong := case.mismatches(graph, [*results, *state], reorders(program.kernels)):
        yield from wrong
        return
    for turn, cell in enumerate(cells):
        for text in _cell(program, graph, case, [*results, *state], cell, turn):
            yield f"{cell[0]} inputs, {cell[1]} outputs, {cell[2]}: {text}"


def _cell(
    program: Program, graph: Graph, case: Case, plain: list[Array], cell: Cell, turn: int
) -> Iterator[str]:
    input_kind, output_kind, request = cell
    inputs = {
        name: hold(
            "plain" if input_kind == "read_only" and name in graph.updates else input_kind,
            a,
            turn + n,
        )
        for n, (name, a) in enumerate(zip(graph.inputs, case.inputs))
    }
    outputs = _destinations(graph, inputs, plain, cell, turn)
    if outputs is None:
        return
    everything = {**{f"input {name}": held for name, held in inputs.items()}, **outputs}
    before = {name: held.memory.copy() for name, held in everything.items()}
    olds = [held.read() for held in outputs.values()]
    must_refuse = output_kind == "read_only" and request != "null"
    try:
        program(
            *(held.array for held in inputs.values()),
            out=[held.array for held in outputs.values()],
            req="write" if request == "in_place" else request,
        )
        if must_refuse:
            yield "it accepted a read-only array to write to"
    except Error as error:
        if not must_refuse:
            yield f"it raised {type(error).__name__}: {error}"
            return
    state = {name: inputs[name] for name in graph.updates}
    written = (
        [] if must_refuse else [*state.values(), *(outputs.values() if request != "null" else ())]
    )
    for name, held in everything.items():
        if not any(held is each for each in written):
            if (bits(held.memory) != bits(before[name])).any():
                yield f"it modified {name}"
        elif strays := held.strays(before[name]):
            yield f"it changed {strays} elements outside {name}"
    for n, (name, held) in enumerate([*outputs.items(), *state.items()]):
        if any(held is each for each in written):
            # Another request is another program, whose kernels may round differently.
            same = request in ("write", "in_place")
            old = olds[n] if request == "add" and n < len(olds) else np.zeros_like(plain[n])
            expected, rule = (
                (plain[n], Rule(0, "bits"))
                if same
                else _sum(old, plain[n], case.rules[n].for_program(reorders(program.kernels)))
            )
            if text := mismatch(held.read(), expected, rule):
                yield f"{name}: {text}"


def _destinations(
    graph: Graph, inputs: dict[str, Held], plain: list[Array], cell: Cell, turn: int
) -> dict[str, Held] | None:
    """They hold small integers. There are none in place, if no output is like an input."""
    _, kind, request = cell
    free = [name for name in inputs if name not in graph.updates and request == "in_place"]
    outputs, shared = {}, False
    for n, ((name, spec), result) in enumerate(zip(graph.outputs.items(), plain)):
        if alike := [each for each in free if graph.inputs[each] == spec]:
            free.remove(chosen := alike[turn % len(alike)])
            outputs[name], shared = inputs[chosen], True
        else:
            old = (np.arange(result.size) % 3 + 1).astype(result.dtype).reshape(result.shape)
            outputs[name] = hold(kind, old, turn // 2 + n)
    return outputs if shared or request != "in_place" else None


def _sum(old: Array, result: Array, rule: Rule) -> tuple[Array, Rule]:
    """What adding must give, so that new minus old is the result but for rounding."""
    dtype = result.dtype.name
    if dtype not in dtypes.FLOATS:
        return np.asarray(old + result), rule
    rounding = dtypes.epsilon(dtype) if dtype in dtypes.HALVES else share_of(dtype)
    return np.asarray(widened(old) + widened(result)), replace(rule, share=rule.share + rounding)
