"""What a chat's reply may hold beside plain text. Its parser and its grammar both follow this."""

from dataclasses import dataclass
from typing import Literal

from actors.frontend.tools import Function

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


@dataclass(frozen=True, slots=True)
class ReplyShape:
    thinking: Literal["never", "possible", "begun"] = "never"  # Begun: the prompt has opened it.
    tools: tuple[Function, ...] = ()  # Those that may be called.
    must_call: bool = False
    one_call: bool = False
    bare_calls: bool = False  # The model writes a call as Llama 3 does: JSON with no tags around it.
    continued: bool = False  # The prompt ends inside the reply.
