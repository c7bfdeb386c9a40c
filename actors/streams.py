"""The output of many requests as one message a step, and its division among their readers."""

import asyncio
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from actors.requests import Update


class Outputs(NamedTuple):
    """What one step gave the streams of one outlet. A stream's plain token comes before its update."""

    streams: Sequence[int] = ()  # Those that got a token and nothing else.
    tokens: Sequence[int] = ()
    updates: Sequence[tuple[int, Update | Exception]] = ()  # An error or a finish ends its stream.


class Mailbox:
    """Holds one update, into which later ones are merged: a slow reader costs no more than its own answer."""

    __slots__ = ("_error", "_reader", "_update", "number")

    def __init__(self, number: int) -> None:
        self.number = number
        self._update: Update | None = None
        self._error: Exception | None = None
        self._reader: asyncio.Future[None] | None = None

    def put(self, mail: Update | Exception) -> None:
        if isinstance(mail, Exception):
            self._error = self._error or mail
        elif self._update is None:
            self._update = mail
        else:
            self._update.extend(mail)
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    async def take(self) -> Update:
        """An error is raised once all that came before it has been taken."""
        while (update := self._update) is None:
            if self._error is not None:
                raise self._error
            self._reader = asyncio.Future()
            await self._reader
        self._update = None
        return update


class Mailboxes:
    """The open streams of one event loop. Use it on that loop alone."""

    def __init__(self) -> None:
        self._open: dict[int, Mailbox] = {}
        self._numbers = count()

    def __len__(self) -> int:
        return len(self._open)

    def open(self) -> Mailbox:
        number = next(self._numbers)
        mailbox = self._open[number] = Mailbox(number)
        return mailbox

    def close(self, mailbox: Mailbox) -> None:
        del self._open[mailbox.number]

    def deliver(self, outputs: Outputs) -> None:
        """What is addressed to a stream that has closed is dropped."""
        for stream, token in zip(outputs.streams, outputs.tokens, strict=True):
            if mailbox := self._open.get(stream):
                mailbox.put(Update([token]))
        for stream, mail in outputs.updates:
            if mailbox := self._open.get(stream):
                mailbox.put(mail)
