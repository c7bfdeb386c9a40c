"""The logprobs of chosen tokens, from the model's own distribution."""

from typing import NamedTuple

from torch import Tensor

from actors.requests import TokenLogprob


class Logprobs(NamedTuple):
    """Of one token in each row of some logits, with the row's likeliest tokens."""

    tokens: Tensor
    values: Tensor
    top_tokens: Tensor
    top_values: Tensor

    @classmethod
    def of(cls, logits: Tensor, tokens: Tensor, top: int) -> "Logprobs":
        logprobs = logits.log_softmax(dim=1)
        top_values, top_tokens = logprobs.topk(min(top, logits.shape[1]))
        return cls(tokens, logprobs.gather(1, tokens.long().unsqueeze(1)).squeeze(1), top_tokens, top_values)

    def read(self) -> list[TokenLogprob]:
        return [
            TokenLogprob(token, value, tuple(zip(top_tokens, top_values, strict=True)))
            for token, value, top_tokens, top_values in zip(*(part.tolist() for part in self), strict=True)
        ]
