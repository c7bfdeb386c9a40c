"""POST /v1/score, /v1/rerank and /v2/rerank"""

import asyncio
import secrets
import time
from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, ConfigDict, Field
from starlette.responses import Response

from actors.options import CacheOptions
from actors.requests import InvalidRequestError
from actors.text.scoring import Scoring, score
from cluster.api.endpoint import Body, Call, usage_fields
from cluster.api.transport import json_response


class ScoreBody(Scoring, Body):
    model_config = ConfigDict(extra="ignore")


def _document_text(document: object) -> str:
    text = document.get("text") if isinstance(document, dict) else document
    if not isinstance(text, str):
        raise ValueError('must be text, or an object with "text"')
    return text


Document = Annotated[str, BeforeValidator(_document_text, json_schema_input_type=str | dict[str, Any])]


class RerankBody(CacheOptions, Body):
    model_config = ConfigDict(extra="ignore")

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "rank_fields": ([], ["text"]),
        "max_chunks_per_doc": (),
        "truncate_prompt_tokens": (),
    }

    query: str
    documents: list[Document] = Field(fail_fast=True)
    top_n: int | None = Field(default=None, ge=1)
    return_documents: bool = True
    max_tokens_per_doc: int | None = Field(default=None, ge=1, lt=2**31)


class RerankV2Body(RerankBody):
    return_documents: bool = False


async def score_items(call: Call, body: ScoreBody) -> Response:
    """The probabilities of some label tokens after the query and each item."""
    request = await asyncio.to_thread(body.encode, call.encoder, call.policy)
    result = await score(call.served.service, request)
    head = {"object": "scoring", "model": call.served.name, "created": int(time.time())}
    return json_response(head | {"scores": result.scores} | usage_fields(result.usage))


async def rerank(call: Call, body: RerankBody) -> Response:
    """Order documents by their relevance to a query."""
    if call.served.reranker is None:
        raise InvalidRequestError("model", "to rerank with it, the server needs a rerank template and labels")
    request = await asyncio.to_thread(
        call.served.reranker.encode,
        call.encoder,
        body.query,
        body.documents,
        partial(call.policy, body),
        body.max_tokens_per_doc,
    )
    result = await score(call.served.service, request)
    relevance = [yes for yes, _ in result.scores]
    best = sorted(range(len(relevance)), key=lambda index: -relevance[index])[: body.top_n]
    results = [
        {"index": index, "relevance_score": relevance[index]}
        | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
        for index in best
    ]
    head = {"id": f"rerank-{secrets.token_hex(16)}", "object": "list", "model": call.served.name}
    return json_response(head | {"results": results} | usage_fields(result.usage))
