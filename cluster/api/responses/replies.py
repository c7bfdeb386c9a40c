"""A conversation as a response, or as the events that build one."""

import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from itertools import count
from typing import Any

from actors.frontend.conversation import Conversation
from actors.frontend.replies import Choice, Usage
from cluster.api.endpoint import Call, cache_fields
from cluster.api.errors import ApiError
from cluster.api.responses.output import Output
from cluster.api.responses.storing import Reservation
from cluster.api.responses.tools import Toolbox
from cluster.api.serializing import dump, dump_checked

_COPIES = 4  # Of what a response repeats of its request: its own, and those in events on their way out.
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponseWriter:
    """Make it in a thread: it serializes what the response repeats of its request, which may be large."""

    def __init__(
        self,
        call: Call,
        reservation: Reservation,
        echoed: dict[str, Any],
        toolbox: Toolbox,
        conversation: Conversation,
    ) -> None:
        self._call = call
        self._reservation = reservation
        self._conversation = conversation
        self._output = Output(toolbox)
        self._numbers = count()
        own = {
            "id": reservation.name,
            "object": "response",
            "created_at": int(call.began_at),
            "model": call.served.name,
        }
        self._head = b",".join(
            dump(name) + b":" + dump_checked(value, name, call.admission)
            for name, value in (own | echoed).items()
        )
        call.admission.hold(_COPIES * len(self._head))

    async def whole(self) -> bytes:
        reply = await self._conversation.reply()
        (choice,) = reply.choices
        deque(self._output.read(choice), maxlen=0)
        return await self._finished(choice, reply.usage)

    async def events(self) -> AsyncGenerator[bytes, None]:
        chunks, begun = self._call.chunks(self._conversation, self._deltas), False
        async with aclosing(chunks), AsyncExitStack() as ending:
            ending.callback(self._reservation.release)
            async for chunk in chunks:
                events = []
                if not begun:
                    response, begun = self._response("in_progress"), True
                    events = [self._about(stage, response) for stage in ("created", "in_progress")]
                yield b"".join([*events, self._deltas(chunk.choice)])
                if chunk.usage:
                    yield self._about(_status(chunk.choice), await self._finished(chunk.choice, chunk.usage))

    def failure(self, error: ApiError) -> bytes:
        """Agents read the failed response, and OpenAI's clients raise on the error that follows it."""
        cause = {"code": _ERROR_CODES.get(error.status, "server_error"), "message": error.message}
        failed = self._about("failed", self._response("failed", error=cause))
        return failed + self._event("error", cause | {"param": error.field, "error": cause})

    async def _finished(self, choice: Choice, usage: Usage) -> bytes:
        status = _status(choice)
        ending: dict[str, Any] = {"completed_at": int(time.time())}
        if status == "incomplete":
            ending = {"incomplete_details": {"reason": "max_output_tokens"}}
        ending |= {"usage": _usage(usage)} | cache_fields(usage)
        response = self._response(status, **ending)
        if self._reservation.held and not await self._reservation.fill(self._output.items, response):
            return self._response(status, **ending)  # It now says that it is not stored.
        return response

    def _response(self, status: str, **fields: object) -> bytes:
        unset = dict.fromkeys(("error", "incomplete_details", "completed_at", "usage"))
        rest = (
            {"status": status, "store": self._reservation.held, "output": self._output.items} | unset | fields
        )
        return b"{" + self._head + b"," + dump(rest)[1:]

    def _deltas(self, piece: Choice) -> bytes:
        return b"".join(self._event(f"response.{kind}", fields) for kind, fields in self._output.read(piece))

    def _about(self, stage: str, response: bytes) -> bytes:
        return self._event(f"response.{stage}", {}, b',"response":' + response)

    def _event(self, kind: str, fields: dict[str, Any], more: bytes = b"") -> bytes:
        data = dump({"type": kind, "sequence_number": next(self._numbers), **fields})
        return b"event: %b\ndata: %b%b}\n\n" % (kind.encode(), data[:-1], more)


def _status(choice: Choice) -> str:
    return "incomplete" if choice.finish_reason == "length" else "completed"


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
