import numpy as np
import pytest
import tuning_results
from tuning_metaschedule import KERNELS, compiled


def test_a_kernel_that_never_gets_there_is_not_sooner():
    def row(*speeds):
        steps = [{"seconds": 2.0 * 4**n, "trials": n, "speed": s} for n, s in enumerate(speeds)]
        about = {"target": "llvm:x", "threads": 1, "trials": 256, "microseconds": 5}
        return about | {"seconds": 99, "reached": 60, "steps": steps}

    table = tuning_results.metaschedule_table(
        {"a": row(1, 2), "b": row(0.9, 1.1), "c": row(0.5, 0.9)}
    )
    sooner = [line.split(" | ")[4] for line in table.splitlines()[-3:]]
    assert sooner == ["30x", "7.5x", "-"]


@pytest.mark.full
@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_computes_its_reference(name, rng, tmp_path):
    _, shapes, reference = KERNELS[name]
    arrays = [rng.standard_normal(shape, "float32") for shape in shapes]
    expected = reference(*(array.astype("float64") for array in arrays))
    actual = compiled(name, 1, tmp_path)[0](*arrays)
    assert np.abs(actual - expected).max() <= 2e-5 * np.abs(expected).max()
