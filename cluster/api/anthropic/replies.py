"""A conversation as a message, or as the events that build one."""

import secrets
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from pydantic_core import from_json

from actors.frontend.conversation import Conversation
from actors.frontend.replies import Choice, ToolCall, Usage
from actors.frontend.tools import json_object
from cluster.api.anthropic.bodies import MessagesBody
from cluster.api.endpoint import Call, cache_fields
from cluster.api.transport import event

_HOUR_S = 3600
_CHECKED_GROWTH = 1 + 1 / 64


class MessageWriter:
    def __init__(self, call: Call, body: MessagesBody, conversation: Conversation) -> None:
        self._call = call
        self._body = body
        self._conversation = conversation
        self._shows_thinking = body.thinking is None or body.thinking.display != "omitted"
        self._head = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": call.served.name,
        }

    async def message(self) -> dict[str, Any]:
        reply = await self._conversation.reply()
        (choice,) = reply.choices
        blocks = [_thinking(self._shown(choice.reasoning))] if choice.reasoning else []
        blocks += [{"type": "text", "text": choice.text}] if choice.text else []
        blocks += [_tool_use(call, json_object(call.arguments) or {}) for call in choice.tool_calls]
        return self._head | {"content": blocks} | self._ending(choice, reply.usage) | _usage(reply.usage)

    async def events(self) -> AsyncGenerator[bytes, None]:
        blocks, begun = _Blocks(), False
        chunks = self._call.chunks(self._conversation, lambda piece: b"".join(self._deltas(piece, blocks)))
        async with aclosing(chunks):
            async for chunk in chunks:
                events: list[bytes] = []
                if not begun:
                    empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
                    start = self._head | empty | _usage(self._conversation.usage())
                    events, begun = [_event("message_start", message=start)], True
                events += self._deltas(chunk.choice, blocks)
                if chunk.usage:
                    ending = self._ending(chunk.choice, chunk.usage)
                    events += blocks.close()
                    events += [
                        _event("message_delta", delta=ending, **_usage(chunk.usage)),
                        _event("message_stop"),
                    ]
                if events:
                    yield b"".join(events)

    def _deltas(self, piece: Choice, blocks: "_Blocks") -> Iterator[bytes]:
        calls = list(piece.tool_calls)
        if calls and calls[0].name is None:  # Its block is the open one.
            yield from blocks.arguments(calls.pop(0).arguments)
        if piece.reasoning:
            yield from blocks.enter(_thinking(""))
            yield blocks.delta("thinking_delta", thinking=self._shown(piece.reasoning))
        if piece.text:
            yield from blocks.enter({"type": "text", "text": ""})
            yield blocks.delta("text_delta", text=piece.text)
        for call in calls:
            yield from blocks.enter(_tool_use(call, {}))
            yield from blocks.arguments(call.arguments)

    def _shown(self, thinking: str) -> str:
        return thinking if self._shows_thinking else ""

    def _ending(self, choice: Choice, usage: Usage) -> dict[str, Any]:
        if choice.finish_reason == "length":
            spent = usage.completion_tokens >= self._body.max_tokens
            reason = "max_tokens" if spent else "model_context_window_exceeded"
        elif choice.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if choice.stop_reason else "end_turn"
        return {"stop_reason": reason, "stop_sequence": choice.stop_reason}


class _Blocks:
    """A stream has one content block open at a time."""

    def __init__(self) -> None:
        self._index = -1
        self._open: dict[str, Any] | None = None
        self._input = _Input()

    def enter(self, block: dict[str, Any]) -> Iterator[bytes]:
        if block != self._open:
            yield from self.close()
            self._index, self._open, self._input = self._index + 1, block, _Input()
            yield _event("content_block_start", index=self._index, content_block=block)

    def delta(self, kind: str, **fields: str) -> bytes:
        return _event("content_block_delta", index=self._index, delta={"type": kind, **fields})

    def arguments(self, text: str, *, last: bool = False) -> Iterator[bytes]:
        if checked := self._input.add(text, last):
            yield self.delta("input_json_delta", partial_json=checked)

    def close(self) -> Iterator[bytes]:
        if self._open:
            yield from self.arguments("", last=True)
            yield _event("content_block_stop", index=self._index)


class _Input:
    """A call's arguments, for as long as they can begin a JSON object: the SDKs raise at anything else.

    A check reads all of them. So long ones are checked only when they have grown by a share of their length.
    """

    def __init__(self) -> None:
        self._text = bytearray()
        self._checked = self._sent = 0

    def add(self, text: str, last: bool) -> str:
        """What may be sent now."""
        self._text += text.encode()
        if not last and len(self._text) < self._checked * _CHECKED_GROWTH:
            return ""
        self._checked = len(self._text)
        try:
            value = from_json(self._text, allow_partial=True, allow_inf_nan=False)
        except ValueError:
            return ""
        if not isinstance(value, dict):
            return ""
        start, self._sent = self._sent, len(self._text)
        return self._text[start:].decode()


def _event(kind: str, **fields: object) -> bytes:
    return f"event: {kind}\n".encode() + event({"type": kind, **fields})


def _thinking(text: str) -> dict[str, Any]:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _tool_use(call: ToolCall, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _usage(usage: Usage) -> dict[str, Any]:
    """Here the three counts of input add up to the prompt."""
    written = usage.cache_write_tokens
    lasting = sum(tokens for lifetime_s, tokens in usage.written_tokens.items() if lifetime_s >= _HOUR_S)
    counts = {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens - written,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": written,
        "cache_creation": {
            "ephemeral_5m_input_tokens": written - lasting,
            "ephemeral_1h_input_tokens": lasting,
        },
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
    return {"usage": counts} | cache_fields(usage)
