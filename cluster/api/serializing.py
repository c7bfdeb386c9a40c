"""JSON of any size, written in pieces so that the thread that writes it does not keep the GIL."""

from collections.abc import Iterator
from itertools import islice

from pydantic_core import PydanticSerializationError, to_json

from actors.frontend.allowance import Allowance
from actors.requests import InvalidRequestError
from actors.threads import checkpoint

PIECE_BYTES = 2**16
_BATCH = 1024


class Rows(list[object]):
    """A list whose items may each be large, and may hold iterators."""


def dump(content: object) -> bytes:
    """At once, for content that is small."""
    return to_json(content, inf_nan_mode="null")


def dump_pieces(content: object, allowance: Allowance) -> list[bytes]:
    """The same text as `dump`. An iterator is a list of small items, which are made as they are written."""
    pieces, piece = [], bytearray()
    for part in _parts(content):
        checkpoint()
        piece += part
        if len(piece) >= PIECE_BYTES:
            allowance.hold(len(piece))
            pieces.append(bytes(piece))
            piece.clear()
    allowance.hold(len(piece))
    return [*pieces, bytes(piece)]


def dump_checked(content: object, field: str, allowance: Allowance) -> bytes:
    """For what a caller sent in `field`."""
    try:
        return b"".join(dump_pieces(content, allowance))
    except (PydanticSerializationError, UnicodeEncodeError):
        raise InvalidRequestError(field, "is not valid Unicode: it holds a lone surrogate") from None


def _parts(content: object) -> Iterator[bytes]:
    match content:
        case dict() if content:
            for index, (key, value) in enumerate(content.items()):
                yield (b"," if index else b"{") + dump(key) + b":"
                yield from _parts(value)
            yield b"}"
        case Rows() if content:
            for index, row in enumerate(content):
                yield b"," if index else b"["
                yield from _parts(row)
            yield b"]"
        case list() | Iterator():
            yield b"["
            items, comma = iter(content), b""
            while batch := list(islice(items, _BATCH)):
                yield comma + dump(batch)[1:-1]
                comma = b","
            yield b"]"
        case str() if len(content) > PIECE_BYTES:
            yield b'"'
            for start in range(0, len(content), PIECE_BYTES):
                yield dump(content[start : start + PIECE_BYTES])[1:-1]
            yield b'"'
        case _:
            yield dump(content)
