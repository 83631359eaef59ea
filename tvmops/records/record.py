"""One line of a tuning log."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec.structs import fields

from tvmops.core.cache import source_digest
from tvmops.core.errors import BadValue

if TYPE_CHECKING:
    from tvmops.ir.kernel import Kernel

FORMAT = 1
PLAN = "plan"
"""The template of a record that holds a whole graph's plan."""
Slot = tuple[str, str, int]
_AXES = r"(\d{1,18}(?:x\d{1,18})*|)"
_OPEN = ", open"
_WORKLOAD = re.compile(rf"(.*) (\w+)\[{_AXES}\](?: over {_AXES})?(?:{_OPEN})?")


class NewerFormat(BadValue):
    """A line that a later release wrote. It is not damaged, and must be left alone."""


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """The best known schedule of one kernel, for one target and thread count."""

    format: int = FORMAT
    workload: str
    key: str
    target: str
    threads: Annotated[int, msgspec.Meta(ge=1)]
    template: str
    template_version: int
    knobs: dict[str, Any]
    microseconds: Annotated[float, msgspec.Meta(gt=0)]
    error: Annotated[float, msgspec.Meta(ge=0)]
    """The largest difference from a float64 reference, as a share of the largest output."""
    tvm: str
    kernel: str | msgspec.UnsetType = msgspec.UNSET
    """What `key` is the digest of, from `records.kernels.pack`."""
    key_version: str | msgspec.UnsetType = msgspec.UNSET
    """The rules that made `key`, from `key_version()`."""
    direct_only: bool | msgspec.UnsetType = msgspec.UNSET
    """Whether Winograd's algorithm could have run it, but was left out of the search."""

    @property
    def slot(self) -> Slot:
        """What a compile looks records up by."""
        return self.key, self.target, self.threads

    @property
    def search(self) -> tuple[Slot, bool]:
        """The search that it won. A log needs only one record for each."""
        return self.slot, bool(self.direct_only)

    def to_line(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=0)


def key_version() -> str:
    """Names the rules that make keys. It follows the IR's source, so no change can be missed."""
    return source_digest("ir")[:12]


class WorkloadParts(NamedTuple):
    label: str
    dtype: str
    shape: list[int]
    reduction: list[int]


def workload_of(kernel: "Kernel") -> str:
    """An open kernel is described at its typical sizes."""
    return kernel.twin.describe() + _OPEN * bool(kernel.dims)


def parse_workload(text: str) -> WorkloadParts | None:
    """Reads what `workload_of` writes. An empty axis counts as 1."""
    if (found := _WORKLOAD.fullmatch(text)) is None:
        return None
    label, dtype, *axes = found.groups("")
    shape, reduction = ([int(n) or 1 for n in each.split("x") if n] for each in axes)
    return WorkloadParts(label, dtype, shape, reduction)


class _Header(msgspec.Struct):
    format: float


class _Unread(msgspec.Struct, gc=False):
    """Any JSON object."""


# A log may have 100,000 lines, of which a compile needs a few. So all are checked against this,
# which builds no knobs and skips the kernel.
_BARE = {"format": Literal[1], "knobs": _Unread}
_Outline = msgspec.defstruct(
    "_Outline",
    [(f.name, _BARE.get(f.name, f.type)) for f in fields(Record) if f.default is not msgspec.UNSET]
    + [("key_version", str, "")],
    gc=False,
)
_header, _record = msgspec.json.Decoder(_Header), msgspec.json.Decoder(Record)
_outline: msgspec.json.Decoder[Any] = msgspec.json.Decoder(_Outline)
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def parse(line: bytes) -> Record:
    if line.startswith((b"<<<<<<<", b"|||||||", b"=======", b">>>>>>>")):
        raise BadValue("a merge conflict marker; delete it, or run `tvmops logs prune`")
    try:
        version = _header.decode(line).format
        if version > FORMAT:
            raise NewerFormat(
                f"format {version:g}, but this tvmops reads format {FORMAT}; upgrade it"
            )
        if version < FORMAT:
            raise BadValue(f"not a record (there is no format {version:g})")
        return _record.decode(line)
    except _UNREADABLE as error:
        raise BadValue(f"not a record ({error})") from None


def skim(line: bytes) -> Any:
    """`parse(line)` without its knobs and kernel, several times as fast."""
    try:
        return _outline.decode(line)
    except _UNREADABLE:
        return parse(line)
