"""The requests of the GPU benchmark, timed through the library's `Engine`."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from statistics import mean, median
from typing import Any

from actors import Engine

RUNS = 5
_SAMPLE_S = 0.05
_GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
_TOP_P: dict[str, Any] = {"temperature": 1.0, "top_p": 0.9, "ignore_eos": True}


@dataclass(frozen=True)
class Sizes:
    rows: int = 256
    short_tokens: int = 32  # A stream's prompt, and the suffix of a cached one.
    decode_tokens: int = 256
    prefill_tokens: int = 4096
    copied_pages: int = 512
    stream_bytes: int = 2 << 30  # Far beyond any cache.
    matrix_size: int = 8192

    @property
    def stream_tokens(self) -> int:
        return self.short_tokens + self.decode_tokens


class Workloads:
    """Each gives the median of its runs, after one that warms up."""

    def __init__(self, engine: Engine, vocab_size: int, sizes: Sizes) -> None:
        self._engine = engine
        self._vocabulary = range(vocab_size)
        self._sizes = sizes
        self._rng = random.Random(0)

    async def decode_s(self) -> float:
        """For each token of one greedy stream. Its short prompt counts as one of them."""
        short, tokens = self._sizes.short_tokens, self._sizes.decode_tokens
        return await _median(lambda: self._seconds([self._prompt(short)], tokens, _GREEDY)) / tokens

    async def prefill_s(self) -> float:
        return await _median(lambda: self._seconds([self._prompt(self._sizes.prefill_tokens)], 1, _GREEDY))

    async def batch(self, busy_share: Callable[[], float]) -> tuple[float, float]:
        """Seconds for a step of all rows with top-p, and the GPU's busy share in the later half of them."""
        sizes, shares = self._sizes, []

        def seconds(tokens: int) -> Awaitable[float]:
            prompts = [self._prompt(sizes.short_tokens) for _ in range(sizes.rows)]
            return self._seconds(prompts, tokens, _TOP_P)

        async def watched_s() -> float:
            running, samples = asyncio.ensure_future(seconds(sizes.decode_tokens)), []
            while not running.done():
                samples.append(busy_share())
                await asyncio.wait([running], timeout=_SAMPLE_S)
            shares.append(mean(samples[len(samples) // 2 :]))
            return running.result()

        prompts_s, whole_s = await _median(lambda: seconds(1)), await _median(watched_s)
        return (whole_s - prompts_s) / (sizes.decode_tokens - 1), median(shares[1:])

    async def suffix_s(self, decoding_rows: int) -> float:
        """To the first token of a long cached prompt with a short suffix, while so many others decode."""
        prefix = self._prompt(self._sizes.prefill_tokens)
        await self._engine.agenerate(prefix, max_tokens=1)

        async def seconds() -> float:
            prompt = prefix + self._prompt(self._sizes.short_tokens)
            start = time.perf_counter()
            reply = await self._engine.agenerate(prompt, max_tokens=1, **_GREEDY)
            elapsed_s = time.perf_counter() - start
            if reply.usage.cached_tokens < len(prefix):
                raise RuntimeError("the prefix was not cached")
            return elapsed_s

        async with self._decoding(decoding_rows):
            return await _median(seconds)

    @asynccontextmanager
    async def _decoding(self, rows: int) -> AsyncIterator[None]:
        """So many streams are under way throughout the block."""

        async def stream(begun: asyncio.Event) -> None:
            prompt, tokens = self._prompt(self._sizes.short_tokens), self._sizes.decode_tokens
            async with aclosing(self._engine.astream(prompt, max_tokens=tokens, **_TOP_P)) as chunks:
                async for _ in chunks:
                    begun.set()
            raise RuntimeError("a stream ended before the steps that it was to share")

        events = [asyncio.Event() for _ in range(rows)]
        async with asyncio.TaskGroup() as group:
            streams = [group.create_task(stream(event)) for event in events]
            for event in events:
                await event.wait()
            yield
            for task in streams:
                task.cancel()

    async def _seconds(self, prompts: list[list[int]], tokens: int, options: dict[str, Any]) -> float:
        start = time.perf_counter()
        await asyncio.gather(
            *(self._engine.agenerate(each, max_tokens=tokens, **options) for each in prompts)
        )
        return time.perf_counter() - start

    def _prompt(self, tokens: int) -> list[int]:
        return self._rng.choices(self._vocabulary, k=tokens)


async def _median(run: Callable[[], Awaitable[float]]) -> float:
    return median([await run() for _ in range(RUNS + 1)][1:])
