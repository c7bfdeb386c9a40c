"""Sorts a reply, as it arrives, into thinking, answer and tool calls.

A call is JSON with `name` and `arguments` or `parameters`. Hermes and Qwen put it between tags, anywhere.
Llama 3 begins the answer with it. What only looked like a call is given back as text.
"""

import json
import re
import secrets
from collections.abc import Callable

from actors.frontend.replies import Choice, ToolCall
from actors.frontend.shape import THINK_CLOSE, THINK_OPEN, ReplyShape
from actors.frontend.tools import CALL_CLOSE, CALL_OPEN, PYTHON_TAG, json_object

_FIRST_KEYS = ('"name"', '"type"', '"arguments"', '"parameters"')
_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


class _Nesting:
    """Follows the depth of JSON text, a character at a time."""

    def __init__(self) -> None:
        self.depth = 0
        self._quoted = self._escaped = False

    def step(self, char: str) -> None:
        if self._escaped:
            self._escaped = False
        elif char == '"':
            self._quoted = not self._quoted
        elif self._quoted:
            self._escaped = char == "\\"
        else:
            self.depth += (char in "{[") - (char in "}]")


class ReplyParser:
    """Each state takes what is certain from the held text, and returns the next state or None to wait."""

    def __init__(self, shape: ReplyShape) -> None:
        self.calls = 0
        self._names = {tool.name for tool in shape.tools}
        self._one_call = shape.one_call
        self._is_plain = False  # The rest of the reply can only be text.
        self._held = ""
        self._final = False
        self._opening = ""  # The tag and space before what may be a call.
        self._nesting = _Nesting()
        self._scanned = 0
        self._out = Choice(0)
        states = {"never": self._answer, "possible": self._start, "begun": self._first_thought}
        self._state: Callable[[], object] = states[shape.thinking]

    @property
    def satisfied(self) -> bool:
        """The only call that is wanted has been made."""
        return self._one_call and self._state == self._after_call

    def push(self, text: str, out: Choice, *, final: bool = False) -> None:
        """Add to `out` whatever is now certain."""
        if self._is_plain:
            out.text += text
            return
        self._held += text
        self._out, self._final = out, final
        while callable(state := self._state()):
            self._state = state

    def _start(self) -> object:
        ahead = self._held.lstrip()
        if ahead.startswith(THINK_OPEN):
            self._held = ahead.removeprefix(THINK_OPEN)
            return self._first_thought
        return None if self._may_become(ahead, THINK_OPEN) else self._answer

    def _first_thought(self) -> object:
        self._held = self._held.lstrip()
        return self._thought if self._held else None

    def _thought(self) -> object:
        thought, found = self._take_until(THINK_CLOSE)
        self._out.reasoning += thought
        if not found:
            return None
        self._held = self._held.lstrip().removeprefix(THINK_CLOSE)
        return self._after_thought

    def _after_thought(self) -> object:
        self._held = self._held.lstrip()
        return self._answer if self._held else None

    def _answer(self) -> object:
        if not self._names:
            return self._plain_text
        ahead = self._held.lstrip()
        if ahead.startswith(("{", PYTHON_TAG)):
            return self._open_call
        return None if self._may_become(ahead, PYTHON_TAG) else self._text

    def _plain_text(self) -> object:
        self._out.text += self._take(len(self._held))
        self._is_plain = True
        return None

    def _text(self) -> object:
        text, found = self._take_until(CALL_OPEN)
        self._out.text += text
        return self._open_call if found else None

    def _open_call(self) -> object:
        ahead = self._held.lstrip()
        ahead = ahead.removeprefix(CALL_OPEN if ahead.startswith(CALL_OPEN) else PYTHON_TAG).lstrip()
        key = ahead[1:].lstrip()
        if not self._final and (not ahead or (ahead[0] == "{" and self._may_become(key, *_FIRST_KEYS))):
            return None
        self._opening = self._take(len(self._held) - len(ahead))
        if not (ahead.startswith("{") and key.startswith(_FIRST_KEYS)):
            return self._no_call()
        self._nesting, self._scanned = _Nesting(), 0
        return self._head

    def _head(self) -> object:
        """If the name comes first, the arguments can be passed on as they come."""
        while self._scanned < len(self._held):
            self._nesting.step(char := self._held[self._scanned])
            self._scanned += 1
            if self._nesting.depth == 0:
                return self._whole_call()
            head = char == "{" and _HEAD.fullmatch(self._held, 0, self._scanned)
            if head and head[1] in self._names:
                self._take(self._scanned)
                self._begin(head[1], "{")
                return self._arguments
        return self._no_call() if self._final else None

    def _whole_call(self) -> object:
        call = json_object(self._held[: self._scanned]) or {}
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
        if isinstance(arguments, str):
            arguments = json_object(arguments)
        elif arguments is None and self._opening.strip():  # Without a tag, any object might have a name.
            arguments = {}
        if not (isinstance(name, str) and name in self._names and isinstance(arguments, dict)):
            return self._no_call()
        self._take(self._scanned)
        self._begin(name, json.dumps(arguments))
        return self._after_call

    def _no_call(self) -> object:
        self._out.text += self._opening
        return self._text

    def _begin(self, name: str, arguments: str) -> None:
        self._out.add_call(ToolCall(self.calls, arguments, name, f"call_{secrets.token_hex(12)}"))
        self.calls += 1

    def _arguments(self) -> object:
        if arguments := self._take_to_depth(1):
            self._out.add_call(ToolCall(self.calls - 1, arguments))
        return self._tail if self._nesting.depth == 1 else None

    def _tail(self) -> object:
        # A model may close the tag and forget the last brace.
        if self._may_become(self._held.lstrip(), CALL_CLOSE):
            return None
        if not self._held.lstrip().startswith(CALL_CLOSE):
            self._take_to_depth(0)
            if self._nesting.depth:
                return None
        return self._after_call

    def _after_call(self) -> object:
        if self._one_call:
            return None
        ahead = self._held = self._held.lstrip(" \t\r\n;").removeprefix(CALL_CLOSE).lstrip()
        return None if CALL_CLOSE.startswith(ahead) else self._answer

    def _may_become(self, text: str, *tags: str) -> bool:
        return not self._final and any(len(text) < len(tag) and tag.startswith(text) for tag in tags)

    def _take(self, chars: int) -> str:
        taken, self._held = self._held[:chars], self._held[chars:]
        return taken

    def _take_until(self, tag: str) -> tuple[str, bool]:
        """The text before the tag, less the space that leads up to it; and whether the tag has come."""
        end = self._held.find(tag)
        found = end >= 0
        if not found:
            if self._final:
                return self._take(len(self._held)), False
            end = self._held.rfind(tag[0])
            if end < 0 or not tag.startswith(self._held[end:]):
                end = len(self._held)
        return self._take(len(self._held[:end].rstrip())), found

    def _take_to_depth(self, depth: int) -> str:
        for index, char in enumerate(self._held):
            self._nesting.step(char)
            if self._nesting.depth == depth:
                return self._take(index + 1)
        return self._take(len(self._held))
