"""Sorts a reply, as it arrives, into thinking, answer and tool calls."""

from actors.frontend.answers import AnswerParser
from actors.frontend.formats.reader import Reader, Reading, Trimmed
from actors.frontend.replies import Choice
from actors.frontend.shape import ReplyShape

_PIECE_CHARS = 512  # Taking text from a reader copies the rest, so it is never given much at once.


class ReplyParser:
    """Text goes through `take_thinking` and then through `take_answer`, which `push` does in one call."""

    def __init__(self, shape: ReplyShape) -> None:
        self.is_thinking = shape.thinking == "begun"
        self._shape = shape
        self._out = Choice(0)
        self._opening, self._rest = Reader(), Reader()
        self._thoughts = None if shape.thinking == "never" else self._read_thoughts()
        self._answer = AnswerParser(shape, self._rest)
        self._reading = self._answer.read(()) if self._answer.is_needed else None

    @property
    def calls(self) -> int:
        return self._answer.calls

    @property
    def satisfied(self) -> bool:
        """The only call that is wanted has been made."""
        return self._answer.satisfied

    def push(self, text: str, out: Choice, *, final: bool = False) -> None:
        """Add to `out` whatever is now certain."""
        self.take_answer(self.take_thinking(text, out, final=final), out, final=final)

    def take_thinking(self, text: str, out: Choice, *, final: bool = False) -> str:
        """Returns the text that comes after the thinking."""
        if self._thoughts is None:
            return text
        self._out, self._opening.ended = out, final
        self._opening.text += text
        if next(self._thoughts, True) is None:
            return ""
        self._thoughts = None
        return self._opening.text

    def take_answer(self, text: str, out: Choice, *, final: bool = False) -> None:
        if self._reading is None:
            out.text += text
            return
        self._answer.out = out
        for start in range(0, len(text) or final, _PIECE_CHARS):
            self._rest.text += text[start : start + _PIECE_CHARS]
            self._rest.ended = final and start + _PIECE_CHARS >= len(text)
            next(self._reading, None)

    def _read_thoughts(self) -> Reading[None]:
        reader, reasoning = self._opening, self._shape.reasoning
        if not self.is_thinking and not (yield from reader.skip(reasoning.open)):
            return
        self.is_thinking = True
        yield from reader.skip_space()
        thought = Trimmed(self._write_thought)
        if not (yield from reader.until((reasoning.close,), thought.write)):
            thought.write(reader.take(len(reader.text)))
            thought.flush()
            return
        reader.take(len(reasoning.close))
        self.is_thinking = False
        yield from reader.skip_space()
        if reasoning.wrapper and (yield from reader.skip(reasoning.wrapper[0])):
            self._reading = self._answer.read(reasoning.wrapper[1:])

    def _write_thought(self, text: str) -> None:
        self._out.reasoning += text
