"""One line of a tuning log."""

from typing import Annotated, Any

import msgspec

from tvmops.core.errors import BadValue

FORMAT = 1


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

    @property
    def slot(self) -> tuple[str, str, int]:
        """A log needs only one record for each."""
        return self.key, self.target, self.threads

    def to_line(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=0)


class _Header(msgspec.Struct):
    format: int


_header, _record = msgspec.json.Decoder(_Header), msgspec.json.Decoder(Record)


def parse(line: bytes) -> Record:
    if line.startswith((b"<<<<<<<", b"|||||||", b"=======", b">>>>>>>")):
        raise BadValue("a merge conflict marker; delete it")
    try:
        version = _header.decode(line).format
        if version != FORMAT:
            raise BadValue(f"format {version}, but this tvmops reads format {FORMAT}; upgrade it")
        return _record.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadValue(f"not a record ({error})") from None
