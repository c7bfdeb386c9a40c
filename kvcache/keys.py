"""Block identity: the salted hash chain that the router, every tier and every peer agree on."""

import struct
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import NamedTuple

KEY_FORMAT_VERSION = 1
KEY_BYTES = 16
TOKEN_BYTES = 4

Key = bytes


def digest(data: bytes) -> Key:
    return blake2b(data, digest_size=KEY_BYTES).digest()


def namespace_key(fingerprint: str, tenant: str = "", salt: str | None = None) -> Key:
    """The root of a chain. Every field carries its length, so no two field lists share a root."""
    if salt == "":
        raise ValueError("cache_salt must not be empty; leave it out to use no salt")
    fields = (str(KEY_FORMAT_VERSION), fingerprint, tenant, salt or "")
    # JSON can carry a lone surrogate, and a salt is taken as it is.
    encoded = [field.encode("utf-8", "surrogatepass") for field in fields]
    framed = b"".join(struct.pack("<Q", len(field)) + field for field in encoded)
    return blake2b(framed, digest_size=KEY_BYTES, person=b"namespace").digest()


def tenant_key(tenant: str) -> Key:
    return blake2b(tenant.encode("utf-8", "surrogatepass"), digest_size=KEY_BYTES, person=b"tenant").digest()


class Owner(NamedTuple):
    """Whose a page is, by digests that may be stored and sent."""

    tenant: Key
    namespace: Key


class Chain:
    """A growing token sequence, with the key of each of its whole blocks."""

    __slots__ = ("blocks", "keys", "root", "tail", "tokens_per_block")

    def __init__(self, root: Key, tokens_per_block: int, tokens: Sequence[int] = ()) -> None:
        self.root = root
        self.tokens_per_block = tokens_per_block
        self.keys: list[Key] = []
        self.blocks: list[bytes] = []  # The encoded tokens of each whole block.
        self.tail = b""  # The encoded tokens after the last whole block.
        self.extend(tokens)

    def __len__(self) -> int:
        return len(self.keys) * self.tokens_per_block + len(self.tail) // TOKEN_BYTES

    def extend(self, tokens: Sequence[int]) -> None:
        try:
            data = self.tail + struct.pack(f"<{len(tokens)}I", *tokens)
        except struct.error:
            raise ValueError("token ids must be integers from 0 to 2**32 - 1") from None
        size = self.tokens_per_block * TOKEN_BYTES
        whole = len(data) - len(data) % size
        self.extend_blocks(data[start : start + size] for start in range(0, whole, size))
        self.tail = data[whole:]

    def extend_blocks(self, blocks: Iterable[bytes]) -> None:
        """Append whole blocks by their contents. A trace, which has no tokens, passes its block ids."""
        key = self.parent_key(len(self.keys))
        for block in blocks:
            key = digest(key + block)
            self.keys.append(key)
            self.blocks.append(block)

    def copy(self) -> "Chain":
        twin = Chain(self.root, self.tokens_per_block)
        twin.keys, twin.blocks, twin.tail = self.keys.copy(), self.blocks.copy(), self.tail
        return twin

    def parent_key(self, block: int) -> Key:
        return self.keys[block - 1] if block else self.root

    def key_at(self, tokens: int) -> Key:
        """The key of a page that ends after `tokens` tokens, inside a block or not."""
        block, rest = divmod(tokens, self.tokens_per_block)
        parent = self.parent_key(block)
        return digest(parent + self.encoded(block)[: rest * TOKEN_BYTES]) if rest else parent

    def encoded(self, block: int) -> bytes:
        """The tokens of a block, which may be the unfinished last one."""
        return self.blocks[block] if block < len(self.blocks) else self.tail
