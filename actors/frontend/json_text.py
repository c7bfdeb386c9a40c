"""Parsing a caller's JSON in a thread, without keeping the GIL from the event loop."""

import json
from typing import Any

_SHORT_DIGITS = 20
_MAX_DIGITS = 2**20


def load_json(text: str) -> Any:
    """As `json.loads`, whose parser lets go of the GIL only while it calls Python: hence the hooks.

    Floats and long integers are slow to convert, also when a template writes them out again, where there are
    no such hooks. Too many of their digits raise ValueError.
    """
    digits = 0

    def counted(number: str) -> str:
        nonlocal digits
        digits += len(number)
        if digits > _MAX_DIGITS:
            raise ValueError(f"its floats and long integers have over {_MAX_DIGITS} digits in all")
        return number

    return json.loads(
        text,
        parse_int=lambda number: int(number if len(number) <= _SHORT_DIGITS else counted(number)),
        parse_float=lambda number: float(counted(number)),
        object_hook=lambda fields: fields,
    )
