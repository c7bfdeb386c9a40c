"""One request for text: its choices, their text and finish reasons, and the usage."""

import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from actors.options import GenerateOptions
from actors.requests import CacheReport, GenerateRequest, RequestFailedError, TokenService
from actors.text.merging import merge
from actors.text.prompts import Encoder, Prompt
from actors.text.replies import Choice, Chunk, Reply, Usage, total_report
from actors.text.transcript import Transcript

# Enough to fill an engine's batch, and few enough that one large request does not fill its queue.
_CHOICES_AT_ONCE = 256


class Conversation:
    """Building one refuses a bad request and starts nothing. Run it once, by `stream` or by `reply`."""

    def __init__(
        self,
        service: TokenService,
        encoder: Encoder,
        prompts: Sequence[Prompt],
        options: GenerateOptions,
        *,
        tenant: str = "",
        default_max_tokens: int | None = None,
    ) -> None:
        info = encoder.info
        options.check(info)
        for prompt in prompts:
            if len(prompt.tokens) >= info.max_seq_len and options.max_tokens != 0:
                raise encoder.too_long(prompt.field, f"{len(prompt.tokens)}, leaving none for the reply")
        self.prompts = prompts
        self._budgets = [options.token_budget(len(each.tokens), info, default_max_tokens) for each in prompts]
        self._service = service
        self._encoder = encoder
        self._options = options
        self._policy = options.policy(tenant)
        self._id = secrets.token_hex(8)
        self._choices = len(prompts) * options.n
        self._reports: dict[int, CacheReport] = {}  # By prompt.
        self._completion_tokens = 0

    async def stream(self) -> AsyncGenerator[Chunk, None]:
        """The choices' pieces as they come. Closing the stream frees the work."""
        if self._choices == 1:
            pieces = self._run(0)
        else:
            pieces = merge(map(self._run, range(self._choices)), min(self._choices, _CHOICES_AT_ONCE))
        unfinished = self._choices
        async with aclosing(pieces):
            async for piece in pieces:
                unfinished -= piece.finish_reason is not None
                yield Chunk(piece, None if unfinished else self._usage())

    async def reply(self) -> Reply:
        choices = [Choice(index) for index in range(self._choices)]
        async with aclosing(self.stream()) as chunks:
            async for chunk in chunks:
                choices[chunk.choice.index].extend(chunk.choice)
        return Reply(choices, self._usage())

    async def _run(self, index: int) -> AsyncGenerator[Choice, None]:
        prompt, choice = divmod(index, self._options.n)
        transcript = Transcript(index, self.prompts[prompt], self._options, self._encoder.tokenizer)
        async with aclosing(self._service.stream(self._request(prompt, choice))) as updates:
            async for update in updates:
                if update.report is not None:
                    self._note(prompt, update.report)
                piece = transcript.read(update)
                if piece.finish_reason:
                    break
                yield piece
            else:
                raise RequestFailedError("the engine ended the stream before the reply was complete")
        # The engine is released first: after a stop string it would go on while the reader is slow.
        self._completion_tokens += transcript.generated_tokens
        yield piece

    def _request(self, prompt: int, choice: int) -> GenerateRequest:
        options, info = self._options, self._encoder.info
        return GenerateRequest(
            prompt=self.prompts[prompt].tokens,
            max_tokens=self._budgets[prompt],
            sampling=options.sampling(info, choice),
            cache=self._policy,
            stop_tokens=options.stop_tokens(info),
            min_tokens=options.min_tokens,
            logprobs=options.logprobs,
            prompt_logprobs=options.logprobs if options.echo else None,
            family=f"{self._id}-{prompt}" if options.n > 1 else None,
        )

    def _note(self, prompt: int, report: CacheReport) -> None:
        # A prompt counts once, by the choice that computed it: the others only hit on that one's work.
        known = self._reports.get(prompt)
        if known is None or report.cached_tokens < known.cached_tokens:
            self._reports[prompt] = report

    def _usage(self) -> Usage:
        return Usage(
            prompt_tokens=sum(len(prompt.tokens) for prompt in self.prompts),
            completion_tokens=self._completion_tokens,
            kv_cache=total_report([self._reports[prompt] for prompt in sorted(self._reports)]),
        )
