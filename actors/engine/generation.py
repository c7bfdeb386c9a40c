"""A request that samples one continuation."""

from dataclasses import dataclass

from actors.engine.grammar import Matcher
from actors.engine.job import Job
from actors.engine.sequence import Sequence
from actors.requests import FinishReason, GenerateRequest, InvalidRequestError, TokenLogprob
from actors.step import SampleSpec, Span, SpanResult, Targets
from kvcache import Chain

_NO_TOKENS: frozenset[int] = frozenset()


@dataclass(eq=False)
class FamilyPrompt:
    """A prompt that has been checked and hashed, for as long as one of its choices lives."""

    chain: Chain


class Generation(Job):
    def __init__(
        self,
        request: GenerateRequest,
        chain: Chain,
        matcher: Matcher | None = None,
        shared: FamilyPrompt | None = None,
    ) -> None:
        self._shared = shared
        tokens = [*request.prompt, *request.generated]
        chain.extend(request.generated)
        seq = Sequence(chain, tokens, len(request.prompt), request.cache)
        super().__init__(request.cache, [seq])
        self.family = request.family
        self._request = request
        self._matcher = matcher
        self._needs_tokens = matcher is not None or request.sampling.penalises
        self._prompt_logprobs: list[TokenLogprob] = []
        if request.prompt_logprobs is not None:
            seq.max_hit = 0

    def span(self, seq: Sequence, count: int) -> Span:
        request, start = self._request, seq.computed + seq.in_flight
        draw = targets = None
        if seq.max_hit is not None:
            assert request.prompt_logprobs is not None
            if wanted := request.prompt[start + 1 : start + 1 + count]:
                targets = Targets(wanted, request.prompt_logprobs)
        made, unseen = start + count - seq.prompt_tokens, start + count - seq.goal
        if unseen >= 0 and made < request.max_tokens:
            banned = request.stop_tokens if made < request.min_tokens else _NO_TOKENS
            allowed = self._matcher.allowed if self._matcher else None
            draw = SampleSpec(
                request.sampling,
                seq.tokens,
                seq.prompt_tokens,
                banned,
                request.logprobs,
                allowed,
            )
        return seq.span(count, draw, targets)

    def tokens_ahead(self, seq: Sequence) -> int | None:
        if seq.max_hit is not None:
            return None
        if lacking := seq.goal - seq.computed - seq.in_flight:
            return lacking
        if seq.goal + 1 - seq.prompt_tokens >= self._request.max_tokens:
            return 0
        return None if self._needs_tokens else 1

    def apply(self, seq: Sequence, span: Span, result: SpanResult) -> None:
        if seq.max_hit is not None:
            self._prompt_logprobs[span.start : span.end] = result.target_logprobs
            seq.max_hit = len(self._prompt_logprobs)  # Rows that have been read may come from the cache.
        if seq.computed < seq.goal:
            return
        update = self.outbox()
        if seq.max_hit is not None:
            update.prompt_logprobs, seq.max_hit = self._prompt_logprobs, None
        if result.token is not None:
            seq.append(result.token)
            update.tokens.append(result.token)
            if result.logprob is not None:
                update.logprobs.append(result.logprob)
        update.finish = self._finish(seq, result.token)
        self.done = update.finish is not None
        if self._matcher and result.token is not None and not self.done:
            try:
                self._matcher.advance(result.token)
            except InvalidRequestError as error:
                self.done, self.error = True, error

    def _finish(self, seq: Sequence, token: int | None) -> FinishReason | None:
        if token in self._request.stop_tokens:
            return "stop"
        return "length" if seq.goal - seq.prompt_tokens >= self._request.max_tokens else None
