"""Which tokens a grammar allows next, by llguidance. Compiling is slow, so it has a thread of its own."""

import asyncio
import logging
import re
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from pathlib import Path
from threading import Lock

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from actors.engine import grammar_trial
from actors.requests import (
    GenerateRequest,
    InvalidRequestError,
    ModelInfo,
    QueueFullError,
    RequestFailedError,
)

logger = logging.getLogger(__name__)

_KEPT_GRAMMARS = 64
_WAITING_GRAMMARS = 256  # For each tenant.
_MASK_CPU_S = 0.1  # A mask is computed between two steps, where all requests wait for it.
_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)
_ERROR_CHARS = 300
_TOO_COMPLEX = "cannot be enforced: it is too complex"


class Matcher:
    """A grammar's state after some tokens. Raises `InvalidRequestError` if it cannot go on from there."""

    def __init__(self, compiled: LLMatcher, field: str, tokens: Sequence[int]) -> None:
        self._matcher = compiled.deep_copy()
        self._field = field
        self._consume(tokens)

    def advance(self, token: int) -> None:
        start = time.thread_time()
        self._consume([token])
        if time.thread_time() - start > _MASK_CPU_S:
            raise InvalidRequestError(self._field, _TOO_COMPLEX)

    def _consume(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(tokens))
        self.allowed = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise InvalidRequestError(self._field, f"cannot be enforced: {_cause(self._matcher.get_error())}")


class Grammars:
    def __init__(self, checkpoint: Path, info: ModelInfo) -> None:
        self._file = checkpoint / "tokenizer.json"
        self._info = info
        self._thread = ThreadPoolExecutor(1, "saltern-grammar")
        self._lock = Lock()
        self._lines: dict[str, deque[tuple[str, Future[LLMatcher | None]]]] = {}  # By tenant.
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._enqueue)

    async def matcher(self, request: GenerateRequest) -> Matcher | None:
        """In the state after `request.generated`."""
        if request.grammar is None:
            return None
        lark, field = request.grammar
        if not self._info.end_tokens or not self._file.exists():
            raise InvalidRequestError(field, "needs a model with a tokenizer.json and an end token")
        shared = self._compiled(lark, (request.cache.tenant, request.cache.salt))
        try:
            compiled = await asyncio.shield(asyncio.wrap_future(shared))
        except (OSError, ValueError, subprocess.CalledProcessError) as error:  # Not the grammar's fault.
            logger.exception("The grammar compiler could not run.")
            self._compiled.cache_clear()
            raise RequestFailedError(f"the grammar compiler could not run ({type(error).__name__})") from None
        if compiled is None:
            raise InvalidRequestError(field, _TOO_COMPLEX)
        return await asyncio.to_thread(Matcher, compiled, field, request.generated)

    def _enqueue(self, lark: str, namespace: tuple[str, str | None]) -> Future[LLMatcher | None]:
        """The salt is only part of the cache's key: a quick start must not tell of others' schemas."""
        future: Future[LLMatcher | None] = Future()
        with self._lock:
            line = self._lines.setdefault(namespace[0], deque())
            if len(line) >= _WAITING_GRAMMARS:
                raise QueueFullError("too many grammars are waiting to be compiled")
            line.append((lark, future))
        self._thread.submit(self._compile_next)
        return future

    def _compile_next(self) -> None:
        """Tenants take turns."""
        with self._lock:
            line = self._lines.pop(tenant := next(iter(self._lines)))
            lark, future = line.popleft()
            if line:
                self._lines[tenant] = line
        try:
            future.set_result(self._compile(lark))
        except Exception as error:
            future.set_exception(error)

    def _compile(self, lark: str) -> LLMatcher | None:
        """None if its trial was killed."""
        command = [sys.executable, "-P", grammar_trial.__file__]
        trial = subprocess.run(command, input=lark.encode(), capture_output=True, check=False)
        if trial.returncode < 0:
            return None
        trial.check_returncode()
        return LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        text = self._file.read_text(encoding="utf-8")
        return LLTokenizer(text, n_vocab=self._info.vocab_size, eos_token=sorted(self._info.end_tokens))


def _cause(error: str) -> str:
    """Without its place in a grammar that the caller never saw."""
    line = re.sub(r"^at \d+\(\d+\): ", "", error.partition("\n")[0])[:_ERROR_CHARS]
    return "no text matches it" if line.startswith("NoExtension") else line
