"""What a chat template can take, found out by rendering small chats through it."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from actors.requests import InvalidRequestError

Turn = dict[str, Any]  # A message as a template gets it.

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SAID = "saltern_said"
_PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}}
_FUNCTION = {"name": "tide", "description": "When.", "parameters": _PARAMETERS | {"required": ["port"]}}


class Traits:
    """A template takes a chat if it raises nothing and writes all that was said, in the order given.

    A checkpoint may have a second template for chats with tools, so each kind of chat has its own traits.
    """

    def __init__(self, render: Callable[..., str], *, with_tools: bool) -> None:
        self._render = render
        self._with_tools = with_tools

    @cached_property
    def lists_tools(self) -> bool:
        tool = {"type": "function", "function": _FUNCTION | {"name": _SAID}}
        return _SAID in self._text([{"role": "user", "content": "Hello"}], tools=[tool])

    @cached_property
    def takes_undescribed_tools(self) -> bool:
        tool = {"type": "function", "function": {"name": "tide", "parameters": _PARAMETERS}}
        return self._takes("user", tools=[tool])

    @cached_property
    def takes_system(self) -> bool:
        """Some write it into a final user message, and so lose it after a tool's result."""
        in_tool_loop = self._with_tools and self.takes_calls and self.takes_results
        return self._takes("system user call tool" if in_tool_loop else "system user")

    @cached_property
    def takes_developer(self) -> bool:
        """To copy any role into a header is not to know this one."""
        known, unknown = (self._text(_chat(f"{role} user")).lower() for role in ("developer", "stranger"))
        return self._takes("developer user") and known != unknown.replace("stranger", "developer")

    @cached_property
    def takes_several_systems(self) -> bool:
        return self._takes_with_either_role("system {0} {0} user")

    @cached_property
    def takes_late_system(self) -> bool:
        in_tool_loop = " call tool {0}" if self.takes_calls and self.takes_results else ""
        return self._takes_with_either_role("user {0} assistant {0} user" + in_tool_loop)

    @cached_property
    def takes_system_alone(self) -> bool:
        return self._takes("system")

    @cached_property
    def takes_assistant_first(self) -> bool:
        return self._takes("assistant user")

    @cached_property
    def takes_assistant_after_system(self) -> bool:
        return self._takes("system assistant user")

    @cached_property
    def takes_repeated_roles(self) -> bool:
        return self._takes("user user assistant assistant user")

    @cached_property
    def takes_empty_replies(self) -> bool:
        return self._takes("user silence user")

    @cached_property
    def takes_calls(self) -> bool:
        return f"{_SAID}1" in self._text(_chat("user call tool"))

    @cached_property
    def takes_results(self) -> bool:
        return f"{_SAID}2" in self._text(_chat("user call tool"))

    @cached_property
    def takes_several_calls(self) -> bool:
        user, first, second, *results = _chat("user call call tool tool")
        first["tool_calls"] += second["tool_calls"]
        return _in_order(self._text([user, first, *results]), 5)

    @cached_property
    def takes_any_id(self) -> bool:
        return self._takes("user call tool", id_prefix="call_0123456789_")

    @cached_property
    def takes_text_arguments(self) -> bool:
        chat = _chat("user call tool")
        chat[1]["tool_calls"][0]["function"]["arguments"] = f"{_SAID}1"
        return _in_order(self._text(chat), 3)

    @cached_property
    def takes_user_after_result(self) -> bool:
        return self._takes("user call tool user assistant user")

    @cached_property
    def thinking_switch(self) -> str:
        """The variable that turns thinking on and off."""
        for name in ("enable_thinking", "thinking"):
            if len({self._text(_chat("user"), variables={name: on}) for on in (True, False)}) > 1:
                return name
        return "enable_thinking"

    def effort(self, wanted: str) -> str:
        """The nearest that the template takes, and of two the higher. Clients send theirs to any model."""
        if wanted not in _EFFORTS:
            return wanted
        place = _EFFORTS.index(wanted)
        return min(
            reversed(self._efforts), key=lambda each: abs(_EFFORTS.index(each) - place), default=wanted
        )

    @cached_property
    def _efforts(self) -> list[str]:
        return [each for each in _EFFORTS if self._takes("user", variables={"reasoning_effort": each})]

    def _takes_with_either_role(self, roles: str) -> bool:
        either = ("system", "developer") if self.takes_developer else ("system",)
        return all(self._takes(roles.format(role)) for role in either)

    def _takes(self, roles: str, id_prefix: str = "call0000", **options: Any) -> bool:
        chat = _chat(roles, id_prefix)
        return _in_order(self._text(chat, **options), len(chat) - roles.count("silence"))

    def _text(self, chat: list[Turn], **options: Any) -> str:
        """Empty if the template refuses."""
        if "tools" not in options and self._with_tools and self.lists_tools:
            options["tools"] = [{"type": "function", "function": _FUNCTION}]
        try:
            return self._render(chat, **options)
        except InvalidRequestError:
            return ""


def _chat(roles: str, id_prefix: str = "call0000") -> list[Turn]:
    """Each message says its number. `call` and `silence` are the assistant's."""
    chat: list[Turn] = []
    unanswered: list[str] = []
    for number, role in enumerate(roles.split()):
        said = f"{_SAID}{number}"
        if role == "call":
            unanswered.append(f"{id_prefix}{number}")
            function = {"name": "tide", "arguments": {"port": said}}
            call = {"id": unanswered[-1], "type": "function", "function": function}
            chat.append({"role": "assistant", "content": "", "tool_calls": [call]})
        elif role == "tool":
            chat.append({"role": role, "content": said, "tool_call_id": unanswered.pop(0)})
        elif role == "silence":
            chat.append({"role": "assistant", "content": ""})
        else:
            chat.append({"role": role, "content": said})
    return chat


def _in_order(text: str, count: int) -> bool:
    numbers = list(dict.fromkeys(re.findall(rf"{_SAID}(\d)", text)))
    return len(numbers) == count and numbers == sorted(numbers)
