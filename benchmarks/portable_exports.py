"""What `--target portable` costs, against a library for the one level that it picks here.

python examples/fetch_models.py && python benchmarks/portable_exports.py [MODELS_FOLDER]
"""

import functools
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

from measuring.timing import median_times, print_row, require_close

import tvmops
from tvmops.graph.samples import random_inputs

SHAPES = {"minilm": {"batch_size": 1, "sequence_length": 128}, "resnet18": {}}


def load_seconds(library):
    start = time.perf_counter()
    tvmops.load(library, threads=1)
    return time.perf_counter() - start


def compare(name, graph, folder):
    export = functools.partial(tvmops.export, graph, threads=1, check=False)
    portable = export(folder / f"lib{name}_portable.so", "portable")
    single = export(folder / f"lib{name}.so", tvmops.load(portable).target)
    both, feed = (single, portable), random_inputs(graph.inputs, 0)
    loads = [statistics.median(load_seconds(each) for _ in range(5)) for each in both]
    runs = [functools.partial(tvmops.load(each, threads=1), **feed) for each in both]
    require_close(runs[1](), runs[0](), 1e-5)
    print_row(
        name,
        " / ".join(f"{each.library.stat().st_size / 1e6:.1f}" for each in both),
        " / ".join(f"{seconds * 1e3:.0f}" for seconds in loads),
        f"{median_times(runs, 1, 21)[1][1]:.2f}x",
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    models = Path(sys.argv[1] if len(sys.argv) > 1 else "models")
    sizes, loading = "MB, one level / portable", "ms to load, one level / portable"
    print_row("Model", sizes, loading, "Portable's speed", heading=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, dims in SHAPES.items():
            compare(name, tvmops.from_onnx(models / f"{name}.onnx", dims=dims), Path(folder))
