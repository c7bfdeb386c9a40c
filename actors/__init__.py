"""All that runs on a GPU host. `Engine` runs a model in this process, without Ray."""

from typing import TYPE_CHECKING

from actors.requests import InvalidRequestError, QueueFullError, RequestFailedError, UnavailableError

if TYPE_CHECKING:
    from actors.library import Engine

__all__ = ["Engine", "InvalidRequestError", "QueueFullError", "RequestFailedError", "UnavailableError"]


def __getattr__(name: str) -> object:
    if name != "Engine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from actors.library import Engine  # It imports torch, which most users of this package do not need.

    return Engine
