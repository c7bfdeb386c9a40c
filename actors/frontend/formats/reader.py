"""Reads text that is still arriving. A parser is a generator, which yields when it needs more."""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

# All are bounded, so that looking ahead is, and no text is read more than a few times.
_SPACE = re.compile(r"\s{0,64}")
KEY = re.compile(r'[^<>"\n]{0,256}')
_FIELDS = {
    "$name": re.compile(r"[A-Za-z0-9_.:/-]{0,128}"),
    "$id": re.compile(r"[\w-]{0,64}"),
    "$key": KEY,
    "$string": re.compile(r"[a-z]{0,5}"),
}


class Match(NamedTuple):
    end: int
    fields: dict[str, str]


class Reader:
    def __init__(self) -> None:
        self.text = ""  # What has arrived and has not been taken.
        self.ended = False

    def take(self, chars: int) -> str:
        taken, self.text = self.text[:chars], self.text[chars:]
        return taken

    def peek(self, markup: str, at: int = 0) -> Reading[Match | None]:
        """Whether the markup comes next, with any white space between its words."""
        fields = {}
        for word in _words(markup):
            at = yield from self._run(_SPACE, at)
            if word in _FIELDS:
                end = yield from self._run(_FIELDS[word], at)
                fields[word], at = self.text[at:end], end
                continue
            while len(self.text) - at < len(word) and word.startswith(self.text[at:]) and not self.ended:
                yield
            if not self.text.startswith(word, at):
                return None
            at += len(word)
        return Match(at, fields)

    def peek_any(self, *markups: str, at: int = 0) -> Reading[Match | None]:
        for markup in markups:
            if match := (yield from self.peek(markup, at)):
                return match
        return None

    def skip(self, *markups: str) -> Reading[Match | None]:
        """Take the first of them that comes next, if any does."""
        if match := (yield from self.peek_any(*markups)):
            self.take(match.end)
        return match

    def skip_space(self) -> Reading[None]:
        while not (text := self.text.lstrip()) and not self.ended:
            self.text = ""
            yield
        self.text = text

    def until(self, markers: tuple[str, ...], write: Write) -> Reading[str | None]:
        """Pass on the text before the next marker, and return that marker without taking it.

        At the end of the text this returns None, and leaves what may have been the beginning of one.
        """
        search = _finder(markers).search
        while True:
            if (match := search(self.text)) is None:
                text, self.text = self.text, ""
            else:
                text = self.take(match.start())
            if text:
                write(text)
            if match and match[0] in markers:
                return match[0]
            if self.ended:
                return None
            yield

    def _run(self, chars: re.Pattern[str], at: int) -> Reading[int]:
        while True:
            match = chars.match(self.text, at)
            assert match
            if match.end() < len(self.text) or self.ended:
                return match.end()
            yield


class Trimmed:
    """Passes text on, but holds back the white space at its end, which may turn out to belong to markup."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._space: list[str] = []

    def write(self, text: str) -> None:
        body = text.rstrip()
        if body:
            if self._space:
                self.flush()
            self._write(body)
        if len(body) < len(text):
            self._space.append(text[len(body) :])

    def flush(self) -> None:
        self._write("".join(self._space))
        self.drop()

    def drop(self) -> None:
        self._space.clear()


@cache
def _words(markup: str) -> list[str]:
    return re.findall(r"\$[a-z]+|<[^<>$\s]*>|[^$\s][^<$\s]*", markup)


@cache
def _finder(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Finds a marker, or the beginning of one at the end of the text."""
    beginnings = sorted({marker[:end] for marker in markers for end in range(1, len(marker))})
    return re.compile("|".join([*map(re.escape, markers), *(re.escape(each) + r"\Z" for each in beginnings)]))
