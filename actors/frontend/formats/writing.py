"""Calls as a model would write them, for a template that cannot."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from actors.frontend.formats.table import GEMMA_QUOTE, Format, Tags


def write_calls(form: Format, calls: Sequence[Mapping[str, Any]]) -> str:
    """`calls` are as templates take them."""
    separator = "; " if form.separator is None else form.separator
    return form.marker + form.open + separator.join(_call(form, call) for call in calls) + form.close


def _call(form: Format, call: Mapping[str, Any]) -> str:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if isinstance(form.arguments, Tags) and isinstance(arguments, dict):
        text = "".join(_tagged(form.arguments, key, value) for key, value in arguments.items())
    else:
        text = _gemma(arguments) if form.arguments == "gemma" else _json(arguments)
    head, tail = (part.replace("$id", call["id"]) for part in (form.head, form.tail))
    return head.replace("$name", name) + text + tail


def _tagged(tags: Tags, key: str, value: object) -> str:
    is_string = isinstance(value, str)
    as_python = tags.python_scalars and isinstance(value, bool | None)
    head = tags.head.replace("$string", _json(is_string)).replace("$key", key)
    return head + (str(value) if is_string or as_python else _json(value)) + tags.tail


def _gemma(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else _json(value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
