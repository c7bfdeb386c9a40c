"""What every store of responses does."""

from typing import NamedTuple, Protocol

from kvcache.keys import Key, Owner, Scope

RECORD_BYTES = 4096  # Each record counts this much beside its text, which bounds their number.
RUNNING_S = 24 * 3600  # A reservation lasts this much longer than a response.


class Entry(NamedTuple):
    namespace: Key
    reply_bytes: int
    history_bytes: int


class ResponseStore(Protocol):
    """A response has a reply, which is the JSON that its client got, and a turn: what it adds to its parent.

    A turn is stored once, and stays for as long as its own response or any that continues it. A tenant over
    its quota loses its oldest responses. Any call may fail or hang while the store is away.
    """

    async def reserve(self, owner: Owner, name: str, parent: str) -> bool:
        """Note a response that is about to run, for a purge to find. False if its parent, if any, is gone."""

    async def fill(self, tenant: Key, name: str, turn: bytes, reply: bytes) -> bool:
        """False if the reservation is gone, or the response and its history exceed the quota."""

    async def find(self, tenant: Key, name: str) -> Entry | None:
        """None unless it has been filled. The same goes for `reply` and `history`."""

    async def reply(self, tenant: Key, name: str) -> bytes | None: ...

    async def history(self, tenant: Key, name: str) -> list[bytes] | None:
        """The turns, from the conversation's first to this response's own."""

    async def delete(self, tenant: Key, name: str) -> bool:
        """A response or a reservation. False if there was none."""

    async def purge(self, scope: Scope) -> None:
        """Delete all of a scope."""

    async def close(self) -> None:
        """Release this client's connections."""
