"""What OpenAI's two generation routes share: their common fields, and the frame of replies and streams."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, model_validator
from starlette.responses import Response

from actors.options import GenerateOptions, Options
from actors.requests import InvalidRequestError
from actors.text.conversation import Conversation
from actors.text.replies import Choice
from cluster.api.endpoint import Body, Call, usage_fields
from cluster.api.limits import check_reply
from cluster.api.transport import EventStream, event, json_response

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class StreamOptions(Options):
    model_config = ConfigDict(extra="ignore")

    include_usage: bool = False


class GenerationBody(GenerateOptions, Body):
    model_config = ConfigDict(extra="ignore")

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "structured_outputs": ({},),
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "logits_processors": ([],),
        "prompt_logprobs": (),
        "truncate_prompt_tokens": (),
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    best_of: int | None = None
    return_token_ids: bool = False

    @model_validator(mode="after")
    def _all_choices_are_returned(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequestError("best_of", "is not supported, unless it equals n")
        return self


def finite(logprob: float) -> float:
    return max(_LOWEST_LOGPROB, logprob)


class Writer(ABC):
    """Writes a conversation as one route's reply."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, call: Call, body: GenerationBody, conversation: Conversation) -> None:
        check_reply(conversation.most_tokens, call.served.limits)
        self._tokenizer = call.served.tokenizer
        self._stall_s = call.served.limits.max_stall_s
        self._body = body
        self._conversation = conversation
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if body.stream else self.reply_object,
            "created": int(time.time()),
            "model": call.served.name,
        }

    @abstractmethod
    def content(self, choice: Choice, first: bool) -> dict[str, Any]:
        """The fields that hold a choice's text. `first`: nothing of this choice was written before."""

    @abstractmethod
    def logprobs(self, choice: Choice) -> dict[str, Any]: ...

    async def respond(self) -> Response:
        if self._body.stream:
            return await EventStream.start(self._events(), self._stall_s)
        reply = await self._conversation.reply()
        choices = [self._choice(choice, first=True) for choice in reply.choices]
        return json_response(self._head | {"choices": choices} | usage_fields(reply.usage))

    async def _events(self) -> AsyncGenerator[bytes, None]:
        include_usage = self._body.stream_options.include_usage
        head = self._head | ({"usage": None} if include_usage else {})
        begun: set[int] = set()
        async with aclosing(self._conversation.stream()) as chunks:
            async for chunk in chunks:
                piece = chunk.choice
                data = event(head | {"choices": [self._choice(piece, first=piece.index not in begun)]})
                begun.add(piece.index)
                if chunk.usage is not None:
                    if include_usage:
                        data += event(head | {"choices": []} | usage_fields(chunk.usage))
                    data += b"data: [DONE]\n\n"
                yield data

    def _choice(self, choice: Choice, *, first: bool) -> dict[str, Any]:
        fields = {
            "index": choice.index,
            **self.content(choice, first),
            "logprobs": None if self._body.logprobs is None else self.logprobs(choice),
            "finish_reason": choice.finish_reason,
        }
        if choice.finish_reason:
            fields["stop_reason"] = choice.stop_reason
        if self._body.return_token_ids:
            fields["token_ids"] = choice.token_ids
            if first:
                fields["prompt_token_ids"] = self._conversation.prompts[choice.index // self._body.n].tokens
        return fields
