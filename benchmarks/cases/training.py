"""Training steps: the forward pass, the backward pass, and SGD with momentum.

Each loss is written once, against `F`, which is `tvmops.ops` or `torch.nn.functional`.
"""

import math
from functools import partial

import numpy as np
from measuring.peers import pytorch_peers

import tvmops
from cases.workloads import TOLERANCE, Case, Work, product_flops
from tvmops import ops

# So slow that the one batch is never learnt: vanishing gradients would be subnormal, and slow.
RATE, MOMENTUM = 1e-6, 0.9
HEADS = 4
_KINKED_TOLERANCE = 5e-2
"""Among a million ReLUs and pooling windows, rounding decides a few either way. In PyTorch alone,
noise of 1e-5 on the images moves the CNN's gradients by up to 2e-2 of the largest."""


def mlp_loss(F, p, x, labels):
    for n in range(2):
        x = F.relu(F.linear(x, p[f"weight{n}"], p[f"bias{n}"]))
    return F.cross_entropy(F.linear(x, p["weight2"], p["bias2"]), labels)


def cnn_loss(F, p, x, labels, *statistics):
    for n in range(2):
        x = F.conv2d(x, p[f"filters{n}"], padding=1)
        running = statistics[2 * n : 2 * n + 2]
        x = F.batch_norm(x, *running, p[f"gain{n}"], p[f"shift{n}"], training=True)
        x = F.max_pool2d(F.relu(x), kernel_size=2)
    return F.cross_entropy(F.linear(x.reshape(len(x), -1), p["weight"], p["bias"]), labels)


def transformer_loss(F, p, x, target):
    batch, length, width = x.shape

    def norm(x, n):
        return F.layer_norm(x, normalized_shape=(width,), weight=p[f"gain{n}"], bias=p[f"shift{n}"])

    def dense(x, n):
        return F.linear(x, p[f"weight{n}"], p[f"bias{n}"])

    def swap_heads(x):
        return ops.swapaxes(x, axis1=1, axis2=2) if F is ops else x.transpose(1, 2)

    packed = dense(norm(x, 0), 0).reshape(batch, length, 3, HEADS, width // HEADS)
    parts = [packed[:, :, n] for n in range(3)] if F is ops else packed.unbind(2)
    mixed = F.scaled_dot_product_attention(*map(swap_heads, parts), is_causal=True)
    x = x + dense(swap_heads(mixed).reshape(batch, length, width), 1)
    return F.mse_loss(x + dense(F.gelu(dense(norm(x, 1), 2)), 3), target)


def _dense(n, inputs, outputs):
    return {f"weight{n}": (outputs, inputs), f"bias{n}": (outputs,)}


def _norm(n, width):
    return {f"gain{n}": (width,), f"shift{n}": (width,)}


def _mlp(rng):
    shapes = _dense(0, 784, 512) | _dense(1, 512, 512) | _dense(2, 512, 10)
    return (
        mlp_loss,
        shapes,
        [rng.standard_normal((128, 784), "float32"), rng.integers(10, size=128)],
    )


def _cnn(rng):
    shapes = {"filters0": (32, 3, 3, 3), "filters1": (64, 32, 3, 3)}
    shapes |= _norm(0, 32) | _norm(1, 64) | _dense("", 64 * 8 * 8, 10)
    data = [rng.standard_normal((32, 3, 32, 32), "float32"), rng.integers(10, size=32)]
    return cnn_loss, shapes, data + [np.full(n, v, "float32") for n in (32, 64) for v in (0, 1)]


def _transformer(rng):
    shapes = _norm(0, 256) | _dense(0, 256, 768) | _dense(1, 256, 256)
    shapes |= _norm(1, 256) | _dense(2, 256, 1024) | _dense(3, 1024, 256)
    return transformer_loss, shapes, list(rng.standard_normal((2, 4, 128, 256), "float32"))


def _initial(name, shape, rng):
    deviation = math.prod(shape[1:]) ** -0.5 if shape[1:] else 0.1
    return rng.normal(name.startswith("gain"), deviation, shape).astype("float32")


def _work(define, gradient_tolerance=TOLERANCE):
    """A step gives the loss, the weights and the velocities, which at first are the gradients."""
    rng = np.random.default_rng(0)
    loss, shapes, data = define(rng)
    weights = [_initial(name, shape, rng) for name, shape in shapes.items()]
    count = len(weights)

    def of_lists(F, weights, data):
        return loss(F, dict(zip(shapes, weights)), *data)

    def step(*arrays):
        weights, velocities, data = arrays[:count], arrays[count : 2 * count], arrays[2 * count :]
        value, grads = tvmops.value_and_grad(partial(of_lists, ops), 0)(weights, data)
        velocities = [MOMENTUM * v + g for v, g in zip(velocities, grads)]
        return value, *(w - RATE * v for w, v in zip(weights, velocities)), *velocities

    def start(program):
        state, own = [*weights, *map(np.zeros_like, weights)], [array.copy() for array in data]

        def call():
            results = program(*state, *own)
            state[:] = results[1:]
            return results

        return call

    def prepare(torch, place, wrap):
        tensors, own = [place(w).requires_grad_() for w in weights], list(map(place, data))
        optimizer = torch.optim.SGD(tensors, RATE, MOMENTUM, fused=True)
        forward = wrap(lambda: of_lists(torch.nn.functional, tensors, own))

        def call():
            optimizer.zero_grad()
            value = forward()
            value.backward()
            optimizer.step()
            return value, *tensors, *(optimizer.state[t]["momentum_buffer"] for t in tensors)

        return call

    forward = tvmops.trace(lambda *a: of_lists(ops, a[:count], a[count:]), *weights, *data)
    # A product has two gradients, but none is needed for the data.
    flops = sum(product_flops(n) * (3 if n.operands[0].node else 2) for n in forward.nodes)
    return Work(
        tvmops.trace(step, *weights, *weights, *data),
        start,
        pytorch_peers(prepare, images=data[0].ndim == 4, compiled=True),
        flops,
        sum(array.nbytes for array in [*weights * 4, *data]),
        [TOLERANCE] * (1 + count) + [gradient_tolerance] * count,
    )


STEPS = (
    Case("MLP 784-512-512-10, batch 128", partial(_work, _mlp)),
    Case("CNN with batch norm, 32x3x32x32", partial(_work, _cnn, _KINKED_TOLERANCE)),
    Case("Transformer block, 4x128x256", partial(_work, _transformer)),
)
