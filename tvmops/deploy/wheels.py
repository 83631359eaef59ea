"""Wraps a library as a Python package that needs only NumPy."""

import base64
import hashlib
import json
import keyword
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

from tvmops.core.errors import BadValue
from tvmops.runtime.exported import binding
from tvmops.runtime.exported.manifest import Manifest

_VERSION = "1.0"


def require_package_name(name: str) -> None:
    if keyword.iskeyword(name) or name in (*sys.stdlib_module_names, "numpy"):
        raise BadValue(f"a package named {name!r} could not be imported; rename the library")


def write_wheel(folder: Path, manifest: Manifest, files: Mapping[str, Path]) -> Path:
    """`files` go into the package under these names."""
    name, tag = manifest["name"], f"py3-none-linux_{manifest['architecture']}"
    info = f"{name.lower()}-{_VERSION}.dist-info"
    code = {
        "__init__.py": Path(__file__).with_name("package.py.in"),
        "_binding.py": Path(binding.__file__),
    }
    contents = {f"{name}/{key}": file.read_bytes() for key, file in {**code, **files}.items()}
    contents[f"{name}/manifest.json"] = json.dumps(manifest).encode()
    contents[f"{info}/METADATA"] = _fields(
        Metadata_Version="2.1",
        Name=name,
        Version=_VERSION,
        Summary="A model exported by tvmops",
        Requires_Python=">=3.10",
        Requires_Dist="numpy",
    )
    contents[f"{info}/WHEEL"] = _fields(
        Wheel_Version="1.0", Generator="tvmops", Root_Is_Purelib="false", Tag=tag
    )
    record = [f"{key},sha256={_hash(data)},{len(data)}\n" for key, data in contents.items()]
    contents[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    path = folder / f"{name.lower()}-{_VERSION}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for key, data in contents.items():
            member = zipfile.ZipInfo(key)  # dated 1980, so that the bytes are always the same
            member.external_attr = 0o100644 << 16
            wheel.writestr(member, data)
    return path


def _fields(**fields: str) -> bytes:
    return "".join(f"{key.replace('_', '-')}: {text}\n" for key, text in fields.items()).encode()


def _hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
