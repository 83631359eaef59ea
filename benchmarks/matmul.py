"""float32 matrix products against NumPy's OpenBLAS.

    python benchmarks/matmul.py

`dense_swish` is a user's own TE. It also adds a bias and applies an activation, while OpenBLAS is
timed on the bare product.
"""

from functools import partial

import numpy as np
from racing import THREADS, print_row, race, require_close, tuned, untuned
from threadpoolctl import threadpool_limits
from workloads import dense_swish, matmuls

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    print_row("Product", "Threads", "OpenBLAS GFLOP/s", "Untuned", "Tuned", heading=True)
    for name, graph in matmuls():
        arrays = [rng.standard_normal(spec.shape, "float32") for spec in graph.inputs.values()]
        a, b, *_ = arrays
        reference = np.matmul if len(arrays) == 2 else dense_swish.reference
        expected = reference(*(array.astype("float64") for array in arrays))
        for threads in THREADS:
            ours = [partial(build(graph, threads), *arrays) for build in (untuned, tuned)]
            for run in ours:
                require_close(run(), expected, 1e-5)
            with threadpool_limits(threads):
                seconds, speeds = race([partial(np.matmul, a, b), *ours], threads, 15)
            rate = 2e-9 * a.size * b.shape[1] / seconds[0]
            print_row(name, threads, f"{rate:.0f}", *(f"{speed:.2f}x" for speed in speeds[1:]))
