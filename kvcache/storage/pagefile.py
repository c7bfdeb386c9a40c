"""Version 1 of the page file. docs/disk-format.md describes it, and must change with it."""

import struct
from typing import NamedTuple

from xxhash import xxh3_64_digest, xxh3_128_digest

from kvcache.copies import PageHeader
from kvcache.keys import Key, Owner
from kvcache.memory_plan import DISK_HEADER_BYTES
from kvcache.retention import MAX_PRIORITY, Retention

FORMAT_VERSION = 1
RETENTION_OFFSET = 512  # A sector of its own, so that rewriting it cannot tear the rest.

_MAGIC = b"SALTPAGE"
_PUBLIC = 1
_IDENTITY = struct.Struct("<8sHHHH16s16s16s16s16sdQ16s")
_RETENTION = struct.Struct("<B?6xdd")
_SEAL_BYTES = 8
HEAD_BYTES = RETENTION_OFFSET + _RETENTION.size + _SEAL_BYTES  # All that a scan has to read.


class DamagedPageError(OSError):
    """The file is not the page that it should be."""


class FileHead(NamedTuple):
    header: PageHeader
    written_at: float
    payload_bytes: int
    checksum: bytes


def _seal(record: bytes) -> bytes:
    return record + xxh3_64_digest(record)


def _unseal(data: bytes, offset: int, size: int) -> bytes | None:
    record = data[offset : offset + size]
    return record if _seal(record) == data[offset : offset + size + _SEAL_BYTES] else None


def encode_retention(retention: Retention, unix_time: float) -> bytes:
    deadline = 0.0 if retention.expires_in_s is None else unix_time + retention.expires_in_s
    return _seal(
        _RETENTION.pack(retention.priority, retention.renewing, retention.duration_s or 0.0, deadline)
    )


def _decode_retention(data: bytes, unix_time: float) -> Retention:
    record = _unseal(data, RETENTION_OFFSET, _RETENTION.size)
    if record is None:  # A crash tore a rewrite. The page itself is still good.
        return Retention()
    priority, renewing, duration_s, deadline = _RETENTION.unpack(record)
    # A clock that was set back must not stretch a lifetime beyond its duration.
    left_s = min(deadline - unix_time, duration_s) if deadline else None
    if priority > MAX_PRIORITY or (left_s is not None and left_s <= 0):
        return Retention()
    return Retention(priority, duration_s or None, left_s, renewing)


def encode_head(header: PageHeader, model: Key, payload: memoryview, unix_time: float) -> bytes:
    identity = _IDENTITY.pack(
        _MAGIC,
        FORMAT_VERSION,
        header.group,
        _PUBLIC if header.public else 0,
        header.shard,
        model,
        header.key,
        header.parent,
        *header.owner,
        unix_time,
        payload.nbytes,
        xxh3_128_digest(payload),
    )
    head = _seal(identity).ljust(RETENTION_OFFSET, b"\0") + encode_retention(header.retention, unix_time)
    return head.ljust(DISK_HEADER_BYTES, b"\0")


def decode_head(data: bytes, model: Key | None, unix_time: float) -> FileHead:
    record = _unseal(data, 0, _IDENTITY.size)
    if record is None:
        raise DamagedPageError("the header's checksum is wrong")
    magic, version, group, flags, shard, its_model, *rest = _IDENTITY.unpack(record)
    key, parent, tenant, namespace, *rest = rest
    if (magic, version, its_model) != (_MAGIC, FORMAT_VERSION, model or its_model):
        raise DamagedPageError("the page is of another format or model")
    owner, retention = Owner(tenant, namespace), _decode_retention(data, unix_time)
    return FileHead(PageHeader(group, key, parent, owner, retention, bool(flags & _PUBLIC), shard), *rest)


def check_payload(head: FileHead, group: int, key: Key, payload: memoryview) -> None:
    if (head.header.group, head.header.key, head.payload_bytes) != (group, key, payload.nbytes):
        raise DamagedPageError("the file holds another page")
    if xxh3_128_digest(payload) != head.checksum:
        raise DamagedPageError("the page's checksum is wrong")
