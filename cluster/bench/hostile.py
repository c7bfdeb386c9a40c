"""A tenant that sends the costliest requests that it can, for the soak of its neighbour.

It runs in a process of its own and writes to bare sockets, so that it does not slow the neighbour's client.
"""

import asyncio
import json
import resource
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import cycle
from random import Random
from typing import Any
from urllib.parse import urlsplit

_PATIENCE_S = 8.0  # After this it hangs up, and tries something else.
_IDLE_LIMIT_S = 60.0
_LONG_TOKENS = 100_000


def harass(url: str, key: str, max_seq_len: int, seconds: float, seed: int) -> Counter[str]:
    """Counts what became of its requests: a status, "hung up", "closed", or "left open"."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 8192), most_files))
    return asyncio.run(_Hostile(url, key, max_seq_len, Random(seed)).run(seconds))


class _Hostile:
    def __init__(self, url: str, key: str, max_seq_len: int, rng: Random) -> None:
        self._address = urlsplit(url)
        self._key = key
        self._rng = rng
        self._long = min(_LONG_TOKENS, max_seq_len * 4 // 5)
        self._warm = self._tokens(self._long)
        self._outcomes: Counter[str] = Counter()

    async def run(self, seconds: float) -> Counter[str]:
        end = time.monotonic() + seconds

        async def repeat(*rounds: Callable[[], Awaitable[object]]) -> None:
            for each in cycle(rounds):
                if time.monotonic() > end:
                    return
                await each()

        requests = (self._batches, self._streams, self._long_texts, self._every_seat, self._large_replies)
        await asyncio.gather(repeat(*requests), repeat(self._idle_connections))
        return self._outcomes

    async def _batches(self) -> None:
        await self._complete(10, prompt=[self._tokens(8) for _ in range(256)], max_tokens=8)

    async def _streams(self) -> None:
        await self._complete(2000, prompt=self._tokens(8), max_tokens=200, stream=True)

    async def _long_texts(self) -> None:
        await self._complete(1, prompt="\N{SALT SHAKER}" * 8_000_000)
        await self._complete(8, prompt="salt pan " * (4_000_000 // 9))

    async def _every_seat(self) -> None:
        await self._complete(1, prompt=self._tokens(8), n=64, max_tokens=self._long * 3 // 5)
        await self._complete(1, prompt=self._tokens(self._long))

    async def _large_replies(self) -> None:
        # The prompt is the same each time, so that it grows warm although each request is cut short.
        await self._complete(1, prompt=self._warm, n=64, return_token_ids=True)
        await self._complete(1, prompt=self._warm, n=64)
        items = [self._tokens(2) for _ in range(4096)]
        await self._post(
            1, "/v1/score", {"query": [5], "items": items, "label_token_ids": self._tokens(1024)}
        )
        await self._post(1, "/detokenize", {"tokens": self._tokens(2_000_000)})

    async def _idle_connections(self) -> None:
        head = self._head("/v1/completions", 32_000_000)
        beginnings = [b""] * 500 + [head[: len(head) // 2]] * 500 + [head + b" " * 31_000_000] * 20
        await asyncio.gather(*(self._send(data, _IDLE_LIMIT_S, "left open") for data in beginnings))
        await asyncio.sleep(1)

    def _tokens(self, count: int) -> list[int]:
        return self._rng.choices(range(3, 256), k=count)

    async def _complete(self, copies: int, **fields: Any) -> None:
        await self._post(copies, "/v1/completions", {"max_tokens": 1, "ignore_eos": True, **fields})

    async def _post(self, copies: int, path: str, fields: dict[str, Any]) -> None:
        body = json.dumps(fields, ensure_ascii=False).encode()
        data = self._head(path, len(body)) + body
        await asyncio.gather(*(self._send(data, _PATIENCE_S, "hung up") for _ in range(copies)))

    def _head(self, path: str, size: int) -> bytes:
        headers = {"Host": self._address.netloc, "X-Api-Key": self._key, "Content-Length": size}
        lines = [f"POST {path} HTTP/1.1", "Connection: close", *(f"{k}: {v}" for k, v in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode()

    async def _send(self, data: bytes, patience_s: float, if_too_slow: str) -> None:
        outcome, writer = if_too_slow, None
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                try:
                    reader, writer = await asyncio.open_connection(self._address.hostname, self._address.port)
                    for start in range(0, len(data), 2**20):
                        writer.write(data[start : start + 2**20])
                        await writer.drain()
                    status = (await reader.readline())[len("HTTP/1.1 ") :][:3].decode()
                    while await reader.read(2**16):
                        pass
                    outcome = status or "closed"
                except ConnectionError:
                    outcome = "closed"
                finally:
                    if writer:
                        writer.transport.abort()
        self._outcomes[outcome] += 1
