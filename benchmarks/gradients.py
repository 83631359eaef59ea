"""The derived gradients of a user's own TE, against its forward pass. All are untuned.

python benchmarks/gradients.py
"""

from functools import partial

import cases  # noqa: F401  (it puts the examples on the path)
import numpy as np
from measuring.timing import THREADS, median_times, print_row, require_close, untuned

import tvmops

# isort: split
from custom_operators import product, strided_conv

CASES = (
    (product, (512, 512), (512, 512)),
    (product, (128, 768), (768, 3072)),
    (strided_conv, (8, 64, 56, 56), (128, 64, 3, 3)),
    (strided_conv, (1, 128, 28, 28), (256, 128, 3, 3)),
    (strided_conv, (4, 32, 45, 45), (48, 32, 5, 5)),
)

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    print_row("Operator", "Threads", "Forward", "First input", "Second input", "Both", heading=True)
    for op, *shapes in CASES:
        arrays = [rng.standard_normal(shape, "float32") for shape in shapes]
        graph = tvmops.trace(op, *arrays)
        for threads in THREADS:
            forward = partial(untuned(graph, threads), *arrays)
            output = forward()
            backward = [
                partial(untuned(tvmops.vjp(graph, wrt), threads), *arrays, output)
                for wrt in (0, 1, None)
            ]
            # Both are linear in each input, so <input, gradient> is <output, upstream>.
            for array, gradient in zip(arrays, backward[2]()):
                inner = (array * gradient).sum(dtype="float64")
                require_close(inner, (output * output).sum(dtype="float64"), 1e-5)
            seconds, speeds = median_times([forward, *backward], 1, 15)
            name = f"{op.name} " + ", ".join("x".join(map(str, shape)) for shape in shapes)
            figures = (f"{1 / speed:.2f}x" for speed in speeds[1:])
            print_row(name, threads, f"{seconds[0] * 1e3:.2f} ms", *figures)
