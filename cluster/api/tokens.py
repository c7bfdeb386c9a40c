"""POST /tokenize and /detokenize"""

import asyncio
from typing import Any

from pydantic import ConfigDict
from starlette.responses import Response

from actors.options import TokenIds, check_tokens
from actors.text.prompts import PromptOrChat
from cluster.api.chat import UNSUPPORTED_IN_PROMPT
from cluster.api.endpoint import Body, Call
from cluster.api.transport import json_response


class PromptBody(PromptOrChat, Body):
    model_config = ConfigDict(extra="ignore")

    unsupported = UNSUPPORTED_IN_PROMPT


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
