"""Reading a request's JSON within the limits, each checked before the work that it bounds."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from starlette.requests import Request

from actors.requests import InvalidRequestError
from cluster.api.errors import ApiError
from cluster.api.settings import Limits

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_NESTING = np.zeros(256, np.int8)
_NESTING[list(b"[{")] = 1
_NESTING[list(b"]}")] = -1
_SCAN_BYTES = 2**20


async def read_body(request: Request, limits: Limits) -> bytes:
    declared = request.headers.get("content-length", "")
    size = int(declared) if declared.isdecimal() else 0
    body = bytearray()
    if size <= limits.max_body_bytes:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limits.max_body_bytes:
                break
        else:
            return bytes(body)
    raise ApiError(413, f"body: is above limits.max_body_bytes, {limits.max_body_bytes}", "body")


def parse_json(body: bytes, limits: Limits) -> dict[str, Any]:
    _check_structure(body, limits)
    try:
        # This parser lets NaN and lone surrogates through, so that their field is named when it is refused.
        data = json.loads(body.decode("utf-8-sig"))
    except ValueError as error:
        raise InvalidRequestError("body", f"is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise InvalidRequestError("body", "must be a JSON object")
    return data


def _check_structure(body: bytes, limits: Limits) -> None:
    """Measure depth and size without parsing, since parsed values take twenty times their text's memory."""
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    if len(marks) <= min(limits.max_json_depth, limits.max_json_values, limits.max_json_nodes):
        return
    depth, values, nodes, in_string = 0, 0, 0, False
    for start in range(0, len(marks), _SCAN_BYTES):
        chunk = np.frombuffer(marks[start : start + _SCAN_BYTES], np.uint8)
        quoted = np.logical_xor.accumulate(chunk == ord('"')) ^ in_string
        steps = np.where(quoted, 0, _NESTING[chunk])
        depths = depth + steps.cumsum(dtype=np.int32)
        values += int(np.count_nonzero((steps == 1) | ((chunk == ord(",")) & ~quoted)))
        # These take a parser far longer than numbers do.
        nodes += int(np.count_nonzero((steps == 1) | ((chunk == ord('"')) & quoted)))
        _check("body", int(depths.max()), "levels of nesting", "max_json_depth", limits)
        _check("body", values, "values", "max_json_values", limits)
        _check("body", nodes, "lists, objects and strings", "max_json_nodes", limits)
        depth, in_string = int(depths[-1]), bool(quoted[-1])


def check_sizes(data: dict[str, Any], limits: Limits) -> None:
    """Runs before validation, so a value of the wrong type measures 0 here and is refused there."""
    for field, size, unit, limit in _sizes(data):
        _check(field, size, unit, limit, limits)


def check_reply(tokens: int, limits: Limits) -> None:
    """A reply is held whole if it is not streamed, or if it waits for a slow client in Ray Serve's proxy."""
    _check("max_tokens", tokens, "tokens over all choices and their logprobs", "max_reply_tokens", limits)


def _sizes(data: dict[str, Any]) -> Iterator[tuple[str, int, str, str]]:
    for field in ("cache_salt", "prompt_cache_key"):
        if isinstance(text := data.get(field), str):
            yield field, len(text.encode("utf-8", "surrogatepass")), "bytes", "max_salt_bytes"
    if isinstance(retention := data.get("kv_cache_retention_config"), dict):
        field = "token_range_retention_configs"
        yield (
            f"kv_cache_retention_config.{field}",
            _count(retention.get(field)),
            "ranges",
            "max_retention_ranges",
        )
    yield "items", _count_texts(data.get("items")), "items", "max_items"
    yield "documents", _count(data.get("documents")), "documents", "max_items"
    yield "label_token_ids", _count(data.get("label_token_ids")), "labels", "max_labels"
    yield "messages", _count(data.get("messages")), "messages", "max_messages"
    yield "tools", _count(data.get("tools")), "tools", "max_tools"
    yield "n", _number(data.get("n")), "choices", "max_n"
    yield (
        "prompt",
        _count_texts(data.get("prompt")) * max(1, _number(data.get("n"))),
        "choices",
        "max_choices",
    )
    for field in ("logit_bias", "stop_token_ids"):
        yield field, _count(data.get(field)), "tokens", "max_logit_bias"
    for field in ("logprobs", "top_logprobs"):
        yield field, _number(data.get(field)), "alternatives", "max_logprobs"
    for field in ("stop", "stop_sequences"):
        stop = data.get(field)
        yield field, _count(stop), "strings", "max_stop_strings"
        for each in stop if isinstance(stop, list) else [stop]:
            yield field, len(each) if isinstance(each, str) else 0, "characters in a string", "max_stop_chars"


def _count(value: object) -> int:
    return len(value) if isinstance(value, list | dict) else 0


def _count_texts(value: object) -> int:
    """A list of token ids is one text."""
    return len(value) if isinstance(value, list) and value and not isinstance(value[0], int) else 1


def _number(value: object) -> int:
    return value if type(value) is int else 0


def _check(field: str, size: int, unit: str, limit: str, limits: Limits) -> None:
    most = getattr(limits, limit)
    if size > most:
        raise InvalidRequestError(field, f"too many {unit}; the limit is {most} (limits.{limit})")
