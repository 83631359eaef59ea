"""Wraps a library as a Python package that needs only NumPy."""

import base64
import hashlib
import json
import keyword
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from tvmops.core.errors import BadType, BadValue
from tvmops.deploy.glibc import LIBRARIES
from tvmops.runtime.exported import binding
from tvmops.runtime.exported.manifest import Manifest

_ALIASES = {"manylinux_2_17": "manylinux2014"}
"""The names that pip knew before version 20.3."""


def wheel_version(given: object) -> str:
    """In its normal form, as the file's name must have it."""
    if not isinstance(given, str):
        raise BadType(f"version must be text, as in '1.2.0', not {given!r}")
    try:
        return str(Version(given))
    except InvalidVersion:
        raise BadValue(f"pip takes no version {given!r}; write it as 1.2.0 or 2.0rc1") from None


def require_package_name(name: str) -> None:
    if keyword.iskeyword(name) or name in (*sys.stdlib_module_names, "numpy"):
        raise BadValue(f"a package named {name!r} could not be imported; rename the library")


def write_wheel(folder: Path, manifest: Manifest, version: str, files: Mapping[str, Path]) -> Path:
    """`files` go into the package under these names."""
    name, platforms = manifest["name"], _platforms(manifest)
    stem = f"{canonicalize_name(name).replace('-', '_')}-{version}"
    info = f"{stem}.dist-info"
    code = {
        "__init__.py": Path(__file__).with_name("package.py.in"),
        "_binding.py": Path(binding.__file__),
    }
    contents = {f"{name}/{key}": file.read_bytes() for key, file in {**code, **files}.items()}
    contents[f"{name}/manifest.json"] = json.dumps(manifest).encode()
    contents[f"{name}/__init__.py"] += f"\n\n__version__ = {version!r}\n".encode()
    contents[f"{info}/METADATA"] = _fields(
        Metadata_Version="2.1",
        Name=name,
        Version=version,
        Summary="A model exported by tvmops",
        Requires_Python=">=3.10",
        Requires_Dist="numpy",
    )
    contents[f"{info}/WHEEL"] = _fields(
        Wheel_Version="1.0", Generator="tvmops", Root_Is_Purelib="false"
    ) + b"".join(_fields(Tag=f"py3-none-{platform}") for platform in platforms)
    record = [f"{key},sha256={_hash(data)},{len(data)}\n" for key, data in contents.items()]
    contents[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    path = folder / f"{stem}-py3-none-{'.'.join(platforms)}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for key, data in contents.items():
            member = zipfile.ZipInfo(key)  # dated 1980, so that the bytes are always the same
            member.external_attr = 0o100644 << 16
            wheel.writestr(member, data)
    return path


def _platforms(manifest: Manifest) -> list[str]:
    if set(manifest["needs"]) - set(LIBRARIES):
        return [f"linux_{manifest['architecture']}"]
    policy = f"manylinux_{manifest['glibc'].replace('.', '_')}"
    return [f"{each}_{manifest['architecture']}" for each in (policy, _ALIASES.get(policy)) if each]


def _fields(**fields: str) -> bytes:
    return "".join(f"{key.replace('_', '-')}: {text}\n" for key, text in fields.items()).encode()


def _hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
