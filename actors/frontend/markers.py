"""Where a chat's cache markers fall in its tokens.

A template may move, trim or wrap what it is given. So the chat is rendered again with a sentinel in the
marker's place, and the marker lies where that text and the real one part.
"""

from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import BaseModel

from actors.frontend.history import INSTRUCTING_ROLES
from actors.frontend.messages import Chat, DeferredTool, Message, TextPart
from actors.frontend.tokenizer import Tokenizer

M = TypeVar("M", bound=BaseModel)

_SENTINEL = "~0f6b1c9e4d7a~"


def place_markers(chat: Chat, tokenizer: Tokenizer, text: str, tokens: list[int]) -> dict[int, int]:
    """For each lifetime in seconds, how many leading tokens its last marker covers."""
    marks: dict[int, int] = {}
    for lifetime_s, variant in _variants(chat):
        before, found, _ = variant.render(tokenizer).partition(_SENTINEL)
        if found:
            covered = _common(tokenizer.encode(text[: _common(before, text)]), tokens)
            marks[lifetime_s] = max(covered, marks.get(lifetime_s, 0))
    return marks


def _variants(chat: Chat) -> Iterator[tuple[int, Chat]]:
    """At most two for a lifetime, however many markers there are."""
    in_tools: dict[int, int] = {}
    last_listed = None
    for index, tool in enumerate(chat.tools):
        last_listed = last_listed if isinstance(tool, DeferredTool) else index
        if tool.cache_control and last_listed is not None:
            in_tools[tool.cache_control.lifetime_s] = last_listed
    in_messages: dict[int, tuple[int, int | None]] = {}
    for index, message in enumerate(chat.messages):
        for place, part in enumerate(message.content or ()):
            if marker := part.cache_control or part.prompt_cache_breakpoint:
                in_messages[marker.lifetime_s] = index, place
        if message.cache_control:
            in_messages[message.cache_control.lifetime_s] = index, None
    for lifetime_s, (index, part_index) in in_messages.items():
        messages = list(chat.messages)
        messages[index] = _marked_message(messages[index], part_index)
        yield lifetime_s, _with(chat, messages=messages)
        if last_listed is not None and messages[index].role in INSTRUCTING_ROLES:
            in_tools[lifetime_s] = last_listed  # A marker covers all tools, wherever they are put.
    for lifetime_s, index in in_tools.items():
        tools, function = list(chat.tools), chat.tools[index].function
        parameters = tools[index].for_template()["function"]["parameters"] | {_SENTINEL: 0}
        tools[index] = _with(tools[index], function=_with(function, parameters=parameters))
        yield lifetime_s, _with(chat, tools=tools)


def _marked_message(message: Message, part: int | None) -> Message:
    """None marks its end."""
    if part is None and message.tool_calls:
        *earlier, last = message.tool_calls
        given = last.function.parsed()
        arguments = given + _SENTINEL if isinstance(given, str) else given | {_SENTINEL: 0}
        marked = _with(last, function=_with(last.function, arguments=arguments))
        return _with(message, tool_calls=[*earlier, marked])
    parts = list(message.content or [TextPart(type="text", text="")])
    index = -1 if part is None else part
    parts[index] = _with(parts[index], text=parts[index].text + _SENTINEL)
    return _with(message, content=parts)


def _with(model: M, **changes: Any) -> M:
    return model.model_copy(update=changes)


def _common(first: str | list[int], second: str | list[int]) -> int:
    """The length of the common beginning."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
