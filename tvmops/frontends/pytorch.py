"""`to_torch`: an operator or a traceable function as a PyTorch custom operator."""

import ast
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

from tvmops.autodiff.vjp import vjp
from tvmops.compiler.pipeline import compile
from tvmops.core import dtypes
from tvmops.core.errors import Unavailable, Unsupported
from tvmops.core.spec import Spec
from tvmops.graph.graph import Graph
from tvmops.graph.op import Op
from tvmops.graph.signature import Signature
from tvmops.graph.tracing import trace
from tvmops.runtime.cuda.arrays import target_for
from tvmops.runtime.program import Program

_SCHEMA_TYPES = ("float", "int", "bool", "str")
_numbers = itertools.count()


def to_torch(function: Callable[..., Any], *, outputs: int | None = None) -> Any:
    """A `torch.library` custom operator, with autograd to any order, that runs `function`.

    Tensors are positional and attributes keyword-only, as for an operator. Contiguous tensors are
    not copied. It works under `torch.compile`, which then specialises on its shapes.

    Args:
        outputs: how many tensors it returns. PyTorch must know that beforehand. By default it is
            what the return annotation says: a list for a tuple, and otherwise one tensor.
    """
    try:
        import torch
    except ImportError:
        raise Unavailable("to_torch needs PyTorch: pip install torch") from None
    return _Bridge(torch, function, outputs).forward


