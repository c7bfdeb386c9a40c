"""Async work behind blocking calls. It gets a thread of its own, since the caller's may be running a loop."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Generator
from contextlib import aclosing, closing
from queue import SimpleQueue
from threading import Thread
from typing import TypeVar

T = TypeVar("T")


def iterate(stream: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """Reads ahead of the caller. Closing the generator, or Ctrl-C, closes the stream."""
    items: SimpleQueue[tuple[T] | None] = SimpleQueue()

    async def read() -> None:
        async with aclosing(stream):
            async for item in stream:
                items.put((item,))

    loop = asyncio.new_event_loop()
    reading = loop.create_task(read())
    reading.add_done_callback(lambda _: items.put(None))
    reading.add_done_callback(lambda _: loop.stop())
    thread = Thread(target=loop.run_forever, name="saltern-call", daemon=True)
    thread.start()
    try:
        while entry := items.get():
            yield entry[0]
        reading.result()
    finally:
        loop.call_soon_threadsafe(reading.cancel)
        thread.join()
        loop.close()


def wait(work: Awaitable[T]) -> T:
    async def once() -> AsyncGenerator[T, None]:
        yield await work

    with closing(iterate(once())) as results:
        (result,) = results
    return result
