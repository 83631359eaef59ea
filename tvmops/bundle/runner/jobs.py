"""Works through a bundle's jobs, in a process that a faulting kernel may take down."""

import functools
import importlib.util
import os
import statistics
import threading
import time
from collections.abc import Callable
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from tvmops.bundle.runner import FORMAT
from tvmops.bundle.runner.machines import CpuMachine, Function, machine_for
from tvmops.bundle.runner.peers import peer_call
from tvmops.bundle.runner.values import array_of, checked, departure, storage, widened
from tvmops.core.errors import Error
from tvmops.core.timing import ratio
from tvmops.core.tolerance import Array, Tolerance

Line = dict[str, Any]
FINAL = -1
"""The number of a job's last step, which times its best candidates, or those and a peer."""
_TRIAL_ROUNDS, _FINAL_ROUNDS, _FINALISTS = 3, 15, 3
_PEER_SHARE = 0.01
"""A peer that departs further than this from our result does other work."""
_BLOCK = 1 << 20


class _Wrong(Exception):
    """A result is not what was expected."""


def work_through(
    manifest: Line, payload: Path, lines: list[Line], deadline: float, pipe: Connection
) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        machine = machine_for(manifest, payload)
    except Error as error:
        pipe.send(("refused", str(error)))
        return
    header = {key: manifest[key] for key in ("id", "target", "threads", "simulated", "tvm")}
    bandwidth = None if manifest["simulated"] or lines else machine.copy_bandwidth()
    about = {"device": machine.name, "copy_bandwidth": bandwidth, "jobs": len(manifest["jobs"])}
    pipe.send(("line", {"format": FORMAT, **header, **about}))
    known = {(line["job"], line["candidate"]): line for line in lines[1:]}
    complete = {line["job"] for line in lines[1:] if line.get("complete")}
    pending = [n for n in range(len(manifest["jobs"])) if n not in complete]
    for position, number in enumerate(pending):
        timed = sum(manifest["jobs"][n]["kind"] != "check" for n in pending[position:])
        # Jobs that need less than their share leave the rest to those after them.
        share = (deadline - time.time()) / (timed / 2 + 1)
        _Job(manifest, number, machine, payload, known, pipe).run(time.time() + share)
    pipe.send(("done", None))


def _exit_with_parent() -> None:
    parent = parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


