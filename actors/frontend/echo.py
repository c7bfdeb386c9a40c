"""A prompt as the beginning of its choices."""

from collections.abc import Iterator
from typing import NamedTuple

from actors.frontend.detokenizer import Detokenizer
from actors.frontend.prompts import Prompt
from actors.frontend.replies import Logprob
from actors.frontend.tokenizer import Tokenizer
from actors.requests import TokenLogprob
from actors.threads import checkpoint


class Echo(NamedTuple):
    text: str
    logprobs: list[Logprob]

    @classmethod
    def of(cls, prompt: Prompt, logprobs: list[TokenLogprob] | None, tokenizer: Tokenizer) -> "Echo":
        """`logprobs` has one for each token but the first, if they were asked for."""
        text = tokenizer.decode(prompt.tokens) if prompt.text is None else prompt.text
        if logprobs is None:
            return cls(text, [])
        first, *offsets = _offsets(prompt.tokens, text, tokenizer)
        rest = (Logprob(*each, at) for each, at in zip(logprobs, offsets, strict=True))
        return cls(text, [Logprob(prompt.tokens[0], None, (), first), *rest])


def _offsets(tokens: list[int], text: str, tokenizer: Tokenizer) -> Iterator[int]:
    detokenizer, offset = Detokenizer(tokenizer, skip_special_tokens=False), 0
    for token in tokens:
        checkpoint()
        yield min(offset, len(text))
        piece = detokenizer.push(token)
        if not text.startswith(piece, offset):
            # The tokenizer added it: a token that begins the text, or SentencePiece's first space.
            piece = "" if token in tokenizer.special_tokens else piece.removeprefix(" ")
        offset += len(piece)