class _Bridge:
    """A call is described by a literal: which tensors are present, the attributes, and the `wrt`
    of each derivative taken. So PyTorch's caches hold nothing that lives in one process only."""

    def __init__(self, torch: Any, function: Callable[..., Any], outputs: int | None) -> None:
        self.torch, self.function = torch, function
        name = function.name if isinstance(function, Op) else getattr(function, "__name__", "op")
        self.signature = (
            function.signature if isinstance(function, Op) else Signature(function, name)
        )
        returns = str(self.signature.python.return_annotation).lower()
        self.single = (
            outputs == 1 if outputs else not returns.startswith(("tuple", "list", "<class 'tuple"))
        )
        self.graph = functools.cache(self._graph)
        self.program = functools.cache(self._program)
        stem = f"tvmops::{re.sub(r'[^A-Za-z0-9]', '_', name)}_{next(_numbers)}".replace("::_", "::")

        self.backward = torch.library.custom_op(
            f"{stem}_backward",
            lambda tensors, call: self.run(tensors, call),
            mutates_args=(),
            schema="(Tensor[] tensors, str call) -> Tensor[]",
        )
        self.backward.register_fake(lambda tensors, call: self.fake(tensors, call))
        self.backward.register_autograd(
            lambda ctx, grads: (self.gradients(ctx, grads), None),
            setup_context=lambda ctx, inputs, output: self.save(ctx, *inputs),
        )
        self.forward = self.define_forward(stem)

    def define_forward(self, name: str) -> Any:
        signature = self.signature
        self.encoded = [key for key, p in signature.attributes.items() if _schema_type(p) is None]
        parts = [
            f"Tensor {t}" if t in signature.required else f"Tensor? {t}=None"
            for t in signature.tensors
        ]
        parts += [f"Tensor[] {signature.many}"] if signature.many else []
        parts += ["*"] if signature.attributes else []
        for key, parameter in signature.attributes.items():
            kind, default = _schema_type(parameter), parameter.default
            if kind is None:
                parts.append(f"str? {key}=None")
            else:
                parts.append(
                    f"{kind} {key}" + ("" if default is parameter.empty else f"={default!r}")
                )
        schema = f"({', '.join(parts)}) -> {'Tensor' if self.single else 'Tensor[]'}"

        def through(method: Callable[..., list[Any]]) -> Callable[..., Any]:
            def implementation(*args: Any, **attrs: Any) -> Any:
                results = method(*self.describe(args, attrs))
                if self.single and len(results) != 1:
                    raise Unsupported(
                        f"{signature.name} returns {len(results)} tensors; "
                        f"pass outputs={len(results)} to to_torch"
                    )
                return results[0] if self.single else results

            return implementation

        def setup(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
            self.save(ctx, *self.describe(inputs, keyword_only_inputs or {}))
            ctx.layout = [len(x) if isinstance(x, list) else x is not None for x in inputs]

        def backward(ctx: Any, grads: Any) -> tuple[Any, ...]:
            each = iter(self.gradients(ctx, [grads] if self.single else grads))
            return tuple(
                (next(each) if n else None)
                if isinstance(n, bool)
                else list(itertools.islice(each, n))
                for n in ctx.layout
            )

        custom = self.torch.library.custom_op(
            name, through(self.run), mutates_args=(), schema=schema
        )
        custom.register_fake(through(self.fake))
        custom.register_autograd(backward, setup_context=setup)
        if self.encoded or signature.many:
            custom.__class__ = _adapted(
                type(custom),
                tuple(self.encoded),
                len(signature.tensors) if signature.many else None,
            )
        return custom

    def describe(self, args: Sequence[Any], attrs: dict[str, Any]) -> tuple[list[Any], str]:
        flat = [t for arg in args for t in (arg if isinstance(arg, list) else [arg])]
        given = {k: v for k, v in attrs.items() if k not in self.encoded}
        given |= {k: _parsed(attrs[k]) for k in self.encoded if attrs.get(k) is not None}
        return [t for t in flat if t is not None], repr(([t is not None for t in flat], given, []))

    def _graph(self, specs: tuple[Spec, ...], call: str) -> Graph:
        present, attrs, derivatives = _parsed(call)
        each = iter(specs)
        graph = trace(self.function, *(next(each) if given else None for given in present), **attrs)
        if graph.updates:
            raise Unsupported(
                f"{self.signature.name} updates {', '.join(graph.updates)} in place, "
                "which a custom operator with autograd may not"
            )
        return functools.reduce(vjp, derivatives, graph)

    def _program(self, specs: tuple[Spec, ...], call: str, target: str) -> Program:
        return compile(self.graph(specs, call), target)

    def run(self, tensors: Sequence[Any], call: str) -> list[Any]:
        program = self.program(_specs(tensors), call, target_for(tensors))
        result = program(*(tensor.detach() for tensor in tensors))
        return list(result) if isinstance(result, tuple) else [result]

    def fake(self, tensors: Sequence[Any], call: str) -> list[Any]:
        outputs = self.graph(_specs(tensors), call).outputs.values()
        return [tensors[0].new_empty(s.shape, dtype=getattr(self.torch, s.dtype)) for s in outputs]

    def save(self, ctx: Any, tensors: Sequence[Any], call: str) -> None:
        ctx.save_for_backward(*tensors)
        ctx.call, ctx.wanted = call, [n for n, tensor in enumerate(tensors) if tensor.requires_grad]

    def gradients(self, ctx: Any, grads: Sequence[Any]) -> list[Any]:
        tensors = list(ctx.saved_tensors)
        outputs = self.graph(_specs(tensors), ctx.call).outputs.values()
        seeds = [
            tensors[0].new_zeros(s.shape, dtype=getattr(self.torch, s.dtype))
            if grad is None
            else grad
            for grad, s in zip(grads, outputs)
            if s.dtype in dtypes.FLOATS
        ]
        present, attrs, derivatives = _parsed(ctx.call)
        call = repr((present, attrs, [*derivatives, ctx.wanted]))
        found = dict(zip(ctx.wanted, self.backward([*tensors, *seeds], call)))
        return [found.get(n) for n in range(len(tensors))]


def _specs(tensors: Sequence[Any]) -> tuple[Spec, ...]:
    return tuple(Spec(map(int, tensor.shape), tensor.dtype) for tensor in tensors)


class _NamedFloats(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(float(node.id)) if node.id in ("inf", "nan") else node


def _parsed(text: str) -> Any:
    """The inverse of `repr` for literals, and for infinities and NaN, which are none."""
    return ast.literal_eval(_NamedFloats().visit(ast.parse(text, mode="eval")))


def _schema_type(parameter: inspect.Parameter) -> str | None:
    """PyTorch's name for an attribute's type, if it has one. Others travel as text."""
    kind = (
        type(parameter.default) if parameter.annotation is parameter.empty else parameter.annotation
    )
    name = getattr(kind, "__name__", kind)
    return name if name in _SCHEMA_TYPES and "inf" not in repr(parameter.default) else None


def _adapted(base: type, encoded: tuple[str, ...], fixed: int | None) -> type:
    """The operator's class, taking calls as tvmops does where a schema cannot say them."""

    def call(self: Any, *args: Any, **attrs: Any) -> Any:
        if fixed is not None and not isinstance(args[-1], list | tuple):
            args = (*args[:fixed], list(args[fixed:]))
        for key in encoded:
            if key in attrs:
                attrs[key] = repr(
                    tuple(attrs[key]) if isinstance(attrs[key], list | tuple) else attrs[key]
                )
        return self._opoverload(*args, **attrs)

    return type(base.__name__, (base,), {"__call__": call})
