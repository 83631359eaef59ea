"""Each kind of operator, at any size, as every product spells it.

Weights are constants to tvmops and initializers to ONNX Runtime and OpenVINO, so all three may pack
them ahead. The operands of `matmul` and of every gradient are inputs to all.
"""

from functools import partial

import numpy as np
from measuring.peers import onnx_peers, openblas, pytorch_peers
from measuring.timing import untuned
from onnx import TensorProto, helper, numpy_helper

import tvmops
from cases.workloads import Case, Work, graph_bytes, graph_flops
from tvmops import ops
from tvmops.core.spec import show_shape

_OPSET, _ATTENTION_OPSET = 20, 23


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, "float32") for shape in shapes]


def _node(op_type, *inputs, output="y", **attributes):
    """Inputs are called x0, x1 and so on, weights w0, w1 and so on, and the result y."""
    return helper.make_node(op_type, inputs, [output], **attributes)


def _onnx(nodes, inputs, weights=(), variant="", opset=_OPSET):
    feed = {f"x{n}": array for n, array in enumerate(inputs)}
    graph = helper.make_graph(
        nodes,
        "case",
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, a.shape) for n, a in feed.items()],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(array), f"w{n}") for n, array in enumerate(weights)],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    return onnx_peers(model.SerializeToString(), feed, variant)


def _eager(spell, *arrays, images=False):
    """`spell(torch)` is the function to call."""
    return pytorch_peers(lambda torch, place, _: partial(spell(torch), *map(place, arrays)), images)


def _functional(name, *arrays, images=False, **attrs):
    def spell(torch):
        return partial(getattr(torch.nn.functional, name), **attrs)

    return _eager(spell, *arrays, images=images)


def _forward(op, inputs, weights, peers, **attrs):
    graph = tvmops.trace(lambda *values: op(*values, *weights, **attrs), *inputs)
    cost = graph_flops(graph), graph_bytes(graph)
    return Work(graph, lambda program: partial(program, *inputs), peers, *cost)


def _product_gradient(op, inputs, upstream, wrt, peers, **attrs):
    """It has the forward's arithmetic, and reads and writes the same three arrays."""
    graph = tvmops.trace(lambda *values: op(*values, **attrs), *inputs)
    cost = graph_flops(graph), graph_bytes(graph)
    backward = tvmops.vjp(graph, wrt)
    return Work(backward, lambda program: partial(program, *inputs, upstream), peers, *cost)


def _saved_gradient(op, inputs, upstream, peers):
    """Each product's backward pass reads what its own forward pass saved."""
    forward, backward = tvmops.split_vjp(tvmops.trace(lambda *values: op(*values), *inputs))

    def start(program):
        results = untuned(forward, program.threads)(*inputs)
        saved = results[1:] if isinstance(results, tuple) else ()
        return partial(program, *inputs, *saved, upstream)

    return Work(backward, start, peers, 0, 3 * upstream.nbytes)


def matmul(m, k, n, batch=None):
    def build():
        outer = (batch,) if batch else ()
        arrays = normal((*outer, m, k), (*outer, k, n))
        peers = _eager(lambda torch: torch.matmul, *arrays)
        peers += [*_onnx([_node("MatMul", "x0", "x1")], arrays), openblas(np.matmul, *arrays)]
        return _forward(ops.matmul, arrays, [], peers)

    return Case(f"matmul {m}x{k}x{n}" + (f", batch {batch}" if batch else ""), build)


def _numpy_linear(x, weight, bias):
    result = x @ weight.T
    result += bias
    return result


def linear(m, k, n):
    def build():
        x, *weights = normal((m, k), (n, k), n)
        peers = _functional("linear", x, *weights)
        peers += _onnx([_node("Gemm", "x0", "w0", "w1", transB=1)], [x], weights)
        return _forward(ops.linear, [x], weights, [*peers, openblas(_numpy_linear, x, *weights)])

    return Case(f"linear {m}x{k}x{n}", build)


def linear_gradient(wrt, m, k, n):
    def build():
        x, weight, upstream = normal((m, k), (n, k), (m, n))
        transposed = wrt == "weight"
        other = x if transposed else weight

        def product(upstream, other):
            return (upstream.T if transposed else upstream) @ other

        peers = [*_eager(lambda _: product, upstream, other), openblas(product, upstream, other)]
        peers += _onnx([_node("Gemm", "x0", "x1", transA=int(transposed))], [upstream, other])
        return _product_gradient(ops.linear, [x, weight], upstream, int(transposed), peers)

    return Case(f"linear {wrt} gradient {m}x{k}x{n}", build)


