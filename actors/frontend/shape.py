"""What a chat's reply may hold beside plain text. Its parser and its grammar both follow this."""

from dataclasses import dataclass
from typing import Literal

from actors.frontend.formats.table import HERMES, THINK, Format, Reasoning
from actors.frontend.messages import Chat
from actors.frontend.model_format import model_format
from actors.frontend.tokenizer import Tokenizer
from actors.frontend.tools import Function

Thinking = Literal["never", "possible", "begun"]  # Begun: the prompt has opened it.


@dataclass(frozen=True, slots=True)
class ReplyShape:
    thinking: Thinking = "never"
    reasoning: Reasoning = THINK
    tools: tuple[Function, ...] = ()  # Those that may be called.
    must_call: bool = False
    one_call: bool = False
    format: Format = HERMES  # Of forced calls. The parser reads them all.
    past_ids: frozenset[str] = frozenset()  # Of the calls so far.
    new_message: bool = False  # The reply is a message from its beginning.
    continued: bool = False  # The prompt ends inside the reply.

    @property
    def think_open(self) -> str:
        return self.reasoning.open

    @property
    def think_close(self) -> str:
        return self.reasoning.close


def reply_shape(chat: Chat, tokenizer: Tokenizer, rendered: str) -> ReplyShape:
    choice, model = chat.tool_choice, model_format(tokenizer)
    functions = [] if choice.mode == "none" else [tool.function for tool in chat.tools]
    return ReplyShape(
        thinking=_thinking(chat, model.reasoning, rendered.rstrip()),
        reasoning=model.reasoning or THINK,
        tools=tuple(each for each in functions if choice.names is None or each.name in choice.names),
        must_call=choice.mode == "required",
        one_call=choice.once or not chat.parallel_tool_calls,
        format=model.format,
        past_ids=frozenset(call.id for message in chat.messages for call in message.tool_calls),
        new_message=not chat.continue_final_message,
        continued=chat.continue_final_message,
    )


def _thinking(chat: Chat, reasoning: Reasoning | None, rendered: str) -> Thinking:
    if reasoning is None:
        return "never"
    if rendered.endswith(reasoning.open):
        return "begun"
    return "never" if rendered.endswith(reasoning.close) or chat.continue_final_message else "possible"
