"""Reverse and forward mode for a custom operator, through a second one that runs derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._library.autograd import make_autograd_impl
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

from tvmops.core.errors import BadValue
from tvmops.frontends.pytorch.calls import CustomCall
from tvmops.frontends.pytorch.kernels import Kernels, differentiating, specs_of

Describe = Callable[[Sequence[Any], dict[str, Any]], tuple[list[Any], str]]
"""From an operator's arguments to its tensors and the text of its `CustomCall`."""

_LEVEL = 0
"""Forward mode's only one. Compiled code enters it without telling `forward_ad`."""
_library = torch.library.Library("tvmops", "FRAGMENT")


class Derivatives:
    def __init__(self, kernels: Kernels, name: str) -> None:
        self.kernels = kernels
        self.op = torch.library.custom_op(
            f"{name}_backward",
            lambda tensors, call: kernels.run(tensors, call),
            mutates_args=(),
            schema="(Tensor[] tensors, str call) -> Tensor[]",
        )
        self.op.register_fake(lambda tensors, call: kernels.fake(tensors, call))
        self.op.register_vmap(self._batched)
        self.attach(self.op, lambda args, attrs: (args[0], args[1]))

    def attach(self, custom: Any, describe: Describe) -> None:
        def setup(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
            tensors, ctx.call = describe(inputs, keyword_only_inputs or {})
            ctx.save_for_backward(*tensors)
            ctx.set_materialize_grads(False)  # zeros times an infinite slope would be NaN
            ctx.wanted = [n for n, tensor in enumerate(tensors) if tensor.requires_grad]
            ctx.layout = [len(x) if isinstance(x, list) else torch.is_tensor(x) for x in inputs]
            ctx.snapshot = self.kernels.snapshot()

        def backward(ctx: Any, grads: Any) -> tuple[Any, ...]:
            each = iter(self._pull_back(ctx, grads if isinstance(grads, list) else [grads]))
            return tuple(
                (next(each) if n else None)
                if isinstance(n, bool)
                else [next(each) for _ in range(n)]
                for n in ctx.layout
            )

        custom.register_autograd(backward, setup_context=setup)
        overload = custom._opoverload
        reverse_only = make_autograd_impl(overload, custom)

        # PyTorch's own kernel for a custom operator drops tangents. One for a device precedes it.
        def autograd(keys: Any, *args: Any, **attrs: Any) -> Any:
            if torch._C._is_fwd_grad_enabled() and any(
                _tangent(x) is not None for x in tree_leaves(args)
            ):
                primals = tree_map_only(
                    torch.Tensor, lambda x: forward_ad.unpack_dual(x, level=_LEVEL)[0], args
                )
                tangents = [_tangent(tensor) for tensor in describe(args, attrs)[0]]
                with forward_ad._set_fwd_grad_enabled(False):  # what it saves keeps its tangent
                    result = autograd(keys, *args, **attrs)
                duals = self._push_forward(*describe(primals, attrs), tangents, tree_leaves(result))
                return duals if isinstance(result, list) else duals[0]
            token = differentiating.set(torch.is_grad_enabled() and custom is not self.op)
            try:
                return reverse_only(keys, *args, **attrs)
            finally:
                differentiating.reset(token)

        for key in ("AutogradCPU", "AutogradCUDA"):
            _library.impl(overload, autograd, key, with_keyset=True)

    def _pull_back(self, ctx: Any, grads: Sequence[Any]) -> list[Any]:
        if self.kernels.snapshot() != ctx.snapshot:
            raise BadValue(
                f"{self.kernels.name}: something that it captures has changed since the forward "
                "pass; make that an argument or an attribute of the function"
            )
        tensors, found = list(ctx.saved_tensors), {}
        seeded = [n for n, g in enumerate(grads) if g is not None and g.is_floating_point()]
        asked = specs_of(tensors), ctx.call, ctx.snapshot, tuple(seeded), tuple(ctx.wanted)
        if wanted := self.kernels.reached(*asked):
            call = CustomCall.parse(ctx.call).derivative(wanted, seeded)
            results = self.op([*tensors, *(grads[n] for n in seeded)], call.text())
            found = dict(zip(wanted, results))
        return [found.get(n) for n in range(len(tensors))]

    def _push_forward(
        self, tensors: list[Any], text: str, tangents: list[Any], results: list[Any]
    ) -> list[Any]:
        """The gradient is linear in its seeds, and its own gradient by them is the tangent."""
        moving = [n for n, tangent in enumerate(tangents) if tangent is not None]
        floats = [n for n, result in enumerate(results) if result.is_floating_point()]
        if not floats:
            return results
        seeds = [torch.zeros_like(results[n]) for n in floats]
        by_seeds = [len(tensors) + n for n in range(len(seeds))], list(range(len(moving)))
        call = CustomCall.parse(text).derivative(moving, floats).derivative(*by_seeds)
        given = (tangents[n].to(tensors[n].dtype) for n in moving)
        found = dict(zip(floats, self.op([*tensors, *seeds, *given], call.text())))
        return [
            forward_ad.make_dual(y, found[n], level=_LEVEL) if n in found else y
            for n, y in enumerate(results)
        ]

    def _batched(self, info: Any, dims: Any, tensors: list[Any], call: str) -> tuple[Any, Any]:
        """One at a time, as PyTorch does by itself for an operator without lists."""
        rows = [
            self.op([x if d is None else x.select(d, n) for x, d in zip(tensors, dims[0])], call)
            for n in range(info.batch_size)
        ]
        return [torch.stack(column) for column in zip(*rows)], [0] * len(rows[0])


def _tangent(value: Any) -> Any:
    return forward_ad.unpack_dual(value, level=_LEVEL).tangent if torch.is_tensor(value) else None
