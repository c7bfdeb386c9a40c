"""Finds a model's format by rendering a call through its chat template."""

import json
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from actors.frontend.formats.table import (
    FORMATS,
    HARMONY,
    HERMES,
    LLAMA,
    THINK,
    Format,
    Reasoning,
    call_markup,
    reasoning_markup,
)
from actors.frontend.formats.writing import write_calls
from actors.frontend.tokenizer import Tokenizer
from actors.requests import InvalidRequestError

_ID, _NAME = "probe0001", "probe_tool"
_ARGUMENTS = {"flag": True, "text": "probe_value"}
_PROPERTIES = {
    "flag": {"type": "boolean", "description": "A flag."},
    "text": {"type": "string", "description": "A text."},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": "A probe.", "parameters": _PARAMETERS},
}


class ModelFormat(NamedTuple):
    format: Format
    reasoning: Reasoning | None
    call_tokens: tuple[str, ...]  # The added tokens in the calls of any format.
    reasoning_tokens: tuple[str, ...]


_found: WeakKeyDictionary[Tokenizer, ModelFormat] = WeakKeyDictionary()


def model_format(tokenizer: Tokenizer) -> ModelFormat:
    if (found := _found.get(tokenizer)) is None:
        form = _format(tokenizer)
        reasoning = _reasoning(tokenizer, form)
        calls = " ".join([*map(call_markup, FORMATS), reasoning_markup(HARMONY.reasoning)])
        thoughts = reasoning_markup(reasoning) if reasoning else ""
        found = ModelFormat(form, reasoning, _tokens_in(calls, tokenizer), _tokens_in(thoughts, tokenizer))
        _found[tokenizer] = found
    return found


def describe_format(tokenizer: Tokenizer) -> str:
    """For the start-up log."""
    source = "detected" if tokenizer.settings.tool_call_format == "auto" else "set by tool_call_format"
    return f"Tool call format: {model_format(tokenizer).format.name} ({source})"


def _format(tokenizer: Tokenizer) -> Format:
    wanted = tokenizer.settings.tool_call_format
    candidates = [form for form in FORMATS if wanted in ("auto", form.name)]
    rendered = _render(tokenizer)
    if HERMES.marker in rendered and len(candidates) > 1:
        candidates = [form for form in candidates if form != LLAMA]
    written = [(form, write_calls(form, [_call(_ARGUMENTS)])) for form in candidates]
    found = [form for form, call in written if call in rendered]
    found += [form for form, call in written if _squeezed(call) in _squeezed(rendered)]
    if tokenizer.tool_template is None:  # Tools are spelled out, so the model will follow any format.
        return (found or candidates)[0]
    # A template may leave calls to the client, and only tell the model how to begin one.
    found += [form for form in candidates if form.marker and form.marker in rendered]
    if LLAMA in candidates and '"parameters"' in tokenizer.tool_template and "probe_value" not in rendered:
        found.append(LLAMA)
    return (found or candidates)[0]


def _render(tokenizer: Tokenizer) -> str:
    """Some templates take arguments only as text, and some take no calls at all."""
    question = {"role": "user", "content": "Go on."}
    result = {"role": "tool", "name": _NAME, "tool_call_id": _ID, "content": "Done."}
    histories: list[list[dict[str, Any]]] = [
        [question, {"role": "assistant", "content": "", "tool_calls": [_call(arguments)]}, result]
        for arguments in (_ARGUMENTS, json.dumps(_ARGUMENTS))
    ]
    for messages in [*histories, [question]]:
        with suppress(InvalidRequestError):
            return tokenizer.render_chat(messages, tools=[_TOOL])
    return ""


def _call(arguments: object) -> dict[str, Any]:
    return {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": arguments}}


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _reasoning(tokenizer: Tokenizer, form: Format) -> Reasoning | None:
    """The template's word counts for more than the vocabulary's, which a whole family shares."""
    if form == HARMONY:
        return form.reasoning
    kinds = [form.reasoning, THINK, *(each.reasoning for each in FORMATS)]
    found = [kind for kind in kinds if kind.sign in (tokenizer.chat_template or "")]
    found += [kind for kind in kinds if kind.sign in tokenizer.added_tokens]
    return found[0] if found else None


def _tokens_in(markup: str, tokenizer: Tokenizer) -> tuple[str, ...]:
    """Some vocabularies add white space and plain words, which are no markup."""
    return tuple(
        token
        for token in tokenizer.added_tokens
        if token in markup and token[0] in "<[｜"  # noqa: RUF001
    )
