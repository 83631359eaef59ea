"""What one call of a `to_torch` operator costs, beside PyTorch's own custom operator.

    python benchmarks/pytorch_calls.py

PyTorch's only allocates its result, in the forward and in the backward pass. Ours computes, on 2x2.
"""

import statistics

import torch
from measuring.timing import print_row

import tvmops
from tvmops import ops
from tvmops.core.timing import in_turns


@torch.library.custom_op("benchmark::empty", mutates_args=())
def empty(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(x)


empty.register_autograd(lambda ctx, grad: empty(grad))


def main():
    x, leaf = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    ours = tvmops.to_torch(lambda x: ops.tanh(x) * 2)
    torch.testing.assert_close(ours(leaf), leaf.tanh() * 2)
    cases = {
        "Without a gradient": lambda f: f(x),
        "Recorded for autograd": lambda f: f(leaf),
        "Forward and backward": lambda f: torch.autograd.grad(f(leaf), leaf, x),
    }
    print_row("Call", "Empty custom operator", "`to_torch`", "Difference", heading=True)
    for name, call in cases.items():
        times = in_turns([lambda f=f, call=call: call(f) for f in (empty, ours)], 50, 0.01)
        theirs, own = (statistics.median(each) * 1e6 for each in times)
        print_row(name, f"{theirs:.1f} µs", f"{own:.1f} µs", f"{own - theirs:+.1f} µs")


if __name__ == "__main__":
    main()
