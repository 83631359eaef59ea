"""One operator from no schedule, to a hand-written one, to a tuned space, and then exported.

    python examples/own_schedule.py [folder]

Each step runs on this CPU and on the simulated GPU. The simulator is not timed, so there the
space is checked on random decisions; on a card, tune it with the target "cuda".
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from tvm import te

import tvmops
from tvmops.harness import check_op
from tvmops.tune import tune

TARGETS = ("llvm", "cuda-sim")
SHAPES = (32, 48), (48, 64)


def in_numpy(x, centres):
    return np.exp(-np.abs(x[:, :, None] - centres).sum(1) / x.shape[1])


@tvmops.op(reference=in_numpy, samples=[tvmops.Sample(*SHAPES)])
def laplacian_kernel(x, centres):
    shape, k = (x.shape[0], centres.shape[1]), te.reduce_axis((0, x.shape[1]))
    distance = te.compute(
        shape, lambda i, j: te.sum(te.abs(x[i, k] - centres[k, j]), axis=k), name="distance"
    )
    return te.compute(shape, lambda i, j: te.exp(-distance[i, j] / x.shape[1]), name="similarity")


def schedule_with(width):
    """`width(sch, loop)` gives the factors into which the columns are split."""

    @laplacian_kernel.schedule("llvm")
    def _(sch):
        rows, columns, depth = sch.get_loops("distance")
        tiles, lanes = sch.split(columns, width(sch, columns))
        sch.reorder(rows, tiles, depth, lanes)
        sch.reverse_compute_at("similarity", tiles)
        sch.parallel(rows)
        sch.vectorize(lanes)
        sch.decompose_reduction("distance", depth)

    @laplacian_kernel.schedule("cuda")
    def _(sch):
        rows, columns, _ = sch.get_loops("distance")
        tiles, threads = sch.split(columns, width(sch, columns))
        sch.reverse_compute_at("similarity", threads)
        sch.set_scope("distance", 0, "local")
        sch.bind(rows, "blockIdx.y")
        sch.bind(tiles, "blockIdx.x")
        sch.bind(threads, "threadIdx.x")


def show(step, arrays, logs):
    graph = tvmops.trace(laplacian_kernel, *arrays)
    for target in TARGETS:
        program = tvmops.compile(graph, target, logs=logs)
        np.testing.assert_allclose(program(*arrays), in_numpy(*arrays), rtol=1e-5)
        (kernel,) = program.kernels
        print(f"{step}, {target}: {kernel.template}{', tuned' * kernel.tuned}")
    return graph


def main(folder):
    rng, logs = np.random.default_rng(0), folder / "logs"
    arrays = [rng.standard_normal(shape, "float32") for shape in SHAPES]
    show("no schedule", arrays, logs)

    schedule_with(lambda sch, loop: [None, 16])
    show("by hand", arrays, logs)

    schedule_with(lambda sch, loop: sch.sample_perfect_tile(loop, 2, 32, decision=[4, 16]))
    check_op(laplacian_kernel, TARGETS, checks="forward", schedules="sampled", threads=1)
    # The tuner tries the decisions, and tvmops's own templates against them.
    tune(tvmops.trace(laplacian_kernel, *arrays), trials=16, logs=logs, progress=False)
    graph = show("as a space", arrays, logs)

    for target in TARGETS:
        export = tvmops.export(graph, folder / f"laplacian_{target[:4]}.so", target, logs=logs)
        np.testing.assert_allclose(tvmops.load(export.library)(*arrays), in_numpy(*arrays), 1e-5)
        print(f"exported for {target}: {export.library.name}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if sys.argv[1:] else temporary))
