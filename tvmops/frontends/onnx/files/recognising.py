"""Says what a file is when it is not the model or the arrays that it was given as.

Only its first bytes and an archive's list of members are read, so nothing is ever unpickled.
"""

import os
import re
import zipfile
from typing import BinaryIO

from onnx import ModelProto

_HEAD_BYTES = 512
_MOST_FIELDS = 10_000
_AGAIN = "fetch or export it again"
_FROM_TORCH = "load it in PyTorch, and write a model with torch.onnx.export"
_FROM_TENSORFLOW = "convert it with tf2onnx"
_TEXT = rb"(\xef\xbb\xbf)?\s*"

# What is saved in place of a download that failed. Files of weights get these too.
_PLACEHOLDERS = {
    _TEXT + rb"version https://(git-lfs|hawser)": "a Git LFS pointer; fetch it with git lfs pull",
    rb"(\.\./)*(\.git)?/annex/objects/": "a git-annex pointer; fetch it with git annex get",
    _TEXT + rb"(?i:<!doctype|<html|<head|<\?xml)": "a web page (HTML); download the raw file",
}
_CHECKPOINT = f"a PyTorch checkpoint; {_FROM_TORCH}"
_NUMPY = "a NumPy file; a command takes arrays with --input"
# PyTorch's formats are all zip archives, which only a member's name tells apart.
_ARCHIVES = {
    r"(.*/)?(archive_format|serialized_exported_program\.json)": (
        "a program from torch.export (.pt2); read it with torch.export.load, and write a model "
        "with torch.onnx.export"
    ),
    r".*/constants\.pkl": (
        "a TorchScript module of PyTorch; read it with torch.jit.load, and write a model with "
        "torch.onnx.export(..., dynamo=False)"
    ),
    r".*/data\.pkl": _CHECKPOINT,
    r".*\.npy": _NUMPY,
}
_READERS = {"torch": "PyTorch", "safetensors": "safetensors.numpy.load_file"}
_OTHER_FORMATS = {
    rb"PK\x03\x04.*(data\.pkl|/data/|/\.data/|archive_format|byteorder)": _CHECKPOINT,
    rb"PK\x03\x04.*metadata\.json": f"a Keras model; {_FROM_TENSORFLOW}",
    rb"PK\x03\x04.{26}[^\0]*\.npy|\x93NUMPY": _NUMPY,
    rb"PK\x03\x04": "a zip archive; unpack it",
    rb"\x1f\x8b\x08|\xfd7zXZ|BZh\d|.{257}ustar": "a compressed file or an archive; unpack it",
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19": _CHECKPOINT,
    rb"\x80[\x02-\x05]": f"a pickle, such as an older PyTorch checkpoint; {_FROM_TORCH}",
    rb'.{4}\0{4}\{\s*"': f"a safetensors file, which has weights but no graph; {_FROM_TORCH}",
    rb".{3}\0ORTM": "in ONNX Runtime's own .ort format; use the .onnx file that it was made from",
    rb".{3}\0TFL3": f"a TensorFlow Lite model; {_FROM_TENSORFLOW}",
    rb"\x89HDF\r\n": f"an HDF5 file, such as a Keras model; {_FROM_TENSORFLOW}",
    rb"GGUF": "a GGUF file; export the original model to ONNX",
    _TEXT + rb'(<\s*)?(\{\s*")?ir_?[vV]ersion': "ONNX as text; save it in the binary format",
    rb"\xef\xbb\xbf|\xff\xfe|\xfe\xff": "text with a byte order mark; copy the model as binary",
    rb"[\t\r\n -~]{8,}\Z": f"text, such as a server's error message; {_AGAIN}",
}


def placeholder(file: BinaryIO) -> str | None:
    """What the file is and the way out, if it only stands in for one that was never fetched."""
    return _match(file, _PLACEHOLDERS)


def why_no_model(file: BinaryIO) -> str | None:
    """The reason why the file cannot be a model, if its first bytes or its outline show one."""
    size = file.seek(0, os.SEEK_END)
    if size == 0:
        return f"it is empty, or was truncated to nothing; {_AGAIN}"
    if found := _format(file):
        return f"not an ONNX model: it is {found}"
    file.seek(0)
    if _varint(file) >> 3 not in ModelProto.DESCRIPTOR.fields_by_number:
        return f"not an ONNX model: it does not begin as one does; {_AGAIN}"
    if (needed := _outlined_size(file, size)) > size:
        return f"it is truncated: it has {size:,} bytes of at least {needed:,}; {_AGAIN}"
    if size >= 1 << 31:
        return (
            f"it has {size:,} bytes, but an ONNX file holds less than 2 GiB; "
            "export it with the weights as external data"
        )
    return None


def why_no_arrays(file: BinaryIO) -> str | None:
    """What the file is and the way out, if it is known to be neither .npy nor .npz."""
    if found := placeholder(file):
        return f"it is {found}"
    if (found := _format(file)) in (None, _NUMPY):
        return None
    what = str(found).partition(";")[0]
    for word, reader in _READERS.items():
        if word in what.lower():
            return f"it is {what}; read it with {reader}, and save the arrays with numpy.savez"
    return f"it is {what.partition(', such as')[0]}; save the arrays with numpy.save or numpy.savez"


def _format(file: BinaryIO) -> str | None:
    members = _members(file)
    for pattern, text in _ARCHIVES.items():
        if any(re.fullmatch(pattern, member, re.DOTALL) for member in members):
            return text
    return _match(file, _PLACEHOLDERS | _OTHER_FORMATS)


def _members(file: BinaryIO) -> list[str]:
    """None unless it is a whole zip archive."""
    file.seek(0)
    if file.read(4) != b"PK\x03\x04":
        return []
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError, MemoryError):
        return []


def _match(file: BinaryIO, formats: dict[bytes, str]) -> str | None:
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    return next((text for start, text in formats.items() if re.match(start, head, re.DOTALL)), None)


def _outlined_size(file: BinaryIO, size: int) -> int:
    """Where the outermost fields end. Each is a number, or has its length before it."""
    end = 0
    for _ in range(_MOST_FIELDS):
        file.seek(end)
        wire_type = _varint(file) & 7
        if wire_type not in (0, 2):
            break
        number = _varint(file)
        end = file.tell() + (number if wire_type else 0)
        if end >= size:
            break
    return end


def _varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = int.from_bytes(file.read(1))
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return number
