"""Rules in llguidance's dialect of Lark, for markup that is partly text and partly tokens of its own."""

import json
import re
from collections.abc import Mapping

from actors.requests import InvalidRequestError

_MAX_CHARS = 2**19
ANY_TEXT = "/(?s:.*)/"


class Rules:
    def __init__(self, tokens: Mapping[str, int], field: str) -> None:
        """`tokens` are the added tokens that markup may hold. `field` is what an error calls the grammar."""
        self._tokens = tokens
        self._split = re.compile(
            f"({'|'.join(map(re.escape, sorted(tokens, key=len)[::-1])) or '(?!)'})"
        ).split
        self._field = field
        self._names: dict[tuple[str, str], str] = {}
        self._chars = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for (_, body), name in self._names.items())])

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def markup(self, text: str) -> str:
        """To llguidance, a tag that has a token of its own is not text."""
        parts = filter(None, self._split(text))
        return " ".join(
            f"<[{self._tokens[part]}]>" if part in self._tokens else literal(part) for part in parts
        )

    def without(self, closer: str, text: str = ANY_TEXT) -> str:
        """Text that matches the terminal `text` and does not hold `closer`."""
        before, *token = self._split(closer)[:2]
        banned = f"{ANY_TEXT} {literal(token[0] if token else before)} {ANY_TEXT}"
        return self._define("TEXT", f"({text}) & ~({banned})")

    def up_to(self, closer: str, text: str = ANY_TEXT) -> str:
        """Such text, and then `closer`. The lexer is greedy, so all that is text is one terminal."""
        before = self._split(closer)[0]
        body = self.without(closer, text)
        body = self._define("TEXT", f"{body} {literal(before)}") if before else body
        return f"{body} {self.markup(closer.removeprefix(before))}"

    def _define(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            self._names[kind, body] = f"{kind}_{len(self._names)}"
            self._chars += len(body)
            if self._chars > _MAX_CHARS:
                raise InvalidRequestError(
                    self._field, f"is too large to enforce; the limit is {_MAX_CHARS} characters"
                )
        return self._names[kind, body]


def literal(text: str) -> str:
    return json.dumps(text)  # Escaped, so that half a surrogate pair is an error in the grammar.
