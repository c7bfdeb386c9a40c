"""The soak's mixed load, whose every answer is known beforehand."""

import time
from collections import Counter
from dataclasses import dataclass
from random import Random
from typing import Any

import httpx

from cluster.bench.client import BenchError, refusal, server_events
from cluster.bench.words import random_text

_PREFIXES, _QUESTIONS, _ANSWER_TOKENS = 4, 4, 24
_LASTING_SALTS = 3


@dataclass(frozen=True, slots=True)
class _Case:
    body: dict[str, Any]
    answer: str


class Traffic:
    def __init__(self, http: httpx.AsyncClient, model: str, rng: Random) -> None:
        self.counts: Counter[str] = Counter()
        self.first_failure: str | None = None
        self.first_tokens_s: list[float] = []
        self._http = http
        self._model = model
        self._rng = rng
        self._cases: list[_Case] = []

    async def learn_answers(self, tie_margin: float) -> None:
        """Ask each question alone and cold."""
        for _ in range(_PREFIXES):
            prefix = random_text(self._rng, 160)
            for _ in range(_QUESTIONS):
                await self._learn(prefix + random_text(self._rng, self._rng.randint(1, 40)), tie_margin)
        if not self._cases:
            raise BenchError("every answer begins with a tie between two tokens; lower --tie-margin")

    async def _learn(self, prompt: str, tie_margin: float) -> None:
        body = {"model": self._model, "prompt": prompt, "temperature": 0, "ignore_eos": True}
        body["max_tokens"] = _ANSWER_TOKENS
        choice = (await self._post({**body, "cache_store": False, "logprobs": 2}))["choices"][0]
        # Batching changes the rounding, which may tip a near tie. The answer ends before the first.
        for position, top in enumerate(choice["logprobs"]["top_logprobs"]):
            if len(top) > 1 and max(top.values()) - min(top.values()) < tie_margin:
                if position == 0:
                    return
                body["max_tokens"] = position
                choice = (await self._post({**body, "cache_store": False}))["choices"][0]
                break
        self._cases.append(_Case(body, choice["text"]))

    async def send_one(self) -> None:
        case = self._rng.choice(self._cases)
        body = {**case.body, **self._cache_fields()}
        kind = self._rng.choices(["streamed", "whole", "abandoned"], weights=[5, 4, 1])[0]
        try:
            if kind == "whole":
                reply = await self._post({**body, "n": self._rng.randint(1, 2)})
                texts = [choice["text"] for choice in reply["choices"]]
            else:
                texts = await self._stream(body, abandon=kind == "abandoned")
        except (BenchError, httpx.HTTPError) as error:
            self.counts["failed"] += 1
            self.first_failure = self.first_failure or str(error) or type(error).__name__
            return
        self.counts[kind] += 1
        self.counts["wrong"] += any(text != case.answer for text in texts)

    def _cache_fields(self) -> dict[str, Any]:
        """Lasting salts hit, and new ones push them through the tiers."""
        salt = self._rng.randrange(_LASTING_SALTS) if self._rng.random() < 0.6 else self._rng.getrandbits(64)
        fields: dict[str, Any] = {"cache_salt": str(salt), "cache_store": self._rng.random() < 0.9}
        if self._rng.random() < 0.3:
            claim = {
                "priority": self._rng.randint(0, 100),
                "duration_ms": self._rng.choice([None, 200, 5000]),
            }
            fields["kv_cache_retention_config"] = {"token_range_retention_configs": [claim]}
        return fields

    async def _post(self, body: dict[str, Any]) -> Any:
        response = await self._http.post("/v1/completions", json=body)
        if response.is_error:
            raise refusal(response)
        return response.json()

    async def _stream(self, body: dict[str, Any], *, abandon: bool) -> list[str]:
        pieces: list[str] = []
        began = time.monotonic()
        async with self._http.stream("POST", "/v1/completions", json={**body, "stream": True}) as response:
            if abandon and response.is_success:
                return []
            async for chunk in server_events(response):
                if not pieces:
                    self.first_tokens_s.append(time.monotonic() - began)
                pieces += (choice["text"] for choice in chunk["choices"])
        return ["".join(pieces)]
