"""POST /tokenize and /detokenize"""

import asyncio
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator
from starlette.responses import Response

from actors.options import TokenIds, check_tokens
from actors.requests import InvalidRequestError
from actors.text.messages import Chat, Message
from actors.text.prompts import Encoder, OneText
from cluster.api.chat import UNSUPPORTED_IN_PROMPT
from cluster.api.endpoint import Body, Call
from cluster.api.transport import json_response


class PromptBody(Chat, Body):
    """A prompt or messages, which become the same tokens as on the generation routes."""

    model_config = ConfigDict(extra="ignore")

    unsupported = UNSUPPORTED_IN_PROMPT

    prompt: OneText | None = None
    messages: list[Message] = Field([], min_length=1, fail_fast=True)
    add_special_tokens: bool | None = None  # True for a prompt. A chat template writes its own.

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise InvalidRequestError("prompt", "give either prompt or messages")
        return self

    def encode(self, encoder: Encoder) -> list[int]:
        if self.prompt is None:
            text = self.render(encoder.tokenizer)
            return encoder.tokens(text, "messages", add_special_tokens=self.add_special_tokens is True)
        return encoder.tokens(self.prompt, "prompt", add_special_tokens=self.add_special_tokens is not False)


class TokenizeBody(PromptBody):
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: TokenIds


async def tokenize(call: Call, body: TokenizeBody) -> Response:
    """The token ids of a prompt or of messages."""
    encoder = call.encoder

    def work() -> dict[str, Any]:
        tokens = body.encode(encoder)
        names = list(map(encoder.tokenizer.token_name, tokens)) if body.return_token_strs else None
        limit = encoder.info.max_seq_len
        return {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": names}

    return json_response(await asyncio.to_thread(work))


async def detokenize(call: Call, body: DetokenizeBody) -> Response:
    """The text of token ids, special tokens included."""
    check_tokens(body.tokens, call.encoder.info, "tokens")
    return json_response({"prompt": await asyncio.to_thread(call.encoder.tokenizer.decode, body.tokens)})
