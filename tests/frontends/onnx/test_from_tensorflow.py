"""Models that tf2onnx wrote. The script beside them says how."""

from pathlib import Path

import numpy as np
import pytest
from comparing import as_tuple, assert_close, normal
from onnx_models import run_onnxruntime

import tvmops

FOLDER = Path(__file__).parents[2] / "fixtures" / "tf2onnx"
INPUTS = {
    "convolutional": lambda rng: normal(rng, 2, 12, 12, 3),
    "attention": lambda rng: normal(rng, 2, 5, 8),
    "recurrent": lambda rng: rng.integers(0, 9, (2, 6), "int32"),
    "looping": lambda rng: normal(rng, 4, 3),
}


@pytest.mark.parametrize("name", INPUTS)
def test_a_converted_model_matches_onnxruntime(name, rng):
    file, x = FOLDER / f"{name}.onnx", INPUTS[name](rng)
    program = tvmops.compile(tvmops.from_onnx(file, shapes={"x": x.shape}))
    # The second input takes the other branch, and more rounds of the loop.
    for each in x, (-8 * x if x.dtype == np.float32 else 8 - x):
        expected = run_onnxruntime(file, {"x": each})
        for ours, theirs in zip(as_tuple(program(each)), expected, strict=True):
            assert ours.dtype == theirs.dtype
            assert_close(ours, theirs)
