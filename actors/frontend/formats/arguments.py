"""Reads a call's arguments in any of their three syntaxes, and writes them as JSON while they arrive."""

import ast
import json
import math
import re
from collections.abc import Callable
from typing import Any

from actors.frontend.formats.escapes import ESCAPE, UNFINISHED_ESCAPE, escape, mend_json, mend_string
from actors.frontend.formats.reader import Reader, Reading, Write
from actors.frontend.formats.table import GEMMA_QUOTE, Format, Tags
from actors.frontend.formats.value_types import allowed_types, type_of

_DEPTH = {"{": 1, "[": 1, "}": -1, "]": -1}
_JSON_MARKS = (*_DEPTH, '"', "<")
_GEMMA_MARKS = (*_DEPTH, '"', ",", ":", GEMMA_QUOTE, "<tool_call|>")
_PYTHON_SCALARS = {"True": "true", "False": "false", "None": "null"}
GEMMA_KEY = re.compile(r'[^\s{}\[\]",:<]+')


def beginnings(form: Format) -> tuple[str, ...]:
    """What may follow a call's head."""
    tags = form.arguments
    return ("{", tags.head, *_endings(form)) if isinstance(tags, Tags) else ("{",)


def read_arguments(reader: Reader, form: Format, schema: dict[str, Any], write: Write) -> Reading[None]:
    """Every format takes a JSON object too. Arguments that are cut short stay unfinished JSON."""
    if form.arguments == "gemma":
        yield from _read_gemma(reader, write)
    elif isinstance(form.arguments, Tags) and not (yield from reader.peek("{")):
        yield from _read_tags(reader, form.arguments, _endings(form), schema, write)
    else:
        yield from reader.skip_space()
        yield from read_json(reader, write)


def read_json(
    reader: Reader, write: Write, *, depth: int = 0, mend: Callable[[str], str] = mend_string
) -> Reading[None]:
    """Up to the bracket that closes it, or to a tag, if the model forgot that bracket."""
    while (mark := (yield from reader.until(_JSON_MARKS, write))) and mark != "<":
        if mark == '"':
            yield from _read_string(reader, write, mend)
            continue
        write(reader.take(1))
        depth += _DEPTH[mark]
        if depth <= 0:
            return


def _read_string(reader: Reader, write: Write, mend: Callable[[str], str]) -> Reading[None]:
    write(reader.take(1))
    while (yield from reader.until(('"', "\\"), lambda text: write(mend(text)))) == "\\":
        while UNFINISHED_ESCAPE.fullmatch(reader.text) and not reader.ended:
            yield
        sequence = ESCAPE.match(reader.text)
        assert sequence
        write(mend(reader.take(sequence.end())))
    write(reader.take(1))


def _read_gemma(reader: Reader, write: Write) -> Reading[None]:
    """JSON with bare keys, and with strings that have a quote of their own and no escapes."""
    depth, bare = 0, list[str]()
    while mark := (yield from reader.until(_GEMMA_MARKS, bare.append)):
        if word := "".join(bare).strip():
            write(f'"{escape(word)}"' if mark == ":" else _as_json(word, set()))
        bare.clear()
        if mark == '"':
            yield from _read_string(reader, write, mend_string)
        elif mark == GEMMA_QUOTE:
            reader.take(len(mark))
            write('"')
            if not (yield from reader.until((mark,), lambda text: write(escape(text)))):
                break
            reader.take(len(mark))
            write('"')
        elif len(mark) > 1:  # The call's closing tag.
            return
        else:
            write(reader.take(1) + ("" if mark in _DEPTH else " "))
            depth += _DEPTH.get(mark, 0)
            if depth <= 0:
                return
    reader.text = ""


def _read_tags(
    reader: Reader, tags: Tags, endings: tuple[str, ...], schema: dict[str, Any], write: Write
) -> Reading[None]:
    properties = schema.get("properties")
    separator = ""
    write("{")
    while head := (yield from reader.skip(tags.head)):
        key = head.fields["$key"].strip()
        write(f'{separator}"{escape(key)}": ')
        separator = ", "
        if "$string" in head.fields:
            types = {"string"} if head.fields["$string"] == "true" else set()
        else:
            types = allowed_types(properties.get(key) if isinstance(properties, dict) else None, schema)
        if not (yield from _read_value(reader, tags, endings, types, write)):
            return
    write("}")


def _read_value(
    reader: Reader, tags: Tags, endings: tuple[str, ...], types: set[str], write: Write
) -> Reading[bool]:
    """Whether it was finished. A string is passed on as it comes, and any other value once it is whole."""
    while not reader.text and not reader.ended:
        yield
    if tags.head.endswith("\n"):
        reader.text = reader.text.removeprefix("\n")
    if types == {"string", "null"} and not (yield from reader.peek_any("null", "None")):
        types = {"string"}
    if types == {"string"}:
        write('"')
        finished = yield from _read_raw(reader, tags, endings, lambda text: write(escape(text)))
        write('"' if finished else "")
    else:
        parts: list[str] = []
        finished = yield from _read_raw(reader, tags, endings, parts.append)
        write(_as_json("".join(parts), types) if finished else "")
    return finished


def _read_raw(reader: Reader, tags: Tags, endings: tuple[str, ...], write: Write) -> Reading[bool]:
    """A value may hold its own closing tag, so that counts only if more of the call follows.

    If the model forgot that tag, the call's own do instead, at the end of the reply.
    """
    call_end = "\n".join(["", *endings])
    while closer := (yield from reader.until((tags.tail.rstrip(), tags.tail.strip(), call_end), write)):
        goes_on = yield from reader.peek_any(tags.head, *endings, at=len(closer))
        reader.take(len(closer))
        if goes_on and closer != call_end:
            return True
        if reader.ended:
            break
        write(closer)
    finished = bool(closer) and not reader.text.strip()
    reader.text = ""
    return finished


def _endings(form: Format) -> tuple[str, ...]:
    return tuple(form.tail.splitlines())


def _as_json(text: str, types: set[str]) -> str:
    """The value that the text spells, if the schema allows that, and otherwise the text as a string."""
    spelled = mend_json(_PYTHON_SCALARS.get(text.strip(), text.strip()))
    try:
        kind = type_of(json.loads(spelled, parse_float=_finite, parse_constant=_finite))
    except (ValueError, RecursionError):
        spelled, kind = _from_python(text) if types & {"object", "array"} else ("", "string")
    is_value = kind != "string" and (kind in types or "string" not in types)
    return spelled if is_value else f'"{escape(text)}"'


def _from_python(text: str) -> tuple[str, str]:
    """Its JSON and its type. Some of Qwen's templates write objects and lists as Python does."""
    try:
        value = ast.literal_eval(text.strip())
        return mend_json(json.dumps(value, allow_nan=False)), type_of(value)
    except (ValueError, TypeError, SyntaxError, OverflowError, RecursionError, MemoryError):
        return "", "string"


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(f"JSON has no {number}")
    return value
