"""One line of a tuning log."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import fields

from tvmops.core.errors import BadValue

FORMAT = 1
Slot = tuple[str, str, int]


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
    """What `key` is the digest of, from `records.kernels.pack`. Only `tvmops logs` needs it."""

    @property
    def slot(self) -> Slot:
        """A log needs only one record for each."""
        return self.key, self.target, self.threads

    def to_line(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=0)


class _Header(msgspec.Struct):
    format: float


class _Unread(msgspec.Struct, gc=False):
    """Any JSON object."""


# A log may have 100,000 lines, of which a compile needs a few. So all are checked against this,
# which builds no knobs and skips the kernel.
_BARE = {"format": Literal[1], "knobs": _Unread}
_Outline = msgspec.defstruct(
    "_Outline",
    [(f.name, _BARE.get(f.name, f.type)) for f in fields(Record) if f.name != "kernel"],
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


def slot_of(line: bytes) -> Slot:
    """`parse(line).slot`, several times as fast."""
    try:
        outline = _outline.decode(line)
    except _UNREADABLE:
        return parse(line).slot
    return outline.key, outline.target, outline.threads
