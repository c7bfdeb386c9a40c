"""Which tokens a grammar allows next, by llguidance. Compiling is slow, so it has a thread of its own."""

import asyncio
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from actors.requests import GenerateRequest, Grammar, InvalidRequestError, ModelInfo

_KEPT_GRAMMARS = 64
_ERROR_CHARS = 300
# A mask is computed between two steps, and these bound the time that it may take there.
_LIMITS = LLParserLimits(
    step_lexer_fuel=200_000, step_max_items=50_000, max_lexer_states=50_000, verbose_errors=False
)


class Matcher:
    """A grammar's state after some tokens. Raises `InvalidRequestError` if it cannot go on from there."""

    def __init__(self, matcher: LLMatcher, field: str, tokens: Sequence[int]) -> None:
        self._matcher = matcher
        self._field = field
        self.advance(tokens)

    def advance(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(tokens))
        self.allowed = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise InvalidRequestError(self._field, f"cannot be enforced: {_cause(self._matcher.get_error())}")


class Grammars:
    def __init__(self, checkpoint: Path, info: ModelInfo) -> None:
        self._file = checkpoint / "tokenizer.json"
        self._info = info
        self._thread = ThreadPoolExecutor(1, "saltern-grammar")
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    async def matcher(self, request: GenerateRequest) -> Matcher | None:
        """In the state after `request.generated`."""
        if request.grammar is None:
            return None
        if not self._info.end_tokens or not self._file.exists():
            raise InvalidRequestError(request.grammar.field, "needs a tokenizer.json and an end token")
        return await asyncio.wrap_future(self._thread.submit(self._start, request.grammar, request))

    def _start(self, grammar: Grammar, request: GenerateRequest) -> Matcher:
        compiled = self._compiled(grammar.lark, (request.cache.tenant, request.cache.salt))
        return Matcher(compiled.deep_copy(), grammar.field, request.generated)

    def _compile(self, lark: str, namespace: object) -> LLMatcher:
        """The namespace is only part of the cache's key: a quick start must not tell of others' schemas."""
        return LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        info = self._info
        return LLTokenizer(self._file.read_text(), n_vocab=info.vocab_size, eos_token=sorted(info.end_tokens))


def _cause(error: str) -> str:
    """Without its place in a grammar that the caller never saw."""
    line = re.sub(r"^at \d+\(\d+\): ", "", error.partition("\n")[0])[:_ERROR_CHARS]
    return "no text matches it" if line.startswith("NoExtension") else line
