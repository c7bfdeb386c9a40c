"""POST /v1/score, /v1/rerank and /v2/rerank"""

import secrets
import time
from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, ConfigDict, Field
from starlette.responses import Response

from actors.frontend.allowance import TOKEN_BYTES
from actors.frontend.options import CacheOptions
from actors.frontend.scoring import Scoring, score
from actors.requests import InvalidRequestError
from cluster.api.endpoint import Body, Call, usage_fields
from cluster.api.limits import check_reply
from cluster.api.serializing import Rows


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
    scores = len(body.items) * (1 + len(body.label_token_ids))  # An item counts as a token does.
    check_reply("items", scores, call.served.limits)
    call.admission.hold(scores * TOKEN_BYTES)
    result = await score(call.service, await call.prepare(partial(body.encode, call.encoder, call.policy)))
    head = {"object": "scoring", "model": call.served.name, "created": int(time.time())}
    return await call.reply(head | {"scores": Rows(result.scores)} | usage_fields(result.usage), scores)


async def rerank(call: Call, body: RerankBody) -> Response:
    """Order documents by their relevance to a query."""
    if call.served.reranker is None:
        raise InvalidRequestError("model", "to rerank with it, the server needs a rerank template and labels")
    check_reply("documents", min(len(body.documents), body.top_n or len(body.documents)), call.served.limits)
    encode = partial(
        call.served.reranker.encode,
        call.encoder,
        body.query,
        body.documents,
        partial(call.policy, body),
        body.max_tokens_per_doc,
    )
    result = await score(call.service, await call.prepare(encode))
    relevance = [yes for yes, _ in result.scores]
    best = sorted(range(len(relevance)), key=lambda index: -relevance[index])[: body.top_n]
    results = Rows(
        {"index": index, "relevance_score": relevance[index]}
        | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
        for index in best
    )
    head = {"id": f"rerank-{secrets.token_hex(16)}", "object": "list", "model": call.served.name}
    return await call.reply(head | {"results": results} | usage_fields(result.usage), call.body_bytes // 4)
