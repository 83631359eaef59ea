"""Cuts models out of a model, to look at the values inside it."""

from collections.abc import Collection, Mapping, Sequence

import onnx
from onnx import helper

from tvmops.frontends.onnx.files.reading import Model
from tvmops.frontends.onnx.ordering import names_read
from tvmops.ir.expr import topological
from tvmops.runtime.arrays import Array


class Excerpts:
    """`nodes` are those that the model's outputs need, in the file's order if that is sorted."""

    def __init__(self, model: Model) -> None:
        self._model, graph = model, model.proto.graph
        self._all, self._reads = list(graph.node), list(map(names_read, graph.node))
        self._makers = {name: n for n, node in enumerate(self._all) for name in node.output if name}
        self.outputs = model.outputs
        self.nodes = [self._all[n] for n in self._behind(self.outputs, ())]

    def between(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> Model:
        """The model that computes `outputs`, and takes those of `inputs` that it needs."""
        whole, numbers = self._model.proto, self._behind(outputs, inputs)
        nodes = [self._all[n] for n in numbers]
        made = {name for node in nodes for name in node.output}
        used = dict.fromkeys([*(name for n in numbers for name in self._reads[n]), *outputs])
        fed = {name: inputs[name] for name in used if name in inputs and name not in made}
        kept = used.keys() - fed.keys()
        # Before version 4, a weight had to be listed as an input too.
        proto = onnx.ModelProto(
            ir_version=max(whole.ir_version, 4),
            opset_import=whole.opset_import,
            functions=whole.functions,
        )
        graph = proto.graph
        graph.name = "excerpt"
        graph.node.extend(nodes)
        graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
        graph.input.extend(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in fed.items()
        )
        graph.initializer.extend(t for t in whole.graph.initializer if t.name in kept)
        graph.sparse_initializer.extend(
            t for t in whole.graph.sparse_initializer if t.values.name in kept
        )
        return Model(proto, self._model.path)

    def _behind(self, names: Sequence[str], known: Collection[str]) -> list[int]:
        def before(n: int) -> list[int]:
            return [self._makers[v] for v in self._reads[n] if v in self._makers and v not in known]

        needed = topological([self._makers[name] for name in names if name in self._makers], before)
        return list(topological(sorted(needed), before))
