"""Tokens to text, one token at a time."""

import codecs
from collections.abc import Iterable

from actors.frontend.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of an unfinished character. The cost of a token does not grow with the text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        skip_special_tokens: bool = True,
        kept: Iterable[str] = (),
        begins_text: bool = False,
    ) -> None:
        """`kept` are never skipped, even if they are special tokens.

        With `begins_text`, the space that SentencePiece puts before a text's first word is left out.
        """
        self._at_beginning = begins_text
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_tokens if skip_special_tokens else frozenset()
        self._kept = set(map(tokenizer.added_tokens.get, kept))
        self._unfinished = b""

    def push(self, token: int) -> str:
        if token in self._skipped and token not in self._kept:
            return ""
        data = self._unfinished + self._tokenizer.token_bytes(token)
        if self._at_beginning:
            self._at_beginning = False
            if data == b" " + self._tokenizer.decode([token]).encode():
                data = data[1:]
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def flush(self) -> str:
        """At the end of the text: U+FFFD, if its last character was cut short."""
        data, self._unfinished = self._unfinished, b""
        return data.decode(errors="replace")
