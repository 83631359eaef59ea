"""Inputs at which gradients are kinked, tied or infinite, and the comparison with PyTorch there."""

import numpy as np
import torch
from comparing import as_tuple

import tvmops
from tvmops.graph.evaluation import evaluate_graph

FILLS = {
    "zeros": [0],
    "constant": [1],
    "ties": [0, 1, -1, 2],
    "bounds": [0, 1, -1, 0.5, -0.5, 3, -3, 6, 20],
    "large": [100, -100, 1000, -1000, 1, 0],
    "masked": [-np.inf, 1, 0, 2],
    "all masked": [-np.inf],
    "infinite": [np.inf, -np.inf, 1, 0, -2],
}
FINITE = [name for name, values in FILLS.items() if np.isfinite(values).all()]


def assert_gradients_match_pytorch(graph, twin, arrays, wrt, fills=FILLS):
    """Wherever neither its result nor its gradient is NaN in PyTorch.

    A finite fill goes into all of `wrt`, and an infinite one into the first alone.
    """
    backward = tvmops.vjp(graph, wrt)
    for fill in fills:
        rng, feed = np.random.default_rng(0), dict(zip(graph.inputs, arrays))
        for name in wrt if fill in FINITE else wrt[:1]:
            feed[name] = np.asarray(rng.choice(np.float64(FILLS[fill]), feed[name].shape))
        tensors = {name: torch.tensor(a, requires_grad=name in wrt) for name, a in feed.items()}
        results = [y for y in as_tuple(twin(*tensors.values())) if y.is_floating_point()]
        seeds = [torch.tensor(rng.uniform(0.5, 1.5, y.shape)).to(y.dtype) for y in results]
        leaves = [tensors[name] for name in wrt]
        loss = sum((y * seed).sum() for y, seed in zip(results, seeds)) + leaves[0].sum() * 0
        expected = torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)
        with np.errstate(all="ignore"):
            found = evaluate_graph(backward, [*feed.values(), *(seed.numpy() for seed in seeds)])
        undefined = [y.isnan().numpy() for y in results]
        for name, ours, theirs in zip(wrt, found, (each.numpy() for each in expected)):
            judged = ~np.isnan(theirs)
            for where in undefined:
                judged &= ~(where if where.shape == theirs.shape else where.any())
            np.testing.assert_allclose(
                ours[judged], theirs[judged], rtol=1e-6, atol=1e-9, err_msg=f"{name}, {fill}"
            )
