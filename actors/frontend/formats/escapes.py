"""Mends the strings in a model's JSON, so that any parser takes them and they can be encoded as UTF-8."""

import json
import re

_HEX = "[0-9a-fA-F]"
_HIGH, _LOW = rf"u[dD][89abAB]{_HEX}{{2}}", rf"u[dD][c-fC-F]{_HEX}{{2}}"
ESCAPE = re.compile(rf'\\(?:{_HIGH}\\{_LOW}|(?P<half>{_HIGH}|{_LOW})|u{_HEX}{{4}}|["\\/bfnrt])?')
UNFINISHED_ESCAPE = re.compile(rf"\\(?:u{_HEX}{{0,3}}|{_HIGH}(?:\\(?:u{_HEX}{{0,3}})?)?)?")
_SUSPECT = re.compile(rf"{ESCAPE.pattern}|[\x00-\x1f]")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def mend_string(part: str) -> str:
    """Escapes control characters and stray backslashes, and makes half a surrogate pair U+FFFD."""
    return _SUSPECT.sub(_mended, part)


def mend_json(text: str) -> str:
    return _STRING.sub(lambda string: mend_string(string[0]), text)


def escape(text: str) -> str:
    """As the inside of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _mended(match: re.Match[str]) -> str:
    if match["half"]:
        return r"\ufffd"
    return escape(match[0]) if len(match[0]) == 1 else match[0]
