"""Stop strings in text that arrives piece by piece."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on, but holds back an end that may be the beginning of a stop string."""

    def __init__(self, stops: Sequence[str], *, include: bool = False) -> None:
        self._stops = stops
        self._first_chars = {stop[0] for stop in stops}
        self._include = include
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str, *, armed: bool = True) -> str:
        """The text that is now certain. Unless `armed`, a stop string that ends in this piece passes."""
        if not self._stops:
            return piece
        text = self._held + piece
        if armed and (match := self._first_match(text)):
            start, self.matched = match
            self._held = ""
            return text[:start] + (self.matched if self._include else "")
        certain = self._half_match_start(text)
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """At the end of the text: a half match that came to nothing."""
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, str] | None:
        # A match that lies wholly in the held text has been passed over already.
        starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
        return min((match for match in starts if match[0] >= 0), default=None)

    def _half_match_start(self, text: str) -> int:
        for start, char in enumerate(text):
            if char in self._first_chars:
                tail = text[start:]
                if any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
