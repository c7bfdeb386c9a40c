"""Several async streams read as one."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import TypeVar

T = TypeVar("T")


async def merge(streams: Iterator[AsyncGenerator[T, None]], width: int) -> AsyncGenerator[T, None]:
    """Read `width` streams at a time, no faster than the reader. An error, or closing, closes them all."""
    # A worker ends by putting None or its error. Items are wrapped, since they could be either.
    queue: asyncio.Queue[tuple[T] | Exception | None] = asyncio.Queue(width)

    async def work() -> None:
        try:
            for stream in streams:
                async with aclosing(stream):
                    async for item in stream:
                        await queue.put((item,))
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    workers = [asyncio.create_task(work()) for _ in range(width)]
    try:
        for _ in workers:
            while (entry := await queue.get()) is not None:
                if isinstance(entry, Exception):
                    raise entry
                yield entry[0]
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)
