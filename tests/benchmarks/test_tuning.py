import numpy as np
import pytest
import tuning_results
from tuning_metaschedule import KERNELS, compiled


def test_the_docs_show_the_published_results():
    page = tuning_results.PAGE.read_text("utf-8")
    assert tuning_results.with_tables(page) == page
    assert all(f"<!-- generated: {name} -->" in page for name in ("metaschedule", "search"))


def test_a_kernel_that_never_gets_there_misses_the_goal():
    def row(*speeds):
        steps = [{"seconds": 2.0 * 4**n, "trials": n, "speed": s} for n, s in enumerate(speeds)]
        about = {"target": "llvm:x", "threads": 1, "trials": 256, "microseconds": 5}
        return about | {"seconds": 99, "reached": 60, "steps": steps}

    table = tuning_results.metaschedule_table(
        {"a": row(1, 2), "b": row(0.9, 1.1), "c": row(0.5, 0.9)}
    )
    sooner = [line.split(" | ")[4] for line in table.splitlines()[2:5]]
    assert sooner == ["30x", "7.5x", "-"]
    assert "on 1 of 3 kernels" in table


@pytest.mark.full
@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_computes_its_reference(name, rng, tmp_path):
    _, shapes, reference = KERNELS[name]
    arrays = [rng.standard_normal(shape, "float32") for shape in shapes]
    expected = reference(*(array.astype("float64") for array in arrays))
    actual = compiled(name, 1, tmp_path)[0](*arrays)
    assert np.abs(actual - expected).max() <= 2e-5 * np.abs(expected).max()
