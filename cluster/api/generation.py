"""What OpenAI's two generation routes share: their common fields, and the frame of replies and streams."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from functools import partial
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, model_validator
from starlette.responses import Response

from actors.frontend.conversation import CHOICES_AT_ONCE, Conversation
from actors.frontend.options import GenerateOptions, Options
from actors.frontend.replies import Choice, Reply, Usage
from actors.requests import InvalidRequestError
from cluster.api.endpoint import Body, Call, usage_fields
from cluster.api.limits import check_reply
from cluster.api.serializing import Rows, dump, dump_pieces
from cluster.api.transport import EventStream, event

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.
_LONG_EVENT_TOKENS = 512
_PLACEHOLDER = "<text>"


class StreamOptions(Options):
    model_config = ConfigDict(extra="ignore")

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(GenerateOptions, Body):
    model_config = ConfigDict(extra="ignore")

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "logits_processors": ([],),
        "lora_path": (),
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    best_of: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @model_validator(mode="after")
    def _all_choices_are_returned(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequestError(
                "best_of", "is not supported, unless it equals n; ask for n choices with logprobs"
            )
        return self

    @model_validator(mode="after")
    def _prompt_logprobs_come_whole(self) -> Self:
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequestError(
                "prompt_logprobs", "cannot be streamed; use echo with logprobs, or no stream"
            )
        return self


def finite(logprob: float) -> float:
    return max(_LOWEST_LOGPROB, logprob)


class Writer(ABC):
    """Writes a conversation as one route's reply."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, call: Call, body: GenerationBody, conversation: Conversation) -> None:
        prompts, limits = conversation.prompts, call.served.limits
        check_reply("max_tokens", conversation.most_tokens, limits)
        if body.return_token_ids:
            prompt_ids = sum(len(prompt.tokens) for prompt in prompts) * body.n
            check_reply("return_token_ids", conversation.most_tokens + prompt_ids, limits)
        call.admission.choices.resize(
            min(len(prompts) * body.n, CHOICES_AT_ONCE), "n" if body.n > 1 else "prompt"
        )
        self._request = call
        self._tokenizer = call.served.tokenizer
        self._stall_s = call.served.limits.max_stall_s
        self._body = body
        self._conversation = conversation
        self._head: dict[str, Any] = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if body.stream else self.reply_object,
            "created": int(time.time()),
            "model": call.served.name,
        }
        if body.stream and body.stream_options.include_usage:
            self._head["usage"] = None
        self._counts_usage = body.stream_options.include_usage and body.stream_options.continuous_usage_stats
        self._streamed_tokens: Counter[int] = Counter()  # By choice.
        self._only_text = body.logprobs is None and not (body.return_token_ids or self._counts_usage)
        self._templates: dict[int, tuple[bytes, bytes]] = {}  # By choice: what stands around an event's text.

    @abstractmethod
    def content(self, choice: Choice, first: bool) -> dict[str, Any]:
        """The fields that hold a choice's text. `first`: nothing of this choice was written before."""

    @abstractmethod
    def logprobs(self, choice: Choice) -> dict[str, Any]:
        """With iterators for its lists, which are then made while the reply is serialized."""

    def summary(self, reply: Reply) -> dict[str, Any]:
        """What follows the choices in a whole reply."""
        return self.usage(reply.usage)

    def usage(self, usage: Usage) -> dict[str, Any]:
        return usage_fields(usage)

    def token_label(self, token: int) -> str:
        """How logprobs name a token."""
        return (
            f"token_id:{token}"
            if self._body.return_tokens_as_token_ids
            else self._tokenizer.token_text(token)
        )

    def prompt_logprobs(self, choice: Choice) -> dict[str, Any]:
        """The field of that name, if it was asked for."""
        return {} if self._body.prompt_logprobs is None else {"prompt_logprobs": self._ranked_tokens(choice)}

    def _ranked_tokens(self, choice: Choice) -> Iterator[dict[str, Any] | None]:
        """For each place in the prompt: its own token first, and then the likeliest, by their ids."""
        yield None
        for each in choice.prompt_logprobs:
            ranked = {each.token: (each.logprob, each.rank)}
            ranked |= {token: (logprob, rank) for rank, (token, logprob) in enumerate(each.top, 1)}
            yield {
                str(token): {
                    "logprob": finite(logprob),
                    "rank": rank,
                    "decoded_token": self._tokenizer.token_text(token),
                }
                for token, (logprob, rank) in ranked.items()
            }

    async def respond(self) -> Response:
        if self._body.stream:
            return await EventStream.start(self._events(), self._stall_s)
        reply = await self._conversation.reply()
        choices = Rows(self._choice(choice, first=True) for choice in reply.choices)
        tokens = sum(self._tokens(choice, first=True) for choice in reply.choices)
        return await self._request.reply(self._head | {"choices": choices} | self.summary(reply), tokens)

    async def _events(self) -> AsyncGenerator[bytes, None]:
        admission = self._request.admission
        begun: set[int] = set()
        async with aclosing(self._request.chunks(self._conversation, self._later_event)) as chunks:
            async for chunk in chunks:
                piece, first = chunk.choice, chunk.choice.index not in begun
                begun.add(piece.index)
                if (tokens := self._tokens(piece, first=first)) < _LONG_EVENT_TOKENS:
                    data = event(self._chunk(piece, first=True)) if first else self._later_event(piece)
                else:
                    content = self._chunk(piece, first=first)
                    parts = await admission.in_thread(tokens, partial(dump_pieces, content, admission))
                    yield b"data: " + parts[0]
                    for part in parts[1:]:
                        yield part
                        await asyncio.sleep(0)  # Sending to a fast client never waits.
                    admission.release(sum(map(len, parts)))
                    data, parts = b"\n\n", []
                if chunk.usage is not None:
                    if self._body.stream_options.include_usage:
                        data += event(self._head | {"choices": []} | self.usage(chunk.usage))
                    data += b"data: [DONE]\n\n"
                yield data

    def _later_event(self, piece: Choice) -> bytes:
        """For any piece but a choice's first. Most differ from one another only in their text."""
        if not self._only_text or piece.reasoning or piece.tool_calls or piece.finish_reason:
            return event(self._chunk(piece, first=False))
        if (template := self._templates.get(piece.index)) is None:
            sample = event(self._chunk(Choice(piece.index, _PLACEHOLDER), first=False))
            before, _, after = sample.rpartition(dump(_PLACEHOLDER))
            template = self._templates[piece.index] = before, after
        return dump(piece.text).join(template)

    def _chunk(self, piece: Choice, *, first: bool) -> dict[str, Any]:
        chunk = self._head | {"choices": Rows([self._choice(piece, first=first)])}
        if self._counts_usage:
            self._streamed_tokens[piece.index] += len(piece.token_ids)
            prompt = len(self._conversation.prompts[piece.index // self._body.n].tokens)
            made = self._streamed_tokens[piece.index]
            chunk["usage"] = {
                "prompt_tokens": prompt,
                "completion_tokens": made,
                "total_tokens": prompt + made,
            }
        return chunk

    def _tokens(self, choice: Choice, *, first: bool) -> int:
        """About how many the choice's JSON holds."""
        tokens = (len(choice.text) + len(choice.reasoning)) // 4 + len(choice.token_ids)
        if first and self._body.return_token_ids:
            tokens += len(self._conversation.prompts[choice.index // self._body.n].tokens)
        tokens += len(choice.prompt_logprobs) * (1 + (self._body.prompt_logprobs or 0))
        return 1 + tokens + len(choice.logprobs) * (1 + (self._body.logprobs or 0))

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
