"""How the code that every rank runs has the others repeat a call."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

# Takes a method's name and arguments, and has the other ranks run it during the block.
Together = Callable[..., AbstractContextManager[None]]


def alone(*call: object) -> AbstractContextManager[None]:
    """For a rank that leads no others."""
    return nullcontext()
