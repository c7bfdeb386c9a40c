"""Scoring items against a query, from text or token ids."""

from contextlib import aclosing

from actors.frontend.caching import PolicyMaker, cache_policy, written_tokens
from actors.frontend.options import ScoreOptions, check_tokens
from actors.frontend.prompts import Encoder, ManyTexts, OneText, Prompt
from actors.frontend.replies import Scores, Usage, total_report
from actors.requests import InvalidRequestError, ScoreRequest, TokenService, prompt_tokens


class Scoring(ScoreOptions):
    query: OneText
    items: ManyTexts

    def encode(self, encoder: Encoder, policy: PolicyMaker = cache_policy) -> ScoreRequest:
        """Query and items are tokenized apart. Whichever comes first gets the tokenizer's opening token."""
        check_tokens(self.label_token_ids, encoder.info, "label_token_ids")
        if any(isinstance(item, str) != isinstance(self.query, str) for item in self.items):
            raise InvalidRequestError("items", "query and items must both be text, or both be token ids")
        query = encoder.tokens(self.query, "query", add_special_tokens=not self.item_first, must_fit=True)
        check_fits(encoder, "query", len(query))
        items = []
        for index, item in enumerate(self.items):
            field = f"items[{index}]"
            items.append(encoder.tokens(item, field, add_special_tokens=self.item_first, must_fit=True))
            if not query and not items[-1]:
                raise InvalidRequestError(field, "is empty and so is the query: there is nothing to score")
            check_fits(encoder, field, len(query) + len(items[-1]))
        cache = policy(self, Prompt([] if self.item_first else query))
        return ScoreRequest(
            query, items, self.label_token_ids, self.apply_softmax, self.item_first, cache, self.priority
        )


def check_fits(encoder: Encoder, field: str, tokens: int) -> None:
    if tokens > encoder.info.max_seq_len:
        raise encoder.too_long(field, f"{tokens} tokens" + ("" if field == "query" else " with the query"))


async def score(service: TokenService, request: ScoreRequest) -> Scores:
    if not request.items:
        return Scores([], Usage(0, 0, total_report([])))
    async with aclosing(service.stream(request)) as stream:
        updates = [update async for update in stream]
    report = total_report([update.report for update in updates if update.report])
    written = written_tokens(
        request.cache, 0 if request.item_first else len(request.query), report.cached_tokens
    )
    return Scores(
        [row for update in updates for row in update.scores],
        Usage(prompt_tokens(request), 0, report, written),
    )
