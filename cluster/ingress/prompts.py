"""A prompt on its way to the replicas. All its choices share the work of hashing and sending it."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from actors.requests import GenerateRequest, ModelInfo, Request, ScoreRequest
from cluster.ingress.member import Member
from kvcache.keys import Chain

_WORTH_A_CALL_TOKENS = 1024  # A shorter prompt costs less to send again than a call of its own does.


class _Parcel:
    """A call that has a replica keep a prompt's tokens until it is cancelled."""

    def __init__(self, member: Member, request: GenerateRequest) -> None:
        self.name = secrets.token_hex(8)
        self.users = 0
        self.arrived: asyncio.Future[None] = asyncio.Future()
        self.call = asyncio.create_task(self._hold(member, request))

    async def _hold(self, member: Member, request: GenerateRequest) -> None:
        call = member.stream("hold_prompt", self.name, request.prompt, caller=request.cache.tenant)
        try:
            async with aclosing(call):
                async for _ in call:
                    self.arrived.set_result(None)
        except Exception as error:
            if not self.arrived.done():  # Otherwise the choices meet the same failure in their own calls.
                self.arrived.set_exception(error)


class RoutedPrompt:
    def __init__(self, request: Request, reuses: bool) -> None:
        self._request = request
        self._reusable = _reusable_tokens(request) if reuses else []
        self._chains: dict[str, Chain] = {}  # By fingerprint.
        self._parcels: dict[Member, _Parcel] = {}

    def chain(self, info: ModelInfo) -> Chain:
        """Of the tokens that may come from a cache."""
        if (chain := self._chains.get(info.fingerprint)) is None:
            chain = self._request.cache.chain(info.fingerprint, info.tokens_per_block, self._reusable)
            self._chains[info.fingerprint] = chain
        return chain

    @asynccontextmanager
    async def held_by(self, member: Member) -> AsyncIterator[str | None]:
        """The name under which the replica has the tokens meanwhile. None: the request must bring them."""
        request = self._request
        if not (
            isinstance(request, GenerateRequest)
            and request.family is not None
            and len(request.prompt) >= _WORTH_A_CALL_TOKENS
        ):
            yield None
            return
        parcel = self._parcels.get(member)
        if parcel is None or parcel.call.done():
            parcel = self._parcels[member] = _Parcel(member, request)
        parcel.users += 1
        try:
            await asyncio.shield(parcel.arrived)
            yield parcel.name
        finally:
            parcel.users -= 1
            if not parcel.users:
                parcel.call.cancel()
                if self._parcels.get(member) is parcel:
                    del self._parcels[member]


def _reusable_tokens(request: Request) -> list[int]:
    if isinstance(request, ScoreRequest):
        return [] if request.item_first else request.query
    if isinstance(request, GenerateRequest) and request.prompt_logprobs is not None:
        return []
    return request.prompt