class _Job:
    """A "check" only verifies. A "tune" or a "bench" also times, unless it is simulated."""

    def __init__(
        self,
        manifest: Line,
        number: int,
        machine: CpuMachine,
        payload: Path,
        known: dict[tuple[int, int], Line],
        pipe: Connection,
    ) -> None:
        self.manifest, self.number, self.job = manifest, number, manifest["jobs"][number]
        self.machine, self.payload, self.known, self.pipe = machine, payload, known, pipe
        self.timed = self.job["kind"] != "check" and not manifest["simulated"]

    def run(self, deadline: float) -> None:
        complete = True
        for n, candidate in enumerate(self.job["candidates"]):
            if candidate["role"] == "trial" and time.time() > deadline:
                complete = False
            elif (self.number, n) not in self.known:
                self._step(n, functools.partial(self._try, n), {"knobs": candidate.get("knobs")})
        finish = self._settle if self.job["kind"] == "tune" else self._benchmark
        measurable = self.timed and self._passed(0)
        self._step(FINAL, finish if measurable else dict, {"complete": complete})

    def _step(self, candidate: int, action: Callable[[], Line], about: Line) -> None:
        line = {key: self.job.get(key) for key in ("kind", "name", "kernel")}
        line |= {"job": self.number, "candidate": candidate, **about}
        self.pipe.send(("started", line))
        try:
            line |= {"outcome": "passed", **action()}
        except _Wrong as wrong:
            line |= {"outcome": "wrong", "detail": str(wrong)}
        except (Error, RuntimeError, TypeError) as error:
            line |= {"outcome": "failed", "detail": str(error).strip().partition("\n")[0]}
        self.known[self.number, candidate] = line
        self.pipe.send(("line", line))
        if line["outcome"] == "failed":
            os._exit(1)

    def _passed(self, candidate: int) -> bool:
        return bool(self.known[self.number, candidate]["outcome"] == "passed")

    def _try(self, candidate: int) -> Line:
        function, errors = self._loaded(self.job["candidates"][candidate]), []
        for case, inputs in zip(self.job["cases"], self._inputs):
            self._call(function, inputs)
            for n, output in enumerate(case["outputs"]):
                error, fault = checked(output, functools.partial(self._read, n), self.payload)
                errors.append(error)
                if fault:
                    raise _Wrong(f"on {case['fill']}, output {n}: {fault}")
        if not self.timed or (candidate and not self._passed(0)):
            return {"error": errors[0]}
        first, own = self.machine.turns([self._default, self._bound(function)], _TRIAL_ROUNDS)
        return {"error": errors[0], "ratio": ratio(own, first)}

    def _settle(self) -> Line:
        """A second measurement, as the best of many trials is partly luck."""
        candidates = self.job["candidates"]
        tried = [
            n for n in range(len(candidates)) if "ratio" in self.known.get((self.number, n), ())
        ]
        best = sorted(tried, key=lambda n: self.known[self.number, n]["ratio"])[:_FINALISTS]
        shortlist = [n for n in tried if n in best or candidates[n]["role"] != "trial"]
        functions = [self._loaded(candidates[n]) for n in shortlist]
        times = self.machine.turns(list(map(self._bound, functions)), _FINAL_ROUNDS)
        won = min(range(len(shortlist)), key=lambda n: ratio(times[n], times[0]))
        if won:
            # Only stretches of a large result have been checked so far.
            output = self.job["cases"][0]["outputs"][0]
            self._require_alike(self._whole(functions[0]), self._whole(functions[won]), output)
        trial = self.known[self.number, shortlist[won]]
        seconds = [statistics.median(times[n]) for n in (0, won)]
        about = {key: trial[key] for key in ("knobs", "error")}
        about["packed_kernel"] = self.job["packed_kernel"]
        return {"winner": shortlist[won], "seconds": seconds, **about}

    def _benchmark(self) -> Line:
        """The default schedules, the best that are known by now, and the peer."""
        job, tuned = self.job, self._loaded(self.job["candidates"][-1])
        settled = self.known.get((job["tuned_by"], FINAL), {})
        if "winner" in settled:
            winner = self._loaded(
                self.manifest["jobs"][job["tuned_by"]]["candidates"][settled["winner"]]
            )

            def tuned(addresses: Any) -> int:
                return winner([*(addresses[n] for n in job["order"]), addresses[-1]])

        elif not self._passed(len(job["candidates"]) - 1):
            return {}
        candidates, version = [self._default, self._bound(tuned)], None
        if job["peer"] and importlib.util.find_spec("torch"):
            arrays = [array_of(entry, self.payload) for entry in job["cases"][0]["inputs"]]
            where = self.machine.torch_device, self.manifest["threads"]
            call, version = peer_call(job["peer"], arrays, *where)
            output = job["cases"][0]["outputs"][0]
            theirs = call().contiguous().cpu().flatten()
            theirs = theirs.view(importlib.import_module("torch").uint8).numpy()
            largest = np.abs(array_of(output["expected"], self.payload)).max(initial=0)
            loose = output | {
                "each": None,
                "absolute": max(output["absolute"], _PEER_SHARE * largest),
            }
            self._require_alike(theirs.view(storage(output["dtype"])), self._whole(tuned), loose)
            candidates.append(call)
        times = self.machine.turns(candidates, _FINAL_ROUNDS, with_peer=True)
        speedups = [ratio(times[2], own) for own in times[:2]] if version else None
        sizes = {key: job[key] for key in ("flops", "bytes", "group")}
        seconds = [statistics.median(own) for own in times]
        return {"seconds": seconds, "speedups": speedups, "torch": version, **sizes}

    def _require_alike(self, expected: Array, actual: Array, output: Line) -> None:
        tolerance = Tolerance(2 * output["relative"], 2 * output["absolute"])
        for start in range(0, actual.size, _BLOCK):
            a, b = (array[start : start + _BLOCK] for array in (actual, expected))
            if not np.array_equal(a, b):
                a, b = (widened(array, output["dtype"]) for array in (a, b))
                if fault := departure(a, b, tolerance):
                    raise _Wrong(f"in the whole result, from element {start} on: {fault}")

    def _placed(self, entry: Line) -> Any:
        array = array_of(entry, self.payload)
        block = self.machine.allocate(array.nbytes)
        self.machine.upload(block, array)
        return block

    @functools.cached_property
    def _inputs(self) -> list[list[Any]]:
        return [list(map(self._placed, case["inputs"])) for case in self.job["cases"]]

    @functools.cached_property
    def _outputs(self) -> list[Any]:
        outputs = self.job["cases"][0]["outputs"]
        return [self.machine.allocate(o["size"] * storage(o["dtype"]).itemsize) for o in outputs]

    @functools.cached_property
    def _default(self) -> Callable[[], object]:
        return self._bound(self._loaded(self.job["candidates"][0]))

    def _loaded(self, candidate: Line) -> Function:
        library, machine = self.payload / candidate["library"], self.machine
        blocks = list(map(self._placed, candidate["arrays"]))
        folded = list(map(machine.allocate, candidate["folded"]))
        if folded:
            given = [blocks[n] for n in candidate["prepare"]["constants"]]
            machine.function(library, candidate["prepare"], given)([b.address for b in folded])
        blocks += folded
        constants = [blocks[n] for n in candidate["main"]["constants"]]
        return machine.function(library, candidate["main"], constants)

    def _bound(self, function: Function) -> Callable[[], object]:
        return functools.partial(function, [b.address for b in (*self._inputs[0], *self._outputs)])

    def _call(self, function: Function, inputs: list[Any]) -> None:
        for block in self._outputs:
            self.machine.poison(block)
        if function([block.address for block in (*inputs, *self._outputs)]):
            raise _Wrong("it reported an index out of range")

    def _read(self, output: int, start: int, stop: int) -> Array:
        array = np.empty(stop - start, storage(self.job["cases"][0]["outputs"][output]["dtype"]))
        self.machine.download(array, self._outputs[output].address + start * array.itemsize)
        return array

    def _whole(self, function: Function) -> Array:
        self._call(function, self._inputs[0])
        return self._read(0, 0, self.job["cases"][0]["outputs"][0]["size"])
