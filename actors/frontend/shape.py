"""What a chat's reply may hold beside plain text. Its parser and its grammar both follow this."""

from dataclasses import dataclass
from typing import Literal

from actors.frontend.messages import Chat
from actors.frontend.tokenizer import Tokenizer
from actors.frontend.tools import CALL_OPEN, Function

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


@dataclass(frozen=True, slots=True)
class ReplyShape:
    thinking: Literal["never", "possible", "begun"] = "never"  # Begun: the prompt has opened it.
    tools: tuple[Function, ...] = ()  # Those that may be called.
    must_call: bool = False
    one_call: bool = False
    bare_calls: bool = False  # The model writes a call as Llama 3 does: JSON with no tags around it.
    continued: bool = False  # The prompt ends inside the reply.
    think_close: str = THINK_CLOSE


def reply_shape(chat: Chat, tokenizer: Tokenizer, rendered: str) -> ReplyShape:
    choice, template = chat.tool_choice, tokenizer.tool_template or CALL_OPEN
    functions = [] if choice.mode == "none" else [tool.function for tool in chat.tools]
    return ReplyShape(
        thinking=_thinking(chat, tokenizer, rendered.rstrip()),
        tools=tuple(each for each in functions if choice.names is None or each.name in choice.names),
        must_call=choice.mode == "required",
        one_call=choice.once or not chat.parallel_tool_calls,
        bare_calls=CALL_OPEN not in template and '"parameters"' in template,
        continued=chat.continue_final_message,
    )


def _thinking(chat: Chat, tokenizer: Tokenizer, rendered: str) -> Literal["never", "possible", "begun"]:
    if THINK_CLOSE not in (tokenizer.chat_template or "") and THINK_CLOSE not in tokenizer.added_tokens:
        return "never"
    if rendered.endswith(THINK_OPEN):
        return "begun"
    return "never" if rendered.endswith(THINK_CLOSE) or chat.continue_final_message else "possible"
