"""Every built-in operator inside PyTorch, with open sizes and in batches, against fixed builds."""

import numpy as np
import pytest
from levels import one_in

import tvmops
from tvmops.graph.registry import built_in

torch = pytest.importorskip("torch")
OPERATORS = [op for _, op in sorted(built_in().items()) if op.name != "batch_norm"]


def results(custom, inputs, attrs):
    """With the gradients of a sum of them."""
    outputs = custom(*inputs, **attrs)
    outputs = outputs if isinstance(outputs, list) else [outputs]
    leaves = [x for x in inputs if x is not None and x.requires_grad]
    if not (floats := [y for y in outputs if y.requires_grad]):
        return outputs, []
    total = sum((y * torch.arange(y.numel()).reshape(y.shape).cos()).sum() for y in floats)
    return outputs, torch.autograd.grad(total, leaves, materialize_grads=True)


@pytest.mark.parametrize("op", one_in(12, OPERATORS))
def test_open_sizes_and_batches_change_no_result(op, rng):
    sample, dtype = op.samples[0], "float64" if "float64" in op.dtypes else "int32"
    pair = [sample.arrays(dtype, rng) for _ in range(2)]
    graph = tvmops.trace(op, *pair[0], **sample.attrs)
    fixed, opened = (
        tvmops.to_torch(op, outputs=len(graph.outputs), dynamic=d) for d in (False, True)
    )

    def tensor(array):
        return (
            None if array is None else torch.tensor(array, requires_grad=array.dtype == "float64")
        )

    inputs = list(map(tensor, pair[0]))
    if not any(x is not None for x in inputs):
        return
    expected = results(fixed, inputs, sample.attrs)
    torch.testing.assert_close(results(opened, inputs, sample.attrs), expected, equal_nan=True)

    stacked = [None if a is None else tensor(np.stack([a, b])) for a, b in zip(*pair)]
    mapped = torch.vmap(opened, tuple(None if x is None else 0 for x in stacked))
    outputs, gradients = results(lambda *x, **attrs: mapped(*x, **attrs), stacked, sample.attrs)
    firsts = [y[0] for y in outputs], [gradient[0] for gradient in gradients]
    torch.testing.assert_close(firsts, expected, equal_nan=True)
