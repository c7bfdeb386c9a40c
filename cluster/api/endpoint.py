"""What all routes with a JSON body share: one way from bytes to a handler, and from its errors to replies."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import ConfigDict, model_validator
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from actors.options import NamespaceOptions, Options
from actors.requests import CachePolicy, InvalidRequestError
from actors.text.caching import cache_policy
from actors.text.prompts import Encoder, Prompt
from actors.text.replies import Usage
from actors.text.rerank import Reranker
from actors.text.tokenizer import Tokenizer
from cluster.api.errors import ApiError, ErrorShape, error_response, openai_error
from cluster.api.limits import check_sizes, parse_json, read_body
from cluster.api.service import ClusterService
from cluster.api.settings import Limits, Tenant
from cluster.api.tenants import Keyring, PublicPrefixes, within_terms
from cluster.api.transport import while_connected

_INLINE_PARSE_BYTES = 16 * 2**10  # Below this, parsing takes less time than a trip to a thread.
_CLIENT_CLOSED = 499  # Nobody reads this reply but the access log.


class Body(Options):
    model_config = ConfigDict(extra="ignore")

    # Known fields that would change the answer, each with the values at which it would not.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, data: dict[str, Any]) -> dict[str, Any]:
        for name, harmless in cls.unsupported.items():
            if data.get(name) is not None and data[name] not in harmless:
                raise InvalidRequestError(name, "is not supported")
        return data


@dataclass(frozen=True, slots=True)
class Served:
    """The model that an app serves, and on what terms."""

    name: str
    service: ClusterService
    tokenizer: Tokenizer
    reranker: Reranker | None  # None if the default labels or question do not suit the model.
    limits: Limits
    keyring: Keyring
    public_prefixes: PublicPrefixes

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"model: {name[:200]!r} does not exist; this server has {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")


@dataclass(frozen=True, slots=True)
class Call:
    """What a handler gets beside the body."""

    served: Served
    encoder: Encoder
    tenant: Tenant
    began_at: float = field(default_factory=time.time)

    def policy(self, options: NamespaceOptions, prompt: Prompt) -> CachePolicy:
        """Every route gets its cache policy here, once for each prompt. It may be called from any thread."""
        public = self.served.public_prefixes.length(prompt.tokens, self.encoder.info.tokens_per_block)
        return within_terms(
            replace(cache_policy(options, prompt), public_tokens=public, began_at=self.began_at), self.tenant
        )


B = TypeVar("B", bound=Body)


@dataclass(frozen=True, slots=True)
class Endpoint(Generic[B]):
    path: str
    body: type[B]
    handler: Callable[[Call, B], Awaitable[Response]]
    error_shape: ErrorShape = openai_error

    async def respond(self, served: Served, request: Request) -> Response:
        try:
            tenant = served.keyring.identify(request)  # Before a byte of the body is read.
            data = await read_body(request, served.limits)
            return await while_connected(request.receive, self._handle(served, tenant, data))
        except ClientDisconnect:
            return Response(status_code=_CLIENT_CLOSED)
        except Exception as error:
            return error_response(ApiError.of(error), self.error_shape)

    async def _handle(self, served: Served, tenant: Tenant, data: bytes) -> Response:
        if len(data) <= _INLINE_PARSE_BYTES:
            body = self._parse(data, served.limits)
        else:
            body = await asyncio.to_thread(self._parse, data, served.limits)
        served.check_name(body.model)
        await served.service.ready()
        return await self.handler(Call(served, Encoder(served.tokenizer, served.service.info), tenant), body)

    def _parse(self, data: bytes, limits: Limits) -> B:
        fields = parse_json(data, limits)
        check_sizes({name: fields[name] for name in self.body.model_fields if name in fields}, limits)
        return self.body.parse(fields)


def usage_fields(usage: Usage) -> dict[str, Any]:
    """The end of a reply from the model, in OpenAI's form."""
    return {
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {
                "cached_tokens": usage.cached_tokens,
                "cache_write_tokens": usage.cache_write_tokens,
            },
        },
    } | cache_fields(usage)


def cache_fields(usage: Usage) -> dict[str, Any]:
    """What every reply from the model says of the cache, whatever its API."""
    report = usage.kv_cache
    return {
        "kv_cache": {
            "replica": report.replica or None,
            "hit_tokens": report.hit_tokens,
            "miss_reason": report.miss_reason,
        }
        | ({} if report.priority_capped_at is None else {"priority_capped_at": report.priority_capped_at}),
    }
