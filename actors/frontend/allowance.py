"""What one request may use of the process that turns its text into tokens and back."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

TOKEN_BYTES = 40  # In a list: a pointer and an int.


class Allowance:
    """The library's, which limits nothing. A server's raises when a request wants too much."""

    # For a text that need not fit the context. The context's length holds if that is more.
    max_text_tokens: int | None = None

    def count_prompt(self, tokens: int, field: str) -> None:
        """The request has this many more tokens of input."""

    def hold(self, size_bytes: int) -> None:
        """The request keeps about this much more memory, until it ends or releases it."""

    def release(self, size_bytes: int) -> None:
        """It no longer keeps this much."""

    async def compute(self, size_bytes: int, work: Callable[[], T]) -> T:
        """Do work that takes about as long as tokenizing `size_bytes` of text, or less."""
        return work()
