"""Makes a model that quantises at run time comparable between two runtimes.

Floats that differ in their last bit may round to different codes, and later layers amplify that
until a real fault could hide in it.
"""

import onnx
from onnx import helper
from onnx_models import run_onnxruntime

_QUANTISERS = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul")


def cut_at_quantisers(model, feed):
    """The model and its feed, with ONNX Runtime's own floats going into each quantiser.

    What the model computes for each becomes an output, so every node is still compared.
    """
    cut = onnx.ModelProto()
    cut.CopyFrom(model)
    graph, floats = cut.graph, onnx.TensorProto.FLOAT
    quantisers = [node for node in graph.node if node.op_type in _QUANTISERS]
    names = list(dict.fromkeys(node.input[0] for node in quantisers))
    graph.output.extend(helper.make_tensor_value_info(name, floats, None) for name in names)
    values = run_onnxruntime(cut.SerializeToString(), feed)[-len(names) :]
    given = {f"{name} given": value for name, value in zip(names, values, strict=True)}
    graph.input.extend(helper.make_tensor_value_info(k, floats, v.shape) for k, v in given.items())
    for node in quantisers:
        node.input[0] += " given"
    return cut, feed | given
