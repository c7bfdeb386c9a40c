"""Reads a Mooncake-format trace: one JSON object a line."""

import struct
from operator import attrgetter
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from kvcache.groups import blocks_for


class TraceError(ValueError):
    """One line that says what is wrong with the file, and where."""


class TraceRequest(NamedTuple):
    arrival_s: float  # Since the first request.
    tokens: int
    blocks: list[bytes]  # What stands for the contents of each whole block.


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


class _Line(BaseModel):
    timestamp: Annotated[float, BeforeValidator(_no_boolean), Field(allow_inf_nan=False)]  # Milliseconds.
    input_length: Annotated[int, BeforeValidator(_no_boolean), Field(ge=1)]
    hash_ids: list[Annotated[int, BeforeValidator(_no_boolean)]]


def read_trace(path: Path, tokens_per_block: int) -> list[TraceRequest]:
    """The requests in order of arrival."""
    contents: dict[int, bytes] = {}
    requests = []
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, text in enumerate(file, 1):
                if text.strip():
                    line = _parse(text, tokens_per_block, f"{path}, line {number}")
                    # As one token each, two different blocks never have leading tokens in common.
                    blocks = [
                        contents.setdefault(each, struct.pack("<I", len(contents)))
                        for each in line.hash_ids[: line.input_length // tokens_per_block]
                    ]
                    requests.append(TraceRequest(line.timestamp / 1000, line.input_length, blocks))
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise TraceError(f"{path} is not UTF-8 text; unpack it, or save it as UTF-8") from None
    if not requests:
        raise TraceError(f"{path} has no requests")
    requests.sort(key=attrgetter("arrival_s"))
    start_s = requests[0].arrival_s
    return [request._replace(arrival_s=request.arrival_s - start_s) for request in requests]


def _parse(text: str, tokens_per_block: int, place: str) -> _Line:
    try:
        line = _Line.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise TraceError(f"{place}: not a JSON object; a trace has one on each line") from None
        raise TraceError(f"{place}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    needed = blocks_for(line.input_length, tokens_per_block)
    if len(line.hash_ids) not in (needed, line.input_length // tokens_per_block):
        raise TraceError(
            f"{place}: {line.input_length} tokens are {needed} blocks of {tokens_per_block}, but there are "
            f"{len(line.hash_ids)} hash_ids; if the trace has another block size, set --tokens-per-block"
        )
    return line
