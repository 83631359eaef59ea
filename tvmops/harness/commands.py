"""The command line that repeats a check."""

import inspect
import shlex
from pathlib import Path

import numpy as np

from tvmops.core.spec import show_shape
from tvmops.graph.op import Op
from tvmops.graph.registry import built_in
from tvmops.graph.samples import Sample
from tvmops.harness.running.runners import TargetRunner


def operator_name(op: Op) -> str:
    """A built-in one's name, or else its file and the variable that holds it there."""
    if built_in().get(op.name) is op:
        return op.name
    function = inspect.unwrap(op)
    holders = (name for name, value in op.home.items() if value is op)
    file = op.home.get("__file__") or function.__code__.co_filename
    return f"{Path(file)}:{next(holders, function.__name__)}"


def operator_words(op: Op, sample: Sample, dtype: str) -> list[str]:
    name = operator_name(op)
    if sample in op.samples:
        return [name, "--sample", str(op.samples.index(sample)), "--dtype", dtype]
    words = [name]
    for n, array in enumerate(sample.arrays(dtype, np.random.default_rng(0))):
        if array is not None:
            shape = show_shape(array.shape) if array.shape else "scalar"
            words += ["--shape", f"{op.signature.tensor_name(n)}={shape}"]
            words += ["--dtype", array.dtype.name]
    for key, value in sample.attrs.items():
        words += ["--attr", f"{key}={value!r}"]
    return words


def command(work: list[str], runner: TargetRunner, seed: int, check: str = "") -> str:
    words = ["tvmops", "check", *work, *(["--only", check] if check else [])]
    words += ["--target", runner.target, "--schedule", runner.schedule]
    words += ["--threads", str(runner.threads), "--seed", str(seed)]
    return shlex.join([*words, *(["--logs", str(runner.logs)] if runner.logs else [])])
