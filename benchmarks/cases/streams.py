"""Models with open sizes, and streams of requests for them, no two of one size."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from fetch_models import fetch

from tvmops import Dim


@dataclass(frozen=True)
class Service:
    """`request(rng, **sizes)` makes a feed. Streams keep within the bounds of the `dims`."""

    name: str
    file: str
    dims: tuple[Dim, ...]
    request: Callable[..., dict]
    reopened: tuple = ()
    """The shape of the first input, where the file fixes it."""
    decides_sizes: bool = False
    """Its data decides a size, so it has no static build, and OpenVINO is no peer."""

    def model(self, folder):
        (path,) = fetch(folder, [self.file])
        if not self.reopened:
            return path
        if not (opened := path.with_name(f"{self.file}_open.onnx")).exists():
            model = onnx.load(path)
            for value, shape in zip(
                (model.graph.input[0], model.graph.output[0]), (self.reopened, self.reopened[:1])
            ):
                for axis, size in zip(value.type.tensor_type.shape.dim, shape):
                    if isinstance(size, str):
                        axis.dim_param = size
            onnx.save(model, opened)
        return opened

    def at(self, which):
        """The sizes with each `Dim` at its "min", "typical" or "max"."""
        return {dim.name: getattr(dim, which) for dim in self.dims}

    def sizes(self, count, seed):
        """Drawn evenly from all that the bounds allow, without repeats."""
        every = list(itertools.product(*(range(dim.min, dim.max + 1) for dim in self.dims)))
        drawn = np.random.default_rng(seed).choice(len(every), count, replace=False)
        return [{dim.name: n for dim, n in zip(self.dims, every[i])} for i in drawn]

    def feed(self, sizes):
        return self.request(np.random.default_rng(list(sizes.values())), **sizes)


def _tokens(rng, batch_size, sequence_length):
    ids = rng.integers(1000, 30000, (batch_size, sequence_length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


def _images(rng, batch, height, width):
    return {"image": rng.standard_normal((batch, 3, height, width), "float32")}


def _phonemes(rng, batch_size, phonemes):
    """Letters with a pad after each, as Piper spells a sentence. Without noise, outputs compare."""
    ids = rng.integers(14, 39, (batch_size, phonemes)) * (np.arange(phonemes) % 2 == 0)
    lengths = np.full(batch_size, phonemes)
    return {"input": ids, "input_lengths": lengths, "scales": np.array([0, 1, 0], "float32")}


SERVICES = (
    Service(
        "MiniLM",
        "minilm",
        (Dim("batch_size", min=1, max=8, typical=1), Dim("sequence_length", min=1, max=256)),
        _tokens,
    ),
    Service(
        "ResNet-18",
        "resnet18",
        (
            Dim("batch", min=1, max=8, typical=1),
            *(Dim(side, min=64, max=320, typical=224) for side in ("height", "width")),
        ),
        _images,
        reopened=("batch", 3, "height", "width"),
    ),
    Service(
        "Piper",
        "piper",
        (Dim("batch_size", min=1, max=1), Dim("phonemes", min=20, max=250)),
        _phonemes,
        decides_sizes=True,
    ),
)
