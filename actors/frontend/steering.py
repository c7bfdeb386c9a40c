"""Bad words and thinking budgets, from text to the tokens that an engine enforces."""

from actors.frontend.options import GenerateOptions
from actors.frontend.prompts import Encoder
from actors.frontend.shape import ReplyShape
from actors.requests import InvalidRequestError, ThinkingBudget


def bad_word_tokens(encoder: Encoder, words: list[str]) -> tuple[tuple[int, ...], ...]:
    """Each word as it is spelled at the beginning of a text, and after a space."""
    spellings = []
    for index, word in enumerate(words):
        field, bare = f"bad_words[{index}]", word.lstrip()
        if not word:
            raise InvalidRequestError(field, "must not be empty")
        for text in (bare, f" {bare}") if bare else (word,):
            spellings.append(tuple(encoder.tokens(text, field)))
    return tuple(filter(None, dict.fromkeys(spellings)))


def thinking_budget(encoder: Encoder, shape: ReplyShape, options: GenerateOptions) -> ThinkingBudget | None:
    if (tokens := options.thinking_token_budget) is None or shape.thinking == "never":
        return None
    if options.use_beam_search:
        raise InvalidRequestError("thinking_token_budget", "cannot go with use_beam_search")
    encode = encoder.tokenizer.encode
    start = "" if shape.thinking == "begun" else shape.think_open
    tokens = min(tokens + len(encode(start)), encoder.info.max_seq_len)
    # With tools, the model must stay free to call one.
    closing = shape.think_close + shape.reasoning.resume + ("" if shape.tools else shape.reasoning.answer)
    return ThinkingBudget(tokens, start, shape.think_close, tuple(encode(closing)))
