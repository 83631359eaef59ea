"""Runs stock MetaSchedule on a TE function, and notes when each trial was measured.

Its space, evolutionary search, cost model and runner are TVM's defaults. Three things differ, and
each saves it time: its builders live on between batches, imports happen before the clock starts,
and a trial is timed for 25 ms and not for 100.
"""

import importlib
import importlib.util
import logging
import os
import sys
import tempfile
import time
from dataclasses import dataclass

import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.builder.local_builder import default_build, default_export
from tvm.support.popen_pool import PopenPoolExecutor, StatusKind

from tvmops.core.limits import usable_cores

_INTRINSICS = "tvm.s_tir.tensor_intrin"
_BUILD_SECONDS, _MEASURE_MILLISECONDS = 30, 25


@dataclass(frozen=True)
class Trial:
    at: float
    seconds: float
    module: object


def skip_gpu_intrinsics():
    """Importing all of them takes a minute, and a CPU's rules name only its own."""
    if _INTRINSICS not in sys.modules:
        package = importlib.util.module_from_spec(importlib.util.find_spec(_INTRINSICS))
        sys.modules[_INTRINSICS] = package


def _exported(job):
    return default_export(default_build(*job, None))


@derived_object
class _Builder(ms.builder.PyBuilder):
    def __init__(self, pool, modules):
        self.pool, self.modules = pool, modules

    def build(self, build_inputs):
        jobs, results = [(each.mod, each.target) for each in build_inputs], []
        for (module, _), built in zip(jobs, self.pool.map_with_error_catching(_exported, jobs)):
            if built.status == StatusKind.COMPLETE:
                self.modules[built.value] = module
                results.append(ms.builder.BuilderResult(built.value, None))
            else:
                results.append(ms.builder.BuilderResult(None, str(built.value)))
        return results


@derived_object
class _Runner(ms.runner.PyRunner):
    def __init__(self, stock, note):
        self.stock, self.note = stock, note

    def run(self, runner_inputs):
        futures = []
        for each in runner_inputs:
            futures += self.stock.run([each])
            if times := futures[-1].result().run_secs:
                self.note(str(each.artifact_path), min(map(float, times)))
        return futures


class Stock:
    """Make it before anything runs on TVM's threads, whose number is read once."""

    def __init__(self, target, threads):
        os.environ |= {"TVM_NUM_THREADS": str(threads), "TVM_BIND_THREADS": "0"}
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        logging.disable(logging.INFO)
        skip_gpu_intrinsics()
        own = "x86" if target.architecture == "x86_64" else "arm_cpu"
        importlib.import_module(f"{_INTRINSICS}.{own}")
        importlib.import_module("xgboost")
        self.target = tvm.target.Target({**target.to_tvm().export(), "num-cores": threads})
        self._builders = PopenPoolExecutor(usable_cores(), _BUILD_SECONDS, skip_gpu_intrinsics)
        list(self._builders.map_with_error_catching(time.sleep, [1] * usable_cores()))
        timing = ms.runner.EvaluatorConfig(min_repeat_ms=_MEASURE_MILLISECONDS)
        self._runner = ms.runner.LocalRunner(evaluator_config=timing)

    def tune(self, function, shapes, trials, seed):
        """The trials that gave a time, in order, and the seconds that it all took."""
        inputs = [te.placeholder(shape, "float32", f"in{n}") for n, shape in enumerate(shapes)]
        workload, modules, done = te.create_prim_func([*inputs, function(*inputs)]), {}, []

        def note(artifact, seconds):
            done.append(Trial(time.monotonic() - started, seconds, modules.pop(artifact)))
            if len(done) % 32 == 0:
                best = min(trial.seconds for trial in done) * 1e6
                print(f"  {len(done)} trials in {done[-1].at:.0f} s: {best:.1f} us", flush=True)

        tools = {
            "builder": _Builder(self._builders, modules),
            "runner": _Runner(self._runner, note),
        }
        with tempfile.TemporaryDirectory() as folder:
            started = time.monotonic()
            ms.tune_tir(workload, self.target, folder, trials, seed=seed, **tools)
            return done, time.monotonic() - started

    def function(self, trial):
        return default_build(trial.module, self.target, None)["main"]

    def close(self):
        self._builders.shutdown()
        self._runner.pool.shutdown()