def _window_name(shape, filters, size, stride):
    return f"{size}x{size}/{stride} {show_shape(shape)}" + (f" to {filters}" if filters else "")


def conv(shape, filters, size, stride=1, groups=1):
    def build():
        x, *weights = normal(shape, (filters, shape[1] // groups, size, size), filters)
        attrs = {"stride": stride, "padding": size // 2, "groups": groups}
        window = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": groups}
        peers = _functional("conv2d", x, *weights, images=True, **attrs)
        peers += _onnx([_node("Conv", "x0", "w0", "w1", **window)], [x], weights)
        return _forward(ops.conv2d, [x], weights, peers, **attrs)

    if groups == shape[1] == filters:
        return Case(f"depthwise conv {_window_name(shape, None, size, stride)}", build)
    name = f"conv {_window_name(shape, filters, size, stride)}"
    return Case(f"grouped {name}, {groups} groups" if groups > 1 else name, build)


def transposed_conv(shape, filters, size, stride):
    def build():
        x, *weights = normal(shape, (shape[1], filters, size, size), filters)
        attrs = {"stride": stride, "padding": (size - 1) // 2}
        window = {"strides": [stride] * 2, "pads": [attrs["padding"]] * 4}
        peers = _functional("conv_transpose2d", x, *weights, images=True, **attrs)
        peers += _onnx([_node("ConvTranspose", "x0", "w0", "w1", **window)], [x], weights)
        return _forward(ops.conv_transpose2d, [x], weights, peers, **attrs)

    return Case(f"transposed conv {_window_name(shape, filters, size, stride)}", build)


def conv_gradient(wrt, shape, filters, size, stride=1):
    def build():
        pad, position = size // 2, ("data", "weight").index(wrt)
        steps, rests = zip(*(divmod(side + 2 * pad - size, stride) for side in shape[2:]))
        outputs = (shape[0], filters, *(count + 1 for count in steps))
        x, weight, upstream = normal(shape, (filters, shape[1], size, size), outputs)
        mask = [position == 0, position == 1, False]
        settings = None, [stride] * 2, [pad] * 2, [1, 1], False, [0, 0], 1, mask

        def spell(torch):
            backward = torch.ops.aten.convolution_backward.default
            return lambda *tensors: backward(*tensors, *settings)[position]

        peers = _eager(spell, upstream, x, weight, images=True)
        if wrt == "data":
            window = {"strides": [stride] * 2, "pads": [pad] * 4, "output_padding": rests}
            peers += _onnx([_node("ConvTranspose", "x0", "x1", **window)], [upstream, weight])
        attrs = {"stride": stride, "padding": pad}
        return _product_gradient(ops.conv2d, [x, weight], upstream, position, peers, **attrs)

    return Case(f"conv {wrt} gradient {_window_name(shape, filters, size, stride)}", build)


def attention(batch, heads, length, features, causal=False):
    shape = batch, heads, length, features

    def build():
        arrays = normal(shape, shape, shape)
        peers = _functional("scaled_dot_product_attention", *arrays, is_causal=causal)
        nodes = [
            _node("Transpose", "x1", output="keys", perm=[0, 1, 3, 2]),
            _node("MatMul", "x0", "keys", output="products"),
            _node("Mul", "products", "w0", output="scores"),
            *([_node("Add", "scores", "w1", output="masked")] if causal else []),
            _node("Softmax", "masked" if causal else "scores", output="shares"),
            _node("MatMul", "shares", "x2"),
        ]
        mask = np.triu(np.full((length, length), np.finfo("float32").min), 1)
        peers += _onnx(nodes, arrays, [np.float32(features**-0.5), *[mask] * causal])
        fused = _node("Attention", "x0", "x1", "x2", is_causal=int(causal))
        peers += _onnx([fused], arrays, variant="Attention node", opset=_ATTENTION_OPSET)
        return _forward(ops.scaled_dot_product_attention, arrays, [], peers, is_causal=causal)

    return Case(f"{'causal ' * causal}attention {show_shape(shape)}", build)


def softmax(*shape):
    def build():
        arrays = normal(shape)
        peers = _functional("softmax", *arrays, dim=-1) + _onnx([_node("Softmax", "x0")], arrays)
        return _forward(ops.softmax, arrays, [], peers)

    return Case(f"softmax {show_shape(shape)}", build)


def softmax_gradient(*shape):
    def prepare(x, upstream, torch, place, _):
        saved = torch.softmax(place(x), -1)
        return partial(torch._softmax_backward_data, place(upstream), saved, -1, torch.float32)

    def build():
        x, upstream = normal(shape, shape)
        peers = pytorch_peers(partial(prepare, x, upstream))
        return _saved_gradient(ops.softmax, [x], upstream, peers)

    return Case(f"softmax gradient {show_shape(shape)}", build)


def layer_norm(rows, width):
    def spell(torch):
        return lambda x, weight, bias: torch.nn.functional.layer_norm(x, (width,), weight, bias)

    def build():
        x, *weights = normal((rows, width), width, width)
        peers = _eager(spell, x, *weights)
        peers += _onnx([_node("LayerNormalization", "x0", "w0", "w1")], [x], weights)
        return _forward(ops.layer_norm, [x], weights, peers)

    return Case(f"layer norm {rows}x{width}", build)


def layer_norm_gradient(rows, width):
    def prepare(arrays, torch, place, _):
        x, weight, bias, upstream = map(place, arrays)
        _, *saved = torch.native_layer_norm(x, (width,), weight, bias, 1e-5)
        backward = torch.ops.aten.native_layer_norm_backward.default
        return partial(backward, upstream, x, (width,), *saved, weight, bias, [True] * 3)

    def build():
        *inputs, upstream = arrays = normal((rows, width), width, width, (rows, width))
        peers = pytorch_peers(partial(prepare, arrays))
        return _saved_gradient(ops.layer_norm, inputs, upstream, peers)

    return Case(f"layer norm gradient {rows}x{width}", build)


def gelu(*shape):
    def build():
        arrays = normal(shape)
        peers = _functional("gelu", *arrays) + _onnx([_node("Gelu", "x0")], arrays)
        return _forward(ops.gelu, arrays, [], peers)

    return Case(f"GELU {show_shape(shape)}", build)


def pool(kind, shape, size, stride):
    def build():
        arrays, pad = normal(shape), (size - 1) // 2
        attrs = {"kernel_size": size, "stride": stride, "padding": pad}
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        name, node = {
            "max": ("max_pool2d", _node("MaxPool", "x0", **window)),
            "average": ("avg_pool2d", _node("AveragePool", "x0", count_include_pad=1, **window)),
        }[kind]
        peers = _functional(name, *arrays, images=True, **attrs) + _onnx([node], arrays)
        return _forward(getattr(ops, name), arrays, [], peers, **attrs)

    return Case(f"{kind} pool {_window_name(shape, None, size, stride)}", build)


def global_pool(*shape):
    def build():
        arrays = normal(shape)
        peers = _functional("adaptive_avg_pool2d", *arrays, images=True, output_size=1)
        peers += _onnx([_node("GlobalAveragePool", "x0")], arrays)
        return _forward(ops.global_avg_pool, arrays, [], peers)

    return Case(f"global average pool {show_shape(shape)}", build)


def reduction(along, kind, rows, columns):
    def build():
        arrays, axis = normal((rows, columns)), ("column", "row").index(along)
        name = "amax" if kind == "max" else kind
        peers = _eager(lambda torch: partial(getattr(torch, name), dim=axis), *arrays)
        peers += _onnx([_node(f"Reduce{kind.title()}", "x0", "w0", keepdims=0)], arrays, [[axis]])
        return _forward(getattr(ops, kind), arrays, [], peers, axis=axis)

    return Case(f"{along} {kind} {rows}x{columns}", build)


def transpose(shape, axes):
    def build():
        arrays = normal(shape)
        peers = _eager(lambda _: lambda x: x.permute(axes).contiguous(), *arrays)
        peers += _onnx([_node("Transpose", "x0", perm=axes)], arrays)
        return _forward(ops.transpose, arrays, [], peers, axes=axes)

    return Case(f"transpose {show_shape(shape)} to {show_shape([shape[n] for n in axes])}", build)
