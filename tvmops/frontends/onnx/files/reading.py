"""Reads an ONNX file and its tensors."""

import contextlib
import io
import math
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from tvmops.core import dtypes
from tvmops.core.errors import BadFile, BadType, BadValue, Error, Unsupported, prefixing
from tvmops.core.limits import require_memory
from tvmops.core.spec import Shape, as_shape, show_shape
from tvmops.frontends.onnx.files.external_data import read_external
from tvmops.frontends.onnx.files.recognising import why_no_model
from tvmops.frontends.onnx.files.structure import require_sound
from tvmops.runtime.arrays import Array, aligned_empty, frozen_copy

_AGAIN = "fetch or export it again"
_SUFFIX = ".[oO][nN][nN][xX]"
_PACKED_BITS = {"INT2": 2, "INT4": 4, "FLOAT4": 4, "FLOAT6": 6}


@dataclass(frozen=True)
class Model:
    """A parsed model, and the file beside which its external data lies until it is asked for.

    Attributes:
        chosen: the values that take the place of its outputs, if it has been cut.
        left_out: inputs that those do not need, and that it then does not take.
    """

    proto: onnx.ModelProto
    path: Path | None = None
    chosen: tuple[str, ...] | None = None
    left_out: frozenset[str] = frozenset()

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        """With any weights that are listed among them."""
        return [value for value in self.proto.graph.input if value.name not in self.left_out]

    @property
    def outputs(self) -> list[str]:
        return list(self.chosen or (value.name for value in self.proto.graph.output))

    def tensor(self, tensor: TensorProto | SparseTensorProto) -> Array:
        """A read-only, aligned array of its own. A narrow type has the dtype of ml_dtypes.

        Strings are objects.
        """
        if isinstance(tensor, SparseTensorProto):
            array = self._scattered(tensor)
        else:
            is_text = tensor.data_type == TensorProto.STRING
            array = _strings(tensor) if is_text else self._dense(tensor)
        array.flags.writeable = False
        return array

    def packed(self, tensor: TensorProto, bits: int) -> Array | None:
        """The bytes of a tensor of 2 or 4 bits as they are stored, if they are stored as bytes."""
        nbytes = (math.prod(_declared_shape(tensor.name, tensor.dims)) * bits + 7) // 8
        if tensor.data_location == TensorProto.EXTERNAL and self.path is not None:
            content = read_external(tensor, nbytes, self.path)
        else:
            content = np.frombuffer(tensor.raw_data, np.uint8)
        content.flags.writeable = False
        return content if content.size == nbytes else None

    def _dense(self, tensor: TensorProto) -> Array:
        shape = _declared_shape(tensor.name, tensor.dims)
        dtype = _numpy_type(tensor.data_type, f"tensor {tensor.name!r}")
        if tensor.data_location == TensorProto.EXTERNAL:
            if self.path is None:
                raise BadValue(
                    f"the data of tensor {tensor.name!r} is in an external file; "
                    "pass the model's path"
                )
            kind = TensorProto.DataType.Name(tensor.data_type)
            bits = next((n for word, n in _PACKED_BITS.items() if word in kind), 8 * dtype.itemsize)
            content = read_external(tensor, (math.prod(shape) * bits + 7) // 8, self.path)
            if bits >= 8 and dtype.kind != "b":
                return content.view(dtype).reshape(shape)
            tensor = TensorProto(
                name=tensor.name, dims=shape, data_type=tensor.data_type, raw_data=content.tobytes()
            )
        try:
            array = numpy_helper.to_array(tensor)
        except (ValueError, IndexError, OverflowError):
            raise BadValue(
                f"tensor {tensor.name!r} declares {dtype.name}[{show_shape(shape)}], "
                f"but does not hold the data of that size; {_AGAIN}"
            ) from None
        # Kernels take a boolean to be 0 or 1.
        return frozen_copy(array.view("uint8") != 0 if dtype.kind == "b" else array)

    def _scattered(self, sparse: SparseTensorProto) -> Array:
        name = sparse.values.name
        shape = _declared_shape(name, sparse.dims)
        values, indices = self._dense(sparse.values), self._dense(sparse.indices)
        require_memory(math.prod(shape) * values.itemsize, f"sparse tensor {name!r}")
        # Each value has a flat position, or one coordinate for each axis.
        bounds = shape if indices.ndim == 2 else (math.prod(shape),)
        fitting = [(values.size,), (values.size, len(shape))]
        if values.ndim != 1 or indices.dtype.kind != "i" or indices.shape not in fitting:
            raise BadValue(f"sparse tensor {name!r} does not have one index for each value")
        if ((indices < 0) | (indices >= bounds)).any():
            raise BadValue(f"sparse tensor {name!r} has an index outside {show_shape(shape)}")
        dense = aligned_empty(shape, values.dtype)
        dense[...] = 0
        dense.reshape(bounds)[tuple(indices.reshape(values.size, len(bounds)).T)] = values
        return dense


Source = str | os.PathLike[str] | bytes | onnx.ModelProto | Model


@contextlib.contextmanager
def naming(source: Source) -> Iterator[None]:
    """Puts the model's path, if it has one, before the message of any error."""
    if isinstance(source, str | os.PathLike):
        with prefixing(os.fspath(source)):
            yield
    else:
        yield


def read_model(source: Source) -> Model:
    if isinstance(source, Model):
        return source
    if isinstance(source, onnx.ModelProto):
        model = Model(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        model = Model(_parsed(io.BytesIO(source)))
    elif isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111  (no error on ~nobody)
        model = Model(_read(path), path)
    else:
        raise BadType(f"a path or an onnx.ModelProto is needed, not {type(source).__name__}")
    require_sound(model.proto)
    return model


def element_type(code: int, owner: str = "") -> str:
    """`owner` is what has that type, such as "input 'x'", for the message that refuses it."""
    name = _numpy_type(code, owner).name
    if name not in dtypes.ALL:
        raise _unsupported(code, owner)
    return name


def _read(path: Path) -> onnx.ModelProto:
    try:
        mode = path.stat().st_mode
        if stat.S_ISREG(mode):
            with path.open("rb") as file:
                return _parsed(file)
    except OSError as error:
        raise BadFile(f"cannot be read: {error.strerror}") from error
    if not stat.S_ISDIR(mode):
        raise BadFile("it is a pipe or a device; save the model to a file")
    inside = sorted(str(f.relative_to(path)) for p in ("*", "*/*") for f in path.glob(p + _SUFFIX))
    hint = f"name a model in it, such as {inside[0]}" if inside else "it holds no .onnx file"
    raise BadFile(f"it is a folder; {hint}")


def _parsed(file: BinaryIO) -> onnx.ModelProto:
    if reason := why_no_model(file):
        raise BadValue(reason)
    file.seek(0)
    try:
        proto = onnx.load_model_from_string(file.read())
    except (DecodeError, UnicodeDecodeError):
        raise BadValue(f"not an ONNX model, or a damaged or truncated one; {_AGAIN}") from None
    if not proto.graph.output or not proto.opset_import:
        lacking = "opset" if proto.graph.output else "graph with outputs"
        raise BadValue(f"not an ONNX model, or a truncated one: it has no {lacking}; {_AGAIN}")
    return proto


def _strings(tensor: TensorProto) -> Array:
    shape = _declared_shape(tensor.name, tensor.dims)
    if len(tensor.string_data) != math.prod(shape):
        raise BadValue(
            f"tensor {tensor.name!r} declares {show_shape(shape)} strings, "
            f"but holds {len(tensor.string_data)}; {_AGAIN}"
        )
    texts = [each.decode(errors="replace") for each in tensor.string_data]
    return np.array(texts, object).reshape(shape)


def _declared_shape(name: str, dims: Any) -> Shape:
    try:
        return as_shape(dims)
    except Error as error:
        raise type(error)(f"tensor {name!r} declares an absurd size: {error}") from None


def _numpy_type(code: int, owner: str) -> np.dtype[Any]:
    if code not in helper.get_all_tensor_dtypes():
        raise _unsupported(code, owner)
    dtype = helper.tensor_dtype_to_np_dtype(code)
    if dtype.kind in "Oc":
        raise _unsupported(code, owner)
    return dtype


def _unsupported(code: int, owner: str) -> Unsupported:
    name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
    return Unsupported(f"{owner}{': ' * bool(owner)}element type {name} is not supported")
