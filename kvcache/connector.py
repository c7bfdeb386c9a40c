"""What a connector implements in order to move pages to and from a store outside the cache.

The cache calls every method on the engine's thread, so none may block: slow work returns a future.
"""

import importlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from kvcache.config import ConnectorConfig
from kvcache.copies import PageHeader
from kvcache.groups import LayerGroup
from kvcache.keys import Key, Owner, Scope
from kvcache.retention import Retention

if TYPE_CHECKING:
    import torch


class ConnectorError(ValueError):
    """The configured connector cannot be used."""


@dataclass(frozen=True, slots=True)
class Layout:
    fingerprint: str  # Pages are good only under the same one.
    tokens_per_block: int
    groups: Sequence[LayerGroup]
    pages: Sequence["torch.Tensor"]  # By group: uint8 [slots, page_bytes] on the device.


class Wanted(NamedTuple):
    """A prompt, by the keys of the whole blocks that it may reuse."""

    owner: Owner
    keys: Sequence[Key]
    matched_tokens: int  # What the cache can serve by itself.


class PageRef(NamedTuple):
    header: PageHeader
    block: int
    slot: int  # The page's id: its row in `Layout.pages[header.group]`.


class NewPages(NamedTuple):
    """What one request has just published in one layer group."""

    pages: list[PageRef]
    priorities: list[int] | None  # As they are on the pages. None if the request has no retention config.


class SchedulerHalf(Protocol):
    def offer(self, wanted: Wanted) -> Future[int]:
        """The most tokens, in whole blocks, for which the store has what every required group needs."""

    def published(self, groups: Sequence[NewPages]) -> Sequence[PageRef]:
        """Hear of new pages, by layer group, and return those that the worker half is to save."""

    def purge(self, until: Mapping[Scope, float]) -> Future[None] | None:
        """Start deleting what each scope stored up to a Unix time, and offer none of it from now on.

        The time is infinity for a new purge. Every start repeats the earlier ones, with their times, if a
        disk tier has recorded them. A connector with a record of its own returns a future that is done once
        the purge would survive a crash.
        """


class WorkerHalf(Protocol):
    def register(self, layout: Layout) -> None: ...

    def load(self, pages: Sequence[PageRef]) -> Future[list[Retention | None]]:
        """Fill the slots. The result is each page's retention, or None where it could not be loaded."""

    def save(self, pages: Sequence[PageRef]) -> Future[None]:
        """The slots stay pinned until the future is done, so copy them out before any slow write."""

    def abandon(self, future: Future[None] | Future[list[Retention | None]]) -> None:
        """A load or a save is overdue. End its future once it can no longer touch its slots."""

    def close(self) -> None: ...


class Connector(Protocol):
    """A capacity-only connector needs nothing but `worker.register` and `worker.close`."""

    @property
    def capacity_only(self) -> bool: ...

    @property
    def per_group_priorities(self) -> bool:
        """False if its store understands just one flat list of priorities for a request."""

    @property
    def scheduler(self) -> SchedulerHalf: ...

    @property
    def worker(self) -> WorkerHalf: ...


def _lacking(connector: object) -> list[str]:
    flags = ["capacity_only"]
    methods = {"worker": ["register", "close"]}
    if not getattr(connector, "capacity_only", False):
        flags.append("per_group_priorities")
        methods["worker"] += ["load", "save", "abandon"]
        methods["scheduler"] = ["offer", "published", "purge"]
    return [flag for flag in flags if not isinstance(getattr(connector, flag, None), bool)] + [
        f"{half}.{name}"
        for half, names in methods.items()
        for name in names
        if not callable(getattr(getattr(connector, half, None), name, None))
    ]


def load_connector(config: ConnectorConfig) -> Connector:
    module, _, name = config.import_path.partition(":")
    try:
        connector: Connector = getattr(importlib.import_module(module), name)(**config.args)
    except Exception as error:
        reason = " ".join(str(error).split())
        raise ConnectorError(f"the connector {config.import_path} cannot be created: {reason}") from error
    if lacking := _lacking(connector):
        raise ConnectorError(f"the connector {config.import_path} lacks {', '.join(lacking)}")
    return connector
