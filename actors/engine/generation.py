"""A request that samples one continuation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from actors.engine.job import Job
from actors.engine.sequence import Sequence
from actors.requests import GenerateRequest, InvalidRequestError, TokenLogprob
from actors.step import NewRow, SampleSpec, Span, SpanResult, Targets
from kvcache import Chain

MOST_ROW_STOPS = 8  # The stop tokens that a row looks for. A job with more looks for them itself.
_NO_TOKENS: frozenset[int] = frozenset()


class Constraint(Protocol):
    """What decides, token by token, which may come next."""

    allowed: bytes  # As `SampleSpec.allowed`.

    def advance(self, token: int) -> None:
        """Raises `InvalidRequestError` if it cannot go on."""


@dataclass(eq=False)
class FamilyPrompt:
    """A prompt that has been checked and hashed, for as long as one of its choices lives."""

    chain: Chain


class Generation(Job):
    def __init__(
        self,
        request: GenerateRequest,
        chain: Chain,
        constraint: Constraint | None = None,
        shared: FamilyPrompt | None = None,
    ) -> None:
        self._shared = shared
        tokens = [*request.prompt, *request.generated]
        chain.extend(request.generated)
        seq = Sequence(chain, tokens, len(request.prompt), request.cache)
        super().__init__(request.cache, [seq])
        self.family = request.family
        self.constraint = constraint
        self.stop_tokens = request.stop_tokens
        self.limit = len(request.prompt) + request.max_tokens - 1  # The most tokens that it computes.
        self._request = request
        self._reads_tokens = (
            constraint is not None
            or request.logprobs is not None
            or len(request.stop_tokens) > MOST_ROW_STOPS
        )
        self._prompt_logprobs: list[TokenLogprob] = []
        if request.prompt_logprobs is not None:
            seq.max_hit = 0

    @property
    def decodes(self) -> bool:
        """Whether all that is left, after the step in flight, is to compute each token that it draws."""
        seq = self.seqs[0]
        if self.suspect or seq.max_hit is not None or seq.lease is None:
            return False
        first = max(seq.prompt_tokens, seq.goal - 1)
        settled = seq.in_flight or seq.lease.quiet_tokens  # No page is left to copy.
        return bool(settled) and first <= seq.computed + seq.in_flight < self.limit

    @property
    def watches(self) -> bool:
        """Whether it must see each token as it is drawn."""
        return self._reads_tokens or not self.reported

    def new_row(self, row: int, spans: Mapping[Job, int]) -> NewRow:
        request, seq = self._request, self.seqs[0]
        assert seq.lease is not None
        start = seq.computed + seq.in_flight
        known = start < seq.goal
        return NewRow(
            row,
            seq.lease.frozen_tables(),
            request.sampling,
            seq.tokens[:start],
            seq.prompt_tokens,
            token=seq.tokens[start] if known else None,
            token_from=None if known else spans[self],
            logprobs=request.logprobs,
            banned=request.stop_tokens if request.min_tokens else _NO_TOKENS,
            banned_until=seq.prompt_tokens + request.min_tokens,
        )

    def span(self, seq: Sequence, count: int) -> Span:
        request, start = self._request, seq.computed + seq.in_flight
        draw = targets = None
        if seq.max_hit is not None:
            assert request.prompt_logprobs is not None
            if wanted := request.prompt[start + 1 : start + 1 + count]:
                targets = Targets(wanted, request.prompt_logprobs)
        made = seq.goal - seq.prompt_tokens
        if start + count == seq.goal and made < request.max_tokens:
            banned = request.stop_tokens if made < request.min_tokens else _NO_TOKENS
            allowed = self.constraint.allowed if self.constraint else None
            draw = SampleSpec(
                request.sampling, seq.tokens, seq.prompt_tokens, banned, request.logprobs, allowed
            )
        return seq.span(count, draw, targets)

    def tokens_ahead(self) -> int | None:
        seq = self.seqs[0]
        if seq.max_hit is not None:
            return None
        if lacking := seq.goal - seq.computed - seq.in_flight:
            return lacking
        return 0 if seq.goal >= self.limit else None

    def apply(self, seq: Sequence, span: Span, result: SpanResult) -> None:
        if seq.max_hit is not None:
            self._prompt_logprobs[span.start : span.end] = result.target_logprobs
            seq.max_hit = len(self._prompt_logprobs)  # Rows that have been read may come from the cache.
        if seq.computed < seq.goal:
            return
        update = self.outbox()
        if seq.max_hit is not None:
            update.prompt_logprobs, seq.max_hit = self._prompt_logprobs, None
        if result.token is None:
            update.finish, self.done = "length", True
        else:
            seq.append(result.token)
            self.report_token(result.token, result.logprob)

    def report_token(self, token: int, logprob: TokenLogprob | None) -> None:
        """Put the sequence's last token in an update, and end the job if it is the last."""
        update = self.outbox()
        update.tokens.append(token)
        if logprob is not None:
            update.logprobs.append(logprob)
        if token in self.stop_tokens:
            update.finish, self.done = "stop", True
        elif self.seqs[0].goal > self.limit:
            update.finish, self.done = "length", True
        elif self.constraint:
            try:
                self.constraint.advance(token)
            except InvalidRequestError as error:
                self.done, self.error = True, error
