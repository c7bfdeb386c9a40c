"""For the large imports with which a process of the server begins."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def long_lived() -> Iterator[None]:
    """Hide what the block makes from the garbage collector.

    Walking torch and transformers takes a fifth of the time of importing them, and would later stall steps.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
