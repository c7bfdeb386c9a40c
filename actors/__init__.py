"""All that runs on a GPU host. `Engine` runs a model in this process, without Ray."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from actors.library import Engine
    from actors.requests import InvalidRequestError, QueueFullError, RequestFailedError, UnavailableError

__all__ = ["Engine", "InvalidRequestError", "QueueFullError", "RequestFailedError", "UnavailableError"]


def __getattr__(name: str) -> object:
    """Most users of this package need no torch, and a grammar's trial, which starts often, no pydantic."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("actors.library" if name == "Engine" else "actors.requests"), name)
